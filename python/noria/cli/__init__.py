"""The `noria` command: its arguments, and how its failures end.

PyTorch takes seconds to import, so nothing here does: a mistyped argument is refused at once.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from noria import __version__, _core
from noria.errors import BudgetError, NoriaError
from noria.text import first_line, format_size, printable

FAILED = 1
WRONG_USAGE = 2
INTERRUPTED = 130
_PIPE_CLOSED = 141


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        status: int = importlib.import_module(f"noria.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
        return status
    except _UsageError as error:
        return _fail(str(error), WRONG_USAGE)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        # Or Python would try to flush again on its way out, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if _was_interrupted(error):
            return _fail("interrupted", INTERRUPTED)
        if os.environ.get("NORIA_TRACEBACK"):
            raise
        return _fail(_explain(error), FAILED)


def _fail(message: str, status: int) -> int:
    print(f"noria: {printable(message)}", file=sys.stderr)
    return status


def _was_interrupted(error: BaseException | None) -> bool:
    """Ctrl-C during an import often comes out as another error."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _explain(error: Exception) -> str:
    if isinstance(error, BudgetError) and error.needed:
        unit, name = (1 << 20, "MiB") if error.needed > 1 << 20 else (1 << 10, "KiB")
        return (
            f"--{error.tier} is too small: this model needs {format_size(error.needed)}; "
            f"pass --{error.tier} {-(-error.needed // unit)}{name} or more"
        )
    if isinstance(error, NoriaError | ValueError):
        # The library names its keyword arguments.
        message = " ".join(str(error).split())
        message = re.sub(r"\b(v?ram|device|dtype)=(?=[^\s:,;])", r"--\1 ", message)
        return re.sub(r"\b(v?ram|device|dtype)=", r"--\1", message)
    return f"{type(error).__name__}: {first_line(error)}; set NORIA_TRACEBACK=1 to see where"


def _size(text: str) -> str:
    try:
        _core.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text[:19]) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count; pass a whole number above 0")
    return int(text)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="noria", description="Run models that do not fit in memory, bit for bit.")
    parser.add_argument("--version", action="version", version=f"noria {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{run,plan,doctor}")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "generate text with a model, inside a budget")
    plan = command("plan", "say what is kept where, and what a step costs at several budgets")
    command("doctor", "check this machine and this installation")

    run.add_argument("--prompt", required=True, metavar="TEXT", help="the text to answer")
    for each in (run, plan):
        add = each.add_argument
        add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
        add("--ram", type=_size, default="auto", metavar="SIZE", help="such as 512MiB or 1.5GB")
        add("--vram", type=_size, default="auto", metavar="SIZE", help="the same for a GPU")
        add("--device", default="auto", help="cpu, cuda, cuda:1 (default: a GPU if there is one)")
        add("--dtype", help="float32, bfloat16 or float16 (default: the model's own)")
        add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    add = run.add_argument
    add("--max-new-tokens", type=_count, default=64, metavar="N", help="default: 64")
    add("--check", action="store_true", help="compare every logit with the fully loaded model's")
    add("--trace", metavar="FILE", help="write a timeline for Perfetto")
    add("--json", action="store_true", help="print one JSON object instead of text")
    return parser.parse_args(_join_units(argv))


def _join_units(argv: Sequence[str]) -> list[str]:
    """Read `--ram 4 GB`, typed without quotes, as one size."""
    joined: list[str] = []
    for word in argv:
        after_number = joined[-2:-1] in (["--ram"], ["--vram"]) and joined[-1][-1:].isdigit()
        if after_number and re.fullmatch(r"[kmgt](i?b)?|b", word, re.IGNORECASE):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined
