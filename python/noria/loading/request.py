"""What noria.load was asked for, as the loaders for each library take it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import torch

from noria.checkpoint import StoredTensor, read_checkpoint
from noria.checkpoint.files import bad_file
from noria.errors import SourceError
from noria.loading.repository import Repository
from noria.text import listed, quoted


@dataclass(frozen=True)
class Request:
    """One model, or one pipeline, in a repository."""

    repository: Repository
    subfolder: str = ""
    cls: Any = None
    dtype: torch.dtype | None = None
    variant: str | None = None
    checkpoint: str | os.PathLike[str] | None = None  # weights to take instead of its own
    trust_remote_code: bool = False
    allow_missing: bool = False  # whether weights that no file has may start from random values
    model_options: dict[str, Any] = field(default_factory=dict)  # for transformers

    def file(self, name: str) -> str:
        """Return a file's name relative to the repository."""
        return os.path.join(self.subfolder, name)

    def bad(self, name: str, cause: str) -> SourceError:
        """Return the error for one of the model's files, or with no name for the model."""
        path = os.path.join(self.repository.name, self.file(name))
        return bad_file(path.rstrip("/") or path, cause)

    def tensors(self, library: str) -> dict[str, StoredTensor]:
        """Download the weights if need be, and return where they lie."""
        path = self.checkpoint or self.repository.weights(self.subfolder, self.variant, library)
        if path is None:
            kind = f"the variant {quoted(self.variant)}" if self.variant else ".safetensors or .bin"
            where = f" in {quoted(self.subfolder)}" if self.subfolder else ""
            raise self.repository.lacks(f"weights of {kind}{where}", "check its list of files")
        return read_checkpoint(path, self.variant)

    def refuse_quantized(self, config: dict[str, Any]) -> None:
        """Quantizers replace modules and touch the data, so they need the real weights."""
        text = config.get("text_config")
        if any(isinstance(c, dict) and c.get("quantization_config") for c in (config, text)):
            cause = "is quantized; load it with from_pretrained and pass it to noria.offload"
            raise self.bad("", cause)

    def remote_code(self) -> SourceError:
        """Return the error for a model that brings code of its own."""
        return self.bad(
            "",
            "needs code from its own repository to run; if you trust it, "
            "pass trust_remote_code=True (--trust-remote-code)",
        )

    def missing(self, cls: type, names: list[str], fix: str = "") -> SourceError:
        """Return the error for weights that the checkpoint should have."""
        cause = f"the checkpoint lacks {listed(names)}, which {cls.__name__} needs"
        return self.bad("", f"{cause}; check that the weights and the config belong together{fix}")

    def mismatched(self, name: str, found: Any, needed: Any) -> SourceError:
        """Return the error for a weight of the wrong shape."""
        cause = f"{quoted(name)} has the shape {list(found)}, but the config gives {list(needed)}"
        return self.bad("", f"{cause}; check that the weights and the config belong together")
