"""Where a release is deployed to, and what came of it."""

from dataclasses import dataclass
from pathlib import Path

from repo_builder.domain import StageCheck
from repo_builder.domain.drift import Drift
from repo_builder.release import history, privacy
from repo_builder.release.history import Release
from repo_builder.release.live import Serving
from repo_builder.release.manifest import Manifest
from repo_builder.release.publication import Publication
from repo_builder.release.storage import Store
from repo_builder.triton.client import Client

ENDS_SEQUENCES = (
    "Loading a release ends the sequences that are open, since their state stays with the old version. Each gets an "
    "error at its next request, and must start again."
)


@dataclass(frozen=True)
class Deployment:
    release: Manifest
    version: int  # the number that it has there
    unchanged: bool = False  # it was there already
    check: StageCheck | None = None  # the server's answers to the saved samples
    notes: tuple[str, ...] = ()
    replaced: str | None = None  # the id of the release that was there before
    drift: Drift | None = None  # from what the server had


@dataclass(frozen=True)
class Target:
    """A server, a store or both, as they were found."""

    client: Client | None
    old: Serving | None  # what the server had
    publication: Publication | None
    known: list[Release]  # the local history
    scratch: Path

    @property
    def store(self) -> Store | None:
        return self.publication.store if self.publication else None

    @property
    def served_id(self) -> str | None:
        return self.old.release_id if self.old else None

    @property
    def present_id(self) -> str | None:
        """That of the release which the server has or, with no server, the store."""
        if self.publication and not self.client:
            return self.publication.before.there.release_id
        return self.served_id

    def record_of(self, release_id: str | None) -> Manifest | None:
        """With a store, its own history says under which number."""
        if self.publication and (entry := self.publication.before.with_id(release_id)):
            return entry
        local = history.with_id(self.known, release_id)
        return local.manifest if local else None

    def copy_of(self, release_id: str | None) -> Release | None:
        """A whole copy of that release from the local history, fit to be sent."""
        for release in reversed(self.known):
            if release.manifest.release_id == release_id and not release.damage():
                return privacy.without_samples(release, self.scratch / f"copy-{release_id}")
        return None


def needed_packages(record: Manifest, version: int) -> list[str]:
    """A note for a release that runs Python code."""
    if lists := record.numbered(version).requirements:
        return [f"It runs Python code, so every server needs the packages in {', '.join(lists)}."]
    return []
