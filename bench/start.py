"""From a cold page cache to the first token, beside plain from_pretrained."""

from __future__ import annotations

import functools
import gc
import time
from pathlib import Path

from bench import machine, models
from bench.harness import Contender, Ratio, Sample, Step, Table, alternate, duration, mebibytes

PROMPT_TOKENS = 8


def starter(folder: Path) -> Step:
    def start(budget: int | str | None) -> float:
        began = time.perf_counter()
        step = models.mapped(folder) if budget is None else models.streamed(folder, budget)
        step(PROMPT_TOKENS)
        taken = time.perf_counter() - began
        del step
        gc.collect()
        return taken

    return start


def main() -> None:
    with models.random_llama() as llama, Contender(starter, llama.folder) as process:

        def cold(budget: int | str | None) -> Sample:
            machine.drop_cache(llama.folder)
            return process.run(budget)

        budgets: dict[str, int | str | None] = {
            mebibytes(llama.size // share): llama.size // share for share in (16, 4, 2)
        }
        budgets |= {"auto": "auto", "plain": None}
        for warm_up in ("auto", None):  # imports and kernels, which both sides share
            cold(warm_up)
        samples = alternate({k: functools.partial(cold, v) for k, v in budgets.items()}, 3)
    times = {name: [sample.result for sample in turns] for name, turns in samples.items()}
    plain = times.pop("plain")
    title = f"Cold start to the first token, {mebibytes(llama.size)} Llama"
    table = Table(title, "budget", "from_pretrained", "noria", "noria / plain", "target", "read")
    for name, ours in times.items():
        ratio = Ratio.of(ours, plain)
        read = mebibytes(samples[name][-1].read_bytes)
        table.row(name, duration(plain), duration(ours), ratio, ratio.against(1), read)
