"""Stable Diffusion, Flux and Wan pipelines, built small from their real classes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support import on_disk

_WORDS = ["<pad>", "<unk>", "a", "water", "wheel", "at", "dawn"]
_T5 = {"vocab_size": 64, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}


def _tokenizer() -> Any:
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(_WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", model_max_length=8
    )


def _clip() -> Any:
    config = transformers.CLIPTextConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=2,
    )
    return transformers.CLIPTextModel(config)


def _image_vae(**settings: Any) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(16, 32),
        norm_num_groups=4,
        sample_size=16,  # also the size of a tile
        **settings,
    )


def _stable_diffusion() -> Any:
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=64,
        norm_num_groups=4,
    )
    return diffusers.StableDiffusionPipeline(
        vae=_image_vae(),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def flux_transformer() -> Any:
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=3,
        num_single_layers=3,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(4, 4, 8),
    )


def _flux() -> Any:
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_image_vae(shift_factor=0.1),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        tokenizer_2=_tokenizer(),
        transformer=flux_transformer(),
    )


WAN_TRANSFORMER = {
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "text_dim": 64,
    "freq_dim": 32,
    "ffn_dim": 128,
    "num_layers": 4,
    "rope_max_seq_len": 32,
}


def _wan() -> Any:
    """Wan 2.2's layout: one denoiser for the early steps and another for the late ones."""
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
        vae=diffusers.AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=diffusers.WanTransformer3DModel(**WAN_TRANSFORMER),
        transformer_2=diffusers.WanTransformer3DModel(**WAN_TRANSFORMER),
        boundary_ratio=0.8,
    )


BUILDERS: dict[str, Callable[[], Any]] = {
    "stable-diffusion": _stable_diffusion,
    "flux": _flux,
    "wan": _wan,
}


def build(name: str, folder: Path | None = None) -> Any:
    """The same pipeline on every call; with `folder`, backed by files there."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipe = BUILDERS[name]()
    pipe.set_progress_bar_config(disable=True)
    for component, module in pipe.components.items():
        if isinstance(module, torch.nn.Module):
            module.eval()
            if folder is not None:
                on_disk(module, folder, f"{component}.safetensors")
    return pipe


def generate(pipe: Any, **arguments: Any) -> torch.Tensor:
    """Images or frames for a fixed prompt and seed."""
    defaults: dict[str, Any] = {"height": 32, "width": 32, "num_inference_steps": 3}
    if not hasattr(pipe, "unet"):
        defaults["max_sequence_length"] = 8
    if isinstance(pipe, diffusers.WanPipeline):
        defaults["num_frames"] = 5
    generator = torch.Generator().manual_seed(0)
    prompts = ["a water wheel", "a wheel at dawn"]
    output = pipe(prompts, generator=generator, output_type="pt", **{**defaults, **arguments})
    result: torch.Tensor = output[0]
    return result
