"""Finds where each tensor of a checkpoint lies, without reading any of them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import PurePosixPath

from noria.checkpoint.files import (
    DOWNLOAD_AGAIN,
    MAX_TENSORS,
    CheckpointFile,
    bad_file,
    read_json,
)
from noria.checkpoint.safetensors_file import read_safetensors
from noria.checkpoint.stored import StoredTensor
from noria.checkpoint.torch_file import is_torch_file, read_torch_file
from noria.text import listed, quoted

__all__ = [
    "StoredTensor",
    "leaves_folder",
    "read_checkpoint",
    "shard_map",
    "standard_names",
    "weights_file",
]

_STANDARD_FILES = (
    ("model", "safetensors"),
    ("diffusion_pytorch_model", "safetensors"),
    ("pytorch_model", "bin"),
    ("diffusion_pytorch_model", "bin"),
)
_SUFFIXES = (".index.json", ".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def read_checkpoint(
    checkpoint: str | os.PathLike[str], variant: str | None = None
) -> dict[str, StoredTensor]:
    """Return the tensors of a file, an index or a folder by name, or raise SourceError."""
    path = os.path.abspath(os.path.expanduser(checkpoint))
    if os.path.isdir(path):
        path = weights_file(path, variant)
    return _read_index(path) if path.endswith(".json") else _read_file(path)


def standard_names(variant: str | None = None) -> list[str]:
    """Return the names that transformers and diffusers give weights, the preferred first."""
    tag = f".{variant}" if variant else ""
    names = []
    for stem, suffix in _STANDARD_FILES:
        names += [f"{stem}{tag}.{suffix}", f"{stem}.{suffix}.index{tag}.json"]
        if variant:  # older releases of diffusers
            names.append(f"{stem}.{suffix}{tag}.index.json")
    return names


def weights_file(folder: str, variant: str | None = None) -> str:
    """Return the file or index in `folder` that has a standard name, or else is the only one."""
    try:
        present = os.listdir(folder)
    except OSError as error:
        raise bad_file(folder, f"cannot be listed: {error.strerror}") from None
    for name in standard_names(variant):
        if name in present:
            return os.path.join(folder, name)
    if variant:
        raise bad_file(folder, f"has no weights of the variant {quoted(variant)}")
    for suffix in _SUFFIXES:
        found = sorted(_candidates(present, suffix))
        if any("-of-0" in name for name in found):
            raise bad_file(folder, f"has shards but not their index; {DOWNLOAD_AGAIN}")
        if len(found) > 1:
            raise bad_file(folder, f"holds several checkpoints ({listed(found)}); pass one of them")
        if found:
            return os.path.join(folder, found[0])
    raise bad_file(folder, "holds no .safetensors or .bin weights; pass the model's own folder")


def _candidates(names: Iterable[str], suffix: str) -> list[str]:
    # macOS leaves a "._" companion beside each file that it copies to another file system.
    return [name for name in names if name.endswith(suffix) and not name.startswith(".")]


def leaves_folder(name: str) -> bool:
    """Whether a file name points outside its folder. Links may: the hub's cache is made of them."""
    return os.path.isabs(name) or ".." in PurePosixPath(name).parts


def shard_map(index: str) -> dict[str, str]:
    """Return an index's shard names by tensor name. None of them leaves the index's folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise bad_file(index, 'has no "weight_map", so it is not the index of a checkpoint')
    if len(weight_map) > MAX_TENSORS:
        raise bad_file(index, f"has {len(weight_map):,} tensors; the limit is {MAX_TENSORS:,}")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard or "\0" in shard:
            raise bad_file(index, f"gives no file name for tensor {quoted(name)}")
    for shard in dict.fromkeys(weight_map.values()):
        if leaves_folder(shard):
            raise bad_file(index, f"names the shard {quoted(shard)}, which is outside its folder")
    return weight_map


def _read_index(index: str) -> dict[str, StoredTensor]:
    weight_map = shard_map(index)
    paths = {s: os.path.join(os.path.dirname(index), s) for s in sorted(set(weight_map.values()))}
    for path in paths.values():
        if not os.path.lexists(path):
            cause = f"this shard of {os.path.basename(index)} is missing; {DOWNLOAD_AGAIN}"
            raise bad_file(path, cause)
    tensors: dict[str, StoredTensor] = {}
    for shard, path in paths.items():
        # Like from_pretrained, take what the index leaves out as well.
        tensors.update(
            (k, v) for k, v in _read_file(path).items() if weight_map.get(k, shard) == shard
        )
        if len(tensors) > MAX_TENSORS:
            raise bad_file(index, f"its shards have too many tensors; the limit is {MAX_TENSORS:,}")
    for name, shard in weight_map.items():
        if name not in tensors:
            cause = f"lacks tensor {quoted(name)}, which the index puts there; {DOWNLOAD_AGAIN}"
            raise bad_file(paths[shard], cause)
    return tensors


def _read_file(path: str) -> dict[str, StoredTensor]:
    with CheckpointFile(path) as file:
        file.refuse_placeholders()
        if file.read(0, 4) == b"GGUF":
            raise bad_file(path, "is a GGUF file; load it yourself and pass it to noria.offload")
        return read_torch_file(file) if is_torch_file(file) else read_safetensors(file)
