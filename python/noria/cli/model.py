"""The arguments that `run` and `plan` share, as noria.load's own terms."""

from __future__ import annotations

from argparse import Namespace

from noria.loading.repository import Repository
from noria.loading.request import Request
from noria.options import Options


def requested(arguments: Namespace) -> tuple[Request, Options]:
    """Return the model and the options, checked but with nothing downloaded yet."""
    options = Options.parse(
        device=arguments.device, ram=arguments.ram, vram=arguments.vram, dtype=arguments.dtype
    )
    request = Request(
        Repository(arguments.model),
        dtype=options.dtype,
        trust_remote_code=arguments.trust_remote_code,
    )
    return request, options
