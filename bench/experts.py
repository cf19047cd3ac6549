"""How much of a mixture of experts a token reads."""

from __future__ import annotations

import statistics

import torch
from transformers import OlmoeConfig, OlmoeForCausalLM

from bench import floor, machine, models
from bench.harness import Contender, Ratio, Table, alternate, duration, mebibytes, seconds


def main() -> None:
    config = OlmoeConfig(
        hidden_size=1024,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=16,
        num_experts=32,
        num_experts_per_tok=2,
        vocab_size=8192,
        eos_token_id=2,
    )
    with machine.scratch(1 << 30) as folder:
        torch.manual_seed(0)
        OlmoeForCausalLM(config).bfloat16().save_pretrained(folder)
        size = sum(path.stat().st_size for path in machine.weight_files(folder))
        with (
            Contender(models.loaded, folder) as loaded,
            Contender(models.streamed, folder, size // 8) as ours,
        ):
            loaded.wait()
            machine.drop_cache(folder)
            floor.require_same(ours, loaded, 8)
            ours.run(1, steps=10)
            turns = {
                "loaded": lambda: loaded.run(1, steps=10),
                "ours": lambda: ours.run(1, warm=1, steps=10),
            }
            samples = alternate(turns, 5)
    shares = Ratio.of([sample.read_bytes for sample in samples["ours"]], [size / 100] * 5)
    title = f"A {mebibytes(size)} OLMoE with 2 of 32 experts routed, 1 token"
    table = Table(title, "budget", "loaded", "noria", "read", "% of model", "target", "peak RSS")
    table.row(
        mebibytes(size // 8),
        duration(seconds(samples["loaded"])),
        duration(seconds(samples["ours"])),
        mebibytes(statistics.median(sample.read_bytes for sample in samples["ours"])),
        shares,
        shares.against(10),
        mebibytes(samples["ours"][-1].peak_rss),
    )
