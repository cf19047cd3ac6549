"""`noria plan`: what would be kept where, and what a step would cost at several budgets."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from noria import _core
from noria.cli.model import requested
from noria.cli.terminal import Progress, libraries_hushed
from noria.loading import load_request
from noria.offloading import find
from noria.run import Offload
from noria.text import format_size, printable, table

_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)
_MOST_TRIES = 8


def main(arguments: Namespace) -> int:
    request, options = requested(arguments)
    with Progress() as progress:
        progress.show(f"loading {arguments.model}")
        with libraries_hushed():
            target = load_request(request, options)
        run = find(target)
        assert run is not None
        progress.show("measuring the links")
        rates = run._runtime.links_measure()

    size, mixture = run.stats().size, _mixture(target, run)
    print(printable(f"{arguments.model}: {type(target).__name__}, {format_size(size)} of weights"))
    print(f"\n{run.plan()}\n")
    links = {"the disk reads": rates[0], "the device takes": rates[1]}
    print("; ".join(f"{name} {format_size(rate)}/s" for name, rate in links.items() if rate))
    step = "that uses every weight"
    if mixture.nbytes:
        step = f"of one token, routed to {mixture.routed} of {mixture.total} experts,"
    print(f"A step {step} takes this long, or as long as its compute:\n")
    print(*table(list(_costs(run, rates, mixture)), ">>>><"), sep="\n")
    return 0


class _Mixture(NamedTuple):
    nbytes: int = 0  # of all the experts
    routed: int = 1
    total: int = 1

    def moved(self, by_all: int) -> int:
        """One token's share of what using every weight moves. Experts are the last to be kept."""
        return by_all - min(by_all, self.nbytes) * (self.total - self.routed) // self.total


def _mixture(target: Any, run: Offload) -> _Mixture:
    fused = [w for w in run._open.context.weights() if w.flags & _core.WEIGHT_EXPERTS]
    if not fused or not hasattr(target.config, "get_text_config"):
        return _Mixture()
    routed = getattr(target.config.get_text_config(), "num_experts_per_tok", None)
    count = fused[0].nbytes // fused[0].row_bytes
    if not isinstance(routed, int) or not 0 < routed < count:
        return _Mixture()
    return _Mixture(sum(weight.nbytes for weight in fused), routed, count)


def _costs(run: Offload, rates: Sequence[float], mixture: _Mixture) -> Iterator[tuple[str, ...]]:
    """Yield a table over the budget of the tier that computes. Other tiers keep theirs."""
    now, size = run.plan(), run.stats().size
    tier, present, least = (
        ("vram", now.vram_budget, now.least_vram)
        if now.vram_budget
        else ("ram", now.ram_budget, now.least_ram)
    )
    budgets = {int(size * share): "" for share in _SHARES if size * share > least}
    budgets[_room_for_all(run, tier, max(size, least))] = "all of it fits"
    budgets |= {least: "the smallest that works", present: "this plan"}
    yield f"--{tier}", "read", "uploaded" if now.vram_budget else "", "a step", ""
    for budget, remark in sorted(budgets.items()):
        plan = run._preview(**{tier: budget})
        moved = [mixture.moved(n) for n in (plan.step_read_bytes, plan.step_upload_bytes)]
        # Reads and uploads overlap, so the slower link sets the time.
        seconds = max((n / rate for n, rate in zip(moved, rates, strict=True) if rate), default=0)
        read, uploaded = map(format_size, moved)
        time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
        yield format_size(budget), read, uploaded if now.vram_budget else "", time, remark


def _room_for_all(run: Offload, tier: str, budget: int) -> int:
    """Return a budget, from `budget` up, under which a step moves nothing. Padding needs some."""
    for _ in range(_MOST_TRIES):
        plan = run._preview(**{tier: budget})
        moved = plan.step_upload_bytes if tier == "vram" else plan.step_read_bytes
        if not moved:
            break
        budget += moved
    return budget
