"""Tensors that record what is done to them, so that loading a model reads none of it.

transformers renames, casts, fuses and ties these as it would real tensors. Afterwards each one
knows its own home: byte ranges, if it was only cast, joined or sliced, or else how to compute it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from noria import private
from noria.checkpoint import StoredTensor
from noria.homes import Computed, FileRange, Home
from noria.loading.spans import Spans, join, narrow

aten = torch.ops.aten

_COPIES = {aten.alias, aten.detach, aten.clone, aten._to_copy}
_RESHAPES = {aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze}
_SPLITS = {aten.split, aten.split_with_sizes, aten.chunk, aten.unbind}
_OWN_ATTRIBUTES = ("recipe", "base", "from_base", private.PARAMETER_MARK)
_FIRST_COMPARISON, _LARGEST_COMPARISON = 1 << 12, 1 << 20  # elements


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to get a tensor's values. `make` always works; the others spare it where they can."""

    make: Callable[[], torch.Tensor]
    spans: Spans | None = None  # the values, but for at most one cast
    stored: StoredTensor | None = None  # the same with the layout, for a strided tensor


@dataclass(slots=True)
class _Base:
    """What a tensor and its views share. An edit in place makes it real, for all of them."""

    make: Callable[[], torch.Tensor]
    edited: torch.Tensor | None = None


class Deferred(torch.Tensor):
    """A CPU tensor whose values have not been read."""

    recipe: Recipe  # for the values before any edit
    base: _Base
    from_base: Callable[[torch.Tensor], torch.Tensor]

    @staticmethod
    def __new__(cls: type[Deferred], like: torch.Tensor | StoredTensor, recipe: Recipe) -> Deferred:
        strides = like.strides if isinstance(like, StoredTensor) else like.stride()
        self = private.make_wrapper(cls, like.shape, strides, 0, dtype=like.dtype, device="cpu")
        self.recipe, self.base, self.from_base = recipe, _Base(recipe.make), lambda base: base
        return self

    @classmethod
    def of(cls, stored: StoredTensor) -> Deferred:
        """Return the tensor as the checkpoint has it."""
        if not stored.is_contiguous:
            return cls(stored, Recipe(stored.read, stored=stored))
        whole = FileRange(stored.path, stored.offset, stored.nbytes)
        return cls(stored, Recipe(stored.read, Spans([whole], stored.dtype)))

    def meta(self) -> torch.Tensor:
        """Return a meta tensor with this layout."""
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def now(self) -> torch.Tensor:
        """Return the present values. Those of an edited tensor are shared, not copied."""
        edited = self.base.edited
        return self.recipe.make() if edited is None else self.from_base(edited)

    def home(self) -> Home:
        """Return where the values are."""
        if self.base.edited is not None:
            return Computed(self.now)
        if self.recipe.stored is not None and self.recipe.stored.strides == self.stride():
            return self.recipe.stored.mapped()
        if self.recipe.spans is not None and self.is_contiguous():
            return self.recipe.spans.home()
        return Computed(self.recipe.make)

    def __getitem__(self, index: Any) -> Any:
        # Each tensor of a checkpoint is indexed so, and there can be 100,000 of them.
        return self if index is ... else super().__getitem__(index)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        written = [tensor for tensor in _written(op, args, kwargs) if isinstance(tensor, Deferred)]
        for tensor in written:
            if tensor.base.edited is None:
                tensor.base.edited = tensor.base.make()
        results = None if private.schema(op).is_mutable else _defer(op, args, kwargs)
        if results is not None:
            return results
        args, kwargs = _map((args, kwargs), lambda x: x.now() if isinstance(x, Deferred) else x)
        results = op(*args, **kwargs)
        return written[0] if written and isinstance(results, torch.Tensor) else results


def _defer(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the results without reading all the values, or None if the operation must run now."""
    kind, source = op.overloadpacket, args[0]
    if kind is aten.detach or kind is aten.alias:
        return _view(Deferred(source, source.recipe), source, lambda tensor: tensor)
    inputs: list[Any] = []
    _map((args, kwargs), inputs.append)
    if any(isinstance(x, Deferred) and x.base.edited is not None for x in inputs):
        return None
    if kind is aten.equal and all(_spans(tensor) for tensor in args):
        return _equal(*args)
    outline = _outline(op, args, kwargs)
    if outline is None:
        return None
    plan = _map((args, kwargs), lambda x: x.recipe if isinstance(x, Deferred) else x)

    def run() -> Any:
        real_args, real_kwargs = _map(plan, lambda x: x.make() if isinstance(x, Recipe) else x)
        with torch.no_grad():
            return op(*real_args, **real_kwargs)

    def result(like: torch.Tensor, recipe: Recipe, pick: Callable[[Any], torch.Tensor]) -> Deferred:
        made = Deferred(like, recipe)
        if not op.is_view:
            return made
        return _view(made, source, lambda tensor: pick(op(tensor, *args[1:], **kwargs)))

    def one_of(like: torch.Tensor, spans: Spans | None, index: int) -> Deferred:
        return result(like, Recipe(lambda: run()[index], spans), itemgetter(index))

    if isinstance(outline, torch.Tensor):
        return result(outline, _recipe(op, args, kwargs, outline, run), lambda only: only)
    pieces = _split_spans(kind, args, outline)
    return type(outline)(map(one_of, outline, pieces, range(len(outline))))


def _view(made: Deferred, source: Deferred, take: Callable[[Any], torch.Tensor]) -> Deferred:
    from_base = source.from_base
    made.base, made.from_base = source.base, lambda base: take(from_base(base))
    return made


def settle(model: torch.nn.Module) -> dict[torch.Tensor, Home]:
    """Replace the model's Deferreds with meta tensors, ties kept, and return their homes."""
    homes: dict[torch.Tensor, Home] = {}
    replaced: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        held = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        for name, tensor in held:
            if not isinstance(tensor, Deferred):
                continue
            if tensor not in replaced:
                meta = tensor.meta()
                if isinstance(tensor, torch.nn.Parameter):
                    meta = torch.nn.Parameter(meta, tensor.requires_grad)
                marks = {k: v for k, v in vars(tensor).items() if k not in _OWN_ATTRIBUTES}
                vars(meta).update(marks)
                replaced[tensor] = meta
                homes[meta] = tensor.home()
            setattr(module, name, replaced[tensor])
    return homes


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map(item, change) for item in value)
    if isinstance(value, dict):
        return {key: _map(item, change) for key, item in value.items()}
    return change(value)


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    for index, argument in enumerate(private.schema(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list) else [value]


def _outline(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the results as meta tensors, or None for an operation that must run now."""

    def to_meta(value: Any) -> Any:
        if isinstance(value, Deferred):
            return value.meta()
        if isinstance(value, torch.Tensor):
            return value.to("meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    try:
        results = op(*_map(args, to_meta), **_map(kwargs, to_meta))
    except RuntimeError:  # the result's shape depends on the values
        return None
    items = results if isinstance(results, list | tuple) else [results]
    return results if all(isinstance(item, torch.Tensor) for item in items) else None


def _spans(tensor: object) -> Spans | None:
    return tensor.recipe.spans if isinstance(tensor, Deferred) and tensor.numel() else None


def _recipe(
    op: Any, args: Any, kwargs: dict[str, Any], like: torch.Tensor, run: Callable[[], Any]
) -> Recipe:
    kind, source = op.overloadpacket, args[0]
    if kind in (aten.cat, aten.stack):
        parts = [spans for t in source if (spans := _spans(t)) and t.dtype == like.dtype]
        dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % like.dim()
        whole = len(parts) == len(source)
        return Recipe(run, join(parts, math.prod(like.shape[:dim])) if whole else None)
    if not isinstance(source, Deferred):
        return Recipe(run)
    spans, stored = source.recipe.spans, source.recipe.stored
    if kind in _COPIES:
        origin = spans or stored
        # Two casts can round differently from one.
        direct = origin is not None and source.dtype in (origin.dtype, like.dtype)
        return Recipe(run, spans, stored) if direct else Recipe(run)
    if kind in _RESHAPES and like.dtype == source.dtype:
        return Recipe(run, spans)
    if spans and kind in (aten.slice, aten.select) and like.numel():
        dim = (args[1] if len(args) > 1 else 0) % source.dim()
        indices = range(source.shape[dim])
        taken = (
            [indices[args[2]]]
            if kind is aten.select
            else indices[slice(*(*args[2:], None, None, None)[:3])]
        )
        if taken[-1] - taken[0] == len(taken) - 1:
            return Recipe(run, narrow(spans, source.shape, dim, taken[0], len(taken)))
    return Recipe(run)


def _split_spans(kind: Any, args: Any, results: Any) -> list[Spans | None]:
    source = args[0]
    spans = _spans(source)
    if kind not in _SPLITS or spans is None:
        return [None] * len(results)
    position = 1 if kind is aten.unbind else 2
    dim = (args[position] if len(args) > position else 0) % source.dim()
    pieces, start = [], 0
    for result in results:
        length = 1 if kind is aten.unbind else result.shape[dim]
        pieces.append(narrow(spans, source.shape, dim, start, length))
        start += length
    return pieces


def _equal(a: Deferred, b: Deferred) -> bool:
    """Compare piece by piece: a head that is not tied after all differs in its first piece."""
    left, right = a.recipe.spans, b.recipe.spans
    assert left is not None
    assert right is not None
    if a.shape != b.shape:
        return False
    if a.dtype == b.dtype and left.home() == right.home():
        return True
    start, step = 0, _FIRST_COMPARISON
    while start < a.numel():
        stop = min(start + step, a.numel())
        if not torch.equal(left.read(start, stop).to(a.dtype), right.read(start, stop).to(b.dtype)):
            return False
        start, step = stop, _LARGEST_COMPARISON
    return True
