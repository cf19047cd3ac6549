"""Parks what autograd saves, and gives it back in backward."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from noria import private
from noria.errors import NoriaError
from noria.stash.shelf import Layout, Memory, Run, Shelf, version_twin

# Below this, the book-keeping and the disk's latency cost more than the memory is worth.
LARGE_BYTES = 64 * 1024


class _Saved(Protocol):
    def unpack(self) -> torch.Tensor: ...


def parking_hooks(shelf: Shelf) -> torch.autograd.graph.saved_tensors_hooks:
    """Hooks that park activations, and leave the rest to the hooks that are active now."""
    return torch.autograd.graph.saved_tensors_hooks(_Packer(shelf).pack, _unpack)


def _unpack(saved: _Saved) -> torch.Tensor:
    return saved.unpack()


def _require_unedited(twin: torch.Tensor, version: int, shape: torch.Size) -> None:
    """Autograd skips its own check for whatever a hook has packed."""
    if private.version(twin) != version:
        raise NoriaError(
            f"a {twin.dtype} tensor of shape {list(shape)} that backward needs has been modified "
            "by an inplace operation since it was saved; clone it before the edit"
        )


class _Kept:
    """A tensor that stays where it is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # An output would hold the node that holds it.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = private.version(tensor)

    def unpack(self) -> torch.Tensor:
        _require_unedited(self._tensor, self._version, self._tensor.shape)
        return self._tensor


class _PassedOn(NamedTuple):
    """A tensor that the outer hooks have packed."""

    outer_unpack: Callable[[Any], torch.Tensor]
    packed: object

    def unpack(self) -> torch.Tensor:
        return self.outer_unpack(self.packed)


class _Bytes:
    """A parked run of one storage, shared by every saved tensor that lies in it."""

    def __init__(self, shelf: Shelf, tensor: torch.Tensor, run: Run) -> None:
        self._shelf = shelf
        self._key = next(shelf.keys)
        self._lock = threading.Lock()
        self._back: Memory | None = None
        self._uses = 0
        self._version = private.version(tensor)
        self._base = weakref.ref(_base_of(tensor))
        self.run = run
        self.users = 0
        storage = tensor.untyped_storage()
        self._park(Memory(storage, run.start), shelf.memory_to_park(storage, run))

    def __del__(self) -> None:
        self._shelf.core.drop(self._key)

    def serves(self, tensor: torch.Tensor, needs: Run) -> bool:
        """Whether these are still `tensor`'s bytes.

        Aliases of one storage can count their edits apart (the gates of a recurrent cell do), so
        equal versions prove it only for views of one base, or where there was no edit at all.
        """
        return (
            self.run.covers(needs)
            and private.version(tensor) == self._version
            and (self._version == 0 or self._base() is _base_of(tensor))
            and self._clearings == self._shelf.clearings
        )

    def _park(self, original: Memory, memory: Memory) -> None:
        self._original = weakref.ref(original.storage), original.offset, original.storage.nbytes()
        self._clearings = self._shelf.clearings
        self._shelf.park(self._key, memory, self.run, stacked=True)

    def _take(self) -> Memory:
        if self._clearings != self._shelf.clearings:
            raise NoriaError(
                "stash.clear() dropped an activation that backward needs; clear after backward"
            )
        reference, offset, nbytes = self._original
        storage = reference()
        if storage is None or storage.nbytes() != nbytes:
            return self._shelf.take(self._key)
        self._shelf.pass_over(self._key)
        return Memory(storage, offset)

    def fetch(self) -> Memory:
        with self._lock:
            memory = self._back = self._back or self._take()
            self._uses += 1
            if private.in_backward():
                private.after_backward(self._shelf.raise_failure)
                if self._uses >= self.users and private.backward_keeps_graph():
                    self._park_again(memory)
            return memory

    def _park_again(self, memory: Memory) -> None:
        """A retained graph would otherwise end its first backward with everything in memory."""
        self._shelf.core.drop(self._key)  # in case an interrupt left the last attempt behind
        self._park(memory, Memory(memory.storage, memory.offset))
        self._back, self._uses = None, 0


class _Parked:
    """A tensor whose bytes are in the stash."""

    def __init__(self, tensor: torch.Tensor, layout: Layout, parked: _Bytes) -> None:
        self._layout = layout
        self._bytes = parked
        self._twin = version_twin(tensor)
        self._version = private.version(tensor)
        parked.users += 1

    def unpack(self) -> torch.Tensor:
        _require_unedited(self._twin, self._version, self._layout.shape)
        return self._layout.over(self._bytes.fetch(), self._bytes.run)


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = private.view_base(tensor)
    return tensor if base is None else base


class _Packer:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._outer = private.outer_saved_hooks()
        self._parked: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[_Bytes]]
        self._parked = weakref.WeakKeyDictionary()

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        if not self._shelf.can_hold(tensor) or type(_base_of(tensor)) is not torch.Tensor:
            return False  # parameters and ghosts are of other types
        storage = tensor.untyped_storage()
        return storage.nbytes() >= LARGE_BYTES and not self._shelf.is_foreign(storage)

    def pack(self, tensor: torch.Tensor) -> _Saved:
        if not self._is_activation(tensor):
            if self._outer is None:
                return _Kept(tensor)
            outer_pack, outer_unpack = self._outer
            return _PassedOn(outer_unpack, outer_pack(tensor))
        if private.in_backward():  # a checkpoint's recomputation, which is used at once
            return _Kept(tensor)

        layout, storage = Layout.of(tensor), tensor.untyped_storage()
        known = self._parked.setdefault(storage, weakref.WeakSet())
        parked = next((each for each in known if each.serves(tensor, layout.needs())), None)
        if parked is None:
            parked = _Bytes(self._shelf, tensor, layout.run_in(storage))
            known.add(parked)
        return _Parked(tensor, layout, parked)
