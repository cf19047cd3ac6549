"""The tensors of one file written by torch.save: a zip of a pickle and its storages."""

from __future__ import annotations

import io
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping

import torch

from noria import private
from noria.checkpoint.files import (
    DOWNLOAD_AGAIN,
    MAX_HEADER_BYTES,
    MAX_RANK,
    MAX_TENSORS,
    CheckpointFile,
    bad_file,
)
from noria.checkpoint.stored import StoredTensor
from noria.text import first_line, quoted

_SAVE_AGAIN = "load it with PyTorch and save it again, or convert it to safetensors"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of name and extra field
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")  # as training scripts save


def is_torch_file(file: CheckpointFile) -> bool:
    """Whether torch.save wrote the file. Raises for its old format, which has no offsets."""
    start = file.read(0, 32)
    if start.startswith(b"\x80") and b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" in start:
        raise bad_file(file.path, f"has the format of PyTorch before 1.6; {_SAVE_AGAIN}")
    # A safetensors header of 67,324,752 bytes starts the same way, but with zeros after that.
    return start.startswith(b"PK\x03\x04") and start[4:9] != b"\0\0\0\0{"


def read_torch_file(file: CheckpointFile) -> dict[str, StoredTensor]:
    """Return the file's tensors, in the order of the saved dict."""
    pickled, entries = _read_archive(file)
    state, entry_at = _unpickle(file.path, pickled, entries)
    tensors = {}
    for name, tensor in _state_dict(file.path, state).items():
        entry = None
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        if plain and tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg()):
            entry = entry_at.get(private.checkpoint_offset(tensor) or -1)
        if entry is None:
            raise bad_file(
                file.path,
                f"{quoted(name)} is not a plain tensor with data; "
                "load the model yourself and pass it to noria.offload",
            )
        if tensor.dim() > MAX_RANK:
            cause = f"has {tensor.dim():,} dimensions; the limit is {MAX_RANK}"
            raise bad_file(file.path, f"tensor {quoted(name)} {cause}")
        skipped = int(tensor.storage_offset()) * tensor.dtype.itemsize
        stored = StoredTensor(
            file.path,
            _data_offset(file, entry) + skipped,
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
        )
        if stored.nbytes and skipped + stored.nbytes > entry.file_size:
            cause = f"reaches past the end of its storage; {DOWNLOAD_AGAIN}"
            raise bad_file(file.path, f"tensor {quoted(name)} {cause}")
        tensors[name] = stored
    return tensors


def _read_archive(file: CheckpointFile) -> tuple[bytes, dict[str, zipfile.ZipInfo]]:
    """Return the pickle, and the storages' entries by their names inside the top folder."""
    try:
        with open(file.fd, "rb", closefd=False) as stream, zipfile.ZipFile(stream) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise bad_file(file.path, f"is cut short or damaged ({error}); {DOWNLOAD_AGAIN}") from None
    if "data.pkl" not in entries or "constants.pkl" in entries:
        raise bad_file(file.path, "is a zip archive, but not a state dict from torch.save")
    if any(e.compress_type != zipfile.ZIP_STORED and e.file_size for e in entries.values()):
        raise bad_file(file.path, f"is compressed, so it cannot be read in place; {_SAVE_AGAIN}")
    storages = {name: entry for name, entry in entries.items() if name.startswith("data/")}
    if len(storages) > MAX_TENSORS:
        raise bad_file(file.path, f"has {len(storages):,} tensors; the limit is {MAX_TENSORS:,}")

    def record(name: str) -> bytes:
        entry = entries[name]
        if entry.file_size > MAX_HEADER_BYTES:
            cause = f"has {entry.file_size:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
            raise bad_file(file.path, f"its {name} {cause}")
        return file.read(_data_offset(file, entry), entry.file_size)

    if "byteorder" in entries and record("byteorder") != b"little":
        raise bad_file(file.path, f"is not little-endian; {_SAVE_AGAIN}")
    return record("data.pkl"), storages


def _data_offset(file: CheckpointFile, entry: zipfile.ZipInfo) -> int:
    header = file.read(max(entry.header_offset, 0), _LOCAL_HEADER.size)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
    offset: int = entry.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    if (
        signature != b"PK\x03\x04"
        or entry.header_offset < 0
        or offset + entry.file_size > file.size
    ):
        raise bad_file(file.path, f"entry {quoted(entry.filename)} is damaged; {DOWNLOAD_AGAIN}")
    return offset


def _unpickle(
    path: str, pickled: bytes, storages: dict[str, zipfile.ZipInfo]
) -> tuple[object, dict[int, zipfile.ZipInfo]]:
    """Return the saved object, with meta tensors, and the entry for each storage's offset.

    PyTorch gets a copy of the archive without the data. For the original it would work offsets out
    from its own writer's habits, and be silently wrong about a file that another tool has rezipped.
    """
    outline = io.BytesIO()
    entry_at = {}
    try:
        with zipfile.ZipFile(outline, "w") as archive:
            archive.writestr("outline/data.pkl", pickled)
            archive.writestr("outline/version", "3\n")
            for name, entry in storages.items():
                archive.writestr(f"outline/{name}", b"")
                entry_at[outline.tell()] = entry
        outline.seek(0)
        return torch.load(outline, map_location="meta", weights_only=True), entry_at
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"an object of {quoted(found[1])}" if found else "more than tensors, or is damaged"
        cause = f"holds {what}, and unpickling that could run code; save only the state dict"
        raise bad_file(path, cause) from None
    except Exception as error:  # a damaged pickle can make the unpickler raise anything
        cause = f"cannot be unpickled ({first_line(error)}); {DOWNLOAD_AGAIN}"
        raise bad_file(path, cause) from None


def _state_dict(path: str, state: object) -> dict[str, torch.Tensor]:
    if not isinstance(state, Mapping):
        raise bad_file(path, f"holds a {type(state).__name__}; save the model's state dict instead")
    inner = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    tensors = {str(k): v for k, v in inner.items() if isinstance(v, torch.Tensor)}
    if len(tensors) > MAX_TENSORS:
        raise bad_file(path, f"has {len(tensors):,} tensors; the limit is {MAX_TENSORS:,}")
    return tensors
