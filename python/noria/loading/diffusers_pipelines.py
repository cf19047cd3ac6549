"""Builds a diffusers pipeline from models whose weights are still in their files."""

from __future__ import annotations

import importlib
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import transformers

from noria.errors import NoriaError
from noria.homes import Home
from noria.loading import diffusers_models, transformers_models
from noria.loading.request import Request
from noria.text import first_line, quoted


def component_names(index: dict[str, Any]) -> list[str]:
    """Return the components that a model_index.json lists, absent ones too."""
    return [n for n, entry in index.items() if isinstance(entry, list) and not n.startswith("_")]


def build_pipeline(
    request: Request, index: dict[str, Any], given: dict[str, Any]
) -> tuple[Any, dict[torch.Tensor, Home]]:
    """Return the pipeline and the homes of its weights. `given` replaces components by name."""
    diffusers = diffusers_models.import_diffusers()
    pipeline_class = _pipeline_class(request, index.get("_class_name"))
    present = [n for n in component_names(index) if n not in given and all(index[n][:2])]
    classes = {name: _component_class(request, name, index[name]) for name in present}
    models = {name: cls for name, cls in classes.items() if issubclass(cls, torch.nn.Module)}
    request.repository.fetch_folders([request.file(n) for n in classes if n not in models])

    components = dict(given)
    homes: dict[torch.Tensor, Home] = {}
    has_variant = False
    for name, cls in models.items():
        is_diffusers = issubclass(cls, diffusers.ModelMixin)
        library = diffusers_models if is_diffusers else transformers_models
        part = replace(request, subfolder=request.file(name), cls=cls, allow_missing=False)
        # As in diffusers, a component that lacks the variant gives its plain weights.
        if part.variant and not request.repository.weights(
            part.subfolder, part.variant, "diffusers" if is_diffusers else "transformers"
        ):
            part = replace(part, variant=None)
        has_variant |= part.variant is not None
        components[name], found = library.build_model(part)
        homes |= found
    if request.variant and not has_variant:
        what = f"weights of the variant {quoted(request.variant)}"
        raise request.repository.lacks(what, "check its list of files")

    return _assemble(request, pipeline_class, components), homes


def _pipeline_class(request: Request, name: object) -> Any:
    diffusers = diffusers_models.import_diffusers()
    # DiffusionPipeline itself would ignore optional components that it is given, and load its own.
    if request.cls not in (None, diffusers.DiffusionPipeline):
        return request.cls
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None
    if cls is None:
        raise _custom_code(request, str(name))
    return cls


def _assemble(request: Request, cls: Any, components: dict[str, Any]) -> Any:
    """Have diffusers load the tokenizers and schedulers, and put the pipeline together."""
    bars = diffusers_models.import_diffusers().utils.logging
    with ExitStack() as undo:
        folder = undo.enter_context(request.repository.readable())
        if bars.is_progress_bar_enabled():
            bars.disable_progress_bar()
            undo.callback(bars.enable_progress_bar)
        try:
            pipeline = cls.from_pretrained(os.path.join(folder, request.subfolder), **components)
        except Exception as error:  # from a tokenizer, a scheduler or the pipeline's own checks
            raise request.bad("", f"diffusers cannot build it: {first_line(error)}") from error
    for name, component in components.items():
        if pipeline.components.get(name, component) is not component:
            cause = f"{cls.__name__} loads its own {quoted(name)}, outside any budget"
            raise request.bad("", f"{cause}; pass the pipeline's own class as cls=")
    pipeline.register_to_config(_name_or_path=request.repository.name)
    return pipeline


def _component_class(request: Request, name: str, entry: list[Any]) -> type:
    if not name.isidentifier() or len(entry) < 2:
        raise request.bad("model_index.json", f"has a malformed component {quoted(name)}")
    library, class_name = str(entry[0]), str(entry[1])
    # An index must not be able to import whatever it likes.
    module: Any = transformers
    if library != "transformers":
        try:
            inside = "" if library == "diffusers" else f".pipelines.{library}"
            module = importlib.import_module(f"diffusers{inside}")
        except ImportError:
            raise _custom_code(request, f"{library}.{class_name}") from None
    if request.repository.is_local and request.repository.fetch(
        request.file(f"{name}/{library}.py")
    ):
        raise _custom_code(request, f"{library}.{class_name}")
    cls = getattr(module, class_name, None)
    if cls is None and class_name.endswith(("FeatureExtractor", "Fast")):
        return object  # renamed in transformers 5; diffusers knows the successor
    if not isinstance(cls, type):
        cause = f"{quoted(library)} has no class {quoted(class_name)}; upgrade it"
        raise request.bad("model_index.json", cause)
    return cls


def _custom_code(request: Request, what: str) -> NoriaError:
    return request.bad(
        "model_index.json",
        f"{quoted(what)} is not part of diffusers or transformers; "
        "load it yourself and pass it as a component, or pass the pipeline to noria.offload",
    )
