"""From a cold page cache to the first token, beside plain from_pretrained."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path

from bench import machine, models
from bench.harness import Contender, Ratio, Sample, Step, Table, alternate, duration, mebibytes

PROMPT_TOKENS = 8
REST_SECONDS = 5  # long enough for a hypervisor to take free memory back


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


def _rest(_: int) -> None:
    time.sleep(REST_SECONDS)


def main() -> None:
    with models.random_llama() as llama, Contender(starter, llama.folder) as process:

        def cold(budget: int | str | None, before: Callable[[int], None]) -> Sample:
            machine.drop_cache(llama.folder)
            before(llama.size * 5 // 4)
            return process.run(budget)

        budgets: dict[str, int | str | None] = {
            mebibytes(llama.size // share): llama.size // share for share in (16, 4, 2)
        }
        budgets |= {"auto": "auto", "plain": None}
        for warm_up in ("auto", None):  # imports and kernels, which both sides share
            process.run(warm_up)
        table = Table(
            f"Cold start to the first token, {mebibytes(llama.size)} Llama",
            *(
                "free memory",
                "budget",
                "from_pretrained",
                "noria",
                "noria / plain",
                "target",
                "read",
            ),
        )
        for case, before in (("just used", machine.touch_free_memory), ("long idle", _rest)):
            turns = {k: functools.partial(cold, v, before) for k, v in budgets.items()}
            samples = alternate(turns, 5 if before is not _rest else 3)
            plain = [sample.result for sample in samples.pop("plain")]
            for name, own in samples.items():
                ours = [sample.result for sample in own]
                ratio = Ratio.of(ours, plain)
                times = duration(plain), duration(ours)
                table.row(
                    case, name, *times, ratio, ratio.against(1), mebibytes(own[-1].read_bytes)
                )
