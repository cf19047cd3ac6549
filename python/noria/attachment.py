"""Ties components to one runtime: takes their tensors in, and hands them back, all or nothing."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from noria import _core, autoscope, blocks, distributed, policy, rows
from noria.components import Component
from noria.context import Context, Weight
from noria.errors import BudgetError
from noria.ghost import Ghost
from noria.handback import hand_back
from noria.homes import Homes
from noria.intake import Intake
from noria.options import ROLES, Options
from noria.survey import Entry, Region, Survey, is_ordinary, regions_of
from noria.swaps import Changes
from noria.text import listed


@dataclass(eq=False)
class Member:
    """A component inside a runtime. It holds the model weakly, because the model holds it."""

    id: int
    role: str
    modules: list[weakref.ref[nn.Module]] = field(default_factory=list)  # the root first
    plain_bytes: int = 0
    plain_count: int = 0
    stays_plain: bool = False

    def live_modules(self) -> Iterator[nn.Module]:
        return (module for ref in self.modules if (module := ref()) is not None)

    @property
    def root(self) -> nn.Module | None:
        """The outermost module that is left: merging an adapter drops the wrapper around it."""
        return next(self.live_modules(), None)


class Attachment:
    """One runtime, under one set of options."""

    def __init__(self, options: Options) -> None:
        flags = _core.KEEP_NOTHING if options.keeps_nothing else 0
        if options.lookahead is not None:
            flags |= _core.FIXED_LOOKAHEAD
        self.options = options
        self.keeps_nothing = options.keeps_nothing
        self.context = Context(
            options.backend,
            vram_bytes=options.vram,
            ram_bytes=options.ram,
            pinned_bytes=options.pinned,
            flags=flags,
            lookahead_blocks=options.lookahead or 0,
            sharers=distributed.sharers(),
            spill_dir=options.spill_dir,
        )
        self.runtime = self.context.runtime
        self.tier = _core.TIER_HOST if options.backend.is_host else _core.TIER_DEVICE
        self.members: dict[str, Member] = {}
        self._hooks: list[autoscope.Handle | RemovableHandle] = []
        self._block_numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._next_block = itertools.count(1)

    def components(self) -> list[Component]:
        roots = ((name, member.root, member.role) for name, member in self.members.items())
        return [Component(name, root, role) for name, root, role in roots if root is not None]

    def take(
        self,
        components: Sequence[Component],
        homes: Homes,
        is_foreign: Callable[[nn.Module], bool],
        evicted: Collection[str] = (),
    ) -> bool:
        """Take in the tensors that are not ours yet, and say whether there were any.

        Resident components that are named in `evicted` become ghosts.
        """
        modules = _modules_by_component(components, is_foreign)
        positions = blocks.positions(components, self.options)
        survey = Survey()
        for name, named in modules.items():
            survey.add(name, named)
        with torch.inference_mode(False), torch.no_grad(), Changes() as changes:
            changes.on_failure(partial(setattr, self, "members", dict(self.members)))
            for component in components:
                self._enrol(component, [module for _, module in modules[component.name]], changes)
            for name in evicted:
                _set(self.members[name], "stays_plain", False, changes)
            changed = self._take_tensors(components, survey, homes, positions, changes)
            if changed:
                self._remove_hooks()
                self._install_hooks()
        if changed:
            distributed.prepare()
        return changed

    def _enrol(self, component: Component, modules: list[nn.Module], changes: Changes) -> None:
        name, _, role = component
        if name not in self.members:
            number = self.runtime.component_add(name, ROLES.index(role))
            self.members[name] = Member(number, role, stays_plain=role == "resident")
        _set(self.members[name], "modules", [weakref.ref(module) for module in modules], changes)

    def _take_tensors(
        self,
        components: Sequence[Component],
        survey: Survey,
        homes: Homes,
        positions: dict[int, blocks.Position],
        changes: Changes,
    ) -> bool:
        entries = [e for e in survey.entries.values() if not isinstance(e.tensor, Ghost)]
        _refuse_homeless(entries, homes, self.options)
        casts = {name: policy.Casting(root, self.options.dtype) for name, root, _ in components}
        regions = regions_of(
            (entry for entry in entries if is_ordinary(entry.tensor)),
            lambda entry: homes[entry.tensor] if entry.tensor.is_meta else entry.tensor,
            lambda entry: casts[entry.component].dtype_of(entry),
        )
        resident = {r for r in regions if self.members[r.entry.component].stays_plain}
        held = sum(weight.nbytes for weight in self.context.weights())
        plain = resident | policy.small_regions([r for r in regions if r not in resident], held)
        if self._hooks and self._holds_already(regions, plain):
            return False

        intake = Intake(self.context, regions)
        weights = self._register(intake, [r for r in regions if r not in plain], positions)
        self._charge(plain, changes)
        for region, weight in weights.items():
            intake.make_ghosts(region, weight, changes)
        for region in regions:
            if region in plain:
                intake.make_plain(region, changes)
        changes.move_unusual((entry.tensor for entry in entries), self.context.device)
        changes.move_wrappers(survey.wrappers.values(), self.context.device)
        return True

    def _holds_already(self, regions: Sequence[Region], plain: set[Region]) -> bool:
        sizes = _bytes_by_component(plain)
        return (
            len(plain) == len(regions)
            and all(region.entry.tensor.device == self.context.device for region in regions)
            and all(member.plain_bytes == sizes[name] for name, member in self.members.items())
        )

    def _register(
        self,
        intake: Intake,
        regions: Sequence[Region],
        positions: dict[int, blocks.Position],
    ) -> dict[Region, Weight]:
        weights: dict[Region, Weight] = {}
        units: dict[tuple[str, int], Weight] = {}
        for region in regions:
            entry, member = region.entry, self.members[region.entry.component]
            module, attribute = entry.holders[0]
            block, unit = positions[id(module)]
            if block not in self._block_numbers:
                self._block_numbers[block] = next(self._next_block)
            # One operation takes a weight with its bias, and all the parts of a quantized one.
            alone = module if attribute in ("weight", "bias") else entry.whole
            key = (entry.component, id(alone if unit is None else unit))
            weight = weights[region] = intake.add(
                region,
                unit_with=units.get(key),
                component=member.id,
                block=self._block_numbers[block],
            )
            if not weight.flags & (_core.WEIGHT_TABLE | _core.WEIGHT_EXPERTS):
                units.setdefault(key, weight)
        return weights

    def _charge(self, plain: set[Region], changes: Changes) -> None:
        """Charge the plain tensors to the budget, and check that everything fits."""
        sizes = _bytes_by_component(plain)
        counts = Counter(region.entry.component for region in plain)
        growth = {name: sizes[name] - member.plain_bytes for name, member in self.members.items()}
        try:
            for name in sorted(growth, key=growth.__getitem__):
                member = self.members[name]
                if growth[name] > 0:
                    # A refusal must give a size that also covers the components after this one.
                    self._reserve(0, rest := sum(growth.values()), changes)
                    self._reserve(0, -rest, changes)
                self._reserve(member.id, growth.pop(name), changes)
                _set(member, "plain_bytes", sizes[name], changes)
                _set(member, "plain_count", counts[name], changes)
            self.runtime.plan()
        except BudgetError as error:
            raise BudgetError(
                f"{error}{self._other_fix(error)}", error.needed, error.tier
            ) from None

    def _reserve(self, component: int, nbytes: int, changes: Changes) -> None:
        if nbytes:
            self.runtime.reserve(component, self.tier, nbytes)
            changes.on_failure(partial(self.runtime.reserve, component, self.tier, -nbytes))

    def _other_fix(self, error: BudgetError) -> str:
        """The option, if any, that makes the least budget larger than it need be."""
        if error.tier == "ram" and not self.options.backend.is_host:
            return ""
        if self.options.mode == "full":
            return ", or leave out mode='full'"
        if resident := [name for name, member in self.members.items() if member.stays_plain]:
            return f", or do not keep {listed(resident)} resident"
        return "" if self.options.granularity == "tensor" else ", or pass granularity='tensor'"

    def release(
        self,
        is_foreign: Callable[[nn.Module], bool],
        *,
        use_heap: bool,
        before_closing: Callable[[], None],
    ) -> None:
        """Make every tensor a plain CPU one and close the runtime, or raise and change nothing."""
        seen: set[nn.Module] = set()
        modules = [
            module  # perhaps added since, or no longer under the root
            for member in self.members.values()
            for known in member.live_modules()
            for _, module in known.named_modules(seen)
            if not is_foreign(module)
        ]
        with torch.inference_mode(False), torch.no_grad(), Changes() as changes:
            self._remove_hooks()
            changes.on_failure(self._install_hooks)
            leaving = hand_back(self.context, modules, changes, use_heap=use_heap)
        before_closing()
        leaving.commit()

    def _install_hooks(self) -> None:
        roots = [component.module for component in self.components()]
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        self._hooks = [autoscope.install(roots, self.options.scopes), *rows.watch_experts(modules)]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _set(member: Member, attribute: str, value: object, changes: Changes) -> None:
    changes.on_failure(partial(setattr, member, attribute, getattr(member, attribute)))
    setattr(member, attribute, value)


def _bytes_by_component(regions: Collection[Region]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for region in regions:
        sizes[region.entry.component] += region.nbytes
    return sizes


def _modules_by_component(
    components: Sequence[Component], is_foreign: Callable[[nn.Module], bool]
) -> dict[str, list[tuple[str, nn.Module]]]:
    """Each module under the first component that has it."""
    seen: set[nn.Module] = set()
    return {
        name: [
            (path, module)
            for path, module in root.named_modules(seen, name if len(components) > 1 else "")
            if not is_foreign(module)
        ]
        for name, root, _ in components
    }


def _refuse_homeless(entries: Sequence[Entry], homes: Homes, options: Options) -> None:
    missing = [e.name for e in entries if e.tensor.is_meta and e.tensor not in homes]
    if missing and options.checkpoint is None:
        raise ValueError(
            f"there are no values for the meta tensors {listed(missing)}; "
            "pass checkpoint= to fill them, or use noria.load"
        )
    if missing:
        raise ValueError(
            f"the checkpoint {options.checkpoint!r} lacks the meta tensors {listed(missing)}; "
            "give those values first, or pass the model's own checkpoint"
        )
