"""The pytest plugin of tools/gpu-check: picks the tests that use a device, and logs each result.

Results are written as they come, so they outlive a process that crashes or is stopped.
"""

from __future__ import annotations

import json
import os

import pytest

import native

_OPTIONAL = ("accelerate", "diffusers", "gguf", "hypothesis", "peft", "torchao")


def _log(test: str, outcome: str, detail: str = "") -> None:
    with open(os.environ["NORIA_TEST_LOG"], "a") as log:
        print(json.dumps({"test": test, "outcome": outcome, "detail": detail}), file=log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [
        item
        for item in items
        if ("device" in getattr(item, "fixturenames", ()) or item.get_closest_marker("gpu"))
        and not item.get_closest_marker("hub")
    ]
    for item in items:
        _log(item.nodeid, "not run")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.passed:
        return
    lacking = any(f"No module named '{name}'" in report.longreprtext for name in _OPTIONAL)
    _log(report.nodeid, "skipped" if report.skipped or lacking else "failed", report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _log(nodeid, "did not end")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _log(report.nodeid, report.outcome, report.longreprtext)


@pytest.fixture(autouse=True)
def _comparable_on_a_gpu(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Make the loaded model repeat its own bits, and let tiny models stream."""
    import torch

    from noria import devices

    torch.use_deterministic_algorithms(True, warn_only=True)
    for kind in ("flash", "mem_efficient", "cudnn"):  # their backward adds in any order
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    if request.node.get_closest_marker("gpu"):
        return  # these use models large enough for the card's real granule
    sound_open = devices.CudaBackend.open

    # A whole test model is smaller than one 2 MiB page of the card.
    def open_with_a_small_granule(backend: devices.CudaBackend) -> object:
        capsule = sound_open(backend)
        native.device_in(capsule).granule_bytes = 4096
        return capsule

    monkeypatch.setattr(devices.CudaBackend, "open", open_with_a_small_granule)
