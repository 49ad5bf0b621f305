"""Take on a model folder that was written by hand: serve a copy, and learn from Triton what it is."""

import contextlib
import difflib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder.backends import original
from repo_builder.commands.serve import load_fault
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.interfaces import AdoptedFolder
from repo_builder.options import BuildOptions
from repo_builder.release import manifest
from repo_builder.servers.server import CannotHost, Launcher, running
from repo_builder.system import files
from repo_builder.triton import config, fields
from repo_builder.triton.client import RequestError
from repo_builder.triton.fields import Fields

log = logging.getLogger(__name__)
_ANY_ROWS = 64  # the most that a request may hold, once a model that took any number has batching
_TUNED = ("preferred_batch_size", "max_queue_delay_microseconds")


def is_model_folder(given: object) -> bool:
    if not (isinstance(given, Path) and given.is_dir()):
        return False
    versions = [folder for folder in given.iterdir() if folder.name.isdecimal() and folder.is_dir()]
    is_other = any((given / name).exists() for name in ("config.json", "saved_model.pb"))
    return (given / "config.pbtxt").is_file() or (not is_other and any(any(v.glob("model.*")) for v in versions))


def refuse_overwriting(folder: Path, output: Path) -> None:
    homes, target = {folder.resolve(), folder.parent.resolve() / folder.name}, output.resolve()
    if any(target == home.parent or target.is_relative_to(home) for home in homes):
        raise UsageError(
            f"--output {output} is the repository that {folder.name} is adopted from, and the original is never "
            "written to. Choose another --output."
        )


@contextlib.contextmanager
def hosted(folder: Path, launcher: Launcher, scratch: Path, timeout: float) -> Iterator[AdoptedFolder]:
    """With auto-completion on, so that its config is the one that its clients meet."""
    log.info("Serving a copy of %s", folder.name)
    repository, notes = Path(tempfile.mkdtemp(prefix="original-", dir=scratch)), list[str]()
    repository.chmod(0o755)  # an image may run as another user
    names = _copy(folder, repository, launcher.info.device == "gpu", notes)
    try:
        needs = [file.parent for file in repository.glob("*/*/requirements.txt")]
        launcher.install_requirements(NATIVE_BACKEND, needs) if needs else None
    except CannotHost as error:
        raise UnavailableError(f"{folder} cannot be served: {error}. Choose another --server.") from None
    if launcher.info.kind != "container":
        _link_neighbours(folder, repository)
    with running(launcher, repository, scratch / "original.log", arguments=[], timeout=timeout) as server:
        try:
            server.client.load(folder.name)
        except RequestError as error:
            cause = load_fault(folder.name, "not loaded" if "failed to poll" in str(error) else str(error), server.log)
            if "unable to find backend library" in cause:
                raise UnavailableError(f"this Triton lacks the backend of {folder}. Use --server container.") from None
            raise UsageError(f"Triton cannot load {folder}: {cause}. Mend the folder.") from None
        loaded = server.client.loaded()
        configs = {name: _portable(server.client.model(name).config) for name in names}
        versions = {name: loaded[name] for name in names}
        # Steps are renamed, so only their ensemble calls them.
        for name, numbers in _called_versions(configs, versions).items():
            configs[name]["version_policy"] = {"specific": {"versions": [str(number) for number in sorted(numbers)]}}
            versions[name] = max(numbers)
        _refuse_other_kinds(configs)
        address = server.http_url.removeprefix("http://")
        try:
            yield AdoptedFolder(folder.name, address, repository, configs, versions, tuple(dict.fromkeys(notes)))
        finally:
            if launcher.info.kind != "container":
                server.process.stop(at_once=True)
            shutil.rmtree(repository, ignore_errors=True)


def _link_neighbours(folder: Path, repository: Path) -> None:
    """A model may read a file beside its folder, and carry on without it. No candidate has those, so the gate tells."""
    with contextlib.suppress(OSError):
        for neighbour in folder.absolute().parent.iterdir():
            if not (repository / neighbour.name).exists():
                (repository / neighbour.name).symlink_to(neighbour)


def _called_versions(configs: dict[str, Fields], latest: dict[str, int]) -> dict[str, set[int]]:
    """For each step of an ensemble, the versions that are called."""
    called: dict[str, set[int]] = {}
    for own in configs.values():
        for step in own.get("ensemble_scheduling", {}).get("step", ()):
            name, number = step["model_name"], int(step.get("model_version", 0))
            called.setdefault(name, set()).add(number if number >= 0 else latest[name])
    return called


def _copy(folder: Path, repository: Path, has_gpu: bool, notes: list[str]) -> list[str]:
    """The model and, for an ensemble, its steps. Returns their names."""
    if (home := repository / folder.name).exists():
        return []
    try:
        shutil.copytree(folder, home, ignore=shutil.ignore_patterns("__pycache__"), copy_function=files.copy)
        for inner in (home, *(path for path in home.rglob("*") if path.is_dir())):
            inner.chmod(0o755)
        file = home / "config.pbtxt"
        written = fields.from_text(file.read_text("utf-8-sig"), folder / file.name) if file.is_file() else {}
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{folder} cannot be read: {error}. Check the folder.") from None
    with contextlib.suppress(UsageError):
        if manifest.read(home):  # of the release that this folder was
            (home / manifest.FILE).unlink()
    notes += _notes_on_files(home)
    for group in written.get("instance_group", ()) if not has_gpu else ():
        if group.pop("gpus", None) or group.get("kind") == "KIND_GPU":
            group["kind"] = "KIND_CPU"
            notes.append(
                f"{folder.name} asks for a GPU, and this build has none, so it is checked and tuned for a CPU."
            )
    if written:
        file.write_text(config.unparse(fields.message(written)), encoding="ascii")
    names = [folder.name]
    for step in config.steps_of(fields.message(written)):
        if Path(step).name != step or not folder.with_name(step).is_dir():
            raise UsageError(f"{folder.name} calls {step}, which is not beside it. Give the folder in its repository.")
        names += _copy(folder.with_name(step), repository, has_gpu, notes)
    return names


def _notes_on_files(home: Path) -> Iterator[str]:
    if (home / manifest.FILE).is_file():
        yield f"{home.name}/{manifest.FILE} is kept as {original.THEIR_MANIFEST}, since a release has one of its own."
    for path in home.rglob(".*"):
        if path.name in original.VERSION_CONTROL:
            yield f"{path.relative_to(home.parent)} is left out, since it may hold old files and keys."


def _portable(served: Any) -> Fields:
    """Without what the server has filled in for itself, or what belonged to an earlier release."""
    own = fields.of(served)
    for key in ("runtime", *["default_model_filename"] * (own.get("default_model_filename") == "")):
        own.pop(key, None)
    own["parameters"] = {
        key: value for key, value in own.get("parameters", {}).items() if not key.startswith("build_repo.")
    }
    for group in own.get("instance_group", ()):
        group.pop("name", None)
    return own


def _refuse_other_kinds(configs: dict[str, Fields]) -> None:
    for name, own in configs.items():
        if "sequence_batching" in own:
            raise UsageError(f"{name} keeps state, so single requests cannot judge it. Build its file with --state.")
        if own.get("model_transaction_policy", {}).get("decoupled"):
            raise UsageError(f"{name} streams its answers, so single requests cannot judge it. It cannot be adopted.")


def options_for(model: AdoptedFolder, folder: Path, options: BuildOptions) -> BuildOptions:
    """What clients rely on becomes config fields of the user's, under any that they state."""
    own, kept = model.config, dict[str, Any]()
    kept |= {key: own[key] for key in ("parameters", "response_cache", "metric_tags") if own.get(key)}
    labelled = [tensor for tensor in own["output"] if "label_filename" in tensor]
    kept["output"] = [{"name": t["name"], "label_filename": str(folder / t["label_filename"])} for t in labelled]
    kept["input"] = [{"name": t["name"], "format": t["format"]} for t in own["input"] if "format" in t]
    if queueing := {key: value for key, value in own.get("dynamic_batching", {}).items() if key not in _TUNED}:
        kept["dynamic_batching"] = queueing
    kept = {key: value for key, value in kept.items() if value}
    options = replace(options, config=(*[json.dumps(kept)] * bool(kept), *options.config))
    if not model.has_rows:
        return replace(options, unbatched="a tensor has only one axis, and batching would give clients a second")
    takes_any = all(model.wire_shape(tensor)[0] < 0 for tensor in own["input"])
    most = own.get("max_batch_size") or (_ANY_ROWS if takes_any and "batch_sizes" not in options.stated else 0)
    if most <= options.max_batch:
        return options
    return replace(options, batch_sizes=(*options.batch_sizes, most), concurrency=options.clients)


def notes_on(model: AdoptedFolder, promoted: Path) -> Iterator[str]:
    most = config.read(promoted).max_batch_size
    if most and not model.config.get("max_batch_size") and model.wire_shape(model.config["input"][0])[0] < 0:
        yield f"With batching, a request may hold at most {most} rows. If clients send more, raise --batch-sizes."


def difference(model: AdoptedFolder, promoted: Path) -> str:
    """Between the configs as Triton reads them, without the warm-up and the parameters that only build-repo reads."""

    def lines(own: Fields) -> list[str]:
        shown = {key: value for key, value in own.items() if key not in ("model_warmup", "name")}
        return config.unparse(fields.message(shown)).splitlines()

    pairs = [(model.name, promoted)]
    called = {Path(f"x.{step}").suffix[1:]: promoted.with_name(step) for step in config.steps_of(config.read(promoted))}
    pairs += [(name, called[name]) for name in model.configs if name in called]
    parts: list[str] = []
    for name, folder in pairs:
        old, new = lines(model.configs[name]), lines(_portable(config.read(folder)))
        parts += difflib.unified_diff(old, new, f"{name}, as adopted", f"{name}, as built", n=1, lineterm="")
    return "\n".join(parts)
