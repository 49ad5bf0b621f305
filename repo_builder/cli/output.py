"""What a command says: its JSON, its lines of text and its progress. rich is imported only once something is shown."""

import contextlib
import logging
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Output(dict[str, Any]):
    """What --json prints, even if the command raises. Text then goes to standard error."""

    as_json = False
    printed = False  # by the command itself

    def say(self, *items: Any, style: str | None = None, stderr: bool = False) -> None:
        """Print tables, and lines that are never broken."""
        from repo_builder.cli.terminal import console

        for item in items:
            console(stderr=stderr or self.as_json).print(item, style=style, soft_wrap=isinstance(item, str))


def short(path: Path) -> str:
    """A path as the user would type it from here."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(*words: str | Path) -> str:
    return shlex.join(short(word) if isinstance(word, Path) else word for word in words)


class _Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        from repo_builder.cli.terminal import show_progress

        show_progress(time.monotonic() - self._started, record.getMessage(), warning=record.levelno > logging.INFO)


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
