"""A lookup of cold embedding rows, with io_uring and with threads alone."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import torch

import noria
from bench import models
from bench.harness import Contender, Ratio, Step, Table, alternate, duration, seconds


def looker(folder: Path, budget: int, environment: dict[str, str]) -> Step:
    os.environ.update(environment)
    table = noria.load(folder, device="cpu", ram=budget, mode="low").get_input_embeddings()
    dice = torch.Generator().manual_seed(0)

    @torch.inference_mode()
    def look_up(count: int) -> None:
        table(torch.randint(table.num_embeddings, (count,), generator=dice))

    return look_up


def main() -> None:
    with (
        models.random_llama() as llama,
        Contender(looker, llama.folder, llama.size // 4, {}) as ring,
        Contender(looker, llama.folder, llama.size // 4, {"NORIA_NO_IO_URING": "1"}) as threads,
    ):
        ring.wait(), threads.wait()
        table = Table("Cold rows of 4 KiB", "rows", "threads", "io_uring", "io_uring / threads")
        for count in (8, 64, 512, 4096):
            turns = {
                name: functools.partial(contender.run, count, warm=2, steps=10)
                for name, contender in (("threads", threads), ("ring", ring))
            }
            theirs, ours = map(seconds, alternate(turns, 9).values())
            table.row(count, duration(theirs), duration(ours), Ratio.of(ours, theirs))
