"""Builds a diffusers model whose weights are still in their files, by from_pretrained's rules."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from noria.errors import NoriaError
from noria.homes import Home
from noria.loading.deferred import Deferred, settle
from noria.loading.request import Request
from noria.text import first_line, quoted

_log = logging.getLogger("noria")


def import_diffusers() -> Any:
    """Return the package, which is optional."""
    try:
        import diffusers
    except ImportError as error:
        raise NoriaError("this model needs diffusers; run `pip install diffusers`") from error
    return diffusers


def build_model(request: Request) -> tuple[Any, dict[torch.Tensor, Home]]:
    """Return the model, with meta tensors for weights, and their homes."""
    config = request.repository.config(request.file("config.json"))
    if config is None:
        raise request.repository.lacks(request.file("config.json"), "download it again")
    request.refuse_quantized(config)
    cls = _model_class(request, config)
    stored = request.tensors("diffusers")
    try:
        with _without_weights(request.dtype):
            model = cls.from_config(config)
    except Exception as error:  # a constructor's own checks raise anything
        raise request.bad("config.json", f"{first_line(error)}; correct it") from error
    model._fix_state_dict_keys_on_load(stored)  # the attention blocks of old autoencoders

    keep = cls._keep_in_fp32_modules or []
    keep = {keep} if isinstance(keep, str) else set(keep)
    widened = False
    for name, old in model.state_dict(keep_vars=True).items():
        if name not in stored:
            continue
        if stored[name].shape != tuple(old.shape):
            raise request.mismatched(name, stored[name].shape, old.shape)
        value: torch.Tensor = Deferred.of(stored[name])
        dtype = old.dtype
        if request.dtype and value.is_floating_point():
            dtype = torch.float32 if keep & set(name.split(".")) else request.dtype
        widened |= request.dtype is None and dtype.itemsize > value.dtype.itemsize
        value = value.to(dtype).contiguous()
        if isinstance(old, torch.nn.Parameter):
            value = torch.nn.Parameter(value, old.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)

    missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if missing:
        raise request.missing(cls, missing)
    if widened:
        _log.warning(
            "%s is widened to float32, as from_pretrained does; pass dtype= to run it as stored",
            cls.__name__,
        )
    model.register_to_config(
        _name_or_path=os.path.join(request.repository.name, request.subfolder).rstrip("/")
    )
    return model.eval(), settle(model)


def _model_class(request: Request, config: dict[str, Any]) -> Any:
    diffusers = import_diffusers()
    name = str(config.get("_class_name"))
    cls = request.cls
    if cls is None or cls is getattr(diffusers, "AutoModel", None):
        cls = getattr(diffusers, name, None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        cause = f"diffusers {diffusers.__version__} has no model class {quoted(name)}"
        raise request.bad("config.json", f"{cause}; upgrade it, or pass cls=")
    if cls is diffusers.Transformer2DModel:  # it has been split into these
        successor = {
            "ada_norm_zero": diffusers.DiTTransformer2DModel,
            "ada_norm_single": diffusers.PixArtTransformer2DModel,
        }
        return successor.get(str(config.get("norm_type")), cls)
    return cls


@contextmanager
def _without_weights(dtype: torch.dtype | None) -> Iterator[None]:
    """Make parameters meta as they are registered. Buffers stay real: many are in no file."""
    thread = threading.get_ident()

    def to_meta(module: torch.nn.Module, name: str, value: Any) -> Any:
        if threading.get_ident() != thread or value.is_meta:
            return None
        return torch.nn.Parameter(torch.empty_like(value, device="meta"), value.requires_grad)

    default = torch.get_default_dtype()
    try:
        if dtype is not None and dtype.itemsize > 1:
            torch.set_default_dtype(dtype)
        with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
            yield
    finally:
        torch.set_default_dtype(default)
