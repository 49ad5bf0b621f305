"""Change a store as one transaction: under its lock, and with its history written before the swap."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.errors import BuildError, RepoBuilderError
from repo_builder.release import history, privacy, storage, store_lock
from repo_builder.release.bucket import Bucket
from repo_builder.release.history import Release
from repo_builder.release.ledger import Ledger, Listing
from repo_builder.release.manifest import Manifest
from repo_builder.release.storage import Store

log = logging.getLogger(__name__)


@dataclass
class Publication:
    ledger: Ledger
    before: Listing  # what the store had once it was locked
    known: Sequence[Release]  # the local history
    scratch: Path
    notes: list[str] = field(default_factory=list)

    @property
    def store(self) -> Store:
        return self.ledger.store

    @property
    def last_version(self) -> int:
        """The highest number that the store has used, even if the model's folder has been deleted since.

        In a bucket, a writer that was taken for dead may still be uploading under its number.
        """
        records = list(self.before.records)
        if isinstance(self.store, Bucket):
            records += self.before.pending
        return max([self.before.there.version, *(record.version for record in records)])

    def copy_of(self, record: Manifest) -> Release:
        """One of the store's releases: the local copy, which has samples to check it by, or else the store's own."""
        local = history.with_id(self.known, record.release_id)
        if local and not local.damage():
            return privacy.without_samples(local, self.scratch / f"local-{record.release_id}")
        return self.ledger.fetch(self.before, record, self.scratch / f"fetched-{record.release_id}")

    def publish(self, release: Release, version: int, restores: Manifest | None = None) -> None:
        """`restores` is the store's entry that this release is a copy of."""
        origin = (restores.restored_from or restores.version) if restores else None
        self.ledger.begin(release, version, origin)
        unfinished = [Release(record, Path(), None) for record in self.before.pending]
        storage.publish(self.store, release, version, [*self.known, *unfinished])

    def settle(self) -> None:
        """Confirm the entry of the release that the store serves, and drop those of any that it does not."""
        listing = self.ledger.listing()
        for record in listing.pending:
            if record is listing.current:
                self.ledger.confirm(record)
            else:
                self.ledger.discard(record.version)

    def enter_what_is_served(self) -> None:
        """It was published by a build-repo that kept no history, or wrote that last."""
        record = self.before.current
        if record and self.ledger.root and not self.before.is_entered:
            self.ledger.confirm(self.ledger.begin(self.copy_of(record), record.version, None))
            self.before = replace(self.before, is_entered=True)


@contextlib.contextmanager
def opened(store: Store, name: str, known: Sequence[Release], scratch: Path, force: bool) -> Iterator[Publication]:
    try:
        with store_lock.held(store, name, force) as lock:
            if isinstance(store, Bucket):
                store = replace(store, check_lock=lock.check)
            else:
                store.recover(name)
            ledger = replace(Ledger.of(store, name), check_lock=lock.check)
            if not lock.has_place:
                ledger = replace(ledger, root=None)
            publication = Publication(ledger, ledger.listing(), known, scratch)
            if not lock.has_place:
                publication.notes.append(
                    f"No history is kept, since there is no place beside {store} that can be written to. To roll "
                    "back there, publish to a folder within it."
                )
            publication.enter_what_is_served()
            if publication.before.pending:
                publication.settle()
            try:
                yield publication
            finally:
                try:
                    publication.settle()
                except (RepoBuilderError, OSError) as error:
                    # The pending entry counts, and the next writer confirms it.
                    log.warning("The store's history was left unconfirmed: %s", error)
    except OSError as error:
        raise BuildError(
            f"cannot write to {store}: {error.strerror or error}. Check its space and permissions."
        ) from error
