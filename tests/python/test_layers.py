"""Includes point one way, from the front ends down to the base."""

from __future__ import annotations

import re
from pathlib import Path

import pytest

from c_library import ROOT

# What each folder of src/ may include, besides itself and the public header.
BELOW = {
    "base": set(),
    "convert": {"base"},
    "device": {"base", "memory"},
    "memory": {"base", "convert"},
    "plan": {"base"},
    "storage": {"base", "memory"},
    "runtime": {"base", "convert", "device", "memory", "plan", "storage"},
    "formats": {"base", "convert", "storage"},
}


def includes(folder: Path) -> set[str]:
    text = "".join(source.read_text() for source in folder.rglob("*.[ch]"))
    return set(re.findall(r'^\s*#\s*include\s*["<](.*)[">]', text, re.MULTILINE))


def layers(folder: Path) -> set[str]:
    return {name.split("/")[0] for name in includes(folder)} & {*BELOW, ".."}


def test_each_folder_of_the_library_has_its_place() -> None:
    assert {folder.name for folder in (ROOT / "src").iterdir()} == set(BELOW)


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_includes_only_those_below_it(layer: str) -> None:
    assert layers(ROOT / "src" / layer) <= BELOW[layer] | {layer}


@pytest.mark.parametrize("folder", ["include", "python", "examples"])
def test_front_ends_include_only_the_public_header(folder: str) -> None:
    assert layers(ROOT / folder) == set()


@pytest.mark.parametrize("layer", sorted(set(BELOW) - {"formats"}))
def test_the_runtime_knows_neither_python_nor_file_formats(layer: str) -> None:
    assert not includes(ROOT / "src" / layer) & {"Python.h", "jansson.h"}


def test_planning_has_no_input_output_threads_or_clock() -> None:
    impure = {"base/thread.h", "fcntl.h", "pthread.h", "stdio.h", "time.h", "unistd.h"}
    assert not includes(ROOT / "src/plan") & impure
    assert not any("noria_now_ns" in path.read_text() for path in (ROOT / "src/plan").iterdir())
