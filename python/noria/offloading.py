"""`offload`, `find` and `prefetch`, and who owns what when `offload` is called again."""

from __future__ import annotations

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from noria import _core, foreign, marks, policy, stages
from noria.components import Component, check_names, is_pipeline, named_modules, with_roles
from noria.context import Context
from noria.errors import NoriaError
from noria.ghost import ghosts_in, weight_of
from noria.homes import Home, Homes
from noria.options import Options
from noria.run import Offload, ownership
from noria.text import listed, quoted


def offload(
    target: object,
    *,
    device: str | int | torch.device = "auto",
    vram: int | str = "auto",
    ram: int | str = "auto",
    pinned: int | str = "auto",
    dtype: torch.dtype | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    granularity: str | None = None,
    layers: str | Sequence[str] | None = None,
    blocks_per_group: int = 1,
    lookahead: int | None = None,
    roles: Mapping[str, str] | None = None,
    scopes: type[nn.Module] | Sequence[type[nn.Module]] | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    **unknown: object,
) -> Offload:
    """Stream the weights of `target`, in place, inside hard budgets.

    Args:
        target: A module, a diffusers pipeline, or a dict of named modules under one budget.
        device: Where to compute.
        vram: The budget on the device: bytes, text such as "6GiB", or "auto".
        ram: The budget in host memory.
        pinned: The part of `ram` that may be page-locked.
        dtype: Casts floating weights on the way in, as from_pretrained would.
        checkpoint: A file, index or folder that fills meta parameters by name.
        mode: A preset: "full", "balanced" or "low". Other options override it.
        granularity: What moves together: "tensor", "leaf", "phase", "block" or "component".
        layers: Dotted paths to the lists of blocks, where they are not found by themselves.
        blocks_per_group: How many blocks move together.
        lookahead: Blocks to read ahead; 0 is synchronous, and None is as deep as pays.
        roles: "main", "aux", "ondemand" or "resident", by component name.
        scopes: More module classes whose code needs real tensors.
        spill_dir: Where edited weights, and those in no file, go when RAM has no room.

    Raises:
        ValueError: An option is wrong, or a meta tensor has no values.
        BudgetError: A budget is too small; `needed` bytes will do.
        SourceError: The checkpoint cannot be read.

    After an error the model is as it was.
    """
    options = Options.parse(
        device=device,
        vram=vram,
        ram=ram,
        pinned=pinned,
        dtype=dtype,
        checkpoint=checkpoint,
        mode=mode,
        granularity=granularity,
        layers=layers,
        blocks_per_group=blocks_per_group,
        lookahead=lookahead,
        roles=roles,
        scopes=scopes,
        spill_dir=spill_dir,
        **unknown,
    )
    return offload_homes(target, _checkpoint_homes(target, options.checkpoint), options)


def find(target: object) -> Offload | None:
    """The Offload of a model, a pipeline or any module in them, or None."""
    run = marks.run_of(target)
    if run is not None and run._attachment is not None:
        return run
    if not (isinstance(target, (nn.Module, Mapping)) or is_pipeline(target)):
        return None
    parts = target.components if is_pipeline(target) else target  # type: ignore[attr-defined]
    roots = parts.values() if isinstance(parts, Mapping) else [parts]
    return next(iter(_owners(root for root in roots if isinstance(root, nn.Module))), None)


def prefetch(*modules: nn.Module) -> None:
    """Hint that these modules come next, in this order. It does not wait."""
    wanted: dict[Context, dict[int, None]] = {}
    for module in modules:
        if not isinstance(module, nn.Module):
            raise ValueError(f"prefetch takes modules, not a {type(module).__name__}")
        for weight in map(weight_of, ghosts_in(module)):
            # Which rows of a table or which experts will be used is not known yet.
            if weight.id and not weight.flags & (_core.WEIGHT_TABLE | _core.WEIGHT_EXPERTS):
                wanted.setdefault(weight.context, {})[weight.id] = None
    for context, ids in wanted.items():
        context.runtime.prefetch([(number, False, None) for number in ids])


def offload_homes(target: object, homes: Homes, options: Options) -> Offload:
    """`offload` with checked options, and with `homes` for the meta tensors."""
    modules = named_modules(target)
    with ownership:
        owners = _owners(modules.values())
        # A run that lies wholly inside the target is taken over. Any other keeps what it shares.
        inside = {id(module) for root in modules.values() for module in root.modules()}
        earlier = marks.run_of(target) if is_pipeline(target) else None
        ours = [
            run
            for run in owners
            if run is earlier or all(id(part.module) in inside for part in run._open.components())
        ]
        shared = [n for n, m in modules.items() if marks.run_of(m) not in (None, *ours)]
        if len(shared) == len(modules):
            return _adjust_owner(modules, homes, options)
        check_names("roles=", options.roles, modules)
        components, left_out = _sort_out(with_roles(modules, options), shared, options)
        run = ours[0] if ours else Offload()
        _configure(run, ours, components, homes, options, left_out)
        if is_pipeline(target):
            marks.mark(target, run)
            if id(target) not in run._stage_hooks:
                run._stage_hooks[id(target)] = stages.watch_last_step(target, components, prefetch)
        return run


def _owners(roots: Iterable[nn.Module]) -> list[Offload]:
    runs = (marks.run_of(module) for root in roots for module in root.modules())
    return [run for run in dict.fromkeys(runs) if run is not None and run._attachment is not None]


def _adjust_owner(modules: Mapping[str, nn.Module], homes: Homes, options: Options) -> Offload:
    """The target is a part of something larger, so the options go to the whole of that."""
    owners = _owners(modules.values())
    if len(owners) > 1:
        raise ValueError(
            f"{listed(modules)} already belong to {len(owners)} other offloaded models; "
            "close those first"
        )
    run = owners[0]
    whole = {part.name: part.module for part in run._open.components()}
    check_names("roles=", options.roles, whole)
    _configure(run, [run], with_roles(whole, options), homes, options, run._left_out)
    return run


def _sort_out(
    components: Sequence[Component], shared: Sequence[str], options: Options
) -> tuple[list[Component], dict[str, str]]:
    """The components to take, and why each of the others is left out."""
    taken, left_out, obstacles = [], {}, []
    for component in components:
        name, module, _ = component
        foreign.refuse_hooks(name, module)
        owner = marks.run_of(module)
        if name in shared and owner is not None:
            if owner._options.device != options.device:
                raise ValueError(
                    f"{quoted(name)} is shared with a model on {owner._options.device}; "
                    "pass that device, or close the other first"
                )
            left_out[name] = "shared, and inside the budget of its first owner"
        elif obstacle := policy.obstacle(module):
            left_out[name] = f"left as it was: {obstacle}"
            obstacles.append(f"{quoted(name)} cannot be offloaded: {obstacle}")
        else:
            taken.append(component)
    if not taken:
        raise NoriaError(obstacles[0])
    for message in obstacles:
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return taken, left_out


def _configure(
    run: Offload,
    present: Sequence[Offload],
    components: Sequence[Component],
    homes: Homes,
    options: Options,
    left_out: dict[str, str],
) -> None:
    """Make `run` hold `components` under `options`, in place of the `present` runs."""
    if list(present) == [run] and _can_carry_on(run, components, options):
        before = run._options
        changed = (options.vram, options.ram) != (before.vram, before.ram)
        if changed:
            run._resize(options)
        try:
            changed |= run._extend(components, homes, options)
        except BaseException:
            run._resize(before)
            raise
    else:
        _start_afresh(run, present, components, homes, options)
        changed = True
    run._left_out = left_out
    if changed:
        run._log_placements()


def _can_carry_on(run: Offload, components: Sequence[Component], options: Options) -> bool:
    """Whether at most the budgets change, and at most something is added to the model."""
    old = run._options
    comparable = dataclasses.replace(
        options,
        vram=old.vram,
        ram=old.ram,
        dtype=old.dtype,
        checkpoint=old.checkpoint,
        roles=old.roles,
    )
    if comparable != old or options.keeps_nothing != run._open.keeps_nothing:
        return False
    if any(policy.would_cast(part.module, options.dtype) for part in run._open.components()):
        return False
    new = {part.name: part for part in components}
    held = run._open.components()
    return len(held) == len(run._open.members) and all(
        name in new and role == new[name].role and module in new[name].module.modules()
        for name, module, role in held
    )


def _start_afresh(
    run: Offload,
    present: Sequence[Offload],
    components: Sequence[Component],
    homes: Homes,
    options: Options,
) -> None:
    """Hand the weights from the present runtimes to a new one, as mappings that take no RAM."""
    detached = []
    try:
        for old in present:
            state = (old._open.components(), dataclasses.replace(old._options, dtype=None))
            old._detach(use_heap=False)
            detached.append((old, *state))
        run._attach(components, homes, options)
    except BaseException:
        for old, old_components, old_options in detached:
            old._attach(old_components, {}, old_options)
        raise


def _checkpoint_homes(target: object, checkpoint: str | None) -> Homes:
    homes: dict[torch.Tensor, Home] = {}
    if checkpoint is None:
        return homes
    from noria.loading.meta_models import homes_for  # which imports this module

    empty = {name: module for name, module in named_modules(target).items() if _has_meta(module)}
    if not empty and find(target) is None:
        raise ValueError(
            "checkpoint= fills meta parameters, and this model has none; "
            "build it under torch.device('meta'), or leave checkpoint= out"
        )
    for name, module in empty.items():
        # Components have a folder each, as diffusers saves them. One alone may have it all.
        folder = os.path.join(checkpoint, name)
        lone = isinstance(target, nn.Module) or (len(empty) == 1 and not os.path.isdir(folder))
        homes.update(homes_for(module, checkpoint if lone else folder))
    return homes


def _has_meta(module: nn.Module) -> bool:
    return any(t.is_meta for t in itertools.chain(module.parameters(), module.buffers()))
