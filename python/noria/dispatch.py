"""Sends each of PyTorch's operators that meets ghosts to its handler; most just lease them.

The general path, `__torch_dispatch__`, lies below autograd, which therefore saves ghosts. The fast
path, in ext/function.c, runs the functions of `_DIRECT` on real tensors when nothing needs a
gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from noria import _core, private
from noria.errors import NoriaError
from noria.ghost import Ghost, ghost_at
from noria.private import Operator
from noria.rules import MATMULS, REPLACED, SPECIAL, Handler, custom, ghosts_in
from noria.views import Args, Kwargs, relayout, view, without_values
from noria.weights import Place

_LINALG = ("cond", "eigvals", "eigvalsh", "matrix_norm", "norm", "pinv", "polar", "svdvals")
# These never write to an argument, keep one, or return a view of one.
_DIRECT = frozenset(
    [
        *(getattr(functional, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
        *(getattr(functional, f"{kind}_norm") for kind in ("layer", "rms", "group")),
        functional.linear,
        functional.embedding,
        torch.embedding,
        # For a subclass, or below autocast, these would choose other algorithms.
        functional.bilinear,
        *MATMULS,
        torch.norm,
        torch.Tensor.norm,
        torch.nuclear_norm,
        *(getattr(torch.linalg, name) for name in _LINALG if hasattr(torch.linalg, name)),
        *(
            getattr(owner, name)
            for owner in (torch, torch.Tensor)
            for name in ("addmm", "baddbmm", "bmm", "mm", "add", "mul")
        ),
    ]
)

# These look only at shapes and types.
_NO_VALUES = frozenset(
    [
        *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")),
        *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
        "_has_same_storage_numel",
        "_new_zeros_with_same_feature_meta",
        "is_same_size",
        "is_set_to",
    ]
)
# These return views although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"])

_handlers: dict[Operator, Handler] = {}
_row_handlers: dict[Any, Callable[..., Any]] = {}


def on_rows(function: Callable[..., Any], handler: Callable[..., Any]) -> None:
    """Offer `handler` the calls of an operator or a fast-path function on weights with rows.

    It gets the call's own arguments, and returns NotImplemented to have all of the weight leased.
    """
    _row_handlers[function] = handler
    _handlers.clear()


def install() -> None:
    """Connect ghosts to both paths."""
    Ghost.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
    private.use_foreach_for(Ghost)
    _core.configure(
        ghost_type=Ghost,
        tensor_type=torch.Tensor,
        parameter_type=nn.Parameter,
        from_dlpack=private.from_dlpack,
        storage_of=private.storage_of,
        storage_users=private.storage_users,
        mode_count=private.mode_count,
        grad_enabled=torch.is_grad_enabled,
        autocast_enabled=private.autocast_enabled,
        no_subclasses=private.no_subclasses,
        direct_functions=_DIRECT,
        replaced_functions=REPLACED,
        row_handlers=_row_handlers,
        defer=_defer,
        restore_aliases=_restore_aliases,
    )
    for callback in (Place.build, Place.resolve, Place._cast, _restore_aliases):
        private.untraced(callback)


@private.untraced
def _dispatch(
    cls: type, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    handler = _handlers.get(operator)
    if handler is None:
        handler = _handlers[operator] = _choose(operator)
    return handler(args, kwargs or {})


def _defer(function: Any, types: Sequence[Any], args: Args, kwargs: Kwargs | None) -> Any:
    """Let another subclass among the arguments go first, and not see that ghosts are there."""
    others = tuple(cls for cls in types if cls is not Ghost)
    for cls in others:
        result = cls.__torch_function__(function, others, args, kwargs or {})
        if result is not NotImplemented:
            return result
    return NotImplemented


def _choose(operator: Operator) -> Handler:
    namespace, _, name = private.schema(operator).name.partition("::")
    if namespace == "aten":
        handler = _choose_aten(operator, name)
    else:
        handler = partial(custom, operator, _leasing(operator))
    if operator in _row_handlers:
        handler = partial(_rows_first, _row_handlers[operator], handler)
    if private.composite(operator, "meta") or private.composite(operator, "cpu"):
        handler = partial(_decomposed, operator, handler)
    return handler


def _choose_aten(operator: Operator, name: str) -> Handler:
    kernel = private.kernel(operator)
    if name in SPECIAL:
        return partial(SPECIAL[name], _leasing(operator))
    if name in _NO_VALUES:
        return partial(without_values, kernel)
    if torch.Tag.inplace_view in operator.tags:
        return partial(relayout, kernel, name)
    if operator.is_view or name in _UNDECLARED_VIEWS:
        return partial(view, kernel, name in ("detach", "alias"))
    if name.startswith(("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")):
        return partial(_one_by_one, operator, _leasing(operator))
    return _leasing(operator)


def _rows_first(on_rows: Callable[..., Any], whole: Handler, args: Args, kwargs: Kwargs) -> Any:
    if any(ghost._noria_place.weight.row_bytes for ghost in ghosts_in(args)):
        result = on_rows(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return whole(args, kwargs)


def _decomposed(operator: Operator, otherwise: Handler, args: Args, kwargs: Kwargs) -> Any:
    """Inference mode passes on whole what autograd's layer would have broken into operators.

    Schemas do not tell the truth about those: `reshape` may copy, and `dropout` may not.
    """
    ghosts = ghosts_in([*args, *kwargs.values()])
    device_type = ghosts[0].device.type if ghosts else "cpu"
    composite = private.composite(operator, device_type)
    if composite is None:
        return otherwise(args, kwargs)
    if private.tracks_views(operator):
        return composite(*args, **kwargs)
    with private.dispatch_afresh():
        if private.autocast_enabled() and private.is_autocast(operator, device_type):
            with private.no_autocast():
                return composite(*args, **kwargs)
        return composite(*args, **kwargs)


# ---- Operators that lease ----


def _leasing(operator: Operator) -> Handler:
    # Kernels such as lstsq's make conjugate views inside, and are silently wrong without this.
    call = partial(private.with_lazy_signs, _core.call, private.kernel(operator))
    schema = private.schema(operator)
    names = [argument.name for argument in schema.arguments]
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    switch = None
    if not written and schema.name.endswith("_") and not schema.name.endswith("__"):
        written = names[:1]  # the collectives of torch.distributed do not declare it
    elif not written and "backward" not in schema.name and "no_" not in schema.name:
        written = [name for name in names if name in ("running_mean", "running_var")]
        switch = next((name for name in names if name in ("training", "use_input_stats")), None)
    if not written:
        return lambda args, kwargs: call(args, kwargs, [])

    def write(args: Args, kwargs: Kwargs) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        targets = ghosts_in([given.get(name) for name in written])
        if switch is not None and not given[switch]:
            targets = []
        for target in targets:
            _refuse_overlap(target._noria_place, ghosts_in(list(given.values())))
            target._noria_place.weight.before_write()
        return call(args, kwargs, targets)

    return write


def _refuse_overlap(target: Place, operands: Sequence[Ghost]) -> None:
    """PyTorch's own check cannot see this, as each real tensor has a storage of its own."""
    for place in (ghost._noria_place for ghost in operands):
        if place is target or place.weight is not target.weight:
            continue
        (start, stop), (other_start, other_stop) = target.byte_span(), place.byte_span()
        same = (start, stop, target.stride) == (other_start, other_stop, place.stride)
        overlap = max(start, other_start) < min(stop, other_stop)
        if overlap and not same and target.is_dense() and place.is_dense():
            raise NoriaError(
                "an input overlaps the part of the weight that is written; .clone() it first"
            )


def _restore_aliases(result: Any, ghost: Ghost, real: torch.Tensor) -> Any:
    """Replace the outputs that share memory with `real`, which stood in for `ghost`."""
    place = ghost._noria_place
    if real.shape != place.shape:
        raise NoriaError(
            f"an offloaded weight of the shape {list(place.shape)} cannot be resized as an output; "
            "assign the result to its .data"
        )
    if result is real:
        return ghost
    if type(result) in (list, tuple):
        return type(result)(_restore_aliases(each, ghost, real) for each in result)
    if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_nested:
        return result
    if private.storage_of(result) != private.storage_of(real):
        return result
    return ghost_at(place.like(result, place.shift_bytes(real)))


def _one_by_one(operator: Operator, leased: Handler, args: Args, kwargs: Kwargs) -> Any:
    """Optimizers pass all the weights to one call, which no budget has room for."""
    count = len(next(value for value in args if type(value) is list))
    names = [argument.name for argument in private.schema(operator).arguments]

    def part(name: str, value: Any, index: int) -> Any:
        is_list = type(value) is list or name == "scalars"
        if is_list and len(value) not in (0, count):
            raise RuntimeError(f"{operator} got lists of {count} and of {len(value)} items")
        return value[index : index + 1] if is_list else value

    results = [
        leased(
            tuple(part(name, value, index) for name, value in zip(names, args, strict=False)),
            {name: part(name, value, index) for name, value in kwargs.items()},
        )
        for index in range(count)
    ]
    if results[0] is None:
        return None
    if type(results[0]) is tuple:
        return tuple([t for each in column for t in each] for column in zip(*results, strict=True))
    return [tensor for each in results for tensor in each]
