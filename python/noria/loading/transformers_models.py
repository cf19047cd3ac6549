"""Builds a transformers model whose weights are still in their files.

from_pretrained itself does the work, on deferred tensors. So renaming, fusing, dtypes, ties and
buffers are transformers' own, whatever its version.
"""

from __future__ import annotations

import copy
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from noria.checkpoint import StoredTensor, leaves_folder, read_checkpoint
from noria.errors import NoriaError
from noria.homes import Computed, Home
from noria.loading.deferred import Deferred, settle
from noria.loading.request import Request
from noria.text import first_line, listed, quoted

# For an architecture whose class has been renamed since the checkpoint was saved.
_AUTO_BY_SUFFIX = {
    "CausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
    "ConditionalGeneration": "AutoModelForSeq2SeqLM",
    "MaskedLM": "AutoModelForMaskedLM",
}
# New weights, such as a classifier's, may be this large or half the checkpoint. More than that is
# the wrong checkpoint, and must be refused before transformers fills RAM with random numbers.
_NEW_WEIGHTS_BYTES = 256 << 20


class _WrongCheckpointError(Exception):
    """Too much of the model would have to start from random values."""


def read_config(request: Request) -> Any:
    """Return the model's config object."""
    repository = request.repository
    settings = repository.config(request.file("config.json"))
    if settings is None:
        raise repository.lacks(request.file("config.json"), "pass the model's own folder")
    request.refuse_quantized(settings)
    kind = settings.get("model_type")
    config_class = getattr(request.cls, "config_class", None)
    known = config_class or (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING)
    if not request.trust_remote_code and (
        _names_hub_kernel(settings) or (not known and "auto_map" in settings)
    ):
        raise request.remote_code()
    if not known and "auto_map" not in settings:
        cause = f"transformers {transformers.__version__} has no model type {quoted(str(kind))}"
        raise request.bad(
            "config.json", f"{cause}; upgrade it" if kind else 'has no "model_type"; add it'
        )
    try:
        with _location(request) as (where, hub):
            if config_class:
                return config_class.from_pretrained(where, **hub)
            trust = request.trust_remote_code
            return transformers.AutoConfig.from_pretrained(where, trust_remote_code=trust, **hub)
    except NoriaError:
        raise
    except Exception as error:  # a config's own checks raise anything
        raise request.bad("config.json", f"{first_line(error)}; correct it") from error


def build_model(request: Request) -> tuple[Any, dict[torch.Tensor, Home]]:
    """Return the model, with meta tensors for weights, and their homes."""
    config = read_config(request)
    cls, config = _model_class(request, config)
    request.repository.config(request.file("generation_config.json"))  # fetched and checked
    stored = _tensors(request, config)
    try:
        model, report = _from_deferred(
            cls, config, stored, request.allow_missing, request.dtype, **request.model_options
        )
    except _WrongCheckpointError:
        raise request.bad(
            "",
            f"much of the model is not among the checkpoint's tensors ({listed(stored, 3)}) or "
            "has another shape; check that the weights and the config belong together",
        ) from None
    except NoriaError:
        raise
    except Exception as error:
        cause = f"transformers cannot build it: {first_line(error)}"
        raise request.bad("", f"{cause}; check its config.json") from error
    if report["mismatched_keys"]:
        raise request.mismatched(*min(report["mismatched_keys"]))
    if report["missing_keys"] and not request.allow_missing:
        fix = "" if request.cls else ", or pass cls= to start them from random values"
        raise request.missing(type(model), sorted(report["missing_keys"]), fix)
    model.name_or_path = model.config.name_or_path = request.repository.name
    _read_generation_config(request, model)
    return model, settle(model)


def twin_homes(model: Any, stored: dict[str, StoredTensor]) -> dict[str, tuple[torch.Size, Home]]:
    """Return the shape and home of each tensor that from_pretrained would give `model`."""
    try:
        # Missing weights draw random numbers, which the caller's program must not notice.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            twin, report = _from_deferred(type(model), model.config, stored, False, model.dtype)
    except Exception:  # a subclass that its config alone cannot build, or a partial checkpoint
        return {}
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    homes = settle(twin)
    tensors = [
        *twin.named_parameters(remove_duplicate=False),
        *twin.named_buffers(remove_duplicate=False),
    ]
    random = {tensor for name, tensor in tensors if name in absent}
    return {
        name: (tensor.shape, homes[tensor] if tensor.is_meta else Computed(tensor.detach))
        for name, tensor in tensors
        if tensor not in random and (tensor in homes or not tensor.is_meta)
    }


def _from_deferred(
    cls: Any,
    config: Any,
    stored: dict[str, StoredTensor],
    log_report: bool,
    dtype: torch.dtype | None,
    **options: Any,
) -> Any:
    with no_progress_bar(), _report_logged(log_report), _new_weights_bounded(stored):
        return cls.from_pretrained(
            None,
            config=config,
            state_dict={name: Deferred.of(tensor) for name, tensor in stored.items()},
            dtype=dtype or "auto",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )


def _names_hub_kernel(settings: object) -> bool:
    if not isinstance(settings, dict):
        return False
    return any(
        ("_implementation" in key and "/" in str(value)) or _names_hub_kernel(value)
        for key, value in settings.items()
    )


@contextmanager
def _location(request: Request) -> Iterator[tuple[str, dict[str, Any]]]:
    repository = request.repository
    if request.trust_remote_code and not repository.is_local:  # transformers downloads the code
        yield repository.name, {"revision": repository.revision, "subfolder": request.subfolder}
    else:
        with repository.readable() as folder:
            yield os.path.join(folder, request.subfolder).rstrip("/"), {}


def _model_class(request: Request, config: Any) -> tuple[Any, Any]:
    name = str(next(iter(config.architectures or ()), ""))
    remote = getattr(config, "auto_map", None) or {} if request.trust_remote_code else {}
    cls = request.cls
    if cls is None:
        autos = [auto for auto, code in remote.items() if str(code).endswith(f".{name}")]
        cls = getattr(transformers, autos[0] if autos else name, None)
        is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        if not (is_model or (cls and autos and autos[0].startswith("AutoModel"))):
            auto = next(
                (a for end, a in _AUTO_BY_SUFFIX.items() if name.endswith(end)), "AutoModel"
            )
            seq2seq = auto == "AutoModelForCausalLM" and config.is_encoder_decoder
            cls = getattr(transformers, "AutoModelForSeq2SeqLM" if seq2seq else auto)
    if issubclass(cls, transformers.PreTrainedModel):
        return cls, config
    # An Auto class cannot load without a path, but it can say which class it stands for.
    with _location(request) as (where, hub), torch.device("meta"):
        config.name_or_path = where
        if cls.__name__ in remote:
            hub = {"trust_remote_code": True, "code_revision": hub.get("revision")}
        else:
            hub = {"trust_remote_code": False}
        try:
            probe = cls.from_config(copy.deepcopy(config), **hub)
        except Exception as error:
            if not remote and cls.__name__ in (getattr(config, "auto_map", None) or {}):
                raise request.remote_code() from error
            cause = (
                f"{cls.__name__} cannot build it: {first_line(error).partition(' Model type')[0]}"
            )
            raise request.bad("", cause) from error
    # It may have picked the text model of a composite one.
    return type(probe), config if type(probe.config) is type(config) else config.get_text_config()


def _tensors(request: Request, config: Any) -> dict[str, StoredTensor]:
    repository = request.repository
    name = None if request.checkpoint else getattr(config, "transformers_weights", None)
    if name is None:
        stored = request.tensors("transformers")
    elif not isinstance(name, str) or leaves_folder(name):
        raise request.bad("config.json", f"names weights outside its folder: {quoted(str(name))}")
    elif path := repository.fetch_weights(request.file(name)):
        stored = read_checkpoint(path)
    else:
        raise repository.lacks(quoted(name), "download it again")
    for extra in getattr(type(config), "extra_files", ()):
        if path := repository.fetch(request.file(extra)):
            stored |= read_checkpoint(path)
    return stored


@contextmanager
def no_progress_bar() -> Iterator[None]:
    """Hide transformers' bar for loading weights, but not the hub's for downloads."""

    def disabled(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return factory(*args, **kwargs | {"disable": True})

    previous = transformers.logging.set_tqdm_hook(disabled)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


@contextmanager
def _report_logged(wanted: bool) -> Iterator[None]:
    """Unless it is wanted, hide the table of missing weights, which an error will name."""

    def passes(record: logging.LogRecord) -> bool:
        return wanted or "LOAD REPORT" not in str(record.msg)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


@contextmanager
def _new_weights_bounded(stored: dict[str, StoredTensor]) -> Iterator[None]:
    allowed = max(_NEW_WEIGHTS_BYTES, sum(tensor.nbytes for tensor in stored.values()) // 2)
    thread = threading.get_ident()
    sizes: dict[tuple[int, str], int] = {}
    total = 0

    def count(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
        nonlocal total
        if threading.get_ident() != thread or value.is_meta or isinstance(value, Deferred):
            return
        total += value.nbytes - sizes.get((id(module), name), 0)
        sizes[id(module), name] = value.nbytes
        if total > allowed:
            raise _WrongCheckpointError

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _read_generation_config(request: Request, model: Any) -> None:
    if not (model.can_generate() and hasattr(model, "adjust_generation_fn")):
        return
    with _location(request) as (where, hub):
        try:
            model.adjust_generation_fn(
                None,
                False,
                None,
                where,
                cache_dir=None,
                force_download=False,
                proxies=None,
                local_files_only=False,
                token=None,
                trust_remote_code=request.trust_remote_code,
                **{"revision": "main", "subfolder": ""} | hub,
            )
        except (ValueError, TypeError) as error:
            cause = f"{first_line(error)}; correct it"
            raise request.bad("generation_config.json", cause) from error
