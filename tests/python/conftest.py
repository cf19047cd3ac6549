"""Settings and fixtures that all the Python tests share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import noria

os.environ.setdefault("NORIA_AUDIT", "1")  # poison released slots and checksum read leases
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

pytest.register_assert_rewrite("support")


@pytest.fixture(params=["cpu"])
def device(request: pytest.FixtureRequest) -> Any:
    """The value for `device=`: a test that takes it runs once on each kind of device."""
    return request.param


@pytest.fixture
def streamed(tmp_path: Path) -> Iterator[Callable[..., noria.Offload]]:
    """`streamed(model, device, **options)` saves the model and offloads it into a third of itself.

    Each run is closed when the test ends.
    """
    import noria
    from support import on_disk, tight

    runs: list[noria.Offload] = []

    def stream(model: Any, device: Any = "cpu", share: float = 1 / 3, **options: Any) -> Any:
        on_disk(model, tmp_path, f"model-{len(runs)}.safetensors")
        options = {**tight(model, device, share), "spill_dir": tmp_path, **options}
        runs.append(noria.offload(model, **options))
        return runs[-1]

    yield stream
    for run in runs:
        run.close()
