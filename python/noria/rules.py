"""Operators and functions that need a rule of their own to treat a ghost as a plain tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from noria import private
from noria.errors import BudgetError, NoriaError
from noria.ghost import Ghost, assign, cast_place, ghost_at
from noria.private import Operator
from noria.views import Args, Kwargs, without_values
from noria.weights import BY_ROWS

Handler = Callable[[Args, Kwargs], Any]


def ghosts_in(values: Sequence[Any]) -> list[Ghost]:
    flat = (each for value in values for each in (value if type(value) is list else (value,)))
    return [each for each in flat if type(each) is Ghost]


def _to_copy(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    ghost: Ghost = args[0]
    place = ghost._noria_place
    dtype = kwargs.get("dtype") or place.dtype
    device = kwargs.get("device") or place.device
    if device.type == "meta":
        return without_values(torch.empty_like, args, {"dtype": dtype, "device": device})
    plain_copy = (
        kwargs.get("memory_format") in (None, torch.preserve_format)
        and kwargs.get("layout") in (None, torch.strided)
        and not (kwargs.get("pin_memory") or place.conj or place.neg or 0 in place.shape)
    )
    if plain_copy and device.type == "cpu" and place.device.type != "cpu":
        if place.saved is not None and dtype == place.dtype:
            return place.build(place.weight.map())  # a saver holds all of these at once
        return _copy_out(leased, args, kwargs)
    casts = dtype != place.dtype and dtype.is_floating_point and not place.dtype.is_complex
    if plain_copy and casts and device == place.device:
        place.weight.hand_over()
        if place.weight.held is None:  # which others may change without our knowing
            return ghost_at(cast_place(place, dtype))
    return _copy_out(leased, args, kwargs)


def _copy_out(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    """A copy is as large as the weight anyhow, so it need not fail for want of budget."""
    try:
        return leased(args, kwargs)
    except BudgetError:
        return leased((args[0]._noria_place.read().to(args[0].device), *args[1:]), kwargs)


def _join(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    """The same holds for `cat`, by which DDP and parameters_to_vector take a whole model."""
    try:
        return leased(args, kwargs)
    except BudgetError:
        copies = [each.clone() if type(each) is Ghost else each for each in args[0]]
        return leased((copies, *args[1:]), kwargs)


def _copy_into(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    """load_state_dict must work where there is room for one weight, or for a table's rows."""
    target, source, *rest = args
    try:
        return leased(args, kwargs)
    except BudgetError:
        if type(source) is Ghost:
            return _copy_into(leased, (target, source._noria_place.read(), *rest), kwargs)
        weight = target._noria_place.weight
        if not (weight.id and weight.flags & BY_ROWS):
            raise
    weight.take_out()
    weight.returning = False
    try:
        return leased(args, kwargs)
    finally:
        weight.returning = True
        weight.hand_over()


def _under_autocast(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    """Autocast reaches into these kernels, but PyTorch turns it off on the way to Python."""
    with private.dispatch_afresh(), private.no_autograd():
        caching = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # or it would keep a copy of each weight
            return leased(args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(caching)


def custom(operator: Operator, leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    """The body of a custom operator runs under autocast, unless autocast has a rule for it."""
    with private.dispatch_afresh():
        autocast = private.autocast_enabled()
    ghosts = ghosts_in([*args, *kwargs.values()]) if autocast else []
    if ghosts and not private.is_autocast(operator, ghosts[0].device.type):
        return _under_autocast(leased, args, kwargs)
    return leased(args, kwargs)


def _trilinear(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    if private.is_autocast(torch.ops.aten.bilinear.default, args[0].device.type):
        return leased(args, kwargs)
    return _under_autocast(leased, args, kwargs)


def _set(leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    raise NoriaError("set_() cannot be used with an offloaded weight; assign to its .data instead")


SPECIAL: dict[str, Callable[[Handler, Args, Kwargs], Any]] = {
    "_to_copy": _to_copy,
    "clone": _copy_out,
    "cat": _join,
    "stack": _join,
    "copy_": _copy_into,
    "set_": _set,
    "_native_multi_head_attention": _under_autocast,
    "_trilinear": _trilinear,
    "_transformer_encoder_layer_fwd": _under_autocast,
    "is_pinned": lambda *_: False,
    "record_stream": lambda *_: None,  # each lease records its own stream
}


# ---- Functions that choose another algorithm for a subclass, where the fast path cannot go ----


def _matmul(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A batch of one is broadcast if it is plain and frozen, but squeezed if it is a subclass."""
    if len(args) != 2 or not all(isinstance(a, torch.Tensor) and a.dim() == 3 for a in args):
        return function(*args, **kwargs)
    batch = max(len(args[0]), len(args[1]))
    operands = (
        a.expand(batch, -1, -1) if type(a) is Ghost and len(a) == 1 and not a.requires_grad else a
        for a in args
    )
    return function(*operands, **kwargs)


def _prod(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Backward divides by a plain input, and takes running products of a subclass."""
    if args and type(args[0]) is Ghost and args[0].requires_grad and torch.is_grad_enabled():
        args = (args[0].clone(), *args[1:])
    return function(*args, **kwargs)


def _masked_fill(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The gradient of the value is summed in another order under a subclass for a mask."""
    if len(args) == 3 and type(args[1]) is Ghost and getattr(args[2], "requires_grad", False):
        args = (args[0], args[1].clone(), args[2])
    return function(*args, **kwargs)


MATMULS = (
    *(torch.matmul, torch.linalg.matmul),
    *(torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.__rmatmul__),
)
REPLACED: dict[Any, Callable[..., Any]] = {
    torch.Tensor.data.__set__: assign,  # type: ignore[attr-defined]
    **{function: partial(_matmul, function) for function in MATMULS},
    **{function: partial(_prod, function) for function in (torch.prod, torch.Tensor.prod)},
    **{
        function: partial(_masked_fill, function)
        for function in (torch.masked_fill, torch.Tensor.masked_fill, torch.Tensor.masked_fill_)
    },
}
