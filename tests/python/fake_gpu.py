"""Runs noria through all three tiers without a GPU, on the fake CUDA driver of tests/fake_cuda.

Device memory is host memory that only the fake's late copies fill, and kernels are PyTorch's CPU
kernels on it. The calling thread stands for the compute stream: it waits where that stream is told
to wait, and nowhere else, so a missing wait gives wrong bits.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from noria import _core, devices

ROOT = Path(__file__).resolve().parents[2]
ILLEGAL_ADDRESS = 700

# The fields of fake_cuda_settings and fake_cuda_counts, in order.
_SETTINGS = """device_count memory_bytes granule_bytes link_rate latency_ns jitter_ns seed
    pin_limit_bytes host_computes driver_version init_result lacks_function corrupts_copies"""
_COUNTS = """calls faults uploaded_bytes downloaded_bytes pageable_bytes largest_copy_bytes
    device_bytes peak_device_bytes pinned_bytes peak_pinned_bytes host_waits context_depth
    violations"""


def _build() -> Path:
    """Compile the fake, unless this version of it has been. It needs nothing but a compiler."""
    folder = ROOT / "tests/fake_cuda"
    inputs = [*sorted(folder.glob("*.[ch]")), ROOT / "src/device/cuda_driver.h"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    library = ROOT / f"build/fake_cuda/{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-O1", "-g", "-pthread", "-D_GNU_SOURCE", "-Iinclude", "-Isrc"]
        subprocess.run(["cc", *flags, *folder.glob("*.c"), "-o", partial], cwd=ROOT, check=True)
        partial.replace(library)
    return library


class Driver:
    """One loaded copy of the fake, with state of its own."""

    def __init__(self) -> None:
        built = _build()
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
