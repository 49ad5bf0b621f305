"""Frameworks are optional. Say which extra brings one that is missing."""

import contextlib
from collections.abc import Iterator

from repo_builder.errors import UnavailableError


def command(extra: str) -> str:
    return f"pip install 'triton-repo-builder[{extra}]'"


@contextlib.contextmanager
def required(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{purpose} needs {error.name}. Run: {command(extra)}") from error
