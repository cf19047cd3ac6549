"""Scopes that open by themselves, around each call of a module whose code needs real tensors."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from noria import private
from noria.errors import BudgetError
from noria.ghost import Ghost, ghosts_in
from noria.scope import Scope

Classes = Sequence[type[nn.Module]]

# These take a fused path, with other bits, only if no weight has a __torch_function__.
_FUSED = (nn.TransformerEncoderLayer, nn.MultiheadAttention)
_PACKED = (torch.uint8, torch.int8, torch.int16, torch.int32)


def needs_scope(module: nn.Module, extra_classes: Classes | None = ()) -> bool:
    """Whether each call leases all of the module at once. Compiling is not counted."""
    return isinstance(module, (nn.RNNBase, *_FUSED, *(extra_classes or ()))) or _is_quantized(
        module
    )


def _is_quantized(module: nn.Module) -> bool:
    if next(module.children(), None) is not None or isinstance(module, nn.Embedding):
        return False
    tensors = [
        t for table in private.tensor_tables(module) for t in table.values() if t is not None
    ]
    return any(
        (_class_of(tensor) not in (torch.Tensor, nn.Parameter))
        or (tensor.dtype in _PACKED and tensor.dim() > 1)
        for tensor in tensors
    )


def _class_of(tensor: torch.Tensor) -> type:
    return (tensor._noria_class or torch.Tensor) if isinstance(tensor, Ghost) else type(tensor)


def _is_compiled(module: nn.Module) -> bool:
    own = vars(module)
    return private.is_compiled(own.get(private.CALL_ATTRIBUTE)) or private.is_compiled(
        own.get("forward")
    )


class _ScopedCall:
    """Stands in for a module's call, outside its hooks and outside any compiled code."""

    def __init__(self, module: nn.Module, *, compiled: bool, required: bool = False) -> None:
        self._module = weakref.ref(module)
        self.inner: Callable[..., Any] | None = vars(module).get(private.CALL_ATTRIBUTE)
        self._compiled = compiled
        self._required = required

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        call = self.inner or private.plain_call(module)
        if torch.compiler.is_compiling():  # so the scope of the compiled module is open
            return call(*args, **kwargs)
        if self._compiled or self._required:
            return self._in_scope(module, call, args, kwargs)
        if isinstance(module, (*_FUSED, nn.TransformerEncoder)) and module.training:
            return call(*args, **kwargs)
        # The encoder only looks at its first layer, to decide. Autocast must cache as it would.
        if isinstance(module, nn.TransformerEncoder) or (
            isinstance(module, _FUSED) and private.autocast_enabled()
        ):
            return _unnoticed(call, args, kwargs)
        return self._in_scope(module, call, args, kwargs)

    def _in_scope(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        scope = Scope(module)
        try:
            if self._open(scope):
                return call(*args, **kwargs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or their variables would keep the slots
            raise
        finally:
            try:
                scope.close()
            except BaseException:
                scope.close()
                raise
        return (
            _unnoticed(call, args, kwargs) if isinstance(module, _FUSED) else call(*args, **kwargs)
        )

    def _open(self, scope: Scope) -> bool:
        """False where the module does not fit, and ghosts can do the work one by one."""
        try:
            scope.open(compiled=self._compiled)
        except BudgetError:
            if self._required:
                raise
            return False
        return True


def _unnoticed(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with private.no_subclasses():
        return call(*args, **kwargs)


def _scope(module: nn.Module, *, compiled: bool, required: bool = False) -> None:
    _unscope(module)
    call = _ScopedCall(module, compiled=compiled, required=required)
    vars(module)[private.CALL_ATTRIBUTE] = call


def _unscope(module: nn.Module) -> None:
    call = vars(module).get(private.CALL_ATTRIBUTE)
    if isinstance(call, _ScopedCall):
        del vars(module)[private.CALL_ATTRIBUTE]
        if call.inner is not None:
            vars(module)[private.CALL_ATTRIBUTE] = call.inner


class _Compile:
    """Stands in for a module's `compile` method, which would otherwise drop the scope."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        module = self._module()
        assert module is not None
        type(module).compile(module, *args, **kwargs)
        _scope(module, compiled=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the module is not offloaded, and must load without noria.
        return functools.partial, (nn.Module.compile, self._module())


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (
        name == private.COMPILED_CHILD
        and child is not None
        and next(ghosts_in(child), None) is not None
    ):
        _scope(parent, compiled=True)


@functools.cache
def _watch_torch_compile() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


class Handle:
    """The scopes of some modules, which it does not keep alive."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = [weakref.ref(module) for module in modules]

    def remove(self) -> None:
        known = [each for ref in self._modules if (each := ref()) is not None]
        for module in {*known, *(child for each in known for child in each.children())}:
            _unscope(module)
            if isinstance(vars(module).get("compile"), _Compile):
                del vars(module)["compile"]
        self._modules.clear()


def install(roots: Iterable[nn.Module], extra_classes: Classes | None = ()) -> Handle:
    """Give scopes to the modules under `roots` that need them now, or are compiled later."""
    _watch_torch_compile()
    seen: set[nn.Module] = set()
    modules = [module for root in roots for _, module in root.named_modules(seen)]
    for module in modules:
        if next(ghosts_in(module), None) is None:
            continue
        if type(module).compile is nn.Module.compile:
            vars(module)["compile"] = _Compile(module)
        _unscope(module)
        compiled = _is_compiled(module)
        if (
            compiled
            or needs_scope(module, extra_classes)
            or isinstance(module, nn.TransformerEncoder)
        ):
            _scope(
                module, compiled=compiled, required=isinstance(module, tuple(extra_classes or ()))
            )
    return Handle(modules)
