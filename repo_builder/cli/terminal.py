"""Consoles and progress. Text from the user's model is never read as markup."""

from __future__ import annotations

import contextlib
import logging
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def short(path: Path) -> str:
    """A path as the user would type it from here."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(*words: str | Path) -> str:
    return shlex.join(short(word) if isinstance(word, Path) else word for word in words)


class _Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console, self._started = console(stderr=True), time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        style = "yellow" if record.levelno > logging.INFO else "dim" if message.startswith(" ") else ""
        elapsed = f"{time.monotonic() - self._started:4.0f}s "
        self._console.print(Text.assemble((elapsed, "dim"), (message, style)), soft_wrap=True)


@contextlib.contextmanager
def progress(verbose: bool) -> Iterator[None]:
    """Show the package's log on standard error, each line after the seconds so far."""
    logger, handler = logging.getLogger("repo_builder"), _Progress()
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
