"""`noria plan`: what would be kept where, and what a step would cost at several budgets."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from noria.cli.terminal import Progress, libraries_hushed, table
from noria.loading import load_request
from noria.loading.repository import Repository
from noria.loading.request import Request
from noria.offloading import find
from noria.options import Options
from noria.plan import Plan
from noria.run import Offload
from noria.text import format_size, printable

_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)
_MOST_TRIES = 8


def main(arguments: Namespace) -> int:
    options = Options.parse(
        device=arguments.device, ram=arguments.ram, vram=arguments.vram, dtype=arguments.dtype
    )
    request = Request(
        Repository(arguments.model),
        dtype=options.dtype,
        trust_remote_code=arguments.trust_remote_code,
    )
    with Progress() as progress:
        progress.show(f"loading {arguments.model}")
        with libraries_hushed():
            target = load_request(request, options)
        run = find(target)
        assert run is not None
        progress.show("measuring the links")
        read_rate, upload_rate = run._runtime.links_measure()

    size = run.stats().size
    print(printable(f"{arguments.model}: {type(target).__name__}, {format_size(size)} of weights"))
    print(f"\n{run.plan()}\n")
    links = {"the disk reads": read_rate, "the device takes": upload_rate}
    print("; ".join(f"{name} {format_size(rate)}/s" for name, rate in links.items() if rate))
    print(
        "A step that uses every weight takes at least this long, and longer if its compute does.\n"
    )
    print(*table(list(_costs(run, read_rate, upload_rate)), ">>>><"), sep="\n")
    return 0


def step_seconds(plan: Plan, read_rate: float, upload_rate: float) -> float:
    """Reads and uploads overlap, so the slower link sets the time."""
    links = ((plan.step_read_bytes, read_rate), (plan.step_upload_bytes, upload_rate))
    return max((nbytes / rate for nbytes, rate in links if rate), default=0.0)


def _costs(run: Offload, read_rate: float, upload_rate: float) -> Iterator[tuple[str, ...]]:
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
        seconds = step_seconds(plan, read_rate, upload_rate)
        uploaded = format_size(plan.step_upload_bytes) if now.vram_budget else ""
        time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
        yield format_size(budget), format_size(plan.step_read_bytes), uploaded, time, remark


def _room_for_all(run: Offload, tier: str, budget: int) -> int:
    """Return a budget, from `budget` up, under which a step moves nothing. Padding needs some."""
    for _ in range(_MOST_TRIES):
        plan = run._preview(**{tier: budget})
        moved = plan.step_upload_bytes if tier == "vram" else plan.step_read_bytes
        if not moved:
            break
        budget += moved
    return budget
