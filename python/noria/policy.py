"""Decides, tensor by tensor, what can be offloaded, what is cast and what stays plain."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from noria import private, rows
from noria.ghost import Ghost
from noria.survey import Entry, Region, Survey
from noria.text import quoted

# A direct read moves a page at least, and a ghost's own records take a good part of one.
_ALWAYS_PLAIN_BYTES = 4096
# Norms and biases are used by operations so short that a lease would show. They stay plain up to
# this size and this share of the model. Neither depends on the budget, so that a retry with
# BudgetError.needed makes the same choice.
_SMALL_BYTES = 128 * 1024
_SMALL_SHARE = 1 / 256
# An adapter in training is written every step, and its gradients and optimizer state, which are
# outside the budget, are three times its size anyway.
_ADAPTER_SHARE = 1 / 64


def obstacle(root: nn.Module) -> str | None:
    """Why a component cannot be offloaded, or None if it can."""
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            return "TorchScript holds its weights; pass the module that it was made from"
    survey = Survey()
    survey.add("", root.named_modules())
    for entry in survey.entries.values():
        if nn.parameter.is_lazy(entry.tensor):
            return f"{quoted(entry.name)} has no shape yet; run the model once first"
        if hasattr(type(entry.whole), "device_mesh") or _manages_itself(type(entry.tensor)):
            kind = type(entry.whole).__name__
            return f"{quoted(entry.name)} is a {kind}, which places its own memory"
    return None


def _manages_itself(cls: type[torch.Tensor]) -> bool:
    """True of bitsandbytes' parameters, which quantize in `to`, and of opaque wrappers."""
    return not issubclass(cls, Ghost) and (
        cls.to is not torch.Tensor.to
        or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


class Casting:
    """What `dtype=` means for one component: the dtypes that from_pretrained would give."""

    def __init__(self, root: nn.Module, dtype: torch.dtype | None) -> None:
        # A quantizer chose the dtypes of its scales, and its kernels depend on them.
        self._dtype = None if getattr(root, "hf_quantizer", None) else dtype
        kept = list(getattr(root, "_keep_in_fp32_modules_strict", None) or ())
        # transformers guards these against float16's range alone, diffusers against any cast.
        if dtype == torch.float16 or not hasattr(root, "_keep_in_fp32_modules_strict"):
            kept += getattr(root, "_keep_in_fp32_modules", None) or ()
        names = "|".join(re.escape(name).replace(r"\*", ".*") for name in kept)
        self._kept = re.compile(rf"(^|\.)({names})($|\.)") if kept else None

    def dtype_of(self, entry: Entry) -> torch.dtype:
        tensor = entry.tensor
        module, attribute = entry.holders[0]
        if (
            self._dtype is None
            or not tensor.is_floating_point()
            or tensor is not entry.whole
            or not private.is_persistent(module, attribute)
            or "layerwise_casting" in getattr(vars(module).get("_diffusers_hook"), "hooks", ())
        ):
            return tensor.dtype
        if self._kept and self._dtype.itemsize < 4 and self._kept.search(entry.name):
            return torch.float32
        return self._dtype


def would_cast(root: nn.Module, dtype: torch.dtype | None) -> bool:
    if dtype is None:
        return False
    survey, casting = Survey(), Casting(root, dtype)
    survey.add("", root.named_modules())
    return any(casting.dtype_of(entry) != entry.tensor.dtype for entry in survey.entries.values())


def small_regions(regions: Sequence[Region], streamed_bytes: int) -> set[Region]:
    """The regions that are not worth streaming, beside `streamed_bytes` that already stream."""
    total = streamed_bytes + sum(region.nbytes for region in regions)
    limit = _ALWAYS_PLAIN_BYTES - 1
    taken = 0
    for size, count in sorted(Counter(region.nbytes for region in regions).items()):
        taken += size * count
        if size <= _SMALL_BYTES and taken <= total * _SMALL_SHARE:
            limit = max(limit, size)
    small = {region for region in regions if region.nbytes <= limit}
    trained = [region for region in regions if region.entry.tensor.requires_grad]
    if sum(region.nbytes for region in trained) <= total * _ADAPTER_SHARE:
        small.update(trained)
    return small


class Rows(NamedTuple):
    flags: int = 0
    row_bytes: int = 0


def rows_of(region: Region, nbytes: int) -> Rows:
    """How a region, held by the runtime as `nbytes`, is leased by rows."""
    first = region.entry.tensor
    if first.numel() * region.views[0].dtype.itemsize != region.nbytes:
        return Rows()
    layouts = set()
    for view in region.views:
        tensor = view.entry.tensor
        dense = tensor.is_contiguous() and view.stride == tensor.stride()
        if tensor is not view.entry.whole or tensor.shape != first.shape or not dense:
            return Rows()
        layouts |= {rows.row_layout(module, name, tensor) for module, name in view.entry.holders}
    flags, row_bytes = max(layouts)
    # A table that is also a head is used whole on every step; its lookups still take rows.
    return Rows(flags if len(layouts) == 1 else 0, row_bytes * nbytes // first.nbytes)
