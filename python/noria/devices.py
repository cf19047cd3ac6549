"""All that Python knows about devices: which one is meant, and how C and PyTorch share it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from noria import _core
from noria.errors import NoriaError

_DLPACK_CPU = 1
_DLPACK_CUDA = 2


class Place(NamedTuple):
    """Where a tensor's storage begins, in the terms of the device's upload and download."""

    buffer: int
    offset: int
    owner: object  # `buffer` is valid, and the memory held, for as long as this lives


class Backend:
    """One device, for any number of runtimes and stashes. This base class is the CPU."""

    #: What ghosts report, and where the kernels run.
    device = torch.device("cpu")
    #: The device computes in host memory, so there is no device tier. Ask this, not `device.type`.
    is_host = True
    #: DLPack's device type and index for a view's address; None where only `view` can reach it.
    dlpack: tuple[int, int] | None = (_DLPACK_CPU, 0)
    #: Gives the calling thread's current stream; None where the stream is always 0.
    stream: Callable[[], int] | None = None

    def open(self) -> object:
        """Open a device, as a capsule that one runtime or stash takes over."""
        return _core.open_cpu()

    def view(self, buffer: int, offset: int, nbytes: int) -> torch.Tensor:
        """Leased bytes as a 1-d uint8 tensor, where `dlpack` is None.

        The tensor shares its storage with its neighbours, at a `storage_offset` of its own.
        """
        raise NotImplementedError

    def place(self, tensor: torch.Tensor) -> Place:
        """Locate byte 0 of a plain tensor's storage."""
        storage = tensor.untyped_storage()
        return Place(storage.data_ptr(), 0, storage)


def resolve(device: str | int | torch.device | None = "auto") -> Backend:
    """The backend for a `device=` option. Two backends are the same if their `.device` is."""
    if device in ("auto", None) or torch.device(device).type == "cpu":
        return Backend()
    raise NoriaError(f"device={device!r} is not available; pass device='cpu'")
