"""A language-model loss in chunks, with each chunk's gradient parked until the body needs it.

    python examples/chunked_loss.py

The logits of a long sequence are larger than anything else in a step, so the loss is computed a
chunk at a time, and each chunk again in backward. The gradients of the finished chunks would
still pile up on the device while the others are worked on. Here they wait in a stash instead.
"""

from __future__ import annotations

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import noria

CHUNK_TOKENS = 256


def chunk_loss(head: nn.Module, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(head(hidden), targets, reduction="sum")


def chunked_loss(
    model: nn.Module, tokens: torch.Tensor, stash: noria.Stash, park: bool
) -> torch.Tensor:
    hidden = model.model(tokens[:, :-1]).last_hidden_state.flatten(0, 1).split(CHUNK_TOKENS)
    targets = tokens[:, 1:].flatten().split(CHUNK_TOKENS)
    keys = [("chunk", i) if park else None for i in range(len(hidden))]  # None does nothing

    # Backward runs what came later first. With every restore_grad before the first offload_grad,
    # all the chunks' gradients are parked before any is brought back.
    restored = [stash.restore_grad(chunk, key) for chunk, key in zip(hidden, keys, strict=True)]
    total = hidden[0].new_zeros(())
    for chunk, wanted, key in zip(restored, targets, keys, strict=True):
        parked = stash.offload_grad(chunk, key)
        total = total + checkpoint(chunk_loss, model.lm_head, parked, wanted, use_reentrant=False)
    return total / tokens[:, 1:].numel()


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        attn_implementation="eager",  # its backward is repeatable on a GPU too
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(config.vocab_size, (8, 257), device=device)

    with noria.Stash(device, ram="1MiB") as stash:
        plain, parked = (
            torch.autograd.grad(chunked_loss(model, tokens, stash, park), list(model.parameters()))
            for park in (False, True)
        )
        stats = stash.stats()

    same = all(torch.equal(one, other) for one, other in zip(plain, parked, strict=True))
    print(
        f"{stats.bytes_parked >> 10} KiB of gradients parked in {stats.peak_ram >> 10} KiB of "
        f"RAM, {stats.bytes_spilled >> 10} KiB spilled; the same gradients: {same}"
    )
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
