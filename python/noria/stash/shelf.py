"""Translates between tensors and the C stash's parcels of bytes."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from noria import _core, distributed
from noria.devices import Backend
from noria.errors import NoriaError

# Kernels are chosen by how their pointers are aligned, up to this, and other kernels can round
# differently. So a run starts at a multiple of it from the start of its storage.
_ALIGN_BYTES = 256


class Run(NamedTuple):
    """The bytes of a storage that are parked for a tensor."""

    start: int
    stop: int

    def covers(self, other: Run) -> bool:
        return self.start <= other.start and other.stop <= self.stop


class Memory:
    """Where a run's first byte is now. As the owner of a parcel, it keeps that memory alive."""

    __slots__ = ("holds", "offset", "storage", "stream")

    def __init__(self, storage: torch.UntypedStorage, offset: int) -> None:
        self.storage = storage
        self.offset = offset
        self.holds: tuple[object, ...] = ()
        self.stream: int | None = None  # set where it was allocated to be read into


class Layout(NamedTuple):
    """How a tensor lies over its storage."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset_bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        offset_bytes = int(tensor.storage_offset()) * tensor.element_size()
        return cls(tensor.dtype, tensor.shape, tensor.stride(), offset_bytes)

    def needs(self) -> Run:
        """From the first element to the last. The tensor is not empty."""
        last = sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        return Run(self.offset_bytes, self.offset_bytes + (last + 1) * self.dtype.itemsize)

    def run_in(self, storage: torch.UntypedStorage) -> Run:
        """All of the storage, for other views to share, unless this is a small part of it."""
        start, stop = self.needs()
        if 2 * (stop - start) > storage.nbytes():
            return Run(0, storage.nbytes())
        return Run(start - start % _ALIGN_BYTES, stop)

    def over(self, memory: Memory, run: Run) -> torch.Tensor:
        offset = (memory.offset + self.offset_bytes - run.start) // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=memory.storage.device)
        return tensor.set_(memory.storage, offset, self.shape, self.stride)


def version_twin(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version counts `tensor`'s in-place edits."""
    twin = tensor.detach()
    twin.data = twin.new_empty(0)
    return twin


def _flat(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _place(backend: Backend, memory: Memory) -> tuple[int, int, Memory]:
    place = backend.place(_flat(memory.storage))
    memory.holds += (place.owner,)
    return place.buffer, place.offset + memory.offset, memory


def _current_stream(backend: Backend) -> int:
    return backend.stream() if backend.stream else 0


def _allocate(backend: Backend, nbytes: int) -> tuple[int, int, Memory]:
    flat = torch.empty(nbytes, dtype=torch.uint8, device=backend.device)
    memory = Memory(flat.untyped_storage(), 0)
    memory.stream = _current_stream(backend)
    return _place(backend, memory)


class Shelf:
    """One C stash. Graphs hold it, so that it lasts until their backward."""

    def __init__(
        self,
        backend: Backend,
        *,
        ram_bytes: int = _core.AUTO,
        pinned_bytes: int = _core.AUTO,
        spill_dir: str | None = None,
        runtime: _core.Runtime | None = None,
    ) -> None:
        self.backend = backend
        self.core = _core.Stash(
            backend.open(),
            partial(_allocate, backend),
            ram_bytes,
            pinned_bytes,
            distributed.sharers(),
            spill_dir,
            runtime,
        )
        self.clearings = 0
        self.keys = itertools.count(1)
        self._own_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # Also at exit: the workers call into Python, and must stop before it does.
        weakref.finalize(self, self.core.close)

    def require_open(self) -> None:
        if self.core.closed:
            raise NoriaError("the stash is closed; keep it open until backward has run")

    def clear(self) -> None:
        self.clearings += 1
        self.core.clear()

    def can_hold(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is no more than a layout over bytes on this device."""
        return (
            type(tensor) is torch.Tensor
            and tensor.device == self.backend.device
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and tensor.numel() > 0
        )

    def is_foreign(self, storage: torch.UntypedStorage) -> bool:
        """Whether the memory is on loan (a leased weight, a mapped file) and would not be freed."""
        return not storage.resizable() and storage not in self._own_storages

    def memory_to_park(self, storage: torch.UntypedStorage, run: Run) -> Memory:
        """On the CPU the stash may keep this, so a small part is cut loose from the whole."""
        if not self.backend.is_host or run == (0, storage.nbytes()):
            return Memory(storage, run.start)
        return Memory(_flat(storage)[run.start : run.stop].clone().untyped_storage(), 0)

    def park(
        self,
        key: int,
        memory: Memory,
        run: Run,
        *,
        stacked: bool = False,
        following: Sequence[int] | None = None,
    ) -> None:
        place, stream = _place(self.backend, memory), _current_stream(self.backend)
        self.core.park(key, place, run.stop - run.start, stream, stacked, following)

    def take(self, key: int, following: Sequence[int] | None = None) -> Memory:
        stream = _current_stream(self.backend)
        taken: Any = self.core.take(key, stream, True, following)
        if not isinstance(taken, Memory):
            storage = from_dlpack(taken).untyped_storage()
            self._own_storages.add(storage)
            return Memory(storage, 0)
        if taken.stream not in (None, stream) and self.backend.device.type == "cuda":
            _flat(taken.storage).record_stream(torch.cuda.current_stream(self.backend.device))
        return Memory(taken.storage, taken.offset)

    def pass_over(self, key: int) -> None:
        """Forget bytes that turned out to be at hand, and read ahead as `take` would."""
        self.core.take(key, _current_stream(self.backend), False, None)

    def raise_failure(self) -> None:
        """Raise what failed in the background, if no call has yet."""
        if not self.core.closed:
            self.core.drain(0)
