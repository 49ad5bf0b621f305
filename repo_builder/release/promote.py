"""Make the next release, from a checked model folder or an earlier release, and swap it into the repository."""

import contextlib
import datetime
import platform
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import BuildResult, Candidate, StageCheck
from repo_builder.errors import BuildError, UsageError
from repo_builder.options import RepositoryOptions
from repo_builder.release import callees, history, interface, manifest, privacy, samples, swap
from repo_builder.release.history import PENDING, Release
from repo_builder.release.install import Folder, highest_version
from repo_builder.release.manifest import Manifest
from repo_builder.system import files, machine
from repo_builder.triton import config, versions
from repo_builder.workspace import Workspace

_TOOLS = ("triton-repo-builder", "torch", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "tensorrt", "numpy")
_TOOLS_OF_EXTRAS = ("transformers", "scikit-learn", "xgboost", "lightgbm", "tensorflow", "jax")


@dataclass(frozen=True)
class Promotion:
    manifest: Manifest
    unchanged: bool = False  # this very content was promoted already, so there is no new version
    notes: tuple[str, ...] = ()

    @property
    def version(self) -> int:
        return self.manifest.version


def current(workspace: Workspace, force: bool) -> Manifest | None:
    """What is promoted now. A folder that we did not write is an error, unless `force` allows replacing it."""
    try:
        if promoted := manifest.read(workspace.model):
            return promoted
    except UsageError as error:
        if not force:
            raise UsageError(f"{error} --force replaces the folder.") from None
    if not force and workspace.model.exists() and (workspace.model.is_file() or any(workspace.model.iterdir())):
        raise UsageError(
            f"{workspace.model} was not written by build-repo. Choose another --name, or pass --force to replace it."
        )
    return None


def promote(
    checked: Path,
    steps: Sequence[Path],
    winner: Candidate,
    result: BuildResult,
    gate: Gate,
    workspace: Workspace,
    fingerprint: str | None = None,
) -> Promotion:
    """`checked` is the model folder that passed the gate. For an ensemble, `steps` are its models."""
    assert result.options
    record = describe(checked, steps, winner, result, gate, fingerprint)
    _refuse_to_break_callers(config.read(checked), workspace, result.options.force)
    fill = partial(write_draft, checked=checked, steps=steps, gate=gate, record=record)
    return _with_note_on_callers(_promote(record, fill, workspace, result.options), workspace)


def write_draft(draft: Path, checked: Path, steps: Sequence[Path], gate: Gate, record: Manifest) -> None:
    for folder, name in [(checked, record.model), *((step, step.name) for step in steps)]:
        files.link_tree(folder, draft / "models" / name)
    samples.save(draft / "samples", gate, record)


def promote_draft(release: Release, workspace: Workspace, options: RepositoryOptions) -> Promotion:
    """A release that has waited elsewhere until the models that call it had passed too."""
    return _promote(release.manifest, partial(files.link_tree, release.models.parent), workspace, options)


def _promote(
    record: Manifest, fill: Callable[[Path], None], workspace: Workspace, options: RepositoryOptions
) -> Promotion:
    with _changing(workspace, options.keep) as draft:
        promoted = current(workspace, options.force)
        if promoted and _is_promoted(record, promoted, workspace):
            return Promotion(promoted, unchanged=True)
        fill(draft)
        return _release(draft, record, workspace)


def rollback(workspace: Workspace, version: int | None, force: bool = False, keep: int | None = None) -> Promotion:
    """Promote an earlier release again: the one of this version, or else the one before the current.

    Its callees go back to what it was checked with.
    """
    if not workspace.releases.is_dir():
        history.to_restore(workspace, None, version)  # says so, before the lock makes any folder
    with _changing(workspace, keep) as draft:
        promoted = current(workspace, force)
        old = history.to_restore(workspace, promoted, version)
        _refuse_to_break_callers(old.config(), workspace, force)
        notes = []
        for name, release in _callees_to_restore(old.manifest, workspace, force).items():
            callee = replace(workspace, name=name)
            with _changing(callee, None) as its_draft:
                _restore(release, its_draft, callee)
            notes.append(f"{name}, which it calls, has {release} again.")
        if promoted and _is_promoted(old.manifest, promoted, workspace):
            return Promotion(promoted, unchanged=not notes, notes=tuple(notes))
        done = _restore(old, draft, workspace)
        return _with_note_on_callers(replace(done, notes=(*done.notes, *notes)), workspace)


def _restore(old: Release, draft: Path, workspace: Workspace) -> Promotion:
    files.link_tree(old.models.parent, draft)
    (draft / manifest.FILE).unlink()  # a link to the old release's own
    origin = old.manifest.restored_from or old.manifest.version
    return _release(draft, replace(old.manifest, created=now(), restored_from=origin), workspace)


def _callees_to_restore(old: Manifest, workspace: Workspace, force: bool) -> dict[str, Release]:
    """Each is whole, and may be replaced."""
    places = {name: replace(workspace, name=name) for name in old.requires}
    promoted = {name: current(place, force) for name, place in places.items()}
    present = {name: record.release_id for name, record in promoted.items() if record}

    def record_of(name: str, release_id: str | None) -> Manifest | None:
        release = history.with_id(history.releases(places[name]), release_id)
        return release.manifest if release else None

    records = callees.to_restore(old, present, callees.calls_in(workspace.repository), record_of, force)
    return {name: history.to_restore(places[name], None, record.version) for name, record in records.items()}


def _refuse_to_break_callers(new: ModelConfig, workspace: Workspace, force: bool) -> None:
    callers = callees.callers_of(workspace.name, callees.calls_in(workspace.repository))
    old = interface.parse(_repository(workspace).read(f"{workspace.name}/{interface.CONFIG}"))
    if callers and old and not force:
        interface.refuse_changes(old, new, f"{workspace.name}, among them {' and '.join(callers)}")


def _with_note_on_callers(done: Promotion, workspace: Workspace) -> Promotion:
    if done.unchanged:
        return done
    notes = callees.note_on_callers(workspace.name, callees.calls_in(workspace.repository))
    return replace(done, notes=(*done.notes, *notes))


@contextlib.contextmanager
def _changing(workspace: Workspace, keep: int | None) -> Iterator[Path]:
    """Hold the lock, and give a place to draft a release."""
    try:
        with workspace.lock():
            recover(workspace)
            try:
                yield workspace.root / "draft"
            finally:
                with contextlib.suppress(OSError):  # whatever is left, the next change recovers
                    recover(workspace)
            with contextlib.suppress(OSError):
                _prune(workspace, keep)
    except OSError as error:
        raise BuildError(
            f"cannot write the release: {error.strerror or error}. The repository is as it was; free space or fix its "
            "permissions, and try again."
        ) from error


def _is_promoted(record: Manifest, promoted: Manifest, workspace: Workspace) -> bool:
    """A check on another image makes a new release all the same, since manifests pin the image that checked it."""
    saved = history.with_id(history.releases(workspace), record.release_id)
    if (
        promoted.release_id != record.release_id
        or promoted.adopted_from != record.adopted_from
        or saved is None
        or record.server.image not in (None, promoted.server.image)
    ):
        return False
    return not (saved.damage() or Release(promoted, workspace.model.parent, None).damage())


def next_version(workspace: Workspace) -> int:
    """No number is used twice, so that a client which names one never gets another release."""
    promoted = current(workspace, force=True)
    folders = [path.name for path in [*workspace.releases.glob("*"), *workspace.model.glob("*")] if path.is_dir()]
    return 1 + max(highest_version(folders), promoted.version if promoted else 0)


def _release(draft: Path, record: Manifest, workspace: Workspace) -> Promotion:
    version = max([next_version(workspace), *record.kept_versions])
    if not record.kept_versions:
        model = draft / "models" / record.model
        (model / str(record.version)).rename(model / str(version))
    record = record.numbered(version)
    (draft / manifest.FILE).write_bytes(manifest.encode(record))
    swap.flush(draft)
    workspace.releases.mkdir(exist_ok=True)
    release = Release.at(draft.rename(workspace.releases / PENDING), record)
    notes = []
    old = interface.parse(_repository(workspace).read(f"{record.model}/{interface.CONFIG}"))
    if old and (changed := interface.changes(old, release.config())):
        notes.append(f"The model's tensors have changed, so its clients must too: {changed}. Deploying needs --force.")
    replaced = current(workspace, force=True)
    _repository(workspace).put(release, version)
    if replaced:
        with contextlib.suppress(OSError):  # the history names its steps too, unless the repository came without it
            _repository(workspace).retire(replaced.steps.keys() - record.needs)
    return Promotion(record, notes=tuple(notes))


def _repository(workspace: Workspace) -> Folder:
    return Folder(workspace.model.parent, workspace.root)


def recover(workspace: Workspace) -> None:
    """Finish a promotion whose swap happened, and clear away one whose swap did not. The caller holds the lock."""
    repository = _repository(workspace)
    pending = workspace.releases / PENDING
    repository.recover(workspace.name)
    for litter in ("draft", "trash"):
        shutil.rmtree(workspace.root / litter, ignore_errors=True)
    if waiting := manifest.read(pending):
        promoted = current(workspace, force=True)
        if promoted:
            every_step = history.steps_of(history.releases(workspace)) | waiting.steps.keys()
            repository.retire(every_step - promoted.needs)
        else:
            repository.retire(waiting.steps)
        if waiting == promoted:
            pending.rename(workspace.releases / str(waiting.version))
        else:
            _discard(pending, workspace)


def _prune(workspace: Workspace, keep: int | None) -> None:
    if not keep:
        return
    for release in history.releases(workspace)[:-keep]:
        _discard(release.models.parent, workspace)


def _discard(release: Path, workspace: Workspace) -> None:
    """Renamed first, so that no crash leaves half of it in the history."""
    shutil.rmtree(release.rename(workspace.root / "trash"))


def describe(
    checked: Path, steps: Sequence[Path], winner: Candidate, result: BuildResult, gate: Gate, fingerprint: str | None
) -> Manifest:
    served = config.read(checked)
    release_id = interface.release_id(served)
    assert release_id and winner.trial and result.server_info  # noqa: PT018
    fetched_bytes = 0
    if winner.artifact and winner.artifact.facts.get("fetches_weights"):
        fetched_bytes = gate.reference.weight_bytes
    record = Manifest(
        model=result.model,
        version=versions.in_folder(checked)[-1],
        release_id=release_id,
        created=now(),
        candidate=winner.name,
        backend=winner.backend,
        precision=winner.precision,
        serving=winner.trial.config,
        signature=gate.reference.signature,
        gate=gate.options,
        checks=tuple(map(_worst_only, winner.checks)),
        trial=winner.trial,
        speedup=result.speedup(winner),
        server=result.server_info,
        hardware=hardware(),
        tools=tools(),
        fetched_bytes=fetched_bytes,
        kept_versions=result.kept_versions,
        origin=gate.reference.origin,
        files=files.hashes(checked),
        steps={step.name: files.hashes(step) for step in steps},
        requires=config.required_by(served),
        fingerprint=fingerprint,
        search=result.search,
        labels=result.labels,
    )
    return privacy.discreet(record)


def hardware() -> dict[str, str]:
    return {"cpu": machine.cpu_name(), "platform": f"{sys.platform}-{platform.machine()}"}


def tools() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for tool in (*_TOOLS, *_TOOLS_OF_EXTRAS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[tool] = metadata.version(tool)
    return found


def _worst_only(check: StageCheck) -> StageCheck:
    """For each output, the sample with the largest error and the one with the least cosine."""
    largest = {error.output: error for error in sorted(check.errors, key=lambda error: error.max_abs)}
    least = {error.output: error for error in sorted(check.errors, key=lambda error: (-error.cosine, error.max_abs))}
    return replace(check, errors=tuple(dict.fromkeys([*largest.values(), *least.values()])))


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
