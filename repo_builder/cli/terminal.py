"""Consoles and progress. Text from the user's model is never read as markup."""

from __future__ import annotations

import contextlib
import logging
import re
import shlex
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from repo_builder.errors import HIDDEN

_WIDEST = 120  # longer lines of prose are hard to read, however wide the terminal


class _Console(Console):
    """Whatever is printed as a string, in a table too, can neither drive the terminal nor fail to be encoded."""

    def render_str(self, text: str, **options: Any) -> Text:
        plain = re.sub(rf"\x1b\[[0-9;]*[A-Za-z]|{HIDDEN}", "", text)
        return super().render_str(plain.encode(self.encoding, "backslashreplace").decode(self.encoding), **options)


def console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def paragraph(console: Console, text: str, *, label: str = "", style: str = "", wrap: bool = True) -> None:
    """Wrap between words alone, so that flags and paths stay whole. Later lines are indented."""
    lines = [label + text]
    if wrap:
        width = min(console.width, _WIDEST)
        lines = textwrap.wrap(lines[0], width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    shown = console.render_str("\n".join(lines), style=style)
    shown.stylize("bold", 0, len(label.rstrip()))
    console.print(shown, soft_wrap=True)


def long_command(console: Console, words: Sequence[str | Path]) -> None:
    """A command over several lines, which a shell still reads as one."""
    parts: list[str] = []
    for word in map(command, words):  # a flag stays with its value
        is_value = parts and re.fullmatch(r"-[\w-]+", parts[-1]) and not word.startswith("-")
        parts.append(f"{parts.pop()} {word}" if is_value else word)
    lines = [" "]
    for part in parts:
        if lines[-1].strip() and len(f"{lines[-1]} {part} \\") > min(console.width, _WIDEST):
            lines.append("   ")
        lines[-1] += f" {part}"
    console.print(" \\\n".join(lines), soft_wrap=True)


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
        line = Text.assemble((elapsed, "dim"), self._console.render_str(message, style=style))
        self._console.print(line, soft_wrap=True)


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
