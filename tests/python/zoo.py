"""Tiny models of real architectures, with inputs, built the same way every time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

WIDTH = 64
LAYERS = 4
VOCABULARY = 128


def _tokens(length: int = 7) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (length, 2)).t()  # a batch of two, not contiguous


def _text() -> dict[str, torch.Tensor]:
    return {"input_ids": _tokens()}


def _text_pair() -> dict[str, torch.Tensor]:
    return {"input_ids": _tokens(), "decoder_input_ids": _tokens(5)}


def _speech() -> dict[str, torch.Tensor]:
    features = torch.randn(2, 32, 16).transpose(1, 2)
    return {"input_features": features, "decoder_input_ids": _tokens(5)}


def _images() -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(2, 32, 32, 3).permute(0, 3, 1, 2)}


@dataclass(frozen=True)
class Animal:
    """One transformers architecture: its class, its config and what to feed it."""

    class_name: str
    settings: dict[str, Any]
    make_inputs: Callable[[], dict[str, torch.Tensor]] = field(default=_text)
    generates: bool = True

    @property
    def cls(self) -> Any:
        import transformers

        return getattr(transformers, self.class_name)

    def build(self, **settings: Any) -> Any:
        """The model in RAM, in eval mode, with the same weights on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.cls(self.cls.config_class(**{**self.settings, **settings}))
            # Fresh norms and biases are all ones or zeros, which would hide a mix-up.
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
        return model.eval()

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return {name: value.to(device) for name, value in self.make_inputs().items()}

    def run(self, model: nn.Module) -> torch.Tensor:
        """The logits of one forward pass, in the caller's grad mode."""
        first = next(model.parameters())
        inputs = {
            name: value.to(first.dtype) if value.is_floating_point() else value
            for name, value in self.inputs(first.device).items()
        }
        logits: torch.Tensor = model(**inputs).logits
        return logits


_SPECIAL = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
}
_DECODER = {**_SPECIAL, **_ENCODER, "num_key_value_heads": 2, "max_position_embeddings": 64}

ZOO = {
    "llama": Animal("LlamaForCausalLM", _DECODER),
    "gpt2": Animal(
        "GPT2LMHeadModel",
        {**_SPECIAL, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": 64},
    ),
    "t5": Animal(
        "T5ForConditionalGeneration",
        {
            **_SPECIAL,
            "d_model": WIDTH,
            "d_kv": 16,
            "d_ff": 2 * WIDTH,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        _text_pair,
    ),
    "whisper": Animal(
        "WhisperForConditionalGeneration",
        {
            **_SPECIAL,
            "d_model": WIDTH,
            "num_mel_bins": 16,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "encoder_attention_heads": 4,
            "decoder_attention_heads": 4,
            "encoder_ffn_dim": 2 * WIDTH,
            "decoder_ffn_dim": 2 * WIDTH,
            "max_source_positions": 16,
            "max_target_positions": 32,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
        },
        _speech,
    ),
    "mixtral": Animal(
        "MixtralForCausalLM",
        {**_DECODER, "intermediate_size": WIDTH, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "bert": Animal(
        "BertForMaskedLM",
        {**_ENCODER, "vocab_size": VOCABULARY, "max_position_embeddings": 64},
        generates=False,
    ),
    "vit": Animal(
        "ViTForImageClassification",
        {**_ENCODER, "image_size": 32, "patch_size": 8},
        _images,
        generates=False,
    ),
    "resnet": Animal(
        "ResNetForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [32, 32], "depths": [4, 4], "layer_type": "basic"},
        _images,
        generates=False,
    ),
}


def stack(blocks: int = 8, width: int = 128) -> nn.Sequential:
    """Equal blocks of two Linears, for tests that count bytes. Needs no transformers."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
            for _ in range(blocks)
        ]
    return nn.Sequential(*layers).eval()
