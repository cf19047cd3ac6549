"""Stands in for the two download functions of huggingface_hub, and notes what was asked for."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import pytest
from huggingface_hub import errors


class FakeHub:
    """Serves the files in `folder` as the model `name`."""

    name = "someone/model"

    def __init__(self, scratch: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        self.folder = scratch / "served"
        self.downloaded: set[str] = set()
        self._snapshot = scratch / "snapshots" / ("5" * 40)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self._file)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._files)

    def _file(self, name: str, file: str, **_: Any) -> str:
        if name != self.name:
            raise errors.HFValidationError(name)
        if not (self.folder / file).exists():
            raise errors.EntryNotFoundError(file)
        copy = self._snapshot / file
        if file not in self.downloaded:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / file, copy)
            self.downloaded.add(file)
        return str(copy)

    def _files(self, name: str, allow_patterns: list[str], **_: Any) -> None:
        for pattern in allow_patterns:
            for path in self.folder.glob(pattern):
                self._file(name, str(path.relative_to(self.folder)))
