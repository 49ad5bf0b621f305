"""Read a model's releases. Nothing here writes, or needs the lock."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repo_builder.errors import BuildError, UsageError
from repo_builder.release import callees, interface, manifest
from repo_builder.release.manifest import Manifest
from repo_builder.system import files
from repo_builder.triton import config, fields, versions
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)

#: A release waits under this name until the repository has it, so a crash leaves none that was never promoted.
PENDING = "pending"
#: A model's folder: each file's content, or where to find it, by its path within the folder.
Content = dict[str, Path | bytes]


@dataclass(frozen=True)
class Release:
    manifest: Manifest
    models: Path  # a repository that holds the model and its steps
    samples: Path | None  # its reference samples; None if the repository came without its history

    @classmethod
    def at(cls, folder: Path, record: Manifest) -> Release:
        return cls(record, folder / "models", folder / "samples")

    def __str__(self) -> str:
        return f"release {self.manifest.version} ({self.manifest.candidate})"

    def config(self, step: str | None = None) -> Any:
        """For an unchecked model: as much of it as can be read, with the id that its file lacks."""
        file = self.models / (step or self.manifest.model) / config.FILE
        if not self.manifest.unchecked:
            return config.parse(file.read_text(encoding="utf-8"))
        parsed = interface.parse(file.read_bytes() if file.is_file() else None, newer_fields=True) or config.parse("")
        parsed.parameters[config.RELEASE_PARAMETER].string_value = self.manifest.release_id
        if self.manifest.requires:
            parsed.parameters[config.REQUIRES_PARAMETER].string_value = json.dumps(self.manifest.requires)
        return parsed

    def content(self, version: int) -> Content:
        """The model's folder under this version number, with a manifest to match."""
        record = self.manifest
        folder = self.models / record.model
        paths: Content = {record.path_as(path, version): folder / path for path in record.files}
        return {**paths, manifest.FILE: manifest.encode(record.numbered(version))}

    def step_content(self, step: str) -> Content:
        return {path: self.models / step / path for path in self.manifest.steps[step]}

    def step_versions(self, step: str) -> tuple[int, ...]:
        return versions.served(fields.of(self.config(step)), versions.in_folder(self.models / step))

    def link_into(self, repository: Path) -> None:
        for name in (self.manifest.model, *self.manifest.steps):
            files.link_tree(self.models / name, repository / name)

    def damage(self) -> str | None:
        expected = {self.manifest.model: self.manifest.files, **self.manifest.steps}
        for name, hashes in expected.items():
            if difference := manifest.difference(self.models / name, hashes):
                return difference
        return None


def releases(workspace: Workspace) -> list[Release]:
    """Oldest first."""
    found = []
    for folder in workspace.releases.glob("*"):
        try:
            record = manifest.read(folder)
            if record and (folder.name.isdigit() or record == manifest.read(workspace.model)):
                found.append(Release.at(folder, record))
        except UsageError as error:
            log.warning("Leaving out a release: %s", error)
    return sorted(found, key=lambda release: release.manifest.version)


def promoted(workspace: Workspace) -> Release:
    """The release as it lies in the repository, if that is exactly what passed the gate."""
    record = manifest.read(workspace.model)
    if record is None:
        raise UsageError(
            f"{workspace.repository} has no model {workspace.name} that build-repo promoted. "
            "Check REPO and --name, or build it with build-repo --model."
        )
    if record.model != workspace.name:
        raise UsageError(f"{workspace.model} was built as {record.model}. Build it again with --name {workspace.name}.")
    saved = with_id(releases(workspace), record.release_id)
    release = Release(record, workspace.model.parent, saved.samples if saved else None)
    if damage := release.damage():
        way_out = "Build again"
        if saved:
            way_out += f", or restore it with build-repo rollback --to-version {saved.manifest.version}"
        raise BuildError(f"{damage} since {release} was checked. {way_out}.")
    return release


def with_id(known: Sequence[Release], release_id: str | None) -> Release | None:
    return next((release for release in reversed(known) if release.manifest.release_id == release_id), None)


def steps_of(known: Sequence[Release]) -> set[str]:
    return {step for release in known for step in release.manifest.steps}


def before(known: Sequence[Release], current: Manifest) -> Release | None:
    """What was promoted before `current` was built. So a second rollback goes further back, and undoes no first."""
    built_as = current.restored_from or current.version
    earlier = [r for r in known if r.manifest.version < built_as and r.manifest.release_id != current.release_id]
    return earlier[-1] if earlier else None


def to_restore(workspace: Workspace, current: Manifest | None, version: int | None) -> Release:
    """The release of this version or, with none, the one before `current`."""
    known = releases(workspace)
    if not known:
        raise _no_releases(workspace)
    if version is not None:
        release = next((release for release in known if release.manifest.version == version), None)
        lack = f"no release {version}"
    elif current:
        release = before(known, current)
        lack = f"no release before {current.restored_from or current.version}"
    else:
        release = None
        lack = "no current release"
    if release is None:
        versions = ", ".join(str(release.manifest.version) for release in known)
        raise UsageError(f"{workspace.name} has {lack}. Pass --to-version with one of: {versions}.")
    if damage := release.damage():
        raise BuildError(f"{release} is damaged: {damage}. Choose another with --to-version, or build again.")
    return release


def listing(workspace: Workspace) -> tuple[list[Manifest], int | None]:
    """Every release, and the version of the one that is promoted."""
    known = releases(workspace)
    record = None
    with contextlib.suppress(UsageError):
        record = manifest.read(workspace.model)
    if not known and not record:
        raise _no_releases(workspace)
    records = [release.manifest for release in known]
    if record and not with_id(known, record.release_id):  # the repository came without its history
        records.append(record)
    current = next((r.version for r in reversed(records) if record and r.release_id == record.release_id), None)
    return records, current


def models_in(repository: Path) -> list[str]:
    if names := sorted(file.parent.name for file in repository.glob(f"*/{manifest.FILE}")):
        return names
    raise UsageError(f"{repository} has no model that build-repo promoted. Check REPO, or pass --name.")


def only_model(repository: Path) -> str:
    """The model that a command means when it names none: the only one that no other calls."""
    names = models_in(repository)
    calls = callees.calls_in(repository)
    outermost = [name for name in names if not callees.callers_of(name, calls)]
    if len(outermost) != 1:
        raise UsageError(f"{repository} has several models. Pass --name with one of: {', '.join(names)}.")
    return outermost[0]


def _no_releases(workspace: Workspace) -> UsageError:
    return UsageError(f"{workspace.name} has no releases in {workspace.repository}. Check REPO and --name.")
