"""Runs noria through all three tiers without a GPU, on the fake CUDA driver of tests/fake_cuda.

Device memory is host memory that only the fake's late copies fill, and kernels are PyTorch's CPU
kernels on it. The calling thread stands for the compute stream: it waits where that stream is told
to wait, and nowhere else, so a missing wait gives wrong bits.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import native
from noria import _core, devices

ILLEGAL_ADDRESS = 700

# The fields of fake_cuda_settings and fake_cuda_counts, in order.
_SETTINGS = """device_count memory_bytes granule_bytes link_rate latency_ns jitter_ns seed
    pin_limit_bytes host_computes hollow_above_bytes driver_version init_result lacks_function
    corrupts_copies"""
_COUNTS = """calls faults uploaded_bytes downloaded_bytes pageable_bytes largest_copy_bytes
    device_bytes peak_device_bytes pinned_bytes peak_pinned_bytes host_waits context_depth
    violations"""


class Driver:
    """One loaded copy of the fake, with state of its own."""

    def __init__(self) -> None:
        built = native.build("tests/fake_cuda/*.[ch]", "src/device/cuda_driver.h")
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            # Loading a path again finds the library that is loaded, even once the file is gone.
            self.path = str(shutil.copy(built, folder))
            self._library = ctypes.CDLL(self.path)
        self._library.fake_cuda_violation.restype = ctypes.c_char_p
        self._library.fake_cuda_finish.restype = ctypes.c_char_p

    def reset(self, **settings: int) -> None:
        values = [settings.pop(name, 0) for name in _SETTINGS.split()]
        assert not settings, f"the fake has no such settings: {settings}"
        self._library.fake_cuda_reset((ctypes.c_uint64 * len(values))(*values))

    def counts(self) -> SimpleNamespace:
        names = _COUNTS.split()
        values = (ctypes.c_uint64 * len(names))()
        self._library.fake_cuda_count(values)
        return SimpleNamespace(**dict(zip(names, values, strict=True)))

    def violation(self) -> bytes | None:
        return self._library.fake_cuda_violation()

    def finish(self) -> bytes | None:
        """The first broken rule, where anything that is still held counts as a leak."""
        return self._library.fake_cuda_finish()

    def fail(self, nth: int, result: int) -> None:
        self._library.fake_cuda_fail(ctypes.c_uint64(nth), result)

    def ruin(self) -> None:
        self._library.fake_cuda_ruin(ILLEGAL_ADDRESS)

    def occupy(self, nbytes: int) -> None:
        self._library.fake_cuda_occupy(0, ctypes.c_uint64(nbytes))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self._library.fake_cuda_capture(None, 1)
        try:
            yield
        finally:
            self._library.fake_cuda_capture(None, 0)


class FakeBackend(devices.Backend):
    """The real CUDA device code, under tensors that PyTorch takes for the CPU's."""

    is_host = False
    stream = staticmethod(lambda: 0)

    def open(self) -> object:
        return _core.open_cuda(0)


_idle: list[Driver] = []


@contextmanager
def activated(**settings: int) -> Iterator[Driver]:
    """Inside, device="cpu" has a device tier. On leaving, no driver rule may have been broken."""
    driver = _idle.pop() if _idle else Driver()
    driver.reset(**{"host_computes": 1, "jitter_ns": 100_000, "memory_bytes": 2 << 30, **settings})
    with (
        mock.patch.dict(os.environ, NORIA_LIBCUDA=driver.path),
        mock.patch.object(devices, "_cpu", FakeBackend),
    ):
        yield driver
    assert driver.violation() is None
    if driver.finish() is None:  # otherwise a run is still open, and keeps this copy
        _idle.append(driver)


@contextmanager
def through_torch(opaque: bool) -> Iterator[devices.Backend]:
    """Inside, device="cpu" has a device tier that goes through PyTorch, as on ROCm or MPS."""
    backend = devices.TorchBackend(torch.device("cpu"))
    backend.granule_bytes = 256
    if not opaque:
        backend.dlpack = devices.Backend.dlpack
    with (
        mock.patch.object(devices, "_cpu", return_value=backend),
        mock.patch.object(torch.cpu, "mem_get_info", return_value=(7 << 30, 8 << 30), create=True),
    ):
        yield backend
