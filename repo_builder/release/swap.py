"""Replace one folder with another so that a reader, or a crash, finds one or the other, whole."""

import ctypes
import errno
import os
import sys
from pathlib import Path

from repo_builder.system import files


def flush(folder: Path) -> None:
    """Get a file, or all of a folder, onto the disk before any rename makes it visible."""
    for path in [*files.files_in(folder), *(p for p in folder.rglob("*") if p.is_dir()), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def put_in_place(new: Path, target: Path) -> None:
    """Move `new` to `target`. What was at `target`, if anything, ends up at `new`."""
    if not target.exists():
        new.rename(target)
    elif not _exchange(new, target):
        # Some network file systems cannot exchange. `recover` mends a crash between these renames.
        target.rename(_aside(new))
        try:
            new.rename(target)
        finally:
            recover(new, target)


def recover(new: Path, target: Path) -> None:
    """Finish or undo a `put_in_place` that was cut short."""
    if _aside(new).exists():
        _aside(new).rename(new if target.exists() else target)


def _aside(new: Path) -> Path:
    return new.with_name(f"{new.name}.old")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False where the system or the file system cannot."""
    libc = ctypes.CDLL(None, use_errno=True)
    paths = os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        code = libc.renamex_np(*paths, 2)  # RENAME_SWAP
    elif hasattr(libc, "renameat2"):
        code = libc.renameat2(-100, paths[0], -100, paths[1], 2)  # AT_FDCWD, RENAME_EXCHANGE
    else:
        return False
    if code and (number := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(number, os.strerror(number), str(second))
    return not code
