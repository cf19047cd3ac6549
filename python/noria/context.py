"""One runtime with its device, and the weights that it serves, from the first to its close."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from noria import _core, dispatch
from noria.errors import NoriaError
from noria.weights import ALIGN_BYTES, Weight, bytes_of

if TYPE_CHECKING:
    from noria.devices import Backend
    from noria.ghost import Ghost

__all__ = ["Context", "Leaving", "Weight", "can_cast"]

_SERVED = {
    torch.float32: _core.DTYPE_F32,
    torch.float16: _core.DTYPE_F16,
    torch.bfloat16: _core.DTYPE_BF16,
}
_STORED = {
    **_SERVED,
    torch.float8_e4m3fn: _core.DTYPE_F8_E4M3,
    torch.float8_e5m2: _core.DTYPE_F8_E5M2,
}

dispatch.install()


def can_cast(stored: torch.dtype, served: torch.dtype) -> bool:
    """Whether the runtime's loader threads can make this cast."""
    return stored in _STORED and served in _SERVED


class Context:
    """`config` are the keywords of _core.Runtime."""

    def __init__(self, backend: Backend, **config: Any) -> None:
        if os.environ.get("NORIA_AUDIT") == "1":
            config["flags"] = config.get("flags", 0) | _core.AUDIT
        self.backend = backend
        self.device = backend.device
        self.runtime = _core.Runtime(backend, **config)
        self._weights: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._held: weakref.WeakSet[Weight] = weakref.WeakSet()

    @property
    def closed(self) -> bool:
        return self.runtime.closed

    def add_weight(
        self,
        name: str,
        *,
        ranges: Sequence[tuple[int, int, int]] = (),
        memory: torch.Tensor | None = None,
        stored: torch.dtype | None = None,
        served: torch.dtype | None = None,
        flags: int = 0,
        row_bytes: int = 0,
        component: int = 0,
        block: int = 0,
        unit_with: Weight | None = None,
        align_bytes: int | None = None,
    ) -> Weight:
        """Register file ranges, or a CPU tensor's memory, which is borrowed until `adopt`.

        The weight leaves the runtime when it and its last ghost have died.
        """
        home: dict[str, Any] = {"ranges": ranges}
        nbytes = sum(size for _, _, size in ranges)
        if memory is not None:
            memory = bytes_of(memory)
            nbytes = memory.numel()
            home = {"memory": memory.data_ptr(), "memory_bytes": nbytes}
        if stored is not None and served is not None and stored != served:
            home |= {"stored": _STORED[stored], "served": _SERVED[served]}
            nbytes = nbytes // stored.itemsize * served.itemsize
        if align_bytes is None:
            # A loaded model maps such a range, and a read puts it at that same place in its page.
            as_mapped = len(ranges) == 1 and "served" not in home
            align_bytes = (served.itemsize if served else 8) if as_mapped else ALIGN_BYTES
        weight = Weight(self, name, nbytes)
        weight.flags, weight.row_bytes = flags & ~_core.WEIGHT_SPILL, row_bytes
        weight.component, weight.block = component, block
        if not flags & _core.WEIGHT_SPILL:
            weight.borrowed = memory
        weight.id = self.runtime.weight_add(
            name,
            **home,
            align_bytes=align_bytes,
            flags=flags,
            row_bytes=row_bytes,
            component=component,
            block=block,
            unit_with=unit_with.id if unit_with else 0,
        )
        self._weights.add(weight)
        return weight

    def track(self, held: Weight) -> None:
        self._weights.add(held)
        self._held.add(held)

    def take_back(self) -> None:
        """Bring assigned tensors that their owners have let go of into the budget."""
        for weight in list(self._held):
            with contextlib.suppress(NoriaError):  # the weight's own next use will raise it
                weight.hand_over()
            if weight.id:
                self._held.discard(weight)

    def weights(self) -> list[Weight]:
        """The live weights that the runtime serves."""
        return [weight for weight in self._weights if weight.id]

    def prepare_close(self, mapped: Callable[[Weight], bool]) -> Leaving:
        """Bring every weight to host memory: as a file mapping where `mapped`, else on the heap."""
        memories: dict[Weight, torch.Tensor] = {}
        pending = [(weight, bool(weight.id) and mapped(weight)) for weight in self._weights]
        while pending:
            weight, maps = pending.pop()
            pending += [(cast, maps) for cast in weight.casts()]
            if weight.held is not None:
                memories[weight] = weight.held.cpu()
            else:
                memories[weight] = weight.map() if maps else weight.read()
        return Leaving(self, memories)

    def close(self) -> None:
        """Close the runtime at once. Ghosts that are left raise when they are used."""
        self.runtime.close()


class Leaving:
    """A close that has been prepared, and has changed nothing yet."""

    def __init__(self, context: Context, memories: dict[Weight, torch.Tensor]) -> None:
        self._context = context
        self._memories = memories

    def plain(self, ghost: Ghost) -> torch.Tensor:
        """The CPU tensor to put in a ghost's stead."""
        place = ghost._noria_place
        if place.weight not in self._memories:
            self._memories[place.weight] = place.weight.read()
        return place.build(self._memories[place.weight])

    def commit(self) -> None:
        """Close the runtime. Ghosts that are left share their memory with the plain tensors."""
        for weight, memory in self._memories.items():
            weight.become_held(memory)
        self._memories.clear()
        self._context.close()
