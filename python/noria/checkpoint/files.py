"""Reading the files of a checkpoint without trusting them, inside stated limits."""

from __future__ import annotations

import json
import os
import re
import stat
from itertools import accumulate
from typing import Any

from noria.errors import SourceError
from noria.text import printable

# The C reader has the same limits. All are far above any real checkpoint's.
MAX_HEADER_BYTES = 100_000_000  # of a safetensors header, a pickle, an index or a config
MAX_NESTING = 64
MAX_TENSORS = 1_000_000
MAX_RANK = 32

DOWNLOAD_AGAIN = "download it again"

# A tensor's header entry has three containers and about ten values. Counting these before parsing
# bounds the parser's memory, which the size of the text alone does not.
_MAX_CONTAINERS = 3 * MAX_TENSORS + 16
_MAX_VALUES = 10 * MAX_TENSORS
_LARGE_READ_BYTES = 1 << 20
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def bad_file(path: str, cause: str) -> SourceError:
    """Return the error for a file. Paths and causes quote files, so both are made printable."""
    return SourceError(printable(f"{path}: {cause}", limit=1000))


class CheckpointFile:
    """A regular file, open for reads that pull no more than they ask for into the page cache."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            # Opening a FIFO would otherwise wait for a writer.
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            cause = "is a link to a missing file" if os.path.islink(path) else "no such file"
            raise bad_file(path, f"{cause}; check the path, or {DOWNLOAD_AGAIN}") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise bad_file(path, f"cannot be opened: {cause}") from None
        status = os.fstat(self.fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(self.fd)
            raise bad_file(path, "is not a regular file; pass a checkpoint file or its folder")
        self.size = status.st_size
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)

    def __enter__(self) -> CheckpointFile:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def read(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes: fewer only at the end of the file."""
        data = bytearray(max(0, min(count, self.size - offset)))
        self._fill(memoryview(data), offset)
        return bytes(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer` with tensor data, which does not stay in the page cache if it is large."""
        self._fill(buffer, offset)
        if len(buffer) >= _LARGE_READ_BYTES:
            os.posix_fadvise(self.fd, offset, len(buffer), os.POSIX_FADV_DONTNEED)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(self.fd, [buffer[done:]], offset + done)
            except OSError as error:
                raise bad_file(self.path, f"cannot be read: {error.strerror}") from None
            if count == 0:
                raise bad_file(self.path, f"was cut short while in use; {DOWNLOAD_AGAIN}")
            done += count

    def refuse_placeholders(self) -> None:
        """Raise for the things that a failed download leaves in a file's place."""
        start = self.read(0, 256)
        if not start:
            raise bad_file(self.path, f"is empty; {DOWNLOAD_AGAIN}")
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if text.startswith(b"version https://git-lfs"):
            raise bad_file(self.path, "is a Git LFS pointer, not the file; run `git lfs pull`")
        if re.match(rb"<(!doctype|html|head|body|\?xml|!--)", text):
            raise bad_file(self.path, f"is an HTML page, not the file; {DOWNLOAD_AGAIN}")


def parse_json(path: str, data: bytes, what: str, **hooks: Any) -> dict[str, Any]:
    """Parse UTF-8 `data`, which must be one JSON object. `what` names it in errors."""
    _check_complexity(path, data, what)
    try:
        value = json.loads(data.decode(), **hooks)
    except UnicodeDecodeError as error:
        raise bad_file(path, f"{what} is not UTF-8 text (at byte {error.start})") from None
    except ValueError as error:
        fix = f"correct it, or {DOWNLOAD_AGAIN}"
        raise bad_file(path, f"{what} is not valid JSON ({error}); {fix}") from None
    if not isinstance(value, dict):
        raise bad_file(path, f"{what} is not a JSON object; {DOWNLOAD_AGAIN}")
    return value


def read_json(path: str) -> dict[str, Any]:
    """Read a config or an index."""
    return parse_json(path, read_text(path).encode(), "the file")


def read_text(path: str) -> str:
    """Read a text file in any Unicode encoding, with or without a byte order mark."""
    with CheckpointFile(path) as file:
        file.refuse_placeholders()
        if file.size > MAX_HEADER_BYTES:
            raise bad_file(path, f"has {file.size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
        data = file.read(0, file.size)
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeError:
        raise bad_file(path, f"is not {encoding.upper()} text; save it as UTF-8") from None


def _check_complexity(path: str, data: bytes, what: str) -> None:
    too_many = f"{what} has too many entries; the limit is {MAX_TENSORS:,} tensors"
    plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if plain.count(b'"') > _MAX_VALUES + 1024:
        raise bad_file(path, too_many)
    syntax = re.sub(rb'"[^"]*"', b"", plain)
    brackets = syntax.translate(None, _NOT_BRACKETS)
    # One depth for each bracket, lazily, so that a flood of them is refused at the first excess.
    depths = accumulate(1 if byte in b"[{" else -1 for byte in brackets[: 2 * _MAX_CONTAINERS])
    if any(depth > MAX_NESTING for depth in depths):
        raise bad_file(path, f"{what} nests too deeply; the limit is {MAX_NESTING} levels")
    if len(brackets) > 2 * _MAX_CONTAINERS or syntax.count(b",") > _MAX_VALUES:
        raise bad_file(path, too_many)
