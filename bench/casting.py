"""A bf16 checkpoint run as fp32, with the cast in the loader threads."""

from __future__ import annotations

import torch

from bench import floor, machine, models
from bench.harness import Contender, Table, mebibytes


def main() -> None:
    with models.random_llama() as llama:
        budget = 2 * llama.size // 4
        with (
            Contender(models.loaded, llama.folder, torch.float32) as loaded,
            Contender(models.streamed, llama.folder, budget, torch.float32) as ours,
        ):
            loaded.wait()
            machine.drop_cache(llama.folder)
            floor.require_same(ours, loaded, 8)
            ours.run(1, steps=2)
            title = f"A {mebibytes(llama.size)} bf16 Llama run as fp32"
            table = Table(title, "budget", "tokens", *floor.COLUMNS)
            for tokens in (1, 64):
                # A kept byte stands for half a byte on the disk.
                result = floor.Comparison.run(
                    ours, loaded, llama.folder, llama.used - budget // 2, tokens, rounds=5
                )
                table.row(mebibytes(budget), tokens, *result.cells(1.10))
