"""Ways in which a safetensors checkpoint is broken, each with words that its error must have."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"


def split(path: Path) -> tuple[dict[str, Any], bytes]:
    """A file's header and its data."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]


def write(path: Path, header: dict[str, Any] | bytes, data: bytes = b"") -> Path:
    """Write a header as it is, unpadded, before the data."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def _shift_last(distance: int) -> Callable[[Path], object]:
    def damage(path: Path) -> None:
        header, data = split(path)
        tensors = [entry for entry in header.values() if "data_offsets" in entry]
        last = max(tensors, key=lambda entry: entry["data_offsets"])
        last["data_offsets"] = [offset + distance for offset in last["data_offsets"]]
        write(path, header, data)

    return damage


def _content(content: bytes) -> Callable[[Path], object]:
    return lambda path: path.write_bytes(content)


def _lose_a_shard(path: Path) -> None:
    header, _ = split(path)
    (path.parent / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(header, path.name)}))
    path.unlink()


def _dangle(path: Path) -> None:
    path.unlink()
    path.symlink_to("../blobs/gone")


_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 548105171\n"

DAMAGE: dict[str, tuple[Callable[[Path], object], str]] = {
    "lfs pointer": (_content(_POINTER), "Git LFS pointer"),
    "error page": (_content(b"\n<!DOCTYPE html><title>502 Bad Gateway</title>"), "HTML page"),
    "error text": (_content(b"Entry not found"), "not a safetensors file"),
    "empty": (_content(b""), "is empty"),
    "preallocated": (_content(bytes(4096)), "not a safetensors file"),
    "half": (lambda p: p.write_bytes(p.read_bytes()[: -len(split(p)[1]) // 2]), "cut short: it"),
    "half a header": (lambda p: p.write_bytes(p.read_bytes()[:40]), "inside its header"),
    "appended to": (lambda p: p.write_bytes(p.read_bytes() + b"more"), "4 bytes after"),
    "missing shard": (_lose_a_shard, "shard of model.safetensors.index.json is missing"),
    "dangling link": (_dangle, "link to a missing file"),
    "overlap": (_shift_last(-4), "overlap"),
    "out of range": (_shift_last(1 << 40), "past the end"),
    "beyond 64 bits": (_shift_last(1 << 64), "out of range"),
    "huge header": (_content((100_000_001).to_bytes(8, "little") + b"{}"), "limit is 100,000,000"),
}
