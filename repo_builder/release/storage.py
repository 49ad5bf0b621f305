"""Publish a release to a repository that servers read: a folder or an object store."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repo_builder.errors import BuildError, RepoBuilderError, UsageError
from repo_builder.release import callees, history, interface, manifest
from repo_builder.release.bucket import Bucket, open_bucket, rewritten
from repo_builder.release.history import Release
from repo_builder.release.install import Folder, highest_version
from repo_builder.release.manifest import Manifest
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)

Store = Folder | Bucket


@dataclass(frozen=True)
class Published:
    """What a store has under a model's name."""

    config: Any | None
    record: Manifest | None  # None if we did not write it
    occupied: bool
    version: int  # the number of its last publication; 0 if none
    is_carried_over: bool = False  # it is an unchecked release, whose id is only in its manifest

    @property
    def release_id(self) -> str | None:
        if self.record and self.is_carried_over:
            return self.record.release_id
        return interface.release_id(self.config) if self.config else None


def open_store(address: str, workspace: Workspace) -> Store:
    if "://" in address and not address.startswith("file://"):
        return open_bucket(address, workspace.root)
    folder = Path(address.removeprefix("file://")).expanduser().resolve()
    if not address or folder.is_file():
        raise UsageError(f"--to {address!r} is not a folder. Name the server's model repository.")
    if (folder / interface.CONFIG).exists() or folder.is_relative_to(workspace.model):
        raise UsageError(f"--to {address} is one model, not a repository. Name the folder that holds the models.")
    if workspace.model.parent in folder.parents:
        raise UsageError(f"--to {address} is inside {workspace.repository}, so would count as a model. Name another.")
    # A crash is mended from what it left in the scratch folder, so each destination has its own.
    store = Folder(folder, workspace.root / "publishing" / hashlib.sha256(bytes(folder)).hexdigest()[:12])
    store.scratch.mkdir(parents=True, exist_ok=True)
    return store


def look(store: Store, name: str) -> Published:
    names = store.names(name)
    record = None
    with contextlib.suppress(UsageError):
        if data := store.read(f"{name}/{manifest.FILE}"):
            record = manifest.decode(data)
    config_text = store.read(f"{name}/{interface.CONFIG}")
    config = interface.parse(config_text)
    config_hash = None if config_text is None else hashlib.sha256(config_text).hexdigest()
    is_carried_over = bool(record and record.unchecked and record.files.get(interface.CONFIG) == config_hash)
    has_their_config = config is not None and not interface.release_id(config) and not is_carried_over
    if record and (record.model != name or has_their_config):
        record = None  # someone has copied it from another model, or put a config of their own beside it
    version = highest_version(names)
    if record and record.kept_versions:
        version = record.version
    return Published(config, record, bool(names), version, is_carried_over)


def calls_in(store: Store) -> callees.Calls:
    records = {name: look(store, name).record for name in store.models()}
    return {name: record.requires for name, record in records.items() if record}


def served_record(store: Store, there: Published, unless_among: Sequence[Manifest]) -> Manifest | None:
    """The manifest of the release that a server would find there, whole. None if that is one of these already.

    A bucket gets its manifest before its config, and in a first publication its model's file after both.
    """
    record = there.record
    if not record or record.release_id != there.release_id:
        return None
    if any(record.is_same_publication(known) for known in unless_among):
        return None
    if not store.has_files(record.model, record.files):
        return None
    return record


def refuse_harm(store: Store, there: Published, release: Release) -> None:
    """What only --force may do."""
    if there.occupied and not there.record:
        raise UsageError(
            f"{store} has a model {release.manifest.model} that build-repo did not write. Pass --force to replace it."
        )
    if there.config:
        interface.refuse_changes(there.config, release.config(), f"{release.manifest.model} in {store}")
    if isinstance(store, Bucket) and there.record and len(paths := rewritten(there.record, release.manifest)) > 1:
        raise BuildError(
            f"{release} changes {paths[0]} and {paths[1]} of {release.manifest.model}, and {store} replaces one file "
            "at a time, so a server that reads it meanwhile would mix two releases. If none does, pass --force."
        )


def has(store: Store, there: Published, release: Release) -> bool:
    return there.release_id == release.manifest.release_id and store.holds(release, there.version)


def is_twin(store: Store, there: Published, release: Release) -> bool:
    """Whether it has, whole, another release of the same build, for which timing chose otherwise."""
    ours, theirs = release.manifest, there.record
    if not (theirs and ours.fingerprint and ours.fingerprint == theirs.fingerprint):
        return False
    if ours.release_id == there.release_id or theirs.release_id != there.release_id:
        return False
    expected = {theirs.model: theirs.files, **theirs.steps}
    return all(store.has_files(model, hashes) for model, hashes in expected.items())


def publish(store: Store, release: Release, version: int, known: Sequence[Release] = ()) -> None:
    """The steps of the release that this replaces stay until `tidy`, or the next time.

    A polling Triton unloads what was removed before it loads what has changed, and would lose requests in between.
    """
    record = release.manifest
    log.info("Publishing %s to %s as version %d", release, store, version)
    there = look(store, record.model)
    ours = history.steps_of(known)  # a publication that was killed may have left steps that no manifest there names
    if there.record:
        ours |= {*there.record.steps, *there.record.old_steps}
    ours -= record.requires.keys()
    in_use = interface.steps(there.config)
    in_use |= {part for part in ours for step in in_use if part.startswith(f"{step}.")}  # of a step that is a host
    store.retire(ours - in_use - record.steps.keys())
    old_steps = tuple(sorted((ours & in_use) - record.steps.keys()))
    try:
        store.put(replace(release, manifest=replace(record, old_steps=old_steps)), version)
    except BaseException:
        with contextlib.suppress(RepoBuilderError, OSError):  # the store may be gone; the next time clears up
            if not there.occupied:
                store.retire([record.model, *record.steps])
            elif look(store, record.model).release_id == there.release_id:
                store.retire(record.steps.keys() - in_use)
        raise


def tidy(store: Store, name: str) -> None:
    """Remove what earlier releases left, once the server has moved on."""
    if record := look(store, name).record:
        store.retire(record.old_steps)
        store.tidy(record)
