"""Describes where the values of a meta tensor are to be found."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch


class FileRange(NamedTuple):
    """`size` bytes at `offset` in the file at `path`."""

    path: str
    offset: int
    size: int


@dataclass(frozen=True)
class InFiles:
    """File ranges that, joined in order, hold a tensor in row-major order as `dtype`."""

    ranges: tuple[FileRange, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Computed:
    """A tensor that is in no file. `make` is called once, and its result is dropped at once."""

    make: Callable[[], torch.Tensor]


# The meta tensor gives the shape, and the dtype that is served. A plain tensor as a home keeps its
# strides and its sharing; if it lies in a file's mapping, that file becomes its home.
Home: TypeAlias = InFiles | Computed | torch.Tensor

# Keyed by the meta parameter or buffer itself, so that a tied weight has one entry.
Homes: TypeAlias = Mapping[torch.Tensor, Home]
