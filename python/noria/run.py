"""Offload: the handle on a model whose weights noria streams."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

from torch import nn
from torch.utils.hooks import RemovableHandle

from noria import _core, foreign, marks
from noria.attachment import Attachment
from noria.components import Component, check_names
from noria.errors import NoriaError
from noria.homes import Homes
from noria.options import Options, parse_budget
from noria.plan import Plan, plan_of
from noria.stats import Stats, from_runtime
from noria.text import format_size

if TYPE_CHECKING:
    from noria.devices import Backend
    from noria.stash import Stash

_log = logging.getLogger("noria")

# Held while ownership changes. Models may share modules, so one lock serves them all.
ownership = threading.RLock()

_LONGEST_WAIT_MS = 2**32 - 1


class Offload:
    """An offloaded model or pipeline, from `noria.offload` or `noria.find`.

    The model keeps it alive. As a context manager it calls `close` at the end.
    """

    def __init__(self) -> None:
        self._attachment: Attachment | None = None
        self._left_out: dict[str, str] = {}
        self._last_stats: Stats | None = None
        self._stash: Stash | None = None
        self._stage_hooks: dict[int, list[RemovableHandle]] = {}  # by the id of their pipeline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._attachment is None else self.plan().one_line()
        return f"<noria.Offload {state}>"

    def stats(self) -> Stats:
        """What has moved and what is held; after `close`, the last figures."""
        if self._attachment is None and self._last_stats is not None:
            return self._last_stats
        components = {
            name: from_runtime(self._runtime.stats(member.id), member.role)
            for name, member in self._open.members.items()
        }
        return from_runtime(self._runtime.stats(), components=components)

    def plan(self) -> Plan:
        """What is kept where, and why. It prints as a table."""
        return plan_of(self._open, self._left_out)

    def resize(self, vram: int | str | None = None, ram: int | str | None = None) -> None:
        """Set new budgets, and return once they hold. After a BudgetError the old ones do."""
        budgets = {"vram": vram, "ram": ram}
        sizes = {tier: parse_budget(tier, n) for tier, n in budgets.items() if n is not None}
        with ownership:
            self._resize(dataclasses.replace(self._options, **sizes))  # type: ignore[arg-type]

    def evict(
        self,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        force: bool = False,
    ) -> list[str]:
        """Drop "ondemand" components from the device now, or with `force` any; return their names.

        `include` and `exclude` narrow the choice by name. What was dropped returns on its next use.
        """
        with ownership:
            attachment = self._open
            members = attachment.members
            included = self._names("include=", members if include is None else include)
            excluded = self._names("exclude=", exclude or ())
            chosen = [
                name
                for name, member in members.items()
                if name in included and name not in excluded
                if force or member.role == "ondemand"
            ]
            if plain := [name for name in chosen if members[name].stays_plain]:
                attachment.take(attachment.components(), {}, self._is_foreign, evicted=plain)
            for name in chosen:
                attachment.runtime.component_evict(members[name].id)
            return chosen

    def drain(self, timeout: float | None = 30) -> None:
        """Wait up to `timeout` seconds for background moves, and raise what failed among them."""
        if timeout is None:
            timeout = float("inf")
        if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout >= 0:
            raise ValueError(f"timeout={timeout!r} is not a time; pass seconds, 0 or more")
        self._runtime.drain(int(min(timeout * 1000, _LONGEST_WAIT_MS)))

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record reads, casts, copies, leases and stalls to `path`, for Perfetto or Chrome."""
        runtime = self._runtime
        runtime.trace_start(path)
        try:
            yield
        finally:
            if not runtime.closed:
                runtime.trace_stop()

    def close(self) -> None:
        """Make the weights plain CPU tensors again, edits included, and return the memory.

        If this raises, the model is still offloaded. Closing twice does nothing.
        """
        with ownership:
            if self._attachment is not None:
                self._detach(use_heap=True)

    @property
    def stash(self) -> Stash:
        """A Stash for gradients and activations, inside this run's budgets."""
        from noria.stash import Stash

        with ownership:
            if self._stash is None or self._stash.closed:
                options = self._options
                self._stash = Stash._within(
                    options.backend,
                    self._runtime,
                    pinned_bytes=options.pinned,
                    spill_dir=options.spill_dir,
                )
            return self._stash

    # The rest is for noria's own modules.

    @property
    def _open(self) -> Attachment:
        if self._attachment is None:
            raise NoriaError("this Offload is closed; call noria.offload again")
        return self._attachment

    @property
    def _runtime(self) -> _core.Runtime:
        return self._open.runtime

    @property
    def _options(self) -> Options:
        return self._open.options

    @property
    def _device(self) -> Backend:
        return self._options.backend

    def _preview(self, vram: int | str | None = None, ram: int | str | None = None) -> Plan:
        return plan_of(self._open, {}, parse_budget("vram", vram), parse_budget("ram", ram))

    def _names(self, option: str, names: str | Iterable[str]) -> Collection[str]:
        names = [names] if isinstance(names, str) else list(names)
        check_names(option, names, [*self._open.members, *self._left_out])
        return names

    def _is_foreign(self, module: nn.Module) -> bool:
        return marks.run_of(module) not in (None, self)

    def _resize(self, options: Options) -> None:
        old, runtime = self._options, self._runtime
        new_vram = options.vram != old.vram and not old.backend.is_host
        if new_vram:
            runtime.resize(_core.TIER_DEVICE, options.vram)
        try:
            if options.ram != old.ram:
                runtime.resize(_core.TIER_HOST, options.ram)
        except BaseException:
            if new_vram:
                runtime.resize(_core.TIER_DEVICE, old.vram)
            raise
        self._open.options = dataclasses.replace(old, vram=options.vram, ram=options.ram)

    def _attach(self, components: Sequence[Component], homes: Homes, options: Options) -> None:
        attachment = Attachment(options)
        try:
            attachment.take(components, homes, self._is_foreign)
        except BaseException:
            attachment.context.close()
            raise
        self._attachment = attachment
        self._mark_modules()

    def _extend(self, components: Sequence[Component], homes: Homes, options: Options) -> bool:
        self._open.options = options
        changed = self._open.take(components, homes, self._is_foreign)
        self._mark_modules()
        return changed

    def _mark_modules(self) -> None:
        for member in self._open.members.values():
            for module in member.live_modules():
                marks.mark(module, self)
                if not member.stays_plain:
                    foreign.stop_compiling(module)

    def _detach(self, *, use_heap: bool) -> None:
        attachment = self._open
        stats = self.stats()
        attachment.release(self._is_foreign, use_heap=use_heap, before_closing=self._close_stash)
        self._attachment, self._last_stats = None, stats
        while self._stage_hooks:
            for hook in self._stage_hooks.popitem()[1]:
                hook.remove()
        for member in attachment.members.values():
            for module in member.live_modules():
                marks.unmark(module, self)
                foreign.allow_compiling(module)

    def _close_stash(self) -> None:
        if self._stash is not None:
            self._stash.close()
            self._stash = None

    def _log_placements(self) -> None:
        if _log.isEnabledFor(logging.INFO):
            line = self.plan().one_line()
            if spilled := self.stats().bytes_spilled:
                line += f"; {format_size(spilled)} that no checkpoint holds went to the spill file"
            _log.info("offloaded %s", line)
