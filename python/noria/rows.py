"""Leases on rows: an embedding lookup reads its rows, and a mixture its routed experts."""

from __future__ import annotations

import torch

# The flags of noria_weight_desc.
TABLE = 1
EXPERTS = 2


def row_layout(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> tuple[int, int]:
    """Return the flag for the weight `name` of `module` and the bytes in its rows, or zeros."""
    return 0, 0
