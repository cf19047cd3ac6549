"""`noria run`: generate text inside a budget, and say what that took."""

from __future__ import annotations

import gc
import json
import os
import resource
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from noria.cli import FAILED
from noria.cli.generation import Printer, encode, generate, generator_class, load_tokenizer
from noria.cli.model import requested
from noria.cli.terminal import Progress, libraries_hushed, note
from noria.errors import NoriaError
from noria.loading import load_request
from noria.loading.request import Request
from noria.offloading import find
from noria.options import Options
from noria.run import Offload
from noria.stats import Stats
from noria.text import first_line, format_size, table


def main(arguments: Namespace) -> int:
    request, options = requested(arguments)
    if arguments.trace is not None:
        _check_trace_path(arguments.trace)
    with Progress() as progress:
        progress.show(f"loading {arguments.model}")
        with libraries_hushed():
            report = _run(arguments, request, options, progress)
    if arguments.json:
        print(json.dumps(report))
    else:
        print(file=sys.stderr)
        for line in table(_summary(report), "<<"):
            note(line)
    return FAILED if report["check"] and not report["check"]["identical"] else 0


def _check_trace_path(path: str) -> None:
    folder = os.path.dirname(os.path.abspath(path))
    if not path or os.path.isdir(path) or not os.path.isdir(folder):
        raise NoriaError(f"--trace {path}: pass a file's name, in a folder that exists")


def _run(
    arguments: Namespace, request: Request, options: Options, progress: Progress
) -> dict[str, Any]:
    from noria.loading.transformers_models import read_config

    # Whatever can be refused is, before the weights are downloaded.
    started = time.perf_counter()
    config = read_config(request)
    request = replace(request, cls=generator_class(request, config))
    tokenizer = load_tokenizer(request, config)
    inputs, count = encode(tokenizer, config, arguments.prompt, arguments.max_new_tokens)
    rss_before = _peak_rss()
    model = load_request(request, options)
    run = find(model)
    assert run is not None
    load_seconds = time.perf_counter() - started
    if not arguments.json and not sys.stderr.isatty():
        note(f"loaded {arguments.model} in {load_seconds:.1f} s")

    printer = Printer(tokenizer, silent=arguments.json, on_first_token=progress.clear)
    with ExitStack() as stack:
        if arguments.trace is not None:
            stack.enter_context(run.trace(arguments.trace))
        stack.callback(printer.end)
        stack.callback(progress.clear)
        progress.show("first step", partial(_read_so_far, run))
        logits = generate(model, inputs, count, printer, keep_logits=arguments.check)
    report = {
        "model": arguments.model,
        "device": str(options.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "text": printer.text,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "new_tokens": len(printer.tokens),
        "load_seconds": load_seconds,
        "first_token_seconds": printer.first_token_seconds,
        "tokens_per_second": printer.tokens_per_second,
        **_figures(run.stats()),
        "peak_rss": _peak_rss(),
        "rss_before_loading": rss_before,
        "check": None,
    }
    if arguments.check:
        progress.show("checking against the fully loaded model")
        cls, device = type(model), model.device
        del model, run  # their memory goes to the loaded model
        gc.collect()
        expected = generate(_fully_loaded(request, cls, device), inputs, count, keep_logits=True)
        report["check"] = compare(logits, expected)
    return report


def _read_so_far(run: Offload) -> str:
    return f"{format_size(run.stats().bytes_read)} read"


def _peak_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _figures(stats: Stats) -> dict[str, Any]:
    return {
        "model_bytes": stats.size,
        "ram_budget": stats.ram_budget,
        "vram_budget": stats.vram_budget,
        "peak_ram": stats.peak_ram,
        "peak_vram": stats.peak_vram,
        "bytes_read": stats.bytes_read,
        "bytes_cached": stats.bytes_cached,
        "bytes_to_device": stats.bytes_to_device,
        "stall_seconds": stats.stall_seconds,
    }


def _fully_loaded(request: Request, cls: Any, device: torch.device) -> Any:
    from noria.loading.transformers_models import no_progress_bar

    with request.repository.readable() as folder, no_progress_bar():
        try:
            model = cls.from_pretrained(
                folder, dtype=request.dtype or "auto", trust_remote_code=request.trust_remote_code
            )
            return model.to(device)
        except (MemoryError, RuntimeError, OSError) as error:
            cause = f"--check cannot load the whole model on {device} ({first_line(error)})"
            raise NoriaError(f"{cause}; run without it") from error


def compare(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> dict[str, Any]:
    """Compare two runs' logits, a tensor a step, as bits: NaN equals itself, and -0 is not 0."""
    compared = 0
    for step in range(max(len(actual), len(expected))):
        pair = [
            run[step].contiguous().view(torch.uint8) for run in (actual, expected) if run[step:]
        ]
        if len(pair) < 2 or not torch.equal(*pair):
            return {"identical": False, "logits": compared, "first_different_token": step + 1}
        compared += actual[step].numel()
    return {"identical": True, "logits": compared, "first_different_token": None}


def _summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    size = {key: format_size(value) for key, value in report.items() if type(value) is int}
    budget, peak = f"{size['ram_budget']} of RAM", f"{size['peak_ram']} of weights"
    read = size["bytes_read"]
    if report["bytes_cached"]:
        read += f" ({size['bytes_cached']} from the page cache)"
    if report["vram_budget"]:
        budget += f", {size['vram_budget']} on {report['device']}"
        peak += f" in RAM, {size['peak_vram']} on {report['device']}"
        read += f"; {size['bytes_to_device']} uploaded"
    speed = f"{report['tokens_per_second']:.2f} tokens/s"
    first = f"the first after {report['first_token_seconds']:.2f} s"
    rows = [
        ("model", f"{size['model_bytes']}, {report['dtype']}"),
        ("budget", budget),
        (
            "peak memory",
            f"{peak}; the process grew from {size['rss_before_loading']} to {size['peak_rss']}",
        ),
        ("read", read),
        ("stalled", f"{report['stall_seconds']:.2f} s"),
        ("speed", f"{speed} ({report['new_tokens']} in all, {first})"),
    ]
    if (check := report["check"]) and check["identical"]:
        rows.append(
            ("check", f"all {check['logits']:,} logits equal the loaded model's, bit for bit")
        )
    elif check:
        token = check["first_different_token"]
        rows.append(
            ("check", f"FAILED: the logits of token {token} differ from the loaded model's")
        )
    return rows
