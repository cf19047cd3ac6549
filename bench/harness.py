"""Runs contenders in processes of their own, in turns, so that noise hits them all alike."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from bench import machine

Step = Callable[..., object]


@dataclass(frozen=True)
class Sample:
    """One turn of one contender. Times and bytes are for one step."""

    seconds: float
    read_bytes: float  # by the kernel's count
    peak_rss: int  # growth since before the contender was set up
    result: Any  # what the last step returned


def _serve(pipe: Connection, prepare: Callable[..., Step], args: Sequence[object]) -> None:
    try:
        machine.reset_peak_rss()
        base = machine.rss()
        step = prepare(*args)
        pipe.send(None)
        while (order := pipe.recv()) is not None:
            warm, count, step_args = order
            for _ in range(warm):
                step(*step_args)
            read, start = machine.read_bytes(), time.perf_counter()
            results = [step(*step_args) for _ in range(count)]
            seconds, read = time.perf_counter() - start, machine.read_bytes() - read
            pipe.send(Sample(seconds / count, read / count, machine.peak_rss() - base, results[-1]))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Contender:
    """A process in which `prepare(*args)`, a module-level function, has made a step to time.

    Memory is counted from after `prepare`'s module was imported.
    """

    start_method = "spawn"

    def __init__(self, prepare: Callable[..., Step], *args: object) -> None:
        context: Any = multiprocessing.get_context(self.start_method)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, prepare, args), daemon=True)
        self._process.start()
        theirs.close()
        self._ready = False

    def _receive(self) -> Any:
        answer = self._pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def wait(self) -> Contender:
        """Wait until it is set up. Contenders that are made together set up side by side."""
        if not self._ready:
            self._receive()
            self._ready = True
        return self

    def run(self, *args: object, warm: int = 0, steps: int = 1) -> Sample:
        """Time `steps` calls in a row. A `warm` call first takes away any head start."""
        self.wait()._pipe.send((warm, steps, args))
        sample: Sample = self._receive()
        return sample

    def __enter__(self) -> Contender:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.join(10)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def alternate(turns: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, list[Sample]]:
    """Give each its turn in every round, in an order that is reversed from round to round."""
    samples: dict[str, list[Sample]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed(list(turns)) if number % 2 else turns:
            samples[name].append(turns[name]())
    return samples


def seconds(samples: Sequence[Sample]) -> list[float]:
    return [sample.seconds for sample in samples]


@dataclass(frozen=True)
class Ratio:
    """The median of the rounds' ratios, with the least and the greatest."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"

    def against(self, target: float) -> str:
        return f"{'met' if self.median <= target else 'MISSED'}: {target:.2f}"


def duration(values: Sequence[float]) -> str:
    """The median, in a unit that suits it."""
    value = statistics.median(values)
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.0f} ms" if value >= 1e-2 else f"{value * 1e6:.1f} us"


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


class Table:
    """A Markdown table that is printed row by row, as results come in."""

    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n### {title}\n")
        self.row(*columns)
        self.row(*("---" for _ in columns))

    def row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
