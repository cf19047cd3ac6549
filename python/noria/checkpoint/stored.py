"""Where a tensor lies in a checkpoint file."""

from __future__ import annotations

import mmap
from dataclasses import dataclass

import torch

from noria.checkpoint.files import CheckpointFile
from noria.homes import Computed, FileRange, Home, InFiles


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, that PyTorch gives a row-major tensor of `shape`."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a file. Tensors of a PyTorch pickle can be strided, and can overlap."""

    path: str
    offset: int  # of the first element, in bytes from the start of the file
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def nbytes(self) -> int:
        """The bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        layout = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(n == 1 or stride == plain for n, stride, plain in layout)

    def home(self) -> Home:
        """Return the home of a row-major tensor with these values."""
        if not self.is_contiguous:
            return Computed(lambda: self.read().contiguous())
        return InFiles((FileRange(self.path, self.offset, self.nbytes),), self.dtype)

    def read(self) -> torch.Tensor:
        """Read the tensor into new CPU memory, with its strides."""
        raw = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        if self.nbytes:
            with CheckpointFile(self.path) as file:
                file.read_into(raw.numpy().data, self.offset)
        return self._over(raw)

    def mapped(self) -> torch.Tensor:
        """Map the tensor, which is not empty, privately. Nothing is read until it is touched."""
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with CheckpointFile(self.path) as file:
            pages = mmap.mmap(
                file.fd, skipped + self.nbytes, mmap.MAP_PRIVATE, offset=self.offset - skipped
            )
        return self._over(torch.frombuffer(pages, dtype=torch.uint8, offset=skipped))

    def _over(self, raw: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(raw.untyped_storage(), 0, self.shape, self.strides)
