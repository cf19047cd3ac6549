"""A 1.1B Llama streamed from the disk, beside the loaded model and the floor."""

from __future__ import annotations

from bench import floor, machine, models
from bench.harness import Contender, Table, mebibytes


def main() -> None:
    with (
        models.random_llama() as llama,
        Contender(models.loaded, llama.folder) as loaded,
        Contender(models.streamed, llama.folder, llama.size // 4) as quarter,
        Contender(models.streamed, llama.folder, llama.size // 2) as half,
    ):
        for contender in (loaded, quarter, half):
            contender.wait()
        machine.drop_cache(llama.folder)
        title = f"Streaming a {mebibytes(llama.size)} bf16 Llama from the disk"
        table = Table(title, "budget", "tokens", *floor.COLUMNS)
        for share, ours in ((4, quarter), (2, half)):
            floor.require_same(ours, loaded, 8)
            ours.run(1, steps=2)
            budget = llama.size // share
            for tokens in (1, 8, 64):
                result = floor.Comparison.run(
                    ours, loaded, llama.folder, llama.used - budget, tokens, rounds=5
                )
                table.row(mebibytes(budget), tokens, *result.cells(1.15))
