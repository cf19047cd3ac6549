"""Puts names from files, and sizes, into one line of text for people."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import islice


def printable(text: str, limit: int | None = None, keep: str = "") -> str:
    """Escape whatever a terminal would act on, except the characters in `keep`."""
    if limit is not None and len(text) > limit:
        text = text[:limit] + "..."
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    """Return a name from a file, in quotes, printable and of bounded length."""
    return f"'{printable(name, limit=200)}'"


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error, whose message can run to pages."""
    paragraph = str(error).strip().partition("\n\n")[0]
    if isinstance(error, KeyError):  # its message is the key alone
        paragraph = f"the name {paragraph} is not known"
    return printable(" ".join(paragraph.split()).rstrip("."), limit=300) or type(error).__name__


def listed(names: Collection[str], most: int = 5) -> str:
    """Return the first few names, quoted, and how many more there are."""
    shown = ", ".join(quoted(name) for name in islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def format_size(nbytes: float) -> str:
    """Return a size such as "512 B", "1.5 GiB" or "256 MiB"."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while round(abs(nbytes), 1) >= 1024 and len(units) > 1:
        nbytes /= 1024
        del units[0]
    return f"{nbytes:.1f}".removesuffix(".0") + f" {units[0]}"


def table(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """Yield the rows as aligned lines. `sides` has a "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        yield printable("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
