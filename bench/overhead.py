"""What ghosts cost when nothing has to be read."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable

import torch

import noria
from bench import floor, machine, models
from bench.harness import Contender, Ratio, Sample, Table, alternate, duration, seconds

CALLS = 5000


def _calls(layer: Callable[[torch.Tensor], object], x: torch.Tensor) -> Sample:
    with torch.no_grad():
        start = time.perf_counter()
        for _ in range(CALLS):
            layer(x)
    return Sample((time.perf_counter() - start) / CALLS, 0, 0, None)


def _row(table: Table, case: str, samples: dict[str, list[Sample]], target: float) -> None:
    plain, ours = seconds(samples["plain"]), seconds(samples["ours"])
    ratio = Ratio.of(ours, plain)
    table.row(case, duration(plain), duration(ours), ratio, ratio.against(target))


def _tiny_linear(table: Table, bias: bool) -> None:
    plain = torch.nn.Linear(64, 64, bias=bias)
    ghostly = copy.deepcopy(plain)
    with noria.offload(ghostly, device="cpu", ram="1MiB"):
        if type(ghostly.weight) is type(plain.weight):
            raise SystemExit("the tiny weight stayed plain, so there is no ghost to measure")
        x = torch.randn(1, 64)
        turns = {"plain": plain, "ours": ghostly}
        samples = alternate({k: functools.partial(_calls, v, x) for k, v in turns.items()}, 21)
    _row(table, f"Linear(64, 64, {bias=}) on a kept ghost", samples, 1.5)


def _model_that_fits(table: Table) -> None:
    with (
        models.random_llama() as llama,
        Contender(models.loaded, llama.folder) as loaded,
        Contender(models.streamed, llama.folder, llama.size * 11 // 10) as ours,
    ):
        loaded.wait()
        machine.drop_cache(llama.folder)
        floor.require_same(ours, loaded, 8)
        turns = {"plain": loaded, "ours": ours}
        samples = alternate(
            {k: functools.partial(v.run, 1, warm=1, steps=3) for k, v in turns.items()}, 11
        )
    _row(table, "1.1B Llama that fits, 1 token", samples, 1.02)


def main() -> None:
    table = Table("The cost of a ghost", "case", "plain", "noria", "noria / plain", "target")
    for bias in (True, False):
        _tiny_linear(table, bias)
    _model_that_fits(table)
