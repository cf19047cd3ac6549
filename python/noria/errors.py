"""The exceptions that noria raises."""

from __future__ import annotations


class NoriaError(RuntimeError):
    """Something that noria cannot do. The message gives the cause, then the fix."""


class BudgetError(NoriaError):
    """A budget is too small: `needed` bytes will do for the option that `tier` names."""

    def __init__(self, message: str, needed: int = 0, tier: str = "ram") -> None:
        super().__init__(message)
        self.needed = needed
        self.tier = tier


class SourceError(NoriaError):
    """A checkpoint is missing, malformed, unreadable or changed. The message names the file."""
