"""A model's files: in a folder, or on the Hugging Face hub and then fetched one by one."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from noria.checkpoint import shard_map, standard_names, weights_file
from noria.checkpoint.files import CheckpointFile, bad_file, read_json, read_text
from noria.errors import SourceError
from noria.text import first_line, quoted


class Repository:
    """File names are relative to `folder`, which for a hub model is its snapshot in the cache."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        self.revision = revision
        path = os.path.expanduser(self.name)
        self.is_local = os.path.isdir(path)
        self.folder = os.path.abspath(path) if self.is_local else ""
        self._unreachable = False
        if self.is_local:
            return
        if not self.name.strip():
            raise SourceError("the model's name is empty; pass a hub name or a folder")
        if os.path.exists(path):
            raise bad_file(self.name, "is a file; pass the folder that holds the model's config")
        if isinstance(name, os.PathLike) or self.name[0] in "./~" or self.name.count("/") > 1:
            raise bad_file(
                self.name, "no such folder; pass a folder, or a hub name like owner/model"
            )

    def has(self, name: str) -> bool:
        """Whether a file is here already."""
        return os.path.exists(os.path.join(self.folder, name))

    def fetch(self, name: str) -> str | None:
        """Return the path of a file, downloaded if need be, or None if the model has none."""
        if self.is_local:
            path = os.path.join(self.folder, name)
            return path if os.path.lexists(path) else None
        with self._hub():
            if self.folder and self._known_to_be_absent(name):
                return None
            try:
                path = str(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
            except hub_errors.EntryNotFoundError as error:
                self._unreachable |= isinstance(error, hub_errors.LocalEntryNotFoundError)
                return None
        if not self.folder:
            # From now on ask for this very commit: what is cached then needs no request.
            self.folder = str(Path(path).parents[len(Path(name).parts) - 1])
            self.revision = os.path.basename(self.folder)
        return path

    def fetch_folders(self, names: list[str]) -> None:
        """Download whole subfolders, such as a tokenizer's."""
        if names and not self.is_local:
            patterns = [f"{name}/*" for name in names]
            with self._hub():
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns
                )

    def config(self, name: str) -> dict[str, Any] | None:
        """Return a JSON file's content, or None if the model has no such file."""
        path = self.fetch(name)
        return read_json(path) if path else None

    def weights(self, subfolder: str, variant: str | None, library: str) -> str | None:
        """Return the weights' file, or their index with its shards downloaded."""
        if self.is_local and not variant:
            return weights_file(os.path.join(self.folder, subfolder))
        for name in standard_names(variant):
            if name.startswith("diffusion") == (library == "diffusers") and (
                path := self.fetch_weights(os.path.join(subfolder, name))
            ):
                return path
        return None

    def fetch_weights(self, name: str) -> str | None:
        """Like `fetch`, and for an index also download its shards."""
        path = self.fetch(name)
        if path and name.endswith(".json") and not self.is_local:
            for shard in sorted(set(shard_map(path).values())):
                if not self.fetch(os.path.join(os.path.dirname(name), shard)):
                    raise self.lacks(f"the shard {quoted(shard)}")
        return path

    def lacks(self, what: str, fix: str = "check the name") -> SourceError:
        """Return the error for a file that `fetch` did not find."""
        if self._unreachable:
            return bad_file(
                self.name,
                f"the hub cannot be reached or refuses this name, and the cache lacks {what}; "
                "check the name and the connection, or pass a folder",
            )
        return bad_file(self.name, f"lacks {what}; {fix}")

    @contextmanager
    def readable(self) -> Iterator[str]:
        """Yield a folder with these files that transformers and diffusers can read.

        They refuse a byte order mark and UTF-16, which Windows editors write. Where a file has
        either, the folder is a temporary one of links, with that file in plain UTF-8.
        """
        root = Path(self.folder)
        patterns = ("*.json", "*.jinja", "*/*.json", "*/*.jinja")
        marked = {path for each in patterns for path in root.glob(each) if _is_marked(path)}
        if not marked:
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="noria-") as mirror:
            _mirror(root, Path(mirror), marked)
            yield mirror

    def _known_to_be_absent(self, name: str) -> bool:
        """The cache also notes what a commit lacks, which spares a request, or its timeout."""
        found = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        return found is not None and not isinstance(found, str)

    @contextmanager
    def _hub(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError:
            cause = "is gated; accept its terms on the hub, then run `hf auth login`"
            raise bad_file(self.name, cause) from None
        except hub_errors.RevisionNotFoundError:
            raise bad_file(self.name, f"has no revision {quoted(self.revision or '')}") from None
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            raise bad_file(
                self.name,
                "is neither a folder nor a model on the hub; "
                "check the name, or run `hf auth login` if the model is private",
            ) from None
        except SourceError:
            raise
        except Exception as error:  # each HTTP library that the hub has used has its own
            cause = f"cannot be downloaded ({first_line(error)}); try again, or pass a folder"
            raise bad_file(self.name, cause) from error


def _is_marked(path: Path) -> bool:
    try:
        with CheckpointFile(str(path)) as file:
            return (
                not path.name.startswith(".") and json.detect_encoding(file.read(0, 4)) != "utf-8"
            )
    except SourceError:  # reported by whoever needs the file
        return False


def _mirror(source: Path, target: Path, marked: set[Path]) -> None:
    for path in source.iterdir():
        copy = target / path.name
        if path in marked:
            copy.write_text(read_text(str(path)), encoding="utf-8")
        elif any(each.parent == path for each in marked):
            copy.mkdir()
            _mirror(path, copy, marked)
        else:
            copy.symlink_to(path)
