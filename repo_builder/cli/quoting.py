"""Paths and commands, spelt as the user would type them."""

import shlex
from pathlib import Path


def short(path: Path) -> str:
    """Relative to the working folder, if it lies within that."""
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def command(*words: str | Path) -> str:
    return shlex.join(short(word) if isinstance(word, Path) else word for word in words)
