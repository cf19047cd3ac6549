"""The runtime's plan, as data and as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from noria import _core
from noria.text import format_size, printable, table

if TYPE_CHECKING:
    from noria.attachment import Attachment, Member
    from noria.context import Weight

_PLACES = {_core.TIER_DEVICE: "vram", _core.TIER_HOST: "ram", _core.TIER_DISK: "disk"}


class Row(NamedTuple):
    """The weights of one component that are kept in one place for one reason."""

    component: str
    role: str
    kept_in: str  # "vram", "ram" or "disk"
    weights: int
    size: int
    why: str


@dataclass(frozen=True, repr=False)
class Plan:
    """What is kept where, and what a step moves. Sizes are bytes; vram's are 0 on the CPU."""

    device: str
    vram_budget: int
    ram_budget: int
    least_vram: int  # the smallest budgets that work
    least_ram: int
    window: int  # the room through which streamed weights pass
    staging: int
    kept_vram: int
    kept_ram: int
    step_read_bytes: int  # moved by a step that uses every weight once
    step_upload_bytes: int
    rows: tuple[Row, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)  # components, and why

    def __repr__(self) -> str:
        lines = [*self._table(), *(f"{name}: {why}" for name, why in self.left_out.items())]
        tiers = [
            ("vram", self.vram_budget, self.least_vram, self.kept_vram, self.window),
            ("ram", self.ram_budget, self.least_ram, self.kept_ram, self.staging),
        ]
        if not self.vram_budget:
            tiers = [("ram", self.ram_budget, self.least_ram, self.kept_ram, self.window)]
        for tier, *sizes in tiers:
            budget, least, kept, window = map(format_size, sizes)
            lines.append(f"{tier}: {budget} ({kept} kept, {window} to stream); at least {least}")
        step = f"a step on {self.device} reads {format_size(self.step_read_bytes)}"
        if self.vram_budget:
            step += f" and uploads {format_size(self.step_upload_bytes)}"
        return "\n".join(map(printable, [*lines, step]))

    def _table(self) -> Iterator[str]:
        if not self.rows:
            return
        cells = [("component", "role", "kept in", "weights", "size", "why")]
        for row in self.rows:
            figures = (f"{row.weights:,}", format_size(row.size))
            cells.append((row.component, row.role, row.kept_in, *figures, row.why))
        yield from table(cells, "<<<>><")

    def one_line(self) -> str:
        """The placements, for the log."""
        places: dict[str, Counter[str]] = {}
        for row in self.rows:
            places.setdefault(f"{row.component} ({row.role})", Counter())[row.kept_in] += row.size
        budgets = f"vram {format_size(self.vram_budget)}, " if self.vram_budget else ""
        parts = [f"on {self.device} in {budgets}ram {format_size(self.ram_budget)}"]
        for label, sizes in places.items():
            parts.append(
                f"{label}: " + ", ".join(f"{format_size(n)} {p}" for p, n in sizes.items())
            )
        parts += [f"{name}: {why}" for name, why in self.left_out.items()]
        return printable("; ".join(parts))


def plan_of(
    attachment: Attachment, left_out: Mapping[str, str], vram: int = 0, ram: int = 0
) -> Plan:
    """The present plan or, without its rows, the plan that other budgets would give."""
    summary = attachment.runtime.plan_preview(vram, ram)
    totals = attachment.runtime.stats()
    return Plan(
        device=str(attachment.context.device),
        vram_budget=0
        if attachment.options.backend.is_host
        else vram or totals["vram_budget_bytes"],
        ram_budget=ram or totals["ram_budget_bytes"],
        least_vram=summary["least_vram_bytes"],
        least_ram=summary["least_ram_bytes"],
        window=summary["window_bytes"],
        staging=summary["staging_bytes"],
        kept_vram=summary["kept_device_bytes"],
        kept_ram=summary["kept_host_bytes"],
        step_read_bytes=summary["step_read_bytes"],
        step_upload_bytes=summary["step_upload_bytes"],
        rows=() if vram or ram else tuple(_rows(attachment)),
        left_out=dict(left_out),
    )


def _rows(attachment: Attachment) -> Iterator[Row]:
    weights = attachment.context.weights()
    for name, member in attachment.members.items():
        own = [weight for weight in weights if weight.component == member.id]
        yield from _component_rows(name, member, own, attachment.tier)


def _component_rows(name: str, member: Member, weights: list[Weight], tier: int) -> Iterator[Row]:
    if member.plain_count:
        why = "resident" if member.stays_plain else "too small to stream"
        yield Row(name, member.role, _PLACES[tier], member.plain_count, member.plain_bytes, why)
    sizes: dict[tuple[int, str], list[int]] = {}
    for weight in weights:
        info = weight.info()
        kept = info["kept_rows"] * weight.row_bytes if info["kept_in"] != tier else 0
        if kept:
            sizes.setdefault((tier, "the most used experts"), []).append(kept)
        if kept < info["bytes"]:
            sizes.setdefault((info["kept_in"], info["reason"]), []).append(info["bytes"] - kept)
    for (kept_in, why), group in sorted(sizes.items()):
        yield Row(name, member.role, _PLACES[kept_in], len(group), sum(group), why)
