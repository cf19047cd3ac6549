"""Operators that need only a ghost's layout, and none of its bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from noria import private
from noria.errors import NoriaError
from noria.ghost import Ghost
from noria.weights import Place

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def without_values(kernel: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    with private.no_dispatch():
        return kernel(*args, **kwargs)


def view(kernel: Callable[..., Any], same_layout: bool, args: Args, kwargs: Kwargs) -> Any:
    with private.no_dispatch():
        result = kernel(*args, **kwargs)
        if type(args[0]) is not Ghost:
            return result
        place = args[0]._noria_place
        if type(result) is list:
            return [_as_ghost(each, place.like(each)) for each in result]
        if result.is_nested:
            raise NoriaError("an offloaded weight cannot be viewed as nested; .clone() it first")
        return _as_ghost(result, place if same_layout else place.like(result))


def _as_ghost(hollow: torch.Tensor, place: Place) -> Ghost:
    ghost = private.as_class(Ghost, hollow)
    ghost._noria_place = place
    return ghost


def relayout(kernel: Callable[..., Any], name: str, args: Args, kwargs: Kwargs) -> Any:
    """Operators such as `t_`, which change their argument's layout and not its bytes."""
    target = args[0]
    if type(target) is not Ghost:
        return without_values(kernel, args, kwargs)
    place = target._noria_place
    if name.startswith("resize_"):
        count = args[1].numel() if name == "resize_as_" else torch.Size(args[1]).numel()
        if (place.offset + count) * place.dtype.itemsize > place.weight.nbytes:
            raise NoriaError("an offloaded weight cannot grow; assign a larger tensor to its .data")
    with private.no_dispatch(), private.no_subclasses():
        kernel(*args, **kwargs)
        target._noria_place = place.like(target)
    return target
