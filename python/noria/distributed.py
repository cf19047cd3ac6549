"""What a process started by torchrun needs: its share of the machine, and DDP over ghosts."""

from __future__ import annotations

import functools
import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# torchrun and accelerate, then Open MPI and MPICH.
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def sharers() -> int:
    """How many ranks on this machine split an "auto" budget."""
    for name in _LOCAL_SIZE:
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > 0:
            return int(value)
    return 1


@functools.cache
def prepare() -> None:
    """Keep DistributedDataParallel from broadcasting streamed weights that are frozen.

    Only the wrapper knows the final names and what is frozen: adapters and other wrappers come
    after `offload`. So this waits, once for the process, for a wrapper to take its module.
    """
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        tensors = (
            *child.named_parameters(remove_duplicate=False),
            *child.named_buffers(remove_duplicate=False),
        )
        parent.parameters_to_ignore.update(
            path for path, tensor in tensors if not tensor.requires_grad and _is_streamed(tensor)
        )


def _is_streamed(tensor: torch.Tensor) -> bool:
    from noria.ghost import Ghost

    if isinstance(tensor, Ghost):
        return True
    flatten = getattr(tensor, "__tensor_flatten__", None)  # a quantized weight and its parts
    return flatten is not None and any(_is_streamed(getattr(tensor, n)) for n in flatten()[0])
