"""Take a release to a store, a running Triton or both, and put back what was there if it does not hold."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.release import history, live, privacy, promote, storage
from repo_builder.release import publication as publications
from repo_builder.release.history import Release
from repo_builder.release.hot_swap import HotSwap
from repo_builder.release.manifest import Manifest
from repo_builder.release.publication import Publication
from repo_builder.release.target import ENDS_SEQUENCES, Deployment, Target, needed_packages
from repo_builder.triton.client import Client, keeps_state
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)
_SAME_BUILD = "It was built from the same model, samples and options. To publish this tuning of it too, pass --force."


def deploy(workspace: Workspace, client: Client | None, to: str | None, force: bool = False) -> Deployment:
    """Deploy the promoted release."""
    if not workspace.model.exists() and not workspace.root.exists():
        history.promoted(workspace)  # says so, before the lock makes any folder
    with _locked(workspace):
        release = privacy.without_samples(history.promoted(workspace), _scratch(workspace) / "promoted")
        with _reached(workspace, client, to, force) as target:
            return _same_build(target, release, force) or _deliver(target, release, force)


def roll_back(
    workspace: Workspace, client: Client | None, to: str | None, version: int | None, force: bool = False
) -> Deployment:
    """Deploy the release of this version or, with none, the one before the release that is there.

    With a store, its own history says what those are.
    """
    if not workspace.releases.is_dir() and to is None:
        history.to_restore(workspace, None, version)  # says so, before the lock makes any folder
    with _locked(workspace), _reached(workspace, client, to, force) as target:
        served = target.served_id
        if publication := target.publication:
            listing = publication.before
            entry = publication.ledger.choose(listing, version, listing.with_id(served) or listing.current)
            return _deliver(target, publication.copy_of(entry), force, entry)
        assert client
        there = history.with_id(target.known, served)
        if there is None and version is None:
            raise UsageError(
                f"{client.url} has no release of {workspace.name} that is in the history here, so the one before it "
                "is unknown. Pass --to-version; build-repo history lists them."
            )
        release = history.to_restore(workspace, there.manifest if there else None, version)
        return _deliver(target, privacy.without_samples(release, target.scratch / "restored"), force)


def _scratch(workspace: Workspace) -> Path:
    return workspace.root / "fetched"


@contextlib.contextmanager
def _locked(workspace: Workspace) -> Iterator[None]:
    with workspace.lock():
        try:
            promote.recover(workspace)
            yield
        finally:
            shutil.rmtree(_scratch(workspace), ignore_errors=True)


@contextlib.contextmanager
def _reached(workspace: Workspace, client: Client | None, to: str | None, force: bool) -> Iterator[Target]:
    known = history.releases(workspace)
    scratch = _scratch(workspace)
    publication = None
    with contextlib.ExitStack() as stack:
        if to is not None:
            store = storage.open_store(to, workspace)
            publication = stack.enter_context(publications.opened(store, workspace.name, known, scratch, force))
        old = live.serving(client, workspace.name) if client else None
        yield Target(client, old, publication, known, scratch)


def _same_build(target: Target, release: Release, force: bool) -> Deployment | None:
    """What is there already, if it differs from this release only by what timing chose."""
    if force or not target.publication:
        return None
    there = target.publication.before.there
    if target.client and not (target.old and target.old.release_id == there.release_id):
        return None
    if there.record and storage.is_twin(target.publication.store, there, release):
        return Deployment(there.record, there.record.version, unchanged=True, notes=(_SAME_BUILD,))
    return None


def _deliver(target: Target, release: Release, force: bool, restores: Manifest | None = None) -> Deployment:
    publication = target.publication
    if publication and not force:
        storage.refuse_harm(publication.store, publication.before.there, release)
    if target.client:
        done = HotSwap(target.client, release, target, restores).run(force)
    else:
        assert publication
        done = _publish(publication, release, restores)
    if publication:
        return replace(done, notes=(*done.notes, *publication.notes))
    return done


def _publish(publication: Publication, release: Release, restores: Manifest | None) -> Deployment:
    there = publication.before.there
    if storage.has(publication.store, there, release):
        return Deployment(release.manifest, there.version, unchanged=True)
    version = max(release.manifest.version, publication.last_version + 1)
    if there.config and keeps_state(there.config):
        log.warning("%s", ENDS_SEQUENCES)
    publication.publish(release, version, restores)
    return Deployment(release.manifest, version, notes=tuple(needed_packages(release.manifest, version)))
