"""A store's own history of what was published to it. Nothing else says what that store has served.

It lies beside the store's repository, since Triton takes all within one for a model. An entry is written before its
release is swapped in, with its manifest as pending.json, and confirmed afterwards, as manifest.json. So after a
crash, a pending entry counts exactly if the store serves it.
"""

from __future__ import annotations

import contextlib
import posixpath
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fsspec

from repo_builder.errors import BuildError, RepoBuilderError, UnavailableError, UsageError, describe
from repo_builder.release import history, manifest, privacy, storage, swap
from repo_builder.release.bucket import Bucket
from repo_builder.release.history import Release
from repo_builder.release.manifest import Manifest
from repo_builder.release.storage import Published, Store
from repo_builder.system import files

_PENDING = "pending.json"


def place_beside(store: Store, name: str) -> str | None:
    """None if the repository is a whole bucket."""
    above, repository = posixpath.split(_root(store))
    if not above:
        return None
    return posixpath.join(above, ".build-repo", repository, name)


def _root(store: Store) -> str:
    if isinstance(store, Bucket):
        return store.root
    return store.repository.as_posix()


@dataclass(frozen=True)
class Listing:
    """The releases that a store has had, oldest first, each under the number that it had there."""

    there: Published
    records: list[Manifest]
    current: Manifest | None  # the one that it serves
    #: Entries that were written and never confirmed. The current release may be among them.
    pending: list[Manifest]
    is_entered: bool  # False if the current release was published with no entry

    def with_id(self, release_id: str | None) -> Manifest | None:
        return next((record for record in reversed(self.records) if record.release_id == release_id), None)


@dataclass(frozen=True)
class Ledger:
    store: Store
    name: str
    system: Any  # an fsspec file system
    root: str | None  # None if there is no place for a history
    check_lock: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, store: Store, name: str) -> Ledger:
        system = store.store if isinstance(store, Bucket) else fsspec.filesystem("file", auto_mkdir=True)
        place = place_beside(store, name)
        return cls(store, name, system, place and f"{place}/published")

    def listing(self) -> Listing:
        """It needs no lock: it is read again if a publication came between its reads."""
        while True:
            there = storage.look(self.store, self.name)
            with contextlib.suppress(FileNotFoundError):  # an entry has just been confirmed
                listing = self._listing(there)
                if storage.look(self.store, self.name) == there:
                    return listing

    def _listing(self, there: Published) -> Listing:
        records, pending = self._entries()
        served = storage.served_record(self.store, there, unless_among=records)
        is_entered = served is None or any(served.is_same_publication(entry) for entry in pending)
        if served and is_entered:
            records.append(next(entry for entry in pending if served.is_same_publication(entry)))
        elif served and all(record.release_id != served.release_id for record in records):
            taken = {record.version for record in records}
            version = max(taken) + 1 if served.version in taken else served.version
            records.append(replace(served, version=version, restored_from=None, old_steps=()))
        else:
            is_entered = True
        records.sort(key=lambda record: record.version)
        current = next((record for record in reversed(records) if record.release_id == there.release_id), None)
        return Listing(there, records, current, pending, is_entered)

    def _entries(self) -> tuple[list[Manifest], list[Manifest]]:
        """The confirmed ones, and the others. Only ROOT/NUMBER/ is looked at: a model may have a manifest.json too."""
        found: dict[str, dict[str, str]] = {manifest.FILE: {}, _PENDING: {}}
        for path in self._paths():
            number, _, file = path.partition("/")
            if number.isdecimal() and file in found:
                found[file][number] = f"{self.root}/{path}"
        unconfirmed = [path for number, path in found[_PENDING].items() if number not in found[manifest.FILE]]
        return list(map(self._read, found[manifest.FILE].values())), list(map(self._read, unconfirmed))

    def _paths(self) -> list[str]:
        if not self.root:
            return []
        with self._explained("read"):
            found = self.system.find(self.root)
        return [path.lstrip("/").removeprefix(f"{self.root.lstrip('/')}/") for path in found]

    def _read(self, path: str) -> Manifest:
        with self._explained("read", but=(FileNotFoundError,)):
            return manifest.decode(bytes(self.system.cat_file(path)))

    def begin(self, release: Release, version: int, restored_from: int | None) -> Manifest:
        """Write a pending entry. Its manifest goes last, so half an entry is none."""
        record = replace(release.manifest.numbered(version), restored_from=restored_from, old_steps=())
        if not self.root:
            return record
        self.discard(version)
        contents = {self.name: release.content(version), **{step: release.step_content(step) for step in record.steps}}
        with self._explained("write"):
            for model, content in contents.items():
                for path, file in content.items():
                    if isinstance(file, Path):
                        self._put(file, f"{self.root}/{version}/models/{model}/{path}")
            self._write(f"{self.root}/{version}/{_PENDING}", manifest.encode(record))
        return record

    def confirm(self, record: Manifest) -> None:
        if self.root:
            with self._explained("write"):
                self._write(f"{self.root}/{record.version}/{manifest.FILE}", manifest.encode(record))
                self.system.rm_file(f"{self.root}/{record.version}/{_PENDING}")

    def discard(self, version: int) -> None:
        """Remove what there is of an entry that was never confirmed."""
        paths = [path for path in self._paths() if path.startswith(f"{version}/")]
        if f"{version}/{manifest.FILE}" in paths:
            raise BuildError(f"{self.store} has had a release {version} meanwhile. Try again.")
        with self._explained("write"):
            for path in sorted(paths, key=lambda path: path != f"{version}/{_PENDING}"):
                self.check_lock()
                self.system.rm_file(f"{self.root}/{path}")

    def _put(self, file: Path, target: str) -> None:
        self.check_lock()
        if isinstance(self.store, Bucket):
            self.system.put_file(str(file), target)
        else:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            files.copy(file, target)
            swap.flush(Path(target))

    def _write(self, path: str, content: bytes) -> None:
        """An object appears whole. A file needs a rename for that."""
        self.check_lock()
        if isinstance(self.store, Bucket):
            self.system.pipe_file(path, content)
        else:
            draft = Path(f"{path}.part")
            draft.write_bytes(content)
            swap.flush(draft)
            draft.rename(path)

    def choose(self, listing: Listing, version: int | None, current: Manifest | None) -> Manifest:
        """The entry of this version or, with none, the one before `current`. If nothing is served, that is the last."""
        if not self.root:
            raise UsageError(
                f"{self.store} keeps no history, so what it served before is unknown. Run build-repo rollback here, "
                "and then deploy."
            )
        if not listing.records:
            raise UsageError(f"{self.store} has had no release of {self.name}. Check --to and --name.")
        if version is not None:
            found = next((record for record in listing.records if record.version == version), None)
        elif current:
            earlier = history.before([Release(record, Path(), None) for record in listing.records], current)
            found = earlier.manifest if earlier else None
        else:
            found = listing.records[-1]
        if found:
            return found
        lack = "no earlier release" if version is None else f"no release {version}"
        versions = ", ".join(str(record.version) for record in listing.records)
        raise UsageError(f"{self.store} has {lack} of {self.name}. Pass --to-version with one of: {versions}.")

    def fetch(self, listing: Listing, record: Manifest, folder: Path) -> Release:
        """A copy of one of its releases, without any sample that an older build-repo put into it."""
        is_only_served = record is listing.current and not listing.is_entered

        def is_left_out(path: str) -> bool:
            if is_only_served or record.holds_no_samples:
                return privacy.is_sample(record, path)
            return path.startswith("warmup/")  # such an entry was made without any

        shutil.rmtree(folder, ignore_errors=True)
        for model, hashes in {self.name: record.files, **record.steps}.items():
            for path, digest in hashes.items():
                if not is_left_out(path):
                    source = self._served(model, path) if is_only_served else self._entered(record, model, path)
                    self._get(source, folder / model, path, digest)
        number = listing.there.record.version if is_only_served and listing.there.record else record.version
        fetched = Release(replace(record, version=number), folder, None)
        return privacy.without_warmup(fetched, folder.with_name(f"{folder.name}-cleared"), is_left_out)

    def _entered(self, record: Manifest, model: str, path: str) -> str:
        return f"{self.root}/{record.version}/models/{model}/{path}"

    def _served(self, model: str, path: str) -> str:
        return f"{_root(self.store)}/{model}/{path}"

    def _get(self, source: str, model: Path, path: str, digest: str) -> None:
        target = model / path
        if not target.resolve().is_relative_to(model.resolve()):
            raise BuildError(f"a release beside {self.store} names a file outside its folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._explained("read"), contextlib.suppress(FileNotFoundError):
            if isinstance(self.store, Bucket):
                self.system.get_file(source, str(target))
            else:
                files.copy(source, target)
        if not target.is_file() or files.sha256(target) != digest:
            raise BuildError(f"{source} is damaged or missing. Choose another release.")

    @contextlib.contextmanager
    def _explained(self, verb: str, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store's package has errors of its own
            if isinstance(error, (RepoBuilderError, *but)):
                raise
            raise UnavailableError(
                f"cannot {verb} the history beside {self.store} ({describe(error, 200)}). Check the credentials, and "
                "that there is room."
            ) from error
