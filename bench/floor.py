"""Times a streamed step beside the loaded one and the raw disk, and works out the floor."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from pathlib import Path

from bench import machine
from bench.harness import Contender, Ratio, Sample, alternate, duration, mebibytes, seconds

COLUMNS = ("loaded", "disk", "floor", "noria", "noria / floor", "target", "read", "peak RSS")


def raw_read(folder: Path, count: int, steps: int) -> Sample:
    """The time that the disk needs for `count` bytes, with nothing else running."""
    if count <= 0:
        return Sample(0, 0, 0, None)
    return Sample(count / machine.direct_read_rate(folder, count * steps), count, 0, None)


def require_same(ours: Contender, theirs: Contender, *args: object) -> None:
    if ours.run(*args, True).result != theirs.run(*args, True).result:
        raise SystemExit("the streamed model's output differs from the loaded model's")


@dataclass(frozen=True)
class Comparison:
    loaded: list[Sample]
    disk: list[Sample]
    ours: list[Sample]

    @classmethod
    def run(
        cls,
        ours: Contender,
        loaded: Contender,
        folder: Path,
        unkept_bytes: int,
        *args: object,
        rounds: int,
        steps: int = 1,
        warm: int = 1,
    ) -> Comparison:
        turns = {
            "loaded": lambda: loaded.run(*args, steps=steps),
            "ours": lambda: ours.run(*args, warm=warm, steps=steps),
            "disk": lambda: raw_read(folder, unkept_bytes, steps + warm),
        }
        return cls(**alternate(turns, rounds))

    @property
    def floor(self) -> list[float]:
        return list(map(max, seconds(self.loaded), seconds(self.disk)))

    def cells(self, target: float) -> tuple[str, ...]:
        """The values of COLUMNS."""
        ratio = Ratio.of(seconds(self.ours), self.floor)
        rate = statistics.median(sample.read_bytes / sample.seconds for sample in self.disk)
        return (
            duration(seconds(self.loaded)),
            f"{rate / 1e9:.2f} GB/s",
            duration(self.floor),
            duration(seconds(self.ours)),
            str(ratio),
            ratio.against(target),
            mebibytes(statistics.median(sample.read_bytes for sample in self.ours)),
            mebibytes(self.ours[-1].peak_rss),
        )
