"""Keeps the real tensors of a scope out of autograd's graph, where they would hold their slots."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from noria import private
from noria.errors import NoriaError
from noria.ghost import cast_place
from noria.weights import Place

_ORIGIN = "_noria_origin"


@dataclass
class Origin:
    """Noted on a storage whose bytes can be had again."""

    place: Place
    shift_bytes: int
    version: int  # of the real tensor, when it was last seen


def note_origin(real: torch.Tensor, place: Place) -> Origin:
    origin = Origin(place, place.shift_bytes(real), private.version(real))
    setattr(real.untyped_storage(), _ORIGIN, origin)
    return origin


def _origin_of(tensor: torch.Tensor) -> Origin | None:
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or tensor.layout != torch.strided or tensor.is_nested or tensor.is_mkldnn:
        return None
    origin: Origin | None = getattr(tensor.untyped_storage(), _ORIGIN, None)
    return origin


def _changed(name: str) -> NoriaError:
    return NoriaError(
        f"{name} was modified in place after the forward pass that saved it; "
        "call backward() before the edit"
    )


def _lease_again(place: Place, origin: Origin, version: int, edits: int) -> torch.Tensor:
    """A real tensor, as compiled and custom backward code needs, which ends its lease by dying."""
    if (origin.version, place.weight.edits) != (version, edits):
        raise _changed(f"the weight {place.weight.name!r}")
    leased, finish = place.resolve()
    if leased is None:
        assert finish is not None
        return finish(None, False)
    context = leased.weight.context
    lease = context.runtime.acquire([(leased.weight.id, False, None)])
    memory = lease.bytes(0)[0]
    real = leased.build(memory if context.backend.dlpack else memory.clone())
    if finish is not None:
        real = finish(real, False)
    del memory
    lease.release(False)
    return real


def _check_unchanged(tensor: torch.Tensor, version: int) -> torch.Tensor:
    """Autograd leaves this check to the hooks, where there are any."""
    if private.version(tensor) != version:
        raise _changed(f"a tensor of the shape {list(tensor.shape)}")
    return tensor


def _rebuild(wrapper: Any, parts: dict[str, Callable[[], Any]], *layout: Any) -> Any:
    return wrapper.__tensor_unflatten__({name: part() for name, part in parts.items()}, *layout)


def _holds_lent(tensor: Any) -> bool:
    if hasattr(tensor, "__tensor_flatten__"):
        return any(_holds_lent(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return isinstance(tensor, torch.Tensor) and _origin_of(tensor) is not None


class _CastNoter(private.TorchDispatchMode):
    """Notes autocast's copies of real tensors, so that those can be made again too."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and (origin := _origin_of(args[0])):
            source = origin.place.like(args[0], origin.shift_bytes)
            if result.is_floating_point() and result.device == source.device and result.numel():
                place = cast_place(source, result.dtype)
                if place.stride == result.stride():
                    note_origin(result, place)
        return result


class Saving:
    """The hooks of one scope, on one thread. Other tensors go to the hooks outside it."""

    def __init__(self, *, notes_casts: bool) -> None:
        self._outer = private.outer_saved_hooks()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self, self._unpack)
        self._noter: Any = _CastNoter() if notes_casts else None  # type: ignore[no-untyped-call]

    def begin(self) -> None:
        self._hooks.__enter__()
        if self._noter is not None:
            self._noter.__enter__()

    def end(self) -> None:
        """Safe to repeat, and to call after an interrupted `begin`."""
        innermost = private.innermost_mode() is self._noter
        if innermost and self._noter is not None:
            self._noter.__exit__(None, None, None)
        hooks = private.outer_saved_hooks()
        if hooks is not None and hooks[0] is self:
            self._hooks.__exit__()
            del self._hooks  # it refers back to this object

    @private.untraced
    def __call__(self, tensor: Any) -> Callable[[], Any]:
        origin = _origin_of(tensor)
        # An edit of a cast copy exists nowhere else.
        edited = origin and origin.place.weight.source and private.version(tensor) != origin.version
        if origin is not None and not edited:
            place = origin.place.like(tensor, origin.shift_bytes)
            return partial(_lease_again, place, origin, private.version(tensor), place.weight.edits)
        if origin is None and _holds_lent(tensor):
            names, details = tensor.__tensor_flatten__()
            parts = {name: self(getattr(tensor, name)) for name in names}
            return partial(_rebuild, type(tensor), parts, details, tensor.shape, tensor.stride())
        if self._outer is not None:
            pack, unpack = self._outer
            return partial(unpack, pack(tensor))
        # Saving an output itself would tie it to its own node for ever.
        return partial(_check_unchanged, tensor.detach(), private.version(tensor))

    @staticmethod
    @private.untraced
    def _unpack(packed: Callable[[], Any]) -> Any:
        return packed()
