"""What earlier builds made, by a key of all that decided it. Entries are checked against their hashes when read."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.system import deltas, files, stored

FORMAT = 1
LIMIT_VARIABLE, DEFAULT_LIMIT_MB = "BUILD_REPO_CACHE_LIMIT_MB", 4096


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


@dataclass(frozen=True)
class _Entry:
    record: dict[str, Any]
    files: dict[str, str]


@dataclass(frozen=True)
class Cache:
    """A cache that cannot be read or written is only a slower build, so nothing here raises."""

    folder: Path
    scope: str | None  # the model's fingerprint. Without one, nothing is cached.
    readable: bool = True

    def _entry(self, key: str) -> Path:
        return self.folder / key_of(self.scope, key)[:32]

    def fetch(self, key: str, target: Path | None = None) -> dict[str, Any] | None:
        """The entry's record. Its files go into the empty folder `target`."""
        home = self._entry(key)
        if not (self.scope and self.readable and home.is_dir()):
            return None
        with contextlib.suppress(OSError, UsageError):
            entry = stored.load(home / "entry.json", _Entry, FORMAT)
            if target:
                target.rmdir()
                deltas.unpack_tree(home / "files", target)
            if not target or files.hashes(target) == entry.files:
                os.utime(home)
                return entry.record
        if target:
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir()
        return None

    def store(self, key: str, record: dict[str, Any], source: Path | None = None) -> None:
        if not self.scope:
            return
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                draft = Path(scratch, "entry")
                draft.mkdir()
                if source:
                    files.link_tree(source, draft / "files")
                stored.save(draft / "entry.json", _Entry(record, files.hashes(source) if source else {}), FORMAT)
                shutil.rmtree(self._entry(key), ignore_errors=True)
                draft.rename(self._entry(key))

    def replace_files(self, key: str, packed: Path) -> None:
        """With the same files, packed, so that the entry does not keep the whole ones on the disk."""
        held = self._entry(key) / "files"
        if self.scope and held.is_dir() and deltas.is_packed(packed):
            with contextlib.suppress(OSError):  # half an entry fails its hashes
                shutil.rmtree(held)
                files.link_tree(packed, held)

    def forget(self, key: str) -> None:
        shutil.rmtree(self._entry(key), ignore_errors=True)

    def trim(self) -> None:
        """Remove the least recently used entries, down to the limit."""
        stated = os.environ.get(LIMIT_VARIABLE, "").strip()
        room = (int(stated) if stated.isdecimal() else DEFAULT_LIMIT_MB) << 20
        with contextlib.suppress(OSError):
            for home in sorted(self.folder.iterdir(), key=lambda home: -home.stat().st_mtime):
                if (size := files.size_of(home)) > room:
                    shutil.rmtree(home, ignore_errors=True)
                else:
                    room -= size
