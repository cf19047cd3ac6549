"""Turns the tensors of a closing runtime into plain CPU tensors, however large the model is."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from noria import _core
from noria.context import Context, Leaving
from noria.ghost import Ghost, weight_of
from noria.survey import Survey, is_ordinary, regions_of
from noria.swaps import Changes

_CPU = torch.device("cpu")
# A mapping takes whole pages, and one of the 65,530 that Linux allows a process by default.
_LEAST_MAPPED_BYTES = 1 << 20
_MOST_MAPPINGS = 30_000


def hand_back(
    context: Context, modules: Iterable[nn.Module], changes: Changes, *, use_heap: bool
) -> Leaving:
    """Swap the tensors of `modules`. The caller commits the result, which closes the runtime."""
    survey = Survey()
    survey.add("", (("", module) for module in modules))
    mapped = _to_map(context, _core.machine()["available_bytes"] // 2 if use_heap else 0)
    leaving = context.prepare_close(mapped=lambda weight: weight.id in mapped)
    on_device = []
    for entry in survey.entries.values():
        tensor = entry.tensor
        if isinstance(tensor, Ghost):
            if weight_of(tensor).context is context:
                changes.replace(tensor, leaving.plain(tensor))
        elif tensor.device == context.device != _CPU:
            on_device.append(entry)
    ordinary = (entry for entry in on_device if is_ordinary(entry.tensor))
    for region in regions_of(ordinary, lambda entry: entry.tensor, lambda e: e.tensor.dtype):
        assert isinstance(region.home, torch.Tensor)
        flat = region.home.to(_CPU)
        for view in region.views:
            changes.replace(view.entry.tensor, view.over(flat))
    changes.move_unusual((entry.tensor for entry in on_device), _CPU)
    changes.move_wrappers(survey.wrappers.values(), _CPU)
    return leaving


def _to_map(context: Context, heap_bytes: int) -> set[int]:
    """The weights to hand back as mappings: the checkpoint's, and what RAM has no room for."""
    weights = sorted(context.weights(), key=lambda weight: weight.nbytes)
    mapped = set()
    for index, weight in enumerate(weights):
        casts = weight.casts()
        nbytes = weight.nbytes + sum(cast.nbytes for cast in casts)
        is_free = nbytes >= _LEAST_MAPPED_BYTES and not casts and weight.info()["in_checkpoint"]
        if (is_free or nbytes > heap_bytes) and len(weights) - index <= _MOST_MAPPINGS:
            mapped.add(weight.id)
        else:
            heap_bytes -= nbytes
    return mapped
