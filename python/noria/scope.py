"""Scopes: real tensors in a module for a while, for code that needs their addresses."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from noria import _core, private
from noria.errors import NoriaError
from noria.ghost import Ghost, assign, attributes_of, holders_in
from noria.saving import Saving, note_origin
from noria.weights import Finish, Place, Weight

_Holder = tuple[dict[str, Any], str]

# Threads share modules, so a loan lasts until the last scope that uses it has closed. Loans are
# found by the id of the ghost and by that of the real tensor.
_loans: dict[int, _Loan] = {}
_lock = threading.RLock()


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_lock)


class _Watched(torch.Tensor):
    """A real tensor on which an edit through `.data` counts as an edit."""

    if not TYPE_CHECKING:
        __torch_function__ = private.disabled_torch_function
        data = property(torch.Tensor.detach, torch.Tensor.data.__set__)


class _WatchedParameter(_Watched, nn.Parameter):
    """The same for a parameter, whose gradient gathers on the ghost."""

    if not TYPE_CHECKING:
        grad = property(
            lambda self: self._noria_ghost.grad,
            lambda self, value: setattr(self._noria_ghost, "grad", value),
        )


class _PassGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ghost: Ghost, real: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return real.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0], None


class _Loan:
    """One ghost's real tensor, the entries that hold it, and the scopes that use it."""

    def __init__(self, ghost: Ghost, real: torch.Tensor, *, in_slot: bool, watched: bool) -> None:
        self.ghost = ghost
        self.place = ghost._noria_place
        self.in_slot = in_slot  # rather than a copy, or a held tensor
        self.claim: _core.Claim | None = None
        self.holders: list[_Holder] = []
        self.users: list[Scope] = []
        if ghost.requires_grad:
            real = _PassGradient.apply(ghost, [real])
        is_parameter = isinstance(ghost, nn.Parameter)
        if ghost._noria_class is not None:
            real.__class__ = ghost._noria_class
        elif watched:
            real.__class__ = _WatchedParameter if is_parameter else _Watched
            vars(real)["_noria_ghost"] = ghost
        elif is_parameter:
            real.__class__ = nn.Parameter
        vars(real).update(attributes_of(ghost))
        self.real: torch.Tensor = real
        self.version = private.version(real)
        self._layout = self._present_layout()
        self.origin = note_origin(real, self.place) if self.place.weight.held is None else None

    def _present_layout(self) -> tuple[object, ...]:
        real = self.real
        return (
            private.storage_of(real),
            real.storage_offset(),
            real.shape,
            real.stride(),
            real.dtype,
        )

    def was_edited(self) -> bool:
        return private.version(self.real) != self.version or self._present_layout() != self._layout

    def keep_edit(self) -> None:
        """Make what has been done to the real tensor hold for the ghost."""
        values = self.real.detach()
        if self._present_layout() != self._layout:
            self._layout = self._present_layout()
            assign(self.ghost, values.clone())
        elif not self.in_slot and self.place.weight.held is None:
            self.ghost.data.copy_(values)
        if private.version(self.real) != self.version:
            torch.autograd.graph.increment_version(self.ghost)
        self.version = private.version(self.real)
        if self.origin is not None:
            self.origin.version = self.version

    def end(self) -> None:
        for table, name in self.holders:
            if table.get(name) is self.real:
                table[name] = self.ghost
        self.holders.clear()
        for key in (id(self.ghost), id(self.real)):
            if _loans.get(key) is self:
                del _loans[key]
        self.real = self.ghost  # a traceback may keep this object, and must not keep the slot


class Scope:
    """Opens once. `close` can be repeated, and finishes whatever an interrupt cut short."""

    def __init__(self, module: nn.Module, *, write: bool = False, watched: bool = False) -> None:
        self._module = module
        self._write = write
        self._watched = watched
        self._leases: list[_core.Lease] = []
        self._requests: dict[Weight, tuple[_core.Lease, int]] = {}
        self._loans: list[_Loan] = []
        self._saving: Saving | None = None
        #: The names of weights that were edited although no scope had `write`.
        self.undeclared: list[str] = []

    def _ghosts(self) -> Iterator[tuple[Ghost, _Holder]]:
        for table, name, tensor in holders_in(self._module):
            if type(tensor) is Ghost:
                yield tensor, (table, name)
            elif loan := _loans.get(id(tensor)):
                yield loan.ghost, (table, name)

    def devices(self) -> set[torch.device]:
        with _lock:
            return {ghost.device for ghost, _ in self._ghosts()}

    @private.untraced
    def open(self, *, compiled: bool = False) -> None:
        with _lock:
            found = list(self._ghosts())
        if not found:
            return
        if self._write:
            for ghost, _ in found:
                ghost._noria_place.weight.before_write()
        plans = {id(ghost): ghost._noria_place.resolve() for ghost, _ in found}
        # Each scope has a lease of its own, so that it waits for all of its weights or for none.
        self._lease([leased.weight for leased, _ in plans.values() if leased is not None])
        with _lock, private.no_inference_mode(False), private.no_transforms():
            for ghost, holder in found:
                self._borrow(ghost, holder, *plans[id(ghost)])
            self._refresh_rnns()
        if torch.is_grad_enabled() and private.saved_hooks_allowed():
            # A dispatch mode would turn torch.compile off.
            self._saving = Saving(notes_casts=private.autocast_enabled() and not compiled)
            self._saving.begin()

    def _lease(self, weights: list[Weight]) -> None:
        for runtime in dict.fromkeys(weight.runtime for weight in weights):
            own = [weight for weight in dict.fromkeys(weights) if weight.runtime is runtime]
            lease = runtime.acquire([(weight.id, self._write, None) for weight in own])
            self._leases.append(lease)
            self._requests.update((weight, (lease, index)) for index, weight in enumerate(own))

    def _borrow(
        self, ghost: Ghost, holder: _Holder, leased: Place | None, finish: Finish | None
    ) -> None:
        loan = _loans.get(id(ghost))
        if loan is None:
            loan = self._lend(ghost, leased, finish)
        elif leased is not None and loan.claim is not None and self not in loan.users:
            self._requests[leased.weight][0].guard(loan.claim)
        if self not in loan.users:
            self._loans.append(loan)
            loan.users.append(self)
        _loans[id(ghost)] = _loans[id(loan.real)] = loan
        table, name = holder
        if table.get(name) is ghost:
            loan.holders.append(holder)
            table[name] = loan.real
        if any(user._write for user in loan.users):
            self._declare_write(loan)

    def _lend(self, ghost: Ghost, leased: Place | None, finish: Finish | None) -> _Loan:
        real: Any = None
        claim = None
        in_slot = False
        if leased is not None:
            lease, index = self._requests[leased.weight]
            memory, _, claim = lease.bytes(index)
            # Without DLPack there is no telling when the last tensor over a slot has died.
            tracked = leased.weight.context.backend.dlpack is not None
            real = leased.build(memory if tracked else memory.clone())
            in_slot = tracked and finish is None
        if finish is not None:
            real = finish(real, False)
        loan = _Loan(ghost, real, in_slot=in_slot, watched=self._watched)
        loan.claim = claim
        return loan

    @staticmethod
    def _declare_write(loan: _Loan) -> None:
        for user in loan.users:
            if loan.in_slot and loan.place.weight in user._requests:
                lease, index = user._requests[loan.place.weight]
                lease.mark_written(index)

    def _refresh_rnns(self) -> None:
        for module in self._module.modules():
            if isinstance(module, nn.RNNBase):
                private.refresh_flat_weights(module)

    @private.untraced
    def close(self) -> None:
        if self._saving is not None:
            self._saving.end()
            self._saving = None
        try:
            self._keep_edits()
        finally:
            self._give_back()

    def _keep_edits(self) -> None:
        with _lock:
            for loan in (loan for loan in self._loans if self in loan.users):
                edited = loan.was_edited()
                declared = any(user._write for user in loan.users)
                if edited and not declared:
                    self.undeclared.append(loan.place.weight.name)
                    self._declare_write(loan)
                    loan.place.weight.before_write()
                if edited or self._write:
                    loan.place.weight.forget_snapshot()
                    loan.keep_edit()

    def _give_back(self) -> None:
        with _lock:
            if self._loans:
                self._leave_loans()
                self._refresh_rnns()
                self._loans.clear()
            self._requests.clear()
        while self._leases:
            self._leases.pop().release()

    def _leave_loans(self) -> None:
        for loan in self._loans:
            if self in loan.users:
                loan.users.remove(self)
            if not loan.users:
                loan.end()


class _Onload:
    def __init__(self, module: nn.Module, like: torch.device | None, write: bool) -> None:
        self._module, self._like, self._write = module, like, write
        self._scopes: list[Scope] = []

    def __enter__(self) -> Self:
        scope = Scope(self._module, write=self._write, watched=True)
        if self._like is not None:
            for device in scope.devices():
                if self._like.type != device.type or self._like.index not in (None, device.index):
                    raise ValueError(
                        f"like= is on {self._like}, but the module is offloaded to {device}; "
                        "move the input there, or leave like= out"
                    )
        self._scopes.append(scope)
        try:
            scope.open()
        except BaseException:
            self._scopes.pop().close()
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        scope = self._scopes[-1]
        try:
            scope.close()
        except BaseException:
            scope.close()
            raise
        finally:
            self._scopes.pop()
        if scope.undeclared and kind is None:
            raise NoriaError(
                f"{scope.undeclared[0]!r} was edited inside noria.onload(); the edit holds, but "
                "pass write=True to declare it"
            )

    def __del__(self) -> None:
        # An interrupt can come between the end of the block and the first line of __exit__.
        while self._scopes:
            self._scopes.pop().close()


def onload(
    module: nn.Module, like: torch.Tensor | torch.device | str | None = None, write: bool = False
) -> _Onload:
    """A context manager inside which `module` has real tensors, for code that needs pointers.

    It does nothing for a module that noria does not own. Its exit does not wait for the weights
    to leave, and a tensor that is kept past it stays valid, and in the budget, until it dies.

    Args:
        module: All of its weights must fit in the budget at once.
        like: A tensor or a device that the weights must be on.
        write: Whether the weights will be edited. Without it, an edit raises at the exit.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"onload takes a module, not a {type(module).__name__}")
    if isinstance(like, torch.Tensor):
        like = like.device
    return _Onload(module, None if like is None else torch.device(like), write)
