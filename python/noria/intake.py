"""Gets a region's bytes from wherever they are: into the runtime, or into a plain tensor."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from noria import _core, context, ghost
from noria.context import Context, Weight
from noria.ghost import Ghost
from noria.homes import Computed, InFiles
from noria.policy import rows_of
from noria.survey import Region, View
from noria.swaps import Changes, exchange
from noria.text import quoted

_TRIM_EVERY_BYTES = 16 << 20


class Intake:
    """Serves one call of `offload`."""

    def __init__(self, ctx: Context, regions: Sequence[Region]) -> None:
        self._context = ctx
        self._freed_bytes = 0
        self._borrowed: dict[Region, Weight] = {}
        self._ranges: dict[Region, list[tuple[int, int, int]]] = {}
        source_of = cache(ctx.runtime.source_open)
        in_ram: dict[Region, tuple[int, int]] = {}
        for region in regions:
            home = region.home
            if isinstance(home, InFiles):
                parts = (part for part in home.ranges if part.size)
                self._ranges[region] = [(source_of(p.path), p.offset, p.size) for p in parts]
            elif isinstance(home, torch.Tensor) and home.is_cpu and home.nbytes:
                in_ram[region] = (home.data_ptr(), home.nbytes)
        located = ctx.runtime.source_locate(list(in_ram.values()))
        for region, found in zip(in_ram, located, strict=True):
            if found[0]:
                self._ranges[region] = [found]

    def has_file(self, region: Region) -> bool:
        return region in self._ranges

    def add(
        self, region: Region, *, unit_with: Weight | None, component: int, block: int
    ) -> Weight:
        """Register a region as a weight. Nothing about the model changes yet."""
        home: dict[str, Any]
        nbytes = region.nbytes
        if self._widens_on_device(region):
            nbytes = nbytes // region.served.itemsize * region.stored.itemsize
            home = {"ranges": self._ranges[region], "served": region.stored}
        elif self._streams_from_file(region):
            widest = max((view.dtype for view in region.views), key=lambda dtype: dtype.itemsize)
            home = {"ranges": self._ranges[region], "served": widest}  # which sets the alignment
            if region.stored != region.served:
                home["stored"] = region.stored
        else:
            home = {"memory": region.home if _can_borrow(region) else self._values(region)}
        flags, row_bytes = rows_of(region, nbytes)
        # The original of a cast must outlive any failure, so the result goes to disk.
        spills = "memory" in home and not _can_borrow(region)
        weight = self._context.add_weight(
            region.entry.name,
            flags=flags | (_core.WEIGHT_SPILL if spills else 0),
            row_bytes=row_bytes,
            unit_with=None if flags else unit_with,
            component=component,
            block=block,
            **home,
        )
        if "memory" in home and not spills:
            self._borrowed[region] = weight
        return weight

    def make_ghosts(self, region: Region, weight: Weight, changes: Changes) -> None:
        """Turn a region's tensors into ghosts of `weight`, and free what RAM they took."""
        if self._borrowed.pop(region, None) is not None:
            weight.adopt()
            if not any(view.entry.tensor.is_meta for view in region.views):
                changes.on_failure(partial(self._restore, region, weight))
                for view in region.views:
                    exchange(view.entry.tensor, self._ghost(region, view, weight))
                region.home = None
                self._count_freed(region.nbytes)
                return
        for view in region.views:
            changes.replace(view.entry.tensor, self._ghost(region, view, weight))

    def make_plain(self, region: Region, changes: Changes) -> None:
        """Give a region's tensors memory of their own on the device, unless they have it."""
        device = self._context.device
        if _is_settled(region, device) and not self.has_file(region):
            return
        flat = self._values(region)
        storage = flat.untyped_storage()
        borrowed = storage.nbytes() != region.nbytes or not storage.resizable()
        flat = flat.to(device, copy=borrowed)
        for view in region.views:
            changes.replace(view.entry.tensor, view.over(flat))

    def _streams_from_file(self, region: Region) -> bool:
        if not self.has_file(region) or _needs_reordering(region):
            return False
        return region.stored == region.served or context.can_cast(region.stored, region.served)

    def _widens_on_device(self, region: Region) -> bool:
        """Whether to upload the narrow bytes, and cast after the link."""
        return (
            not self._context.backend.is_host
            and self._streams_from_file(region)
            and region.stored.itemsize < region.served.itemsize
            and len(region.views) == 1
            and region.entry.tensor.is_contiguous()
        )

    def _ghost(self, region: Region, view: View, weight: Weight) -> torch.Tensor:
        widens = self._widens_on_device(region)
        dtype = region.stored if widens else view.dtype
        made = ghost.make_ghost(weight, dtype, view.entry.tensor.shape, view.stride, view.offset)
        return ghost.cast(made, view.dtype) if widens else made

    def _values(self, region: Region) -> torch.Tensor:
        """A region's bytes as served, as a 1-d CPU tensor."""
        home, view = region.home, region.views[0]
        if self.has_file(region):
            # Not through the mapping: that would fill the page cache and count as our memory.
            weight = self._context.add_weight(region.entry.name, ranges=self._ranges[region])
            values = self._read(weight).view(region.stored).to(region.served)
            if not _needs_reordering(region):
                return values
            values = values.view(view.dtype).view(view.entry.tensor.shape)
        elif isinstance(home, Computed):
            values = home.make().detach()
            if values.shape != view.entry.tensor.shape:
                raise ValueError(
                    f"{quoted(view.entry.name)} has the shape {list(view.entry.tensor.shape)}, "
                    f"but its values have {list(values.shape)}; check the model's config"
                )
        else:
            assert isinstance(home, torch.Tensor)
            return home.to("cpu", region.served)
        if values.stride() != view.stride or values.dtype != view.dtype or not values.is_cpu:
            laid_out = torch.empty_strided(
                values.shape, view.stride, dtype=view.dtype, device="cpu"
            )
            values = laid_out.copy_(values)
        return values.as_strided((values.numel(),), (1,))

    def _read(self, weight: Weight) -> torch.Tensor:
        flat = torch.empty(weight.nbytes, dtype=torch.uint8, device="cpu")
        self._context.runtime.weight_read(weight.id, 0, weight.nbytes, flat.data_ptr())
        return flat

    def _restore(self, region: Region, weight: Weight) -> None:
        flat = self._read(weight)
        for view in region.views:
            if isinstance(view.entry.tensor, Ghost):
                exchange(view.entry.tensor, view.over(flat))

    def _count_freed(self, nbytes: int) -> None:
        """glibc keeps freed blocks of up to 32 MiB, which would leave a second copy in RAM."""
        self._freed_bytes += nbytes
        if self._freed_bytes >= _TRIM_EVERY_BYTES:
            self._freed_bytes = 0
            trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
            if trim is not None:
                trim(0)


def _can_borrow(region: Region) -> bool:
    home = region.home
    return isinstance(home, torch.Tensor) and home.is_cpu and region.stored == region.served


def _needs_reordering(region: Region) -> bool:
    """A file is row-major, and a meta tensor need not be."""
    return isinstance(region.home, InFiles) and not region.entry.tensor.is_contiguous()


def _is_settled(region: Region, device: torch.device) -> bool:
    """Whether a region is on `device` as served, in memory that keeps nothing larger alive."""
    if region.stored != region.served or not isinstance(region.home, torch.Tensor):
        return False
    if any(
        v.entry.tensor.device != device or v.entry.tensor.dtype != v.dtype for v in region.views
    ):
        return False
    storage = region.home.untyped_storage()
    # The storage of a file's mapping cannot be resized.
    return storage.resizable() and storage.nbytes() <= 2 * region.nbytes
