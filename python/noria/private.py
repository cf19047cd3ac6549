"""Every private PyTorch name that noria uses. tests/python/test_private.py checks each."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils import _foreach_utils, _python_dispatch

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T", bound=torch.Tensor)

# ---- Tensors and storages ----

#: A tensor's storage, as an address that is only good for comparing and for `storage_users`.
storage_of: Callable[[torch.Tensor], int] = _C._storage_address
storage_users: Callable[[int], int] = _C._storage_Use_Count
tensor_users: Callable[[torch.Tensor], int] = _C.TensorBase._use_count
from_dlpack: Callable[[object], torch.Tensor] = _C._from_dlpack
set_conj: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_neg: Callable[[torch.Tensor, bool], None] = _C._set_neg
#: Takes a device index. Absent from builds without CUDA.
cuda_raw_stream: Callable[[int], int] | None = getattr(_C, "_cuda_getCurrentRawStream", None)


def make_wrapper(
    cls: type[_T], shape: Sequence[int], stride: Sequence[int], offset: int, **options: Any
) -> _T:
    """A tensor with no memory. `options` are dtype, device, requires_grad and storage_size."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, stride, offset, **options)


def as_class(cls: type[_T], tensor: torch.Tensor, requires_grad: bool = False) -> _T:
    """A leaf of class `cls` over the storage of a plain tensor."""
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def forbid_pointer(tensor: torch.Tensor, message: str) -> None:
    """Make C++ code that asks for the address of this storage raise, and not get a null one."""
    _C._set_storage_data_ptr_access_error_msg(storage_of(tensor), message)


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """As torch.utils.swap_tensors, which refuses tensors with weak references or views."""
    _C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = type(second), type(first)
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def rearm_hooks(tensor: torch.Tensor) -> None:
    """After `swap`, make autograd call the hooks that stayed with the Python object."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


#: The attribute by which a tensor subclass counts as an nn.Parameter.
PARAMETER_MARK = "_is_param"


def set_is_parameter(tensor: torch.Tensor, flag: bool) -> None:
    if flag:
        vars(tensor)[PARAMETER_MARK] = True
    else:
        vars(tensor).pop(PARAMETER_MARK, None)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Where in its file a storage from torch.load(map_location="meta") begins."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def use_foreach_for(cls: type[torch.Tensor]) -> None:
    """Let optimizers choose their default kernels for `cls` as they do for plain tensors."""
    for types in (_optimizer_foreach_types, _foreach_utils._foreach_supported_types):
        if cls not in types:
            types.append(cls)


# ---- Dispatch ----

Operator = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
disabled_torch_function: Any = _C._disabled_torch_function_impl
no_dispatch: Callable[[], Any] = _C._DisableTorchDispatch
#: Inside __torch_dispatch__, brings back autocast and the other layers as the caller had them.
dispatch_afresh: Callable[[], Any] = _C._RestorePythonTLSSnapshot
no_subclasses: Callable[[], Any] = _C.DisableTorchFunctionSubclass
no_autocast: Callable[[], Any] = _C._DisableAutocast
no_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd
no_transforms: Callable[[], Any] = _C._DisableFuncTorch
no_inference_mode: Callable[[bool], Any] = _C._InferenceMode
autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
innermost_mode: Callable[[], object] = _python_dispatch._get_current_dispatch_mode


def with_lazy_signs(function: Callable[..., Any], *args: Any) -> Any:
    """Call with the layers for conjugate and negative views, which __torch_dispatch__ lacks."""
    guard, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        return function(*args)


def schema(operator: Operator) -> Any:
    return operator._schema


def kernel(operator: Operator) -> Callable[..., Any]:
    """Calls the operator with no Python frame in between."""
    return operator._op


def composite(operator: Operator, device_type: str) -> Callable[..., Any] | None:
    """The C++ code that expresses an operator in others, if that is what the device would run."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    key = _C.DispatchKey.CompositeImplicitAutograd
    name = operator.name()
    if not _C._dispatch_has_kernel(name) or not has_kernel(name, key):
        return None
    if has_kernel(name, _C._dispatch_key_for_device(device_type)):
        return None
    return lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)


def is_autocast(operator: Operator, device_type: str) -> bool:
    """Whether autocast has a rule for an operator, and so stays out of what that calls."""
    key = getattr(_C.DispatchKey, f"Autocast{device_type.upper()}", None)
    return key is not None and bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


def tracks_views(operator: Operator) -> bool:
    """Whether PyTorch links the operator's results to its argument, before any subclass sees it."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), "ADInplaceOrView"))


def untraced(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls, at no cost for each call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


# ---- Autograd ----


def outer_saved_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], Any]] | None:
    hooks: Any = _C._autograd._top_saved_tensors_default_hooks(False)
    return (hooks[0], hooks[1]) if hooks else None


def saved_hooks_allowed() -> bool:
    return bool(_C._autograd._saved_tensors_hooks_is_enabled())


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def running_node() -> torch.autograd.graph.Node | None:
    node: torch.autograd.graph.Node | None = _C._current_autograd_node()
    return node


def backward_keeps_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


# ---- Modules ----

#: Called in place of a module's hooks and forward, if it is set. Copies and pickles drop it.
CALL_ATTRIBUTE = "_compiled_call_impl"
#: The child that the result of torch.compile(module) wraps.
COMPILED_CHILD = "_orig_mod"


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Runs a module's hooks and forward."""
    return module._call_impl


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def refresh_flat_weights(rnn: nn.RNNBase) -> None:
    """Bring an RNN's list of its weights up to date, without packing them into one buffer."""
    weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
    rnn._flat_weights = weights
    rnn._flat_weight_refs = [None if each is None else weakref.ref(each) for each in weights]


def called_by_state_dict() -> bool:
    """Whether the caller's caller is Module.state_dict collecting a tensor."""
    return sys._getframe(2).f_code.co_name == "_save_to_state_dict"
