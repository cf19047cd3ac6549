"""A model that is really larger than RAM. Opt-in: it writes 1.2 times the RAM to the disk.

Each contender wants all of the memory, so each turn is a new process with a cold cache.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from bench import machine, models
from bench.harness import (
    Contender,
    Ratio,
    Sample,
    Step,
    Table,
    alternate,
    duration,
    mebibytes,
    seconds,
)

LAYER_BYTES = 2 * (2 * 4096 * 4096 + 2 * 4096 * 512 + 3 * 4096 * 14336)
MAX_MEMORY_SHARES = (0.7, 0.85)


def main() -> None:
    ram = machine.total_ram()
    config = models.llama_config(round(1.2 * ram / LAYER_BYTES) - 1, 4096, 14336)
    with models.random_llama(config) as llama:

        def turn(prepare: Callable[..., Step], *args: object) -> Sample:
            machine.drop_cache(llama.folder)
            with Contender(prepare, llama.folder, *args) as contender:
                return contender.run(1, warm=1)

        turns = {"noria": functools.partial(turn, models.streamed, "auto")}
        for share in MAX_MEMORY_SHARES:
            name = f"accelerate, max_memory {mebibytes(ram * share)}"
            turns[name] = functools.partial(turn, models.accelerated, int(ram * share))
        turns["from_pretrained, mapped"] = functools.partial(turn, models.mapped)
        samples = alternate(turns, int(os.environ.get("NORIA_BENCH_ROUNDS", "3")))
    title = f"One token of a {mebibytes(llama.size)} Llama in {mebibytes(ram)} of RAM"
    table = Table(title, "contender", "step", "step / noria's", "read", "peak RSS")
    for name, theirs in samples.items():
        table.row(
            name,
            duration(seconds(theirs)),
            Ratio.of(seconds(theirs), seconds(samples["noria"])),
            mebibytes(theirs[-1].read_bytes),
            mebibytes(theirs[-1].peak_rss),
        )
