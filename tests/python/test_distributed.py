"""DDP over a streamed base, in two real processes under torchrun. Each runs this file."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import noria
from noria import distributed
from support import assert_same, assert_streamed, on_disk, tight
from training_support import random

WIDTH = 128


class Adapted(nn.Module):
    """Moves its base to another name, as PEFT does. The adapters differ from rank to rank."""

    def __init__(self, base: nn.Module, rank: int, device: str) -> None:
        super().__init__()
        torch.manual_seed(rank)
        self.inner = base
        self.adapters = nn.ModuleList(nn.Linear(WIDTH, WIDTH).to(device) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.adapters[1](self.inner(self.adapters[0](x)) @ self.inner.table)


def make_base(trainable: bool, rank: int) -> nn.Module:
    torch.manual_seed(rank if trainable else 7)
    base = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    base.register_buffer("table", torch.randn(WIDTH, WIDTH))
    return base.requires_grad_(trainable)


def train(base: nn.Module, rank: int, device: str, context=contextlib.nullcontext) -> list:
    model = DistributedDataParallel(Adapted(base, rank, device))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, lr=0.1), []
    for step in range(3):
        with context():
            loss = model(random(256, WIDTH, device=device, seed=2 * step + rank)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses + [parameter.detach().clone() for parameter in trained]


def check(folder: Path, rank: int, device: str, trainable: bool) -> None:
    torch.manual_seed(7)
    loaded, base = make_base(trainable, rank).to(device), make_base(trainable, rank)
    for model in (loaded, base):
        model.table.copy_(torch.eye(WIDTH).flip(0))
    expected = train(loaded, rank, device)
    on_disk(base, folder, f"base-{rank}-{trainable}.safetensors")
    with noria.offload(base, spill_dir=folder, **tight(base, device, share=1 / 2)) as run:
        assert_same(train(base, rank, device, run.stash.activations), expected)
        assert run.stash.stats().bytes_spilled > 0
        assert_streamed(run)
        if not trainable:
            stats = run.stats()
            assert stats.bytes_spilled == stats.bytes_from_device == 0, dataclasses.asdict(stats)


def auto_budget() -> int:
    with noria.offload(make_base(False, 0), device="cpu") as run:
        return run.stats().ram_budget


def main(folder: Path, kinds: list[str]) -> None:
    import fake_gpu

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    for kind in kinds:
        with fake_gpu.activated() if kind == "fake" else contextlib.nullcontext():
            for trainable in (False, True):
                check(folder, rank, "cpu" if kind == "fake" else kind, trainable)
    shared = auto_budget()
    del os.environ["LOCAL_WORLD_SIZE"]
    assert shared < 0.6 * auto_budget()
    (folder / f"done-{rank}").touch()
    torch.distributed.destroy_process_group()


def test_two_ranks_train_as_on_the_loaded_model_and_share_the_machine(tmp_path):
    kinds = os.environ.get("NORIA_TEST_DEVICES", "cpu,fake").split(",")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1"]
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, __file__, tmp_path, *kinds],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=230,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]


@pytest.mark.parametrize(("value", "sharers"), [("4", 4), ("", 1), ("0", 1), ("many", 1)])
def test_the_launcher_says_how_many_share_the_machine(monkeypatch, value, sharers):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", value)
    assert distributed.sharers() == sharers


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
