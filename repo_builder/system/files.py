"""Hashing, linking and sizing folders."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import IO


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return digest(file)


def digest(source: IO[bytes], copy_to: IO[bytes] | None = None) -> str:
    """The SHA-256 of a stream. `hashlib.file_digest` is not in Python 3.10, and makes no copy."""
    hasher = hashlib.sha256()
    while block := source.read(1 << 20):
        hasher.update(block)
        if copy_to:
            copy_to.write(block)
    return hasher.hexdigest()


def files_in(folder: Path) -> list[Path]:
    """Every file below a folder, apart from the bytecode that serving a Python model leaves."""
    return sorted(p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.relative_to(folder).parts)


def hashes(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): sha256(path) for path in files_in(folder)}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def size_on_disk(folders: Iterable[Path]) -> int:
    """A file that is linked from several places counts once."""
    found = [path.stat() for folder in folders for path in files_in(folder)]
    return sum({(status.st_dev, status.st_ino): status.st_size for status in found}.values())


def copy(source: Path | str, target: Path | str) -> None:
    """The copy is ours to change, whatever the source's mode, and a program stays one."""
    shutil.copyfile(source, target)
    if Path(source).stat().st_mode & stat.S_IXUSR:
        Path(target).chmod(0o755)


def link(source: Path | str, target: Path | str) -> None:
    """Copy a file by a hard link where possible. ONNX Runtime refuses symlinked data files."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=link, ignore=shutil.ignore_patterns("__pycache__"))
