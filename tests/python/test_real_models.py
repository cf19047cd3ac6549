"""Published checkpoints give the loaded model's logits in a fraction of their size."""

from __future__ import annotations

import pytest
import torch

import noria
from support import assert_same, assert_streamed

pytestmark = pytest.mark.hub


def tokens(length):
    return torch.randint(100, 20_000, (2, length), generator=torch.Generator().manual_seed(length))


def speech():
    return torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "ram", "inputs"),
    [
        ("openai-community/gpt2", "192MiB", lambda: {"input_ids": tokens(9)}),
        ("google/flan-t5-base", "256MiB", lambda: {"input_ids": tokens(9)}),
        ("openai/whisper-tiny", "96MiB", lambda: {"input_features": speech()}),
    ],
    ids=["gpt2", "flan-t5-base", "whisper-tiny"],
)
def test_logits_equal_the_loaded_models(name, ram, inputs):
    model = noria.load(name, device="cpu", ram=ram)
    loaded = type(model).from_pretrained(name)
    inputs = inputs()
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens(3)[: len(next(iter(inputs.values())))]
    with torch.no_grad():
        assert_same(model(**inputs).logits, loaded(**inputs).logits)
    assert_streamed(noria.find(model))
    assert noria.find(model).stats().bytes_spilled == 0
    assert model.generation_config.to_dict() == loaded.generation_config.to_dict()
