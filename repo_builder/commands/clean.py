"""Free the disk that builds have taken. Releases, and whatever a promotion replaced, are never touched."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from repo_builder.errors import UsageError
from repo_builder.workspace import SCRATCH, Workspace


@dataclass(frozen=True)
class Freed:
    what: str
    path: Path
    size: int  # bytes; a file that is also linked from something that stays frees none


def clean(repository: Path, name: str | None, *, everything: bool, dry_run: bool) -> list[Freed]:
    home = Workspace(repository, "any").root.parent
    names = sorted(folder.parent.name for folder in home.glob("*/builds"))
    if name and name not in names:
        raise UsageError(f"no build of {name} is recorded for {repository}. Check REPO and --name.")
    if not (home.is_dir() or repository.is_dir()):
        raise UsageError(f"nothing was built for {repository}. Check REPO.")
    workspaces = [Workspace(repository, model) for model in names if not name or model == name]
    with contextlib.ExitStack() as stack:
        unwanted = []
        if not name and (home / ".cache").is_dir():
            unwanted.append(("the cache", home / ".cache"))
        if not name:
            stopped = [folder for folder in home.glob(f"{SCRATCH}*") if not _is_running(folder)]
            unwanted += [("what a stopped adoption left", folder) for folder in stopped]
        for workspace in workspaces:
            stack.enter_context(workspace.lock())
            unwanted += _unwanted(workspace, everything)
        freed = _measured(unwanted)
        if not dry_run:
            for item in freed:
                shutil.rmtree(item.path, ignore_errors=True)
            for workspace in workspaces:
                _forget_removed_builds(workspace)
    return freed


def _forget_removed_builds(workspace: Workspace) -> None:
    for pointer in workspace.root.glob("last-*build"):
        if not (workspace.root / "builds" / pointer.read_text()).is_dir():
            pointer.unlink()


def _unwanted(workspace: Workspace, everything: bool) -> Iterator[tuple[str, Path]]:
    last = {pointer.read_text() for pointer in workspace.root.glob("last-*build")}
    for build in sorted((workspace.root / "builds").iterdir()):
        if (everything or build.name not in last) and not _is_running(build):
            yield f"{'the last' if build.name in last else 'an unfinished'} build of {workspace.name}", build
    for litter in ("fetched", "trash"):
        if (workspace.root / litter).is_dir():
            yield f"what a stopped command left of {workspace.name}", workspace.root / litter


def _is_running(build: Path) -> bool:
    try:
        with FileLock(build / "running", timeout=0):
            return False
    except Timeout:
        return True


def _measured(unwanted: Sequence[tuple[str, Path]]) -> list[Freed]:
    """A file's space is put down to the folder that holds its last link."""
    removed: Counter[tuple[int, int]] = Counter()
    freed = []
    for what, folder in unwanted:
        size = 0
        for status in (path.lstat() for path in folder.rglob("*") if path.is_file()):
            removed[status.st_dev, status.st_ino] += 1
            if removed[status.st_dev, status.st_ino] == status.st_nlink:
                size += status.st_size
        freed.append(Freed(what, folder, size))
    return freed
