"""The stash: gradients and activations parked in host memory or on disk until backward."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from noria import _core, devices
from noria.options import parse_budget, parse_spill_dir
from noria.stash.activations import parking_hooks
from noria.stash.gradients import Gradients
from noria.stash.shelf import Shelf

__all__ = ["Stash", "StashStats"]


@dataclass(frozen=True)
class StashStats:
    """Sizes are bytes. `bytes_*`, `hits`, `misses` and `stall_seconds` add up from the start."""

    entries: int  #: tensors parked now
    size: int  #: their size
    bytes_parked: int
    bytes_from_device: int
    bytes_to_device: int
    bytes_spilled: int
    bytes_read: int
    hits: int  #: tensors that were there, or on their way, when backward asked
    misses: int
    stall_seconds: float
    ram: int
    vram: int  #: device memory on its way out, or read ahead
    peak_ram: int
    peak_vram: int
    pinned: int
    ram_budget: int


class Stash:
    """Parks tensors of one device in up to `ram` of host memory, and beyond that in a spill file.

    On the CPU, `ram` is how much of the parked tensors' own memory may stay alive.
    """

    def __init__(
        self,
        device: str | int | torch.device = "auto",
        ram: int | str = "auto",
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        ram_bytes, folder = parse_budget("ram", ram), parse_spill_dir(spill_dir)
        self._use(Shelf(devices.resolve(device), ram_bytes=ram_bytes, spill_dir=folder))

    @classmethod
    def _within(
        cls,
        backend: devices.Backend,
        runtime: _core.Runtime,
        *,
        pinned_bytes: int,
        spill_dir: str | None,
    ) -> Self:
        """A stash that takes its memory out of `runtime`'s budget, and must be closed before it."""
        stash = cls.__new__(cls)
        stash._use(Shelf(backend, pinned_bytes=pinned_bytes, spill_dir=spill_dir, runtime=runtime))
        return stash

    def _use(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._gradients = Gradients(shelf)

    def offload_grad(
        self, tensor: torch.Tensor, key: Hashable | None, prefetch: Iterable[Hashable] = ()
    ) -> torch.Tensor:
        """Return `tensor`. In backward, park its gradient under `key` and pass on a zero.

        The same backward must reach a `restore_grad` with that key, which then reads ahead the
        keys in `prefetch`. A `key` of None does nothing.
        """
        return self._gradients.offload(tensor, key, prefetch)

    def restore_grad(
        self,
        tensor: torch.Tensor,
        key: Hashable | None,
        prefetch: Iterable[Hashable] | None = None,
    ) -> torch.Tensor:
        """Return `tensor`. In backward, add what was parked under `key` to its gradient.

        Reads ahead the keys in `prefetch`, or else those given to `offload_grad`, or else those
        that followed `key` last time. A `key` of None does nothing.
        """
        return self._gradients.restore(tensor, key, prefetch)

    @contextmanager
    def activations(self) -> Iterator[None]:
        """Park the large tensors that autograd saves on this thread, weights aside.

        Backward may run inside the block or after it, and reads them back ahead of their use.
        """
        self._shelf.require_open()
        with parking_hooks(self._shelf):
            yield

    def stats(self) -> StashStats:
        """What the stash holds now, and what it has moved so far."""
        raw = self._shelf.core.stats()
        size, stall_seconds = raw.pop("entry_bytes"), raw.pop("stall_ns") / 1e9
        rest = {name.removesuffix("_bytes"): value for name, value in raw.items()}
        return StashStats(size=size, stall_seconds=stall_seconds, **rest)

    def clear(self) -> None:
        """Forget all that is parked and return its memory. A backward that needs it will raise."""
        self._shelf.clear()

    def close(self) -> None:
        """Clear the stash, stop its threads and delete its spill file."""
        self._shelf.core.close()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._shelf.core.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
