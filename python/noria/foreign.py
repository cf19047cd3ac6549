"""Recognises other offloaders' hooks, and keeps transformers from compiling a streamed model."""

from __future__ import annotations

from torch import nn

from noria.text import quoted

# With a static cache on a GPU, `generate` asks this method whether to compile with CUDA graphs,
# whose replays would read slots that hold other weights by then. The public switch,
# `generation_config.disable_compile`, would be saved with the model and lost to a config passed in.
_COMPILE_SWITCH = "_valid_auto_compile_criteria"


def refuse_hooks(name: str, root: nn.Module) -> None:
    """Raise ValueError if something else moves this component's weights."""
    for path, module in root.named_modules(prefix=name):
        hook = vars(module).get("_hf_hook")
        if hook is not None and _moves_weights(hook):
            raise ValueError(
                f"{quoted(path)} is moved by accelerate's {type(hook).__name__}; load it without "
                "device_map or CPU offloading, or first call pipe.remove_all_hooks() or "
                "accelerate.hooks.remove_hook_from_module(model, recurse=True)"
            )
        if "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise ValueError(
                f"{quoted(path)} is moved by diffusers' GroupOffloadingHook; "
                "load it again and leave out enable_group_offload()"
            )


def _moves_weights(hook: object) -> bool:
    inner = getattr(hook, "hooks", ())  # a SequentialHook
    return hasattr(hook, "execution_device") or any(map(_moves_weights, inner))


def never_compile(*_: object, **__: object) -> bool:
    return False


def stop_compiling(module: nn.Module) -> None:
    if hasattr(type(module), _COMPILE_SWITCH):
        vars(module)[_COMPILE_SWITCH] = never_compile


def allow_compiling(module: nn.Module) -> None:
    if vars(module).get(_COMPILE_SWITCH) is never_compile:
        del vars(module)[_COMPILE_SWITCH]
