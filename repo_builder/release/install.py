"""Put a release into a repository on disk, so that a reader or a crash finds the old one or the new one, whole."""

import contextlib
import logging
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from repo_builder.errors import BuildError, UsageError
from repo_builder.release import manifest, swap
from repo_builder.release.history import Content, Release
from repo_builder.release.manifest import Manifest
from repo_builder.system import files
from repo_builder.system.processes import Guarded

log = logging.getLogger(__name__)


def highest_version(names: Iterable[str]) -> int:
    """Triton reads a version number from the digits that a folder's name starts with."""
    return max((int(match[0]) for name in names if (match := re.match(r"[0-9]+", name))), default=0)


@dataclass(frozen=True)
class Folder:
    """A repository on disk. The caller holds a lock that covers `scratch`."""

    repository: Path
    scratch: Path  # a folder outside the repository

    def __str__(self) -> str:
        return str(self.repository)

    def models(self) -> list[str]:
        """Those that have a manifest."""
        return sorted(file.parent.name for file in self.repository.glob(f"*/{manifest.FILE}"))

    def names(self, model: str) -> list[str]:
        """What is in a model's folder."""
        folder = self.repository / model
        if folder.is_file():
            return [folder.name]
        return [path.name for path in folder.glob("*")]

    def read(self, path: str) -> bytes | None:
        file = self.repository / path
        if not file.is_file():
            return None
        return file.read_bytes()

    def holds(self, release: Release, version: int) -> bool:
        return not Release(release.manifest.numbered(version), self.repository, None).damage()

    def has_files(self, model: str, hashes: dict[str, str]) -> bool:
        return not manifest.difference(self.repository / model, hashes)

    def put(self, release: Release, version: int) -> None:
        """Steps go first. Their names are new, so nothing uses them until the model itself is swapped."""
        record = release.manifest
        self.repository.mkdir(parents=True, exist_ok=True)
        for step, hashes in record.steps.items():
            if manifest.difference(self.repository / step, hashes):
                self._replace(step, release.step_content(step), hashes)
        self._replace(record.model, release.content(version), record.numbered(version).files)

    def retire(self, steps: Iterable[str]) -> None:
        for step in steps:
            if (self.repository / step).exists():
                with self._staging(step) as staging:
                    (self.repository / step).rename(staging)

    def tidy(self, published: Manifest) -> None:
        """A swapped folder keeps nothing of other versions."""

    def recover(self, name: str) -> None:
        """Mend what a crash left."""
        swap.recover(self.scratch / f"staging-{name}", self.repository / name)
        _remove(self.scratch.glob("staging-*"))

    def _replace(self, name: str, content: Content, hashes: dict[str, str]) -> None:
        """The repository gets copies, not links, so that editing it cannot change the release."""
        with self._staging(name) as staging:
            # The slow part writes plain files beside the staging folder. Triton ignores those, wherever they are.
            parts = {path: staging.with_name(f"{staging.name}{number}") for number, path in enumerate(content)}
            for path, source in content.items():
                if isinstance(source, bytes):
                    parts[path].write_bytes(source)
                else:
                    files.copy(source, parts[path])
                swap.flush(parts[path])
                if path in hashes and files.sha256(parts[path]) != hashes[path]:
                    raise BuildError(f"{name}/{path} changed on its way to {self}. Check the disk, and try again.")
            for path, part in parts.items():
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                part.rename(staging / path)
            swap.flush(staging)
            self._keep_if_not_ours(self.repository / name)
            swap.put_in_place(staging, self.repository / name)

    @contextlib.contextmanager
    def _staging(self, name: str) -> Iterator[Path]:
        """Triton takes every folder in a repository for a model, so stage outside it unless a rename cannot cross."""
        staging = self.scratch / f"staging-{name}"
        with contextlib.ExitStack() as stack:
            if not self._can_rename():
                staging = self.repository / f".staging+{name}+"
                _remove(self.repository.glob(f"{staging.name}*"))
                # Only here to have its guard remove the files, even after kill -9.
                waiter = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
                stack.enter_context(Guarded(waiter, output=2, litter=[staging]))
            stack.callback(lambda: _remove(staging.parent.glob(f"{staging.name}*")))
            yield staging

    def _can_rename(self) -> bool:
        """Linux compares the two mounts before it looks for the file, so this tells without writing anything."""
        try:
            (self.scratch / ".absent").rename(self.repository / ".absent")
        except FileNotFoundError:
            return self.scratch.stat().st_dev == self.repository.stat().st_dev
        except OSError:
            return False
        return True

    def _keep_if_not_ours(self, model: Path) -> None:
        """Hand edits and foreign models exist nowhere else, so save them before they are replaced."""
        with contextlib.suppress(UsageError):
            record = manifest.read(model)
            if not model.exists() or (record and not manifest.difference(model, record.files)):
                return
        if model.is_file() or any(model.iterdir()):
            with keeping(model, self.scratch) as kept:
                if model.is_dir():
                    files.link_tree(model, kept)
                else:
                    shutil.copyfile(model, kept)


@contextlib.contextmanager
def keeping(what: object, scratch: Path) -> Iterator[Path]:
    """A path to copy something to that is about to be replaced, and is not ours."""
    (scratch / "replaced").mkdir(exist_ok=True)
    kept = scratch / "replaced" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    yield kept
    log.warning("%s had content that build-repo did not write. It is kept in %s.", what, kept)


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
