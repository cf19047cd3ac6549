"""A decoding step against the budget, beside accelerate, with and without the page cache."""

from __future__ import annotations

import statistics
from collections import defaultdict
from pathlib import Path

from bench import floor, machine, models, plot
from bench.harness import Contender, Ratio, Sample, Table, alternate, duration, mebibytes, seconds

SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)
PLOT = Path(__file__).parents[1] / "build" / "step-time.svg"


def _compare(
    llama: models.Checkpoint,
    copy: Path,
    budget: int,
    loaded: Contender,
    ours: Contender,
    peer: Contender,
) -> dict[str, dict[str, list[Sample]]]:
    """Cold, with the cache dropped before each step as if RAM were that small; then cached."""

    def cold(contender: Contender, warm: int) -> Sample:
        machine.drop_cache(copy if contender is peer else llama.folder)
        return contender.run(1, warm=warm)

    def cached(contender: Contender) -> Sample:
        machine.fill_cache(copy if contender is peer else llama.folder)
        return contender.run(1, warm=1, steps=2)

    floor.require_same(ours, loaded, 1)
    peer.run(1)
    from_disk = {
        "loaded": lambda: loaded.run(1),
        "accelerate": lambda: cold(peer, 0),
        "noria": lambda: cold(ours, 1),
        "disk": lambda: floor.raw_read(llama.folder, llama.used - budget, 2),
    }
    cases = {"from the disk": alternate(from_disk, 3)}
    from_cache = {
        "loaded": lambda: loaded.run(1, steps=2),
        "accelerate": lambda: cached(peer),
        "noria": lambda: cached(ours),
        "disk": lambda: Sample(0, 0, 0, None),
    }
    return cases | {"from the page cache": alternate(from_cache, 3)}


def _pair(ours: list[Sample], peer: list[Sample], field: str) -> str:
    medians = (statistics.median(getattr(s, field) for s in side) for side in (ours, peer))
    return " / ".join(map(mebibytes, medians))


def main() -> None:
    curves: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    # accelerate gets its own copy: the pages that it keeps mapped would be cache hits for noria.
    with (
        models.random_llama() as llama,
        models.random_llama() as copy,
        Contender(models.loaded, llama.folder) as loaded,
    ):
        table = Table(
            f"One token of a {mebibytes(llama.size)} Llama, beside accelerate",
            *("weights come", "budget", "floor", "noria", "accelerate", "noria / accelerate"),
            *("target", "read (noria / accelerate)", "peak RSS (noria / accelerate)"),
        )
        budgets = [int(llama.size * share) for share in SHARES]
        for budget in budgets:
            with (
                Contender(models.streamed, llama.folder, budget) as ours,
                Contender(models.accelerated, copy.folder, budget) as peer,
            ):
                loaded.wait(), peer.wait()
                machine.drop_cache(llama.folder)
                cases = _compare(llama, copy.folder, budget, loaded, ours, peer)
            for case, samples in cases.items():
                mine, theirs = samples["noria"], samples["accelerate"]
                times = {
                    "floor": floor.floor_of(samples["loaded"], samples["disk"]),
                    "noria": seconds(mine),
                    "accelerate": seconds(theirs),
                }
                ratio = Ratio.of(times["noria"], times["accelerate"])
                table.row(
                    *(case, mebibytes(budget), *map(duration, times.values())),
                    *(ratio, ratio.against(1)),
                    *(_pair(mine, theirs, "read_bytes"), _pair(mine, theirs, "peak_rss")),
                )
                for name, values in times.items():
                    curves[case][name].append(statistics.median(values))
    plot.step_time(PLOT, budgets, curves)
    print(f"\nThe plot is in {PLOT}.")
