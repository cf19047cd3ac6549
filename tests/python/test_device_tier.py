"""What only a run with a device tier does, on the fake CUDA driver."""

from __future__ import annotations

import ctypes
import warnings

import pytest
import torch

import fake_gpu
import native
import noria
import zoo
from support import assert_same, assert_streamed, model_bytes

pytestmark = pytest.mark.usefixtures("driver")

INPUT = torch.linspace(-1, 1, 3 * 256).view(3, 256)
STREAM_WAIT = 15  # its place in noria_device_ops, in pointers


@pytest.fixture
def driver(request):
    with fake_gpu.activated(**getattr(request, "param", {})) as activated:
        yield activated


def with_driver(**settings):
    return pytest.mark.parametrize("driver", [settings], indirect=True, ids=[""])


@pytest.fixture
def model():
    return zoo.stack(16, 256).requires_grad_(False)


def test_inference_crosses_three_tiers_and_downloads_nothing(driver, model, streamed):
    expected = model(INPUT)
    run = streamed(model)
    before = driver.counts()
    for _ in range(3):
        assert_same(model(INPUT), expected)
    assert_streamed(run)
    run.drain()
    stats, counts = run.stats(), driver.counts()
    assert stats.bytes_to_device > stats.bytes_read > stats.size
    assert (stats.bytes_from_device, counts.downloaded_bytes) == (0, before.downloaded_bytes)
    assert counts.peak_device_bytes <= stats.peak_vram
    assert counts.pinned_bytes == stats.pinned > 0
    run.close()
    assert driver.finish() is None
    assert_same(model(INPUT), expected)


@with_driver(latency_ns=5_000_000)
def test_a_kernel_that_does_not_wait_for_its_upload_gets_wrong_bits(model, streamed, monkeypatch):
    """Shows that the other tests on the fake driver can fail."""
    no_wait = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    ops = (ctypes.c_void_p * 64)()
    sound_open = fake_gpu.FakeBackend.open

    def open_mutant(backend):
        capsule = sound_open(backend)
        device = native.device_in(capsule)
        ctypes.memmove(ops, device.ops, ctypes.c_size_t.from_address(device.ops).value)
        ops[STREAM_WAIT] = ctypes.cast(no_wait, ctypes.c_void_p)
        device.ops = ctypes.addressof(ops)
        return capsule

    monkeypatch.setattr(fake_gpu.FakeBackend, "open", open_mutant)
    monkeypatch.delenv("NORIA_AUDIT")
    expected = model(INPUT)
    with streamed(model):
        assert not torch.equal(model(INPUT), expected)


@with_driver(pin_limit_bytes=3 << 20)
def test_refused_pinning_warns_once_and_changes_no_bit(driver, model, streamed):
    expected = model(INPUT)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = streamed(model, ram=2 * model_bytes(model), pinned=2 * model_bytes(model))
        for _ in range(3):
            assert_same(model(INPUT), expected)
    assert ["pin" in str(warning.message) for warning in caught] == [True]
    assert run.stats().pinned == driver.counts().pinned_bytes


def test_resizing_takes_and_returns_device_memory(driver, model, streamed):
    size = model_bytes(model)
    model[3][0].weight.mul_(2)
    expected = model(INPUT)
    run = streamed(model)
    model[9][0].weight.neg_().neg_()
    for vram in (2 * size, size // 4, size // 2):
        run.resize(vram=vram)
        assert driver.counts().device_bytes <= vram
        for _ in range(2):
            assert_same(model(INPUT), expected)
        assert driver.counts().device_bytes > min(vram, size) // 2


def test_graph_capture_is_refused_and_nothing_is_lost(driver, model, streamed):
    expected = model(INPUT)
    run = streamed(model)
    with driver.capturing(), pytest.raises(noria.NoriaError, match="CUDA graph capture"):
        model(INPUT)
    assert_same(model(INPUT), expected)
    assert_streamed(run)


def test_after_a_sticky_error_close_still_gives_the_model_back(driver, model, streamed, recwarn):
    expected = model(INPUT)
    run = streamed(model)
    model(INPUT)
    driver.ruin()
    for words in ("cuda:0 has failed .illegal address", "failed earlier"):
        with pytest.raises(noria.NoriaError, match=words):
            model(INPUT)
    run.close()
    assert driver.finish() is None
    assert not recwarn
    assert_same(model(INPUT), expected)
