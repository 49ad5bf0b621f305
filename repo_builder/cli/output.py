"""What a command says: its JSON, its lines of text and its progress. rich is imported only once something is shown."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any


class Output(dict[str, Any]):
    """What --json prints, even if the command raises. Text then goes to standard error."""

    as_json = False
    printed = False  # by the command itself

    def say(self, *items: object, style: str | None = None, stderr: bool = False) -> None:
        """Print tables, and lines that are never broken."""
        from repo_builder.cli.terminal import console

        for item in items:
            console(stderr=stderr or self.as_json).print(item, style=style, soft_wrap=isinstance(item, str))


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
