"""A store's own history of what was published to it, so that a machine with no history can roll back there.

It lies beside the store's repository, since Triton takes all within one for a model. It holds no samples, and so not a
release's warm-up files either.
"""

from __future__ import annotations

import contextlib
import logging
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fsspec

from repo_builder.errors import BuildError, UnavailableError, UsageError, describe
from repo_builder.release import history, manifest
from repo_builder.release.bucket import Bucket
from repo_builder.release.history import Release
from repo_builder.release.install import Folder
from repo_builder.release.interface import CONFIG
from repo_builder.release.manifest import Manifest
from repo_builder.system import files
from repo_builder.triton import config, warmup

log = logging.getLogger(__name__)
_WARMUP = "warmup/"


@dataclass(frozen=True)
class Ledger:
    store: Folder | Bucket
    name: str
    system: Any  # an fsspec file system
    root: str | None  # None if the repository is a whole bucket, beside which there is no place

    @classmethod
    def of(cls, store: Folder | Bucket, name: str) -> Ledger:
        is_bucket = isinstance(store, Bucket)
        system, path = (
            (store.store, store.root) if isinstance(store, Bucket) else (_disk(), store.repository.as_posix())
        )
        above, own = posixpath.split(path)
        root = None if is_bucket and not above else posixpath.join(above, ".build-repo", own, name, "published")
        return cls(store, name, system, root)

    def records(self) -> list[Manifest]:
        """Oldest first, each under the number that it had in the store."""
        with self._explained():
            found = [p for p in self.system.find(self.root, 2) if p.endswith(f"/{manifest.FILE}")] if self.root else []
            return sorted((manifest.decode(self.system.cat_file(path)) for path in found), key=lambda r: r.version)

    def add(self, release: Release, version: int, restored_from: int | None = None) -> str | None:
        """Returns a note if that cannot be done. The manifest goes last, so half an entry is none."""
        record = replace(release.manifest.numbered(version), restored_from=restored_from, old_steps=())
        if not self.root:
            return f"{self.store} is a whole bucket, so no history is kept beside it. Publish to a folder within it."
        try:
            contents = {self.name: release.content(version), **{s: release.step_content(s) for s in record.steps}}
            for model, content in contents.items():
                for path, file in content.items():
                    if isinstance(file, Path) and not path.startswith(_WARMUP):
                        self.system.put_file(str(file), f"{self.root}/{version}/models/{model}/{path}")
            self.system.pipe_file(f"{self.root}/{version}/{manifest.FILE}", manifest.encode(record))
        except Exception as error:  # each store's package has errors of its own
            return f"No history could be kept beside {self.store} ({describe(error, 120)}). A rollback needs this one."
        return None

    def choose(self, version: int | None, release_id: str | None) -> Manifest:
        """The entry of this version or, with none, the one before the release that the store has."""
        known = [Release(record, Path(), None) for record in self.records()]
        current = history.with_id(known, release_id)
        found = next((release for release in known if release.manifest.version == version), None)
        if found := history.before(known, current.manifest) if current and version is None else found:
            return found.manifest
        lack = "no earlier release" if version is None else f"no release {version}"
        versions = ", ".join(str(release.manifest.version) for release in known)
        raise UsageError(f"{self.store} has {lack} of {self.name}. Pass --to-version with one of: {versions}.")

    def fetch(self, record: Manifest, folder: Path, published: Manifest | None) -> Release:
        """It gets its warm-up back if the `published` release has the very same files, and else goes without."""
        shutil.rmtree(folder, ignore_errors=True)
        spare = {} if published is None else {self.name: published.files, **published.steps}
        by_hash = {digest: f"{model}/{path}" for model, paths in spare.items() for path, digest in paths.items()}
        hashes = {}
        for model, paths in {self.name: record.files, **record.steps}.items():
            warm = all(digest in by_hash for path, digest in paths.items() if path.startswith(_WARMUP))
            for path, digest in ((p, d) for p, d in paths.items() if warm or not p.startswith(_WARMUP)):
                target = folder / model / path
                if not target.resolve().is_relative_to((folder / model).resolve()):
                    raise BuildError(f"release {record.version} beside {self.store} names a file outside its folder.")
                target.parent.mkdir(parents=True, exist_ok=True)
                with self._explained():
                    if path.startswith(_WARMUP):
                        target.write_bytes(self.store.read(by_hash[digest]) or b"")
                    else:
                        self.system.get_file(f"{self.root}/{record.version}/models/{model}/{path}", str(target))
                if files.sha256(target) != digest:
                    raise BuildError(f"{model}/{path} of release {record.version} is damaged. Choose another.")
            if not warm:
                cold = config.unparse(warmup.left_out(config.read(folder / model)))
                (folder / model / CONFIG).write_text(cold, encoding="ascii")
            hashes[model] = files.hashes(folder / model)
        return Release(replace(record, files=hashes.pop(self.name), steps=hashes), folder, None)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            raise UnavailableError(
                f"cannot read the history beside {self.store} ({describe(error, 200)}). Check the credentials."
            ) from error


def _disk() -> Any:
    return fsspec.filesystem("file", auto_mkdir=True)
