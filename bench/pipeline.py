"""A Flux-shaped pipeline from prompt to image, in a quarter of its memory."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)

from bench import floor, machine, models
from bench.harness import Contender, Step, Table, mebibytes
from noria import load

STEPS = 4


def _build() -> Any:
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "?": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_max_length=64
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=64, hidden_size=256, intermediate_size=1024, num_hidden_layers=4, eos_token_id=2
    )
    t5 = transformers.T5Config(vocab_size=64, d_model=1024, d_ff=4096, num_layers=5, num_heads=16)
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(32, 64, 128),
            latent_channels=16,
            shift_factor=0.1,
        ),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tokenizer,
        transformer=FluxTransformer2DModel(
            num_layers=3,
            num_single_layers=7,
            num_attention_heads=8,
            joint_attention_dim=1024,
            pooled_projection_dim=256,
        ),
    )


def _generator(pipe: Any) -> Step:
    """Makes an image. With `skip`, every other step runs the first block alone, as caches do."""
    pipe.set_progress_bar_config(disable=True)
    skipping = False

    def skippable(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(**inputs: Any) -> Any:
            if skipping:
                return inputs["encoder_hidden_states"], inputs["hidden_states"]
            return forward(**inputs)

        return call

    denoiser = pipe.transformer
    for block in [*denoiser.transformer_blocks, *denoiser.single_transformer_blocks][1:]:
        block.forward = skippable(block.forward)

    def generate(skip: bool, check: bool = False) -> str | None:
        def after_step(_pipe: object, number: int, _time: object, tensors: Any) -> Any:
            nonlocal skipping
            skipping = skip and number % 2 == 0
            return tensors

        image = pipe(
            "a water wheel",
            height=128,
            width=128,
            num_inference_steps=STEPS,
            max_sequence_length=64,
            generator=torch.Generator().manual_seed(0),
            callback_on_step_end=after_step,
            output_type="pt",
        ).images
        return models.digest(image) if check else None

    return generate


def loaded(folder: Path) -> Step:
    diffusers.utils.logging.disable_progress_bar()
    pipe = FluxPipeline.from_pretrained(folder)
    for part in (pipe.text_encoder, pipe.text_encoder_2, pipe.transformer, pipe.vae):
        models.in_ram(part)
    return _generator(pipe)


def streamed(folder: Path, budget: int) -> Step:
    return _generator(load(folder, device="cpu", ram=budget))


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in machine.weight_files(folder))


def main() -> None:
    with machine.scratch(2 << 30) as folder:
        _build().save_pretrained(folder)
        size, denoiser = _size(folder), _size(folder / "transformer")
        budget = size // 4
        with Contender(loaded, folder) as whole, Contender(streamed, folder, budget) as ours:
            whole.wait()
            machine.drop_cache(folder)
            title = f"A {mebibytes(size)} fp32 Flux pipeline in {mebibytes(budget)}, {STEPS} steps"
            table = Table(title, "blocks", *floor.COLUMNS)
            for skip, target in ((False, 1.05), (True, 1.15)):
                floor.require_same(ours, whole, skip)
                unkept = size - denoiser + (denoiser - budget) * (STEPS // 2 if skip else STEPS)
                result = floor.Comparison.run(ours, whole, folder, unkept, skip, rounds=3, warm=0)
                table.row("most skipped every other step" if skip else "all", *result.cells(target))
