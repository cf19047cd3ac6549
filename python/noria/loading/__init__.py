"""noria.load: a model or a pipeline that streams from its checkpoint, and was never in RAM."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import os
from typing import Any

import torch

from noria.homes import Home
from noria.loading.repository import Repository
from noria.loading.request import Request
from noria.offloading import offload, offload_homes
from noria.options import Options
from noria.text import listed

_log = logging.getLogger("noria")


def load(
    name_or_folder: str | os.PathLike[str],
    cls: type | None = None,
    *,
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
    experts_implementation: str | None = None,
    **options: Any,
) -> Any:
    """Load a transformers or diffusers model, or a diffusers pipeline, inside a budget.

    The result computes what from_pretrained's would, bit for bit. Its class comes from its config
    unless `cls` is given; only then may weights that the checkpoint lacks start from random values.
    `options` are those of `noria.offload`. A pipeline also takes components by name, to use instead
    of its own. The other arguments mean what they do to from_pretrained.

    Raises ValueError for a wrong option, SourceError for a missing or bad file, and BudgetError.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise ValueError(
            f"noria.load takes a hub name or a folder, not a {type(name_or_folder).__name__}; "
            "pass a model that you already have to noria.offload"
        )
    if cls is not None and not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
        raise ValueError(f"cls must be a transformers or diffusers class, not {cls!r}")
    if not isinstance(trust_remote_code, bool):
        raise ValueError(f"trust_remote_code must be True or False, not {trust_remote_code!r}")
    given = _take_components(options)
    parsed = Options.parse(**options)
    chosen = {
        "attn_implementation": attn_implementation,
        "experts_implementation": experts_implementation,
    }
    request = Request(
        Repository(name_or_folder, revision),
        subfolder=subfolder or "",
        cls=cls,
        dtype=parsed.dtype,
        variant=variant,
        checkpoint=parsed.checkpoint,
        trust_remote_code=trust_remote_code,
        allow_missing=cls is not None,
        model_options={name: value for name, value in chosen.items() if value is not None},
    )
    return load_request(request, parsed, given)


def load_request(request: Request, options: Options, given: dict[str, Any] | None = None) -> Any:
    """Build what `request` names, and offload it."""
    # Tensors made in inference mode could never be trained or edited.
    with torch.inference_mode(False):
        target, homes = _build(request, given or {})
    # Each weight's dtype is settled: some stay float32 whatever was asked for.
    offload_homes(target, homes, dataclasses.replace(options, dtype=None, checkpoint=None))
    return target


def _take_components(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return what can only be a pipeline's components: None, or a library's object."""
    known = inspect.signature(offload).parameters
    names = [
        name
        for name, value in options.items()
        if name not in known
        and (
            value is None or isinstance(value, torch.nn.Module) or hasattr(value, "from_pretrained")
        )
    ]
    return {name: options.pop(name) for name in names}


def _build(request: Request, given: dict[str, Any]) -> tuple[Any, dict[torch.Tensor, Home]]:
    # These import transformers, which `checkpoint=` on another kind of model should not wait for.
    from noria.loading import diffusers_models, diffusers_pipelines, transformers_models

    repository = request.repository
    config = repository.config(request.file("config.json"))
    index = None
    if config is None or "model_type" not in config:
        index = repository.config(request.file("model_index.json"))
    components = diffusers_pipelines.component_names(index or {})
    if unknown := {name: value for name, value in given.items() if name not in components}:
        if index is not None:
            raise ValueError(f"no component {listed(unknown)}; use {listed(components, 20)}")
        Options.parse(**unknown)  # raises, with the list of options
    if index is not None:
        if request.checkpoint is not None:
            raise ValueError("checkpoint= cannot replace a pipeline's weights; pass a component")
        return diffusers_pipelines.build_pipeline(request, index, given)

    adapter = request.file("adapter_config.json")
    if (config is None or repository.is_local) and repository.fetch(adapter):
        advice = "load the base model with noria.load, then add the adapter with peft"
        if config is None:
            raise request.bad("", f"is an adapter; {advice}")
        _log.warning("the adapter beside this model is not loaded; %s", advice)
    if config is None:
        raise repository.lacks("config.json or model_index.json", "pass the model's own folder")
    if "_diffusers_version" in config or ("_class_name" in config and "model_type" not in config):
        return diffusers_models.build_model(request)
    return transformers_models.build_model(request)
