"""A 1.1B Llama streamed from the disk, beside the loaded model and the floor."""

from __future__ import annotations

import os
from collections.abc import Sequence
from unittest import mock

from bench import floor, machine, models
from bench.harness import Contender, Table, mebibytes

SHORT_SPIN = {"GOMP_SPINCOUNT": "3000"}


def _table(llama: models.Checkpoint, title: str, token_counts: Sequence[int]) -> None:
    with (
        Contender(models.loaded, llama.folder) as loaded,
        Contender(models.streamed, llama.folder, llama.size // 4) as quarter,
        Contender(models.streamed, llama.folder, llama.size // 2) as half,
    ):
        for contender in (loaded, quarter, half):
            contender.wait()
        machine.drop_cache(llama.folder)
        table = Table(title, "budget", "tokens", *floor.COLUMNS)
        for share, ours in ((4, quarter), (2, half)):
            floor.require_same(ours, loaded, 2)
            ours.run(1, steps=2)
            budget = llama.size // share
            for tokens in token_counts:
                # In a long step, the head start of one window is lost in the noise.
                effort = {"rounds": 5, "warm": 1} if tokens == 1 else {"rounds": 3, "warm": 0}
                unkept = llama.used - budget
                result = floor.Comparison.run(ours, loaded, llama.folder, unkept, tokens, **effort)
                table.row(mebibytes(budget), tokens, *result.cells(1.15))


def main() -> None:
    with models.random_llama() as llama:
        _table(llama, f"Streaming a {mebibytes(llama.size)} bf16 Llama from the disk", (1, 8, 64))
        # Idle OpenMP threads spin, which takes processor time from a disk that is emulated.
        with mock.patch.dict(os.environ, SHORT_SPIN):
            _table(llama, "The same with GOMP_SPINCOUNT=3000, on both sides", (1,))
