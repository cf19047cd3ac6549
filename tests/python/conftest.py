"""Settings and fixtures that all the Python tests share."""

from __future__ import annotations

import contextlib
import os
import signal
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


@pytest.fixture(params=os.environ.get("NORIA_TEST_DEVICES", "cpu,fake").split(","))
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """The value for `device=`: a test that takes it runs once on each kind of device.

    On the fake driver it is "cpu" too: the kernels are the CPU's, behind a device tier.
    """
    if request.param != "fake":
        yield request.param
        return
    import fake_gpu

    with fake_gpu.activated():
        yield "cpu"


@pytest.fixture
def streamed(
    request: pytest.FixtureRequest, tmp_path: Path
) -> Iterator[Callable[..., noria.Offload]]:
    """`streamed(model, device, **options)` saves the model and offloads it into a third of itself.

    Each run is closed when the test ends.
    """
    import noria
    from support import on_disk, tight

    if "device" in request.fixturenames:
        request.getfixturevalue("device")  # so that it is torn down after the runs
    runs: list[noria.Offload] = []

    def stream(model: Any, device: Any = "cpu", share: float = 1 / 3, **options: Any) -> Any:
        on_disk(model, tmp_path, f"model-{len(runs)}.safetensors")
        options = {**tight(model, device, share), "spill_dir": tmp_path, **options}
        runs.append(noria.offload(model, **options))
        return runs[-1]

    yield stream
    for run in runs:
        with contextlib.suppress(noria.SourceError):  # the test may have ruined the checkpoint
            run.close()


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell's background job starts with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
