"""Changes what tensors hold while they keep their identity, with a log to undo it by."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from noria import ghost, private
from noria.errors import NoriaError
from noria.ghost import Ghost
from noria.survey import is_ordinary, parts_of

_OWN_CLASS = "_noria_class"  # a ghost's class as a plain tensor, where that is a special one


def _refuse_gradient(_: object) -> None:
    raise NoriaError(
        "the model was offloaded or closed between its forward and this backward; "
        "run the forward again"
    )


def exchange(tensor: torch.Tensor, values: torch.Tensor) -> RemovableHandle | None:
    """Give `tensor` the contents of `values`, which is left with the old ones.

    The tensor keeps its attributes, its gradient, its hooks and, where it can, its class. A graph
    that was built before would lose its gradient to the old contents, so it raises instead, until
    the returned handle is removed.
    """
    refusal = None
    if tensor.requires_grad and tensor.is_leaf and private.tensor_users(tensor) > 1:
        with torch.enable_grad():
            refusal = get_gradient_edge(tensor).node.register_prehook(_refuse_gradient)
    is_parameter = isinstance(tensor, nn.Parameter)
    cls = type(tensor)
    if isinstance(tensor, Ghost):
        cls = vars(tensor).get(_OWN_CLASS) or (nn.Parameter if is_parameter else torch.Tensor)
    for key, value in vars(tensor).items():
        if key not in ghost.STATE:
            vars(values).setdefault(key, value)
    if tensor.requires_grad:
        values.requires_grad_()
    if tensor.is_leaf and tensor.grad is not None:
        values.grad = tensor.grad.to(values.device, values.dtype)
    if not isinstance(values, Ghost):
        values.__class__ = cls
    elif cls not in (torch.Tensor, nn.Parameter):
        vars(values)[_OWN_CLASS] = cls
    private.set_is_parameter(values, is_parameter and not issubclass(type(values), nn.Parameter))
    private.swap(tensor, values)
    private.rearm_hooks(tensor)
    return refusal


class Changes:
    """A context manager that undoes its changes, the latest first, if anything is raised."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        while kind is not None and self._undo:
            self._undo.pop()()
        self._undo.clear()

    def on_failure(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def replace(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """As `exchange`. The old contents live until the end of the block."""
        refusal = exchange(tensor, values)
        self.on_failure(lambda: private.swap(tensor, values))
        if refusal is not None:
            self.on_failure(refusal.remove)

    def move_unusual(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        """Sparse tensors and their like are never streamed, but must be where the kernels run."""
        for tensor in tensors:
            if tensor.device != device and not is_ordinary(tensor):
                self.replace(tensor, tensor.detach().to(device))

    def move_wrappers(self, wrappers: Iterable[torch.Tensor], device: torch.device) -> None:
        """Rebuild wrappers whose parts have moved: a wrapper's own device is fixed at birth."""
        for wrapper in wrappers:
            if wrapper.device != device:
                outer: Any = wrapper
                rebuilt = type(outer).__tensor_unflatten__(
                    parts_of(wrapper), outer.__tensor_flatten__()[1], outer.shape, outer.stride()
                )
                self.replace(wrapper, rebuilt)
