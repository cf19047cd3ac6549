"""The mark by which a module or a pipeline knows its Offload, and keeps it alive."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noria.run import Offload

_ATTRIBUTE = "_noria_mark"


class _Mark:
    def __init__(self, run: Offload) -> None:
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        # A deep copy or a pickle of a model is not offloaded, and must load without noria.
        return tuple, ()


def run_of(holder: object) -> Offload | None:
    found = getattr(holder, "__dict__", {}).get(_ATTRIBUTE)
    return found.run if isinstance(found, _Mark) else None


def mark(holder: object, run: Offload) -> None:
    vars(holder)[_ATTRIBUTE] = _Mark(run)


def unmark(holder: object, run: Offload) -> None:
    if run_of(holder) is run:
        del vars(holder)[_ATTRIBUTE]
