"""noria installs outside the checkout, from a wheel and from a git URL, and runs there.

These need the package index for the build tools. Each new environment sees this one's packages, so
that PyTorch is not downloaded again. What is installed is the last commit.
"""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]
URL = f"git+{ROOT.as_uri()}"

# The build must not reach for a C++ compiler, nor find a library or header beyond Python's.
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
    "CXX": "false",
    "CMAKE_ARGS": "-DJANSSON_LIBRARY=/missing -DCMOCKA_LIBRARY=/missing",
}


def run(*command: Any, cwd: Path) -> str:
    return subprocess.check_output(command, cwd=cwd, env=ENV, text=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Built from the source distribution, as a package index would have it."""
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", "--quiet", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, "source", cwd=folder)
    return next(folder.glob("*.whl"))


def test_one_wheel_serves_every_python_and_needs_only_the_c_library(wheel: Path) -> None:
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        extension = archive.extract("noria/_core.abi3.so", wheel.parent)
    others = {name for name in names if not name.endswith((".py", "/"))}
    assert others == {"noria/_core.abi3.so", "noria/_core.pyi", "noria/py.typed"}
    dynamic = run("readelf", "--dynamic", extension, cwd=wheel.parent)
    assert "libc.so" in dynamic
    assert not [name for name in ("jansson", "torch", "cuda", "python") if f"[lib{name}" in dynamic]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_runs_a_model(
    source: str, request: pytest.FixtureRequest, tmp_path: Path
) -> None:
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    packages = next(tmp_path.glob("env/lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    what = request.getfixturevalue("wheel") if source == "wheel" else URL
    run("env/bin/pip", "install", "--quiet", what, cwd=tmp_path)

    where = run("env/bin/python", "-c", "import noria._core as c; print(c.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    options = ["--device", "cpu", "--ram", "200MiB", "--max-new-tokens", "2", "--check"]
    prompt = ["--prompt", "one, two, three, four,"]
    output = run("env/bin/noria", "run", "openai-community/gpt2", *prompt, *options, cwd=tmp_path)
    assert "five" in output
