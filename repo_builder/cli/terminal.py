"""Consoles, tables and paragraphs. Text from the user's model is never read as markup."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from repo_builder.cli.quoting import command
from repo_builder.errors import printable

_WIDEST = 120  # longer lines of prose are hard to read, however wide the terminal


class _Console(Console):
    """Whatever is printed as a string, in a table too, can neither drive the terminal nor fail to be encoded."""

    def render_str(self, text: str, **options: Any) -> Text:
        plain = printable(text)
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
        if parts and re.fullmatch(r"-[\w-]+", parts[-1]) and not word.startswith("-"):
            parts[-1] += f" {word}"
        else:
            parts.append(word)
    lines = [" "]
    for part in parts:
        if lines[-1].strip() and len(f"{lines[-1]} {part} \\") > min(console.width, _WIDEST):
            lines.append("   ")
        lines[-1] += f" {part}"
    console.print(" \\\n".join(lines), soft_wrap=True)


def show_progress(seconds: float, message: str, *, warning: bool) -> None:
    style = ""
    if warning:
        style = "yellow"
    elif message.startswith(" "):  # a detail of the step above
        style = "dim"
    stderr = console(stderr=True)
    stderr.print(Text.assemble((f"{seconds:4.0f}s ", "dim"), stderr.render_str(message, style=style)), soft_wrap=True)


def table(*columns: str | Column, figures: Sequence[str], **settings: Any) -> Table:
    """`figures` head the columns after these, which are set to the right."""
    right = (Column(heading, justify="right", no_wrap=True) for heading in figures)
    return Table(*columns, *right, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, **settings)
