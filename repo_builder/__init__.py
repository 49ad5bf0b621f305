"""Build, check and serve Triton model repositories."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from repo_builder.errors import BuildError, RepoBuilderError, UnavailableError, UsageError

if TYPE_CHECKING:
    from repo_builder.api import build, serve
    from repo_builder.client.served import connect

__all__ = ["BuildError", "RepoBuilderError", "UnavailableError", "UsageError", "build", "connect", "serve"]

# Imported on first use, so that `build-repo --help` loads neither NumPy nor gRPC.
_HOMES = {"build": "api", "serve": "api", "connect": "client.served"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
