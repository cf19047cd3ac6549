"""Hints a pipeline's decoder during the last denoising step, until the runtime has seen that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from noria.components import Component


class _LastStep:
    """A denoiser's pre-hook. A wrong guess costs a little time, so it asks nothing of the GPU."""

    def __init__(
        self, pipe: object, decoders: Sequence[nn.Module], hint: Callable[..., None]
    ) -> None:
        self._pipe = weakref.ref(pipe)
        self._decoders = [weakref.ref(decoder) for decoder in decoders]
        self._hint = hint
        self._learned_steps = 0

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        scheduler = getattr(self._pipe(), "scheduler", None)
        timesteps = getattr(scheduler, "timesteps", None)
        if not isinstance(timesteps, torch.Tensor) or timesteps.dim() != 1:
            return
        # A run as long as the last one is foreseen by the runtime, which times the reads better.
        if len(timesteps) in (0, self._learned_steps):
            return
        if hasattr(scheduler, "step_index"):
            is_last = (getattr(scheduler, "step_index", 0) or 0) == len(timesteps) - 1
        else:  # DDIM and PNDM count nothing, but the loop passes on an element of `timesteps`
            given = args[1] if len(args) > 1 else kwargs.get("timestep")
            is_last = isinstance(given, torch.Tensor) and given.is_set_to(timesteps[-1])
        if is_last:
            self._learned_steps = len(timesteps)
            self._hint(*(module for ref in self._decoders if (module := ref()) is not None))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copied, ()


class _Copied:
    """What the hook becomes in a deep copy or a pickle of its module."""

    def __call__(self, *_: object) -> None:
        return None


def watch_last_step(
    pipe: object, components: Sequence[Component], hint: Callable[..., None]
) -> list[RemovableHandle]:
    """Call `hint` with the decoders as the last step begins. Remove the handles at the end."""
    decoders = [
        decoder
        for _, module, role in components
        if role == "ondemand" and isinstance(decoder := getattr(module, "decoder", None), nn.Module)
    ]
    if not decoders:
        return []
    hook = _LastStep(pipe, decoders, hint)
    denoisers = (module for _, module, role in components if role == "main")
    return [module.register_forward_pre_hook(hook, with_kwargs=True) for module in denoisers]
