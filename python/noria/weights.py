"""What stands behind a ghost: a Weight is its storage, and a Place its layout in that storage."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from noria import _core, private

if TYPE_CHECKING:
    from noria.context import Context

#: As PyTorch's own allocations on the CPU. MKL does not promise the same bits at other alignments.
ALIGN_BYTES = 64
BY_ROWS = _core.WEIGHT_TABLE | _core.WEIGHT_EXPERTS

#: Makes an operation's argument from the leased tensor, if there is one, and `requires_grad`.
Finish = Callable[[Any, bool], torch.Tensor]

#: Guards a weight's change from one state to another.
_states = threading.RLock()


def _forget_lock() -> None:
    global _states
    _states = threading.RLock()


os.register_at_fork(after_in_child=_forget_lock)


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements lie from a layout's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a plain tensor's first element to its last, as 1-d uint8."""
    size = tensor.element_size()
    with private.no_inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
            tensor.untyped_storage(),
            int(tensor.storage_offset()) * size,
            (extent(tensor.shape, tensor.stride()) * size,),
            (1,),
        )


class Weight(_core.Weight):
    """Bytes that are in one of three states.

    - Served: the runtime knows them by `id`.
    - A cast: they are made from `source` for each use, until either side is written.
    - Held: they are the plain tensor `held`, which was assigned to `.data`, or is what an edit of
      a cast or closing the runtime left. A parameter's are `returning`: the runtime takes them as
      soon as nobody else could see the difference.
    """

    def __init__(self, context: Context, name: str, nbytes: int) -> None:
        self.context = context
        self.runtime = context.runtime
        self.name = name
        self.nbytes = nbytes
        self.flags = self.component = self.block = 0
        self.source: Place | None = None
        self.cast_dtype = torch.uint8
        self.held: torch.Tensor | None = None
        self.returning = False
        self.edits = 0
        self._casts: weakref.WeakSet[Weight] | None = None
        self._snapshot: weakref.ref[torch.Tensor] | None = None
        self._kept_snapshot: torch.Tensor | None = None

    def successor(self, nbytes: int, *, same_rows: bool) -> Weight:
        """A weight, as yet in no state, that may come to take this one's place in the model."""
        weight = Weight(self.context, self.name, nbytes)
        weight.component, weight.block = self.component, self.block
        if same_rows and self.row_bytes:
            weight.flags = self.flags & BY_ROWS
            weight.row_bytes = self.row_bytes * nbytes // self.nbytes
        return weight

    def info(self) -> dict[str, Any]:
        return self.context.runtime.weight_info(self.id)

    def adopt(self) -> None:
        """End the borrow of the memory that this weight was added from."""
        self.context.runtime.weight_adopt(self.id)
        self.borrowed = None

    def casts(self) -> list[Weight]:
        return [cast for cast in self._casts or () if cast.source is not None]

    def become_cast(self, source: Place, dtype: torch.dtype) -> None:
        self.source, self.cast_dtype = source, dtype
        if source.weight._casts is None:
            source.weight._casts = weakref.WeakSet()
        source.weight._casts.add(self)

    def become_held(self, memory: torch.Tensor) -> None:
        self.held = memory
        self.id = 0
        self.source = self.borrowed = None
        self.context.track(self)

    def before_write(self) -> None:
        """Part from all that shares these bytes only because nobody has changed them yet."""
        with _states:
            for cast in self.casts():
                cast._stop_casting()
            self._stop_casting()
            self.edits += 1
            self.forget_snapshot()

    def forget_snapshot(self) -> None:
        self._snapshot = self._kept_snapshot = None

    def _stop_casting(self) -> None:
        if self.source is not None:
            self.become_held(self.read().to(self.context.device))
            self.hand_over()

    def hand_over(self) -> None:
        """Give held bytes to the runtime, if they are to return and nothing else refers to them."""
        with _states:
            if self.held is None or not self.returning or self.context.closed or not self.nbytes:
                return
            # Memory that cannot be resized is NumPy's or a file's. The users that we are: `held`,
            # and the storage's Python object.
            storage = self.held.untyped_storage()
            if not storage.resizable() or private.storage_users(private.storage_of(self.held)) > 2:
                return
            self.id = self._register(self.held.cpu(), spill=bool(self.flags & BY_ROWS))
            self.held = None

    def _register(self, memory: torch.Tensor, *, spill: bool) -> int:
        runtime = self.context.runtime
        number = runtime.weight_add(
            self.name,
            memory=memory.data_ptr(),
            memory_bytes=self.nbytes,
            align_bytes=ALIGN_BYTES,
            flags=self.flags & BY_ROWS | (_core.WEIGHT_SPILL if spill else 0),
            row_bytes=self.row_bytes,
            component=self.component,
            block=self.block,
        )
        try:
            if not spill:
                runtime.weight_adopt(number)
        except BaseException:
            runtime.weight_remove(number)
            raise
        return number

    def take_out(self) -> None:
        """Hold the bytes outside the runtime, until `hand_over`."""
        with _states:
            number = self.id
            self.become_held(self.read().to(self.context.device))
            self.returning = True
            self.context.runtime.weight_remove(number)

    def read(self) -> torch.Tensor:
        """A copy of the bytes on the heap. It takes no room in the budget."""
        with private.no_inference_mode(False), private.no_transforms():
            if self.held is not None:
                return self.held.to("cpu", copy=True)
            if self.source is not None:
                return bytes_of(self.source.read().to(self.cast_dtype))
        return self.read_served(0, self.nbytes)

    def read_served(self, start: int, stop: int) -> torch.Tensor:
        with private.no_inference_mode(False), private.no_transforms():
            memory = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        self.context.runtime.weight_read(self.id, start, stop - start, memory.data_ptr())
        return memory

    def map(self) -> torch.Tensor:
        """A copy of the bytes that takes no heap: a private mapping of a file."""
        runtime = self.context.runtime
        if self.held is not None or self.context.closed:
            return self.read()
        number = self.id or self._register(self.read(), spill=True)
        try:
            with private.no_inference_mode(False):
                return private.from_dlpack(runtime.weight_map(number))
        finally:
            if number != self.id:
                runtime.weight_remove(number)

    def snapshot(self, *, keep: bool) -> torch.Tensor:
        """The bytes in host memory, for reading, at one address until the next edit.

        With `keep`, the weight keeps them for that long. Otherwise the caller must.
        """
        with _states:
            if self.held is not None and self.held.is_cpu:
                memory = self.held.detach()
                if keep:  # it also stops `hand_over` from freeing them
                    self._kept_snapshot = memory
                return memory
            found = self._snapshot() if self._snapshot else None
            memory = self.map() if found is None else found
            self._snapshot = weakref.ref(memory)
            if keep:
                self._kept_snapshot = memory
            return memory


class Place(_core.Place):
    """A strided layout over a weight. It never changes, so ghosts may share it."""

    __slots__ = (
        "conj",
        "device",
        "dtype",
        "first_row",
        "neg",
        "offset",
        "saved",
        "shape",
        "stride",
    )

    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        shape: torch.Size,
        stride: tuple[int, ...],
        offset: int,
    ) -> None:
        self.device = weight.context.device
        self.dtype, self.shape, self.stride, self.offset = dtype, shape, stride, offset
        self.conj = self.neg = False
        #: Set for the tensors of a state_dict, to hold the snapshot that they were last asked for.
        self.saved: list[torch.Tensor] | None = None
        rows = self._rows_touched(weight) if weight.flags & BY_ROWS else None
        self.first_row = rows[0] if rows else 0
        super().__init__(weight, rows)

    def _rows_touched(self, weight: Weight) -> range | None:
        start, stop = self.byte_span()
        rows = range(start // weight.row_bytes, -(-stop // weight.row_bytes))
        return rows if rows and 2 * len(rows) * weight.row_bytes <= weight.nbytes else None

    def byte_span(self) -> tuple[int, int]:
        size = self.dtype.itemsize
        return self.offset * size, (self.offset + extent(self.shape, self.stride)) * size

    def is_dense(self) -> bool:
        """Whether the elements neither overlap nor leave gaps, in whatever order."""
        expected = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and step != expected:
                return False
            expected *= size
        return True

    def is_whole(self) -> bool:
        """Whether this is all of the weight, in row-major order."""
        steps = [step for step, size in zip(self.stride, self.shape, strict=True) if size > 1]
        return (
            math.prod(self.shape) * self.dtype.itemsize == self.weight.nbytes
            and self.is_dense()
            and steps == sorted(steps, reverse=True)
            and not (self.conj or self.neg)
        )

    def like(self, tensor: torch.Tensor, shift_bytes: int = 0) -> Place:
        """A tensor's layout over this weight, whose byte 0 is at `shift_bytes` in its storage."""
        dtype = tensor.dtype
        offset = int(tensor.storage_offset()) - shift_bytes // dtype.itemsize
        place = Place(self.weight, dtype, tensor.size(), tensor.stride(), offset)
        place.conj, place.neg, place.saved = tensor.is_conj(), tensor.is_neg(), self.saved
        return place

    def shift_bytes(self, real: torch.Tensor) -> int:
        """For `like`, where `real` was built from this place."""
        return (int(real.storage_offset()) - self.offset) * self.dtype.itemsize

    def build(
        self, memory: torch.Tensor, packed: bool = False, requires_grad: bool = False
    ) -> torch.Tensor:
        """The real tensor over the weight's bytes or, if `packed`, over just its rows."""
        start = self.offset * self.dtype.itemsize
        if packed:
            start -= self.first_row * self.weight.row_bytes
        return self._lay_out(memory, start + int(memory.storage_offset()), requires_grad)

    def _lay_out(self, memory: torch.Tensor, start_bytes: int, requires_grad: bool) -> torch.Tensor:
        # The result must be a leaf and no view, and usable outside inference mode, as a parameter
        # is: matmul, for one, picks its kernel by whether the weight requires a gradient.
        with private.no_inference_mode(False), private.no_transforms(), private.no_dispatch():
            real = torch.empty(0, dtype=self.dtype, device=memory.device).set_(
                memory.untyped_storage(),
                start_bytes // self.dtype.itemsize,
                self.shape,
                self.stride,
            )
            if self.conj or self.neg:
                private.set_conj(real, self.conj)
                private.set_neg(real, self.neg)
            real.requires_grad = requires_grad
            return real

    def read(self) -> torch.Tensor:
        """A copy on the CPU, which takes no room in the budget."""
        if self.weight.id:
            return self._lay_out(self.weight.read_served(*self.byte_span()), 0, False)
        return self.build(self.weight.read())

    def resolve(self) -> tuple[Place | None, Finish | None]:
        """What to lease, if anything, and what makes this place's tensor of it, if anything."""
        weight: Weight = self.weight
        if weight.id:
            return self, None
        with _states:
            weight.hand_over()
            if weight.id:
                return self, None
            if weight.held is not None:
                weight.held = weight.held.to(self.device)
                memory = weight.held.detach()  # a user of the storage, for `hand_over` to see
                return None, lambda _, requires_grad: self.build(memory, False, requires_grad)
            assert weight.source is not None
            source, dtype = weight.source, weight.cast_dtype
        start_bytes = self.offset * self.dtype.itemsize
        count = extent(self.shape, self.stride)
        if self.dtype == dtype and source.is_dense():
            # Elements correspond one to one, so a view needs only its own part cast.
            start_bytes = 0
            if count * dtype.itemsize != weight.nbytes:
                offset = source.offset + self.offset
                source = Place(source.weight, source.dtype, torch.Size([count]), (1,), offset)
        leased, finish = source.resolve()
        return leased, partial(self._cast, finish, dtype, start_bytes)

    def _cast(
        self,
        finish: Finish | None,
        dtype: torch.dtype,
        start_bytes: int,
        leased: torch.Tensor,
        requires_grad: bool,
    ) -> torch.Tensor:
        with private.no_transforms():
            values = (finish(leased, False) if finish else leased).to(dtype)
        start_bytes += int(values.storage_offset()) * dtype.itemsize
        return self._lay_out(values, start_bytes, requires_grad)
