"""Fills a model that was built on the meta device from a checkpoint, for `checkpoint=`."""

from __future__ import annotations

import os
import sys

import torch

from noria.checkpoint import StoredTensor, read_checkpoint
from noria.checkpoint.files import bad_file
from noria.homes import Home
from noria.text import quoted


def homes_for(module: torch.nn.Module, path: str | os.PathLike[str]) -> dict[torch.Tensor, Home]:
    """Return homes for those meta parameters and buffers of `module` that the checkpoint has.

    A tied weight is found under any of its names. A transformers model gets what from_pretrained
    would give it: renamed and fused weights, and buffers that are in no file.
    """
    stored = read_checkpoint(path)
    everything = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    wanted = {name: tensor for name, tensor in everything if tensor.is_meta}
    converted = _converted(module, stored) if wanted else {}
    homes: dict[torch.Tensor, Home] = {}
    for name, tensor in wanted.items():
        if name in converted and converted[name][0] == tensor.shape:
            homes.setdefault(tensor, converted[name][1])
    for name, tensor in wanted.items():
        if name in stored and tensor not in homes:
            if stored[name].shape != tuple(tensor.shape):
                raise bad_file(
                    stored[name].path,
                    f"tensor {quoted(name)} has the shape {list(stored[name].shape)}, but the "
                    f"model needs {list(tensor.shape)}; is this the model's checkpoint?",
                )
            homes[tensor] = stored[name].home()
    return homes


def _converted(
    module: torch.nn.Module, stored: dict[str, StoredTensor]
) -> dict[str, tuple[torch.Size, Home]]:
    # Importing transformers takes seconds, and a model of its own would have done so already.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return {}
    from noria.loading.transformers_models import twin_homes

    return twin_homes(module, stored)
