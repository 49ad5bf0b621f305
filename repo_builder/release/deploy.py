"""Take a release to a store, a running Triton or both, and put back what was there if it does not hold."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from repo_builder.errors import BuildError, RepoBuilderError, UsageError
from repo_builder.release import callees, history, live, live_drift, manifest, privacy, promote, storage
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


@dataclass(frozen=True)
class _Destination:
    client: Client | None
    to: str | None
    force: bool


def deploy(
    workspace: Workspace, client: Client | None, to: str | None, force: bool = False, min_agreement: float | None = None
) -> Deployment:
    """Deploy the promoted release, after those of the models that it calls."""
    where = _Destination(client, to, force)
    if not workspace.model.exists() and not workspace.root.exists():
        history.promoted(workspace)  # says so, before the lock makes any folder
    record = manifest.read(workspace.model)
    required = record.requires if record else {}
    steps = {name: partial(_deploy_one, replace(workspace, name=name), where) for name in required}
    return _after_callees(steps, partial(_deploy_one, workspace, where, min_agreement), workspace, where)


def _deploy_one(workspace: Workspace, where: _Destination, min_agreement: float | None = None) -> Deployment:
    with _locked(workspace):
        release = privacy.without_samples(history.promoted(workspace), _scratch(workspace) / "promoted")
        with _reached(workspace, where) as target:
            if not where.force:
                _refuse_to_change_strangers(target, release.manifest, workspace)
            if same := _same_build(target, release, where.force):
                return same
            moved = live_drift.compare(target, release, min_agreement, force=where.force)
            return replace(_deliver(target, release, where.force), drift=moved)


def _refuse_to_change_strangers(target: Target, record: Manifest, workspace: Workspace) -> None:
    """Another repository may have put a model there that calls this one, and nothing here has judged that."""
    if not record.adopted_from or target.present_id in (None, record.release_id):
        return
    if callees.answer_alike(record, target.record_of(target.present_id)):
        return
    ours = callees.calls_in(workspace.repository)
    if strangers := callees.callers_of(record.model, _calls_at(target), apart_from=ours):
        raise BuildError(
            f"this would change {record.model} for {' and '.join(strangers)}, which {workspace.repository} lacks. "
            "Adopt them together, or pass --force."
        )


def roll_back(
    workspace: Workspace, client: Client | None, to: str | None, version: int | None, force: bool = False
) -> Deployment:
    """Deploy the release of this version or, with none, the one before the release that is there.

    With a store, its own history says what those are. Its callees go back to what it was checked with.
    """
    where = _Destination(client, to, force)
    if not workspace.releases.is_dir() and to is None:
        history.to_restore(workspace, None, version)  # says so, before the lock makes any folder
    with _locked(workspace), _reached(workspace, where) as target:
        release, entry = _earlier(workspace, target, version)
        old = entry or release.manifest
        if not old.requires:
            return _go_back(target, release, entry, force)
        calls = _calls_at(target)

    def last_step() -> Deployment:
        with _locked(workspace), _reached(workspace, where) as again:
            return _go_back(again, *_earlier(workspace, again, old.version), force)

    # One lock covers all of a store that is a folder, so each model takes it in turn.
    steps = {
        name: partial(_restore, replace(workspace, name=name), where, record.release_id)
        for name, record in _callees_to_restore(old, workspace, calls, where).items()
    }
    return _after_callees(steps, last_step, workspace, where)


def _go_back(target: Target, release: Release, entry: Manifest | None, force: bool) -> Deployment:
    record = release.manifest
    notes = callees.note_on_callers(record.model, _calls_at(target)) if record.adopted_from else []
    done = _deliver(target, release, force, entry)
    return done if done.unchanged else replace(done, notes=(*done.notes, *notes))


def _earlier(workspace: Workspace, target: Target, version: int | None) -> tuple[Release, Manifest | None]:
    """The release to go back to, and the store's entry that it is a copy of."""
    served = target.served_id
    if publication := target.publication:
        listing = publication.before
        entry = publication.ledger.choose(listing, version, listing.with_id(served) or listing.current)
        return publication.copy_of(entry), entry
    assert target.client
    there = history.with_id(target.known, served)
    if there is None and version is None:
        raise UsageError(
            f"{target.client.url} has no release of {workspace.name} that is in the history here, so the one before "
            "it is unknown. Pass --to-version; build-repo history lists them."
        )
    release = history.to_restore(workspace, there.manifest if there else None, version)
    return privacy.without_samples(release, target.scratch / "restored"), None


def _callees_to_restore(
    old: Manifest, workspace: Workspace, calls: callees.Calls, where: _Destination
) -> dict[str, Manifest]:
    found = {}
    for name in old.requires:
        callee = replace(workspace, name=name)
        with _locked(callee), _reached(callee, where) as there:
            found[name] = there
    present = {name: there.present_id for name, there in found.items()}

    def record_of(name: str, release_id: str | None) -> Manifest | None:
        return found[name].record_of(release_id)

    return callees.to_restore(old, present, calls, record_of, where.force)


def _calls_at(target: Target) -> callees.Calls:
    in_the_store = storage.calls_in(target.store) if target.store else {}
    on_the_server = live.calls_on(target.client) if target.client else {}
    return {**in_the_store, **on_the_server}


def _restore(workspace: Workspace, where: _Destination, release_id: str) -> Deployment:
    with _locked(workspace), _reached(workspace, where) as target:
        if target.publication and (entry := target.publication.before.with_id(release_id)):
            return _deliver(target, target.publication.copy_of(entry), where.force, entry)
        if release := target.copy_of(release_id):
            return _deliver(target, release, where.force)
        raise BuildError(f"there is no whole copy here of the release of {workspace.name} with the id {release_id}.")


def _after_callees(
    steps: Mapping[str, Callable[[], Deployment]],
    last_step: Callable[[], Deployment],
    workspace: Workspace,
    where: _Destination,
) -> Deployment:
    """`steps` deploy its callees, by name. If anything fails, those get back what they had, which the old one needs."""
    changed: dict[str, Deployment] = {}
    try:
        for name, step in steps.items():
            if not (done := step()).unchanged:
                changed[name] = done
        done = last_step()
    except RepoBuilderError:
        for name, callee in changed.items():
            _put_back(replace(workspace, name=name), where, callee.replaced)
        raise
    if where.client and not where.to and not done.unchanged:
        for step in steps.values():  # with an ensemble, Triton reloads any step that its own repository has too
            step()
    notes = [f"{name}, which it calls, has release {one.release.version} there now." for name, one in changed.items()]
    notes += [note for one in changed.values() for note in one.notes if note not in done.notes]
    unchanged = done.unchanged and not changed
    return replace(done, unchanged=unchanged, notes=(*dict.fromkeys(notes), *done.notes))


def _put_back(workspace: Workspace, where: _Destination, release_id: str | None) -> None:
    if release_id is None:  # it is new there, or had no release of ours
        log.warning("%s stays deployed.", workspace.name)
        return
    try:
        _restore(workspace, replace(where, force=True), release_id)
    except RepoBuilderError as error:
        log.warning("%s could not be put back: %s", workspace.name, error)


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
def _reached(workspace: Workspace, where: _Destination) -> Iterator[Target]:
    client, to, force = where.client, where.to, where.force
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
    notes = publication.notes if publication else ()
    return replace(done, notes=(*done.notes, *notes), replaced=target.present_id)


def _publish(publication: Publication, release: Release, restores: Manifest | None) -> Deployment:
    there = publication.before.there
    if storage.has(publication.store, there, release):
        return Deployment(release.manifest, there.version, unchanged=True)
    version = max(release.manifest.version, publication.last_version + 1)
    if there.config and keeps_state(there.config):
        log.warning("%s", ENDS_SEQUENCES)
    publication.publish(release, version, restores)
    return Deployment(release.manifest, version, notes=tuple(needed_packages(release.manifest, version)))
