"""Make a checked model folder the next release, and swap it into the repository."""

from __future__ import annotations

import contextlib
import datetime
import logging
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from repo_builder import files
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import BuildResult, Candidate
from repo_builder.errors import BuildError, UsageError
from repo_builder.processes import Guarded
from repo_builder.release import manifest, swap
from repo_builder.release.manifest import Manifest
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)


def current(workspace: Workspace, force: bool) -> Manifest | None:
    """What is promoted now. A folder that we did not write is an error, unless `force` allows replacing it."""
    with contextlib.suppress(UsageError) if force else contextlib.nullcontext():
        if promoted := manifest.read(workspace.model):
            return promoted
    if not force and workspace.model.exists() and (workspace.model.is_file() or any(workspace.model.iterdir())):
        raise UsageError(
            f"{workspace.model} was not written by build-repo. Choose another --name, or pass --force to replace it."
        )
    return None


def promote(
    checked: Path, steps: Sequence[Path], winner: Candidate, result: BuildResult, gate: Gate, workspace: Workspace
) -> Manifest:
    """`checked` is the model folder that passed the gate, as version 1."""
    assert winner.trial and result.reference and result.server_info and result.options  # noqa: PT018
    force = result.options.force
    draft = Manifest(
        model=result.model,
        version=0,
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        candidate=winner.name,
        backend=winner.backend,
        precision=winner.precision,
        serving=winner.trial.config,
        signature=result.reference.signature,
        server=result.server_info,
        files={},
    )
    try:
        with workspace.lock():
            staging = workspace.root / "staging"
            swap.recover(staging, workspace.model)
            current(workspace, force)
            version = _next_version(workspace)
            shutil.rmtree(staging, ignore_errors=True)
            files.link_tree(checked, staging)
            (staging / "1").rename(staging / str(version))
            release = replace(draft, version=version, files=files.hashes(staging))
            manifest.write(staging, release)
            swap.flush(staging)
            workspace.releases.mkdir(exist_ok=True)
            folder = staging.rename(workspace.releases / str(version))
            try:
                _install(folder, workspace)
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return release
    except OSError as error:
        raise BuildError(
            f"cannot write the release: {error.strerror or error}. The repository is as it was; free space or fix its "
            "permissions, and build again."
        ) from error


def _next_version(workspace: Workspace) -> int:
    """Never reuse a number: Triton keeps the old weights when a loaded version's number comes again."""
    folders = [*workspace.releases.glob("*"), *workspace.model.glob("*")]
    return 1 + max((int(match[0]) for folder in folders if (match := re.match(r"[0-9]+", folder.name))), default=0)


def _install(release: Path, workspace: Workspace) -> None:
    """The repository gets a copy, not links, so that editing it cannot change the release."""
    workspace.model.parent.mkdir(parents=True, exist_ok=True)
    with _staging(workspace) as staging:
        shutil.copytree(release, staging, copy_function=shutil.copyfile)
        swap.flush(staging)
        _keep_if_not_ours(workspace)
        swap.put_in_place(staging, workspace.model)


@contextlib.contextmanager
def _staging(workspace: Workspace) -> Iterator[Path]:
    """Triton takes every folder in a repository for a model, so stage outside it unless a rename cannot cross."""
    outside, repository = workspace.root / "staging", workspace.model.parent
    with contextlib.ExitStack() as stack:
        staging = outside
        if not _can_rename(outside, repository):
            staging = repository / f".staging-{workspace.name}-"
            # Only here to have its guard remove the folder, even after kill -9.
            waiter = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
            stack.enter_context(Guarded(waiter, output=2, litter=[staging]))
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging


def _can_rename(source: Path, folder: Path) -> bool:
    """Only trying tells: a bind mount can have its parent's device number."""
    probe = folder / f".probe-{source.parent.name}"
    source.touch()
    try:
        source.rename(probe)
    except OSError:
        return False
    finally:
        source.unlink(missing_ok=True)
        probe.unlink(missing_ok=True)
    return True


def _keep_if_not_ours(workspace: Workspace) -> None:
    """Hand edits and foreign models exist nowhere else, so save them before they are replaced."""
    with contextlib.suppress(UsageError):
        promoted = manifest.read(workspace.model)
        if not workspace.model.exists() or (promoted and manifest.is_intact(workspace.model, promoted)):
            return
    kept = workspace.root / "replaced" / f"{time.strftime('%Y%m%d-%H%M%S')}-{_next_version(workspace) - 1}"
    files.link_tree(workspace.model, kept)
    log.warning("%s had content that build-repo did not write. It is kept in %s.", workspace.model, kept)
