"""Draws step time against budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

STYLES = {"floor": ("#777777", "--", ""), "noria": ("#0b62c4", "-", "o")}
PEER_STYLE = ("#d9700a", "-", "s")


def step_time(
    path: Path, budgets: Sequence[int], cases: Mapping[str, Mapping[str, Sequence[float]]]
) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (case, curves) in zip(figure.subplots(1, len(cases)), cases.items(), strict=True):
        for name, times in curves.items():
            color, line, marker = STYLES.get(name, PEER_STYLE)
            mebibytes = [budget / 2**20 for budget in budgets]
            axes.plot(mebibytes, times, color=color, linestyle=line, marker=marker, label=name)
        axes.set(title=f"Weights {case}", xlabel="budget (MiB)", ylabel="seconds a token")
        axes.set_ylim(0, 1.1 * max(map(max, curves.values())))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "noria"}):
        figure.savefig(path, metadata={"Date": None})
