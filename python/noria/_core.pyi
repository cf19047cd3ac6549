"""The binding of noria.h. Calls that can wait release the GIL.

NORIA_E_INVALID raises ValueError, NORIA_E_BUDGET BudgetError, NORIA_E_SOURCE SourceError, and every
other status NoriaError. Dictionaries have the field names of the C structs.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Final, Self, TypeAlias, TypeVar

_T = TypeVar("_T")
_Path: TypeAlias = str | PathLike[str]
# (weight, write, rows or None for all of it)
_Request: TypeAlias = tuple[int, bool, Sequence[int] | None]

VERSION: Final[str]
AUTO: Final[int]
NONE: Final[int]
TIER_DEVICE: Final[int]
TIER_HOST: Final[int]
TIER_DISK: Final[int]
DTYPE_RAW: Final[int]
DTYPE_F32: Final[int]
DTYPE_F16: Final[int]
DTYPE_BF16: Final[int]
DTYPE_F8_E4M3: Final[int]
DTYPE_F8_E5M2: Final[int]
KEEP_NOTHING: Final[int]
FIXED_LOOKAHEAD: Final[int]
NO_PAGE_CACHE: Final[int]
AUDIT: Final[int]
ROLE_MAIN: Final[int]
ROLE_AUX: Final[int]
ROLE_ONDEMAND: Final[int]
ROLE_RESIDENT: Final[int]
WEIGHT_TABLE: Final[int]
WEIGHT_EXPERTS: Final[int]
WEIGHT_SPILL: Final[int]

def parse_size(text: str, /) -> int: ...
def machine() -> dict[str, Any]: ...
def open_cpu() -> object: ...
def open_cuda(index: int, /) -> object: ...
def open_torch(impl: object, opaque: bool, granule_bytes: int, /) -> object: ...

class Runtime:
    def __new__(
        cls,
        backend: object,
        *,
        vram_bytes: int = 0,
        ram_bytes: int = 0,
        pinned_bytes: int = 0,
        flags: int = 0,
        lookahead_blocks: int = 0,
        sharers: int = 0,
        patience_ms: int = 0,
        spill_dir: _Path | None = None,
    ) -> Self: ...
    @property
    def closed(self) -> bool: ...
    def close(self) -> None: ...
    def plan(self) -> None: ...
    def resize(self, tier: int, nbytes: int, /) -> None: ...
    def drain(self, timeout_ms: int, /) -> None: ...
    def component_add(self, name: str, role: int, /) -> int: ...
    def component_evict(self, component: int, /) -> None: ...
    def reserve(self, component: int, tier: int, nbytes: int, /) -> None: ...
    def source_open(self, path: _Path, /) -> int: ...
    def source_locate(self, spans: Sequence[tuple[int, int]], /) -> list[tuple[int, int, int]]:
        """(address, bytes) to (source, offset, bytes); source 0 where it is no clean file's."""

    def weight_add(
        self,
        name: str,
        *,
        ranges: Sequence[tuple[int, int, int]] = (),
        memory: int = 0,
        memory_bytes: int = 0,
        stored: int = 0,
        served: int = 0,
        align_bytes: int = 0,
        flags: int = 0,
        row_bytes: int = 0,
        component: int = 0,
        block: int = 0,
        unit_with: int = 0,
    ) -> int: ...
    def weight_adopt(self, weight: int, /) -> None: ...
    def weight_remove(self, weight: int, /) -> None: ...
    def weight_read(self, weight: int, offset: int, nbytes: int, address: int, /) -> None: ...
    def weight_map(self, weight: int, /) -> object:
        """A DLPack capsule of the bytes, as 1-d uint8, which owns the mapping."""

    def weight_info(self, weight: int, /) -> dict[str, Any]: ...
    def acquire(self, requests: Sequence[_Request], aside: bool = False, /) -> Lease: ...
    def prefetch(self, requests: Sequence[_Request], /) -> None: ...
    def stats(self, component: int = 0, /) -> dict[str, int]: ...
    def plan_preview(self, vram_bytes: int = 0, ram_bytes: int = 0, /) -> dict[str, int]: ...
    def links_measure(self) -> tuple[float, float]: ...
    def trace_start(self, path: _Path, /) -> None: ...
    def trace_stop(self) -> None: ...

class Claim:
    """Stands for the tensors over one request of a lease."""

    @property
    def used(self) -> bool: ...

class Lease:
    """Ends when it is released or dies, and no tensor that it alone guards is left."""

    def bytes(self, index: int, /) -> tuple[Any, bool, Claim]:
        """Request `index` as a 1-d uint8 tensor, whether that has only its rows, and its claim."""

    def guard(self, claim: Claim, /) -> None:
        """Share the duty for tensors from another lease on the same weight."""

    def mark_written(self, index: int, /) -> None: ...
    def release(self, detach: bool = True, /) -> None:
        """With `detach`, nobody waits for the tensors that are left."""

class Weight:
    """The bytes behind ghosts. Removes itself from its runtime when it dies."""

    runtime: Runtime
    id: int  # 0 where no runtime serves the bytes
    row_bytes: int
    borrowed: object  # outlives the weight's place in the runtime
    def with_rows(self, rows: Sequence[int], function: Callable[[Any, bool], _T], /) -> _T:
        """Lease rows, call function(1-d uint8 tensor, whether it has only those), release."""

class Place:
    """A layout over a weight, and the real tensor that it last had.

    A subclass gives `build` and `resolve`, as noria.weights.Place does.
    """

    @property
    def weight(self) -> Any: ...
    def __init__(self, weight: Weight, rows: Sequence[int] | None, /) -> None: ...

class Stash:
    def __new__(
        cls,
        device: object,
        allocate: Callable[[int], tuple[int, int, object]],
        ram_bytes: int,
        pinned_bytes: int,
        sharers: int,
        spill_dir: _Path | None,
        runtime: Runtime | None,
        /,
    ) -> Self: ...
    @property
    def closed(self) -> bool: ...
    def park(
        self,
        key: int,
        place: tuple[int, int, object],
        nbytes: int,
        stream: int,
        stacked: bool,
        following: Sequence[int] | None,
        /,
    ) -> None: ...
    def take(
        self, key: int, stream: int, wanted: bool, following: Sequence[int] | None, /
    ) -> Any: ...
    def drop(self, key: int, /) -> None: ...
    def clear(self) -> None: ...
    def drain(self, timeout_ms: int, /) -> bool: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None: ...

def configure(**hooks: object) -> None: ...
def call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: list[Any],
    /,
) -> Any:
    """Lease the ghosts among the arguments, call with real tensors in their place, release."""

def torch_function(
    func: Callable[..., Any],
    types: tuple[type, ...],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    /,
) -> Any: ...
