"""Choose the Triton that checks and serves."""

from __future__ import annotations

from repo_builder.errors import UnavailableError
from repo_builder.options import BuildOptions
from repo_builder.triton.embedded import Embedded
from repo_builder.triton.server import Launcher


def choose_launcher(options: BuildOptions) -> Launcher:
    if options.server not in ("auto", "embedded") or options.device == "gpu":
        raise UnavailableError("only the embedded server, on the CPU, is supported. Leave out --server and --device.")
    return Embedded()
