"""Leases on rows: a lookup reads only its rows of a table, and a mixture its routed experts."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from noria import _core, ghost
from noria.dispatch import on_rows
from noria.errors import BudgetError
from noria.ghost import Ghost
from noria.weights import Weight

aten = torch.ops.aten

# A lookup of many rows leases this much at a time, or less if that does not fit.
_PIECE_BYTES = 4 << 20
# These multiply by all of their experts in one operation, so rows would save nothing.
_DENSE_MIXTURES = frozenset({"Llama4TextExperts"})


def row_layout(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> tuple[int, int]:
    """Return the flag for the weight `name` of `module` and the bytes in its rows, or zeros."""
    if tensor.dim() < 2 or tensor.shape[0] < 2:
        return 0, 0
    row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    if isinstance(module, torch.nn.Embedding) and name == "weight" and module.max_norm is None:
        return _core.WEIGHT_TABLE, row_bytes
    if tensor.dim() == 3 and _holds_experts(module):
        return _core.WEIGHT_EXPERTS, row_bytes
    return 0, 0


def _holds_experts(module: torch.nn.Module) -> bool:
    kind = type(module).__name__
    return kind not in _DENSE_MIXTURES and ("Experts" in kind or hasattr(module, "num_experts"))


# ---- Hints ----


@dataclass
class _Layer:
    """The fused weights of one mixture, which are all read at the same rows."""

    weights: list[weakref.ref[Weight]]
    rows: Sequence[int] = ()  # of the last hint
    waiting: set[int] = field(default_factory=set)  # the weights in it that have not been used


_layers: weakref.WeakKeyDictionary[Weight, _Layer] = weakref.WeakKeyDictionary()


def watch_experts(modules: Iterable[torch.nn.Module]) -> list[RemovableHandle]:
    """Find the mixtures among `modules`, whose ghosts are in. Remove the handles at the end."""
    handles = []
    for module in modules:
        if not _holds_experts(module) or not (weights := _experts_of(module)):
            continue
        layer = _Layer([weakref.ref(weight) for weight in weights])
        _layers.update(dict.fromkeys(weights, layer))
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            handles.append(module.register_forward_pre_hook(_hint_loop, with_kwargs=True))
    return handles


def _experts_of(module: torch.nn.Module) -> list[Weight]:
    ghosts = [p for p in module.parameters(recurse=False) if isinstance(p, Ghost)]
    weights = map(ghost.weight_of, ghosts)
    return [w for w in weights if w.id and w.flags & _core.WEIGHT_EXPERTS]


def _hint_loop(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """transformers' eager path takes one expert at a time, so only its arguments show the rest."""
    if torch.compiler.is_compiling() or module.config._experts_implementation not in (
        "eager",
        None,
    ):
        return
    routed = args[1] if len(args) > 1 else kwargs.get("top_k_index")
    weights = _experts_of(module)
    if weights and isinstance(routed, torch.Tensor) and not routed.is_floating_point():
        count = min(weight.nbytes // weight.row_bytes for weight in weights)
        rows = [row for row in routed.unique().tolist() if 0 <= row < count]
        weights[0].context.runtime.prefetch([(w.id, False, [r]) for r in rows for w in weights])


def _hint_layer(weight: Weight, rows: list[int]) -> None:
    """Hint these rows of `weight`, then of the rest of its layer, in forward and backward alike."""
    layer = _layers.get(weight) or _Layer([])
    if weight.id in layer.waiting and layer.rows == rows:
        layer.waiting.discard(weight.id)
        return
    others = [w for ref in layer.weights if (w := ref()) not in (None, weight) and w.id]
    others = [w for w in others if w.nbytes // w.row_bytes > rows[-1]]
    layer.rows, layer.waiting = rows, {w.id for w in others}
    weight.context.runtime.prefetch([(w.id, False, [r]) for w in (weight, *others) for r in rows])


# ---- Operations ----


def _lease(weight: Weight, rows: list[int], use: Callable[[torch.Tensor], Any]) -> Any:
    """Return `use` of a byte matrix of `rows`, which are distinct. It must not keep the matrix."""

    def with_bytes(raw: torch.Tensor, packed: bool) -> Any:
        matrix = raw.view(-1, weight.row_bytes)
        if packed:
            return use(matrix)
        return use(matrix[rows[0] : rows[0] + 1] if len(rows) == 1 else matrix[rows])

    return weight.with_rows(rows, with_bytes)


def _gather(table: torch.Tensor, index: object, wrap: bool = False) -> Any:
    """Return table[index] as a new contiguous tensor. With `wrap`, indices may be negative."""
    source, weight = _by_rows(table)
    if (
        weight is None
        or not isinstance(index, torch.Tensor)
        or index.dtype not in (torch.int64, torch.int32)
        or not (index.device == source.device or (wrap and index.is_cpu))
    ):
        return NotImplemented
    count = source.shape[0]
    wanted = index.reshape(-1).tolist()
    if wanted and not (-count if wrap else 0) <= min(wanted) <= max(wanted) < count:
        raise IndexError(f"index out of range in a weight of {count} rows")
    wanted = [row % count for row in wanted] if wrap else wanted

    out = torch.empty((*index.shape, *source.shape[1:]), dtype=source.dtype, device=source.device)
    if wanted:
        fill = _fill_from_experts if weight.flags & _core.WEIGHT_EXPERTS else _fill_from_table
        fill(out.view(len(wanted), -1).view(torch.uint8), weight, wanted)
    return out.to(table.dtype)


def _by_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, Weight | None]:
    """Return `tensor` before any cast, and its weight if its first index picks that one's rows."""
    if not isinstance(tensor, Ghost):
        return tensor, None
    source = ghost.uncast(tensor)
    weight = ghost.rows_of(source)
    step = source.stride(0) * source.element_size() if source.dim() > 1 else 0
    return source, weight if weight is not None and step == weight.row_bytes else None


def _fill_from_experts(out: torch.Tensor, weight: Weight, wanted: list[int]) -> None:
    places: dict[int, list[int]] = {}
    for place, row in enumerate(wanted):
        places.setdefault(row, []).append(place)
    rows = sorted(places)
    _hint_layer(weight, rows)
    for row in rows:
        first, *rest = places[row]
        _lease(weight, [row], out[first : first + 1].copy_)
        for place in rest:
            out[place].copy_(out[first])


def _fill_from_table(out: torch.Tensor, weight: Weight, wanted: list[int]) -> None:
    rows = sorted(set(wanted))
    distinct = out if rows == wanted else out.new_empty((len(rows), weight.row_bytes))
    start, step = 0, max(1, _PIECE_BYTES // weight.row_bytes)
    while start < len(rows):
        piece = rows[start : start + step]
        try:
            _lease(weight, piece, distinct[start : start + len(piece)].copy_)
            start += len(piece)
        except BudgetError:
            if len(piece) == 1:
                raise
            step = len(piece) // 2
    if distinct is not out:
        place = {row: at for at, row in enumerate(rows)}
        order = torch.tensor([place[row] for row in wanted], device=out.device)
        torch.index_select(distinct, 0, order, out=out)


def _embedding(weight: torch.Tensor, indices: object, *_: Any, **__: Any) -> Any:
    return _gather(weight, indices) if weight.dim() == 2 else NotImplemented


def _functional_embedding(
    input: object,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: Any,
    **__: Any,
) -> Any:
    plain = max_norm is None and -len(weight) <= (padding_idx or 0) < len(weight)
    return _embedding(weight, input) if plain else NotImplemented


def _index(table: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    index = indices[0] if len(indices) == 1 else None
    found = _gather(table, index, wrap=True)
    if index is None or found is NotImplemented or index.is_contiguous():
        return found
    # The result's strides follow those of the index.
    row = math.prod(table.shape[1:])
    strides = [step * row for step in torch.empty_like(index).stride()]
    return found.new_empty_strided(found.shape, (*strides, *table.stride()[1:])).copy_(found)


def _index_select(table: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    return _gather(table, index) if dim == 0 and index.dim() == 1 else NotImplemented


def _grouped_mm(
    tokens: torch.Tensor,
    experts: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Multiply each run of tokens by its expert, with only that expert leased."""
    turned = experts.dim() == 3 and not experts.is_contiguous()
    source, weight = _by_rows(experts.transpose(1, 2) if turned else experts)
    if (
        weight is None
        or isinstance(tokens, Ghost)
        or (tokens.dim(), experts.dim()) != (2, 3)
        or tokens.shape[1] != experts.shape[1]
        or offs is None
        or offs.shape != experts.shape[:1]
        or bias is not None
        or {tokens.dtype, out_dtype or tokens.dtype} != {experts.dtype}
    ):
        return NotImplemented
    ends = offs.tolist()
    runs = {row: slice(*run) for row, run in enumerate(zip([0, *ends], ends, strict=False))}
    runs = {row: run for row, run in runs.items() if run.start < run.stop}
    if ends != sorted(ends) or ends[0] < 0 or ends[-1] > len(tokens):
        return NotImplemented

    # PyTorch pads the result's rows to 16 bytes, and the next kernel may depend on that.
    width, per_16_bytes = experts.shape[2], 16 // tokens.element_size()
    stride = -(-width // per_16_bytes) * per_16_bytes
    out = tokens.new_empty_strided((len(tokens), width), (stride, 1))
    out[ends[-1] :].zero_()
    if runs:
        _hint_layer(weight, list(runs))
    for row, run in runs.items():

        def multiply(raw: torch.Tensor, run: slice = run) -> None:
            expert = raw.view(source.dtype).view(source.shape[1:]).to(experts.dtype)
            expert = expert.t() if turned else expert
            if not tokens.is_cpu:  # some GPUs have a kernel of their own for this
                end = offs.new_full((1,), run.stop - run.start)
                out[run] = functional.grouped_mm(tokens[run], expert[None], offs=end)
            else:  # the very call that the whole operation makes
                torch.mm(tokens[run], expert, out=out[run])

        _lease(weight, [row], multiply)
    return out


on_rows(functional.embedding, _functional_embedding)
on_rows(aten.embedding.default, _embedding)
on_rows(aten.index.Tensor, _index)
on_rows(aten.index_select.default, _index_select)
on_rows(aten._grouped_mm.default, _grouped_mm)
