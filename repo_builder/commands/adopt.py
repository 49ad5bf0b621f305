"""Take on a model folder that was written by hand: serve a copy, and learn from Triton what it is."""

import contextlib
import difflib
import json
import logging
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder import folders
from repo_builder.backends import original
from repo_builder.commands.serve import load_fault
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.interfaces import AdoptedFolder
from repo_builder.options import BuildOptions
from repo_builder.release import manifest
from repo_builder.servers.server import CannotHost, Launcher, Server, running
from repo_builder.sources import tensorflow_folder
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
    if (given / config.FILE).is_file():
        return True
    if (given / "config.json").exists() or (given / "saved_model.pb").exists():  # transformers', or TensorFlow's
        return False
    versions = [folder for folder in given.iterdir() if folder.name.isdecimal() and folder.is_dir()]
    return any(any(version.glob("model.*")) for version in versions)


def refuse_overwriting(folder: Path, output: Path) -> None:
    homes = {folder.resolve(), folder.parent.resolve() / folder.name}  # the two differ for a link
    target = output.resolve()
    if any(target == home.parent or target.is_relative_to(home) for home in homes):
        raise UsageError(
            f"--output {output} is the repository that {folder.name} is adopted from, and the original is never "
            "written to. Choose another --output."
        )


@contextlib.contextmanager
def serving_a_copy(folder: Path, launcher: Launcher, scratch: Path, timeout: float) -> Iterator[AdoptedFolder]:
    """With auto-completion on, so that its config is the one that its clients meet."""
    log.info("Serving a copy of %s", folder.name)
    repository = Path(tempfile.mkdtemp(prefix="original-", dir=scratch))
    repository.chmod(0o755)  # an image may run as another user
    notes: list[str] = []
    stated = _copy(folder, repository, launcher.info.device == "gpu", notes)
    _install_requirements(launcher, folder, repository)
    if launcher.info.kind != "container":
        _link_neighbours(folder, repository)
    with running(launcher, repository, scratch / "original.log", arguments=[], timeout=timeout) as server:
        _load(server, folder)
        configs = {name: _portable(server.client.model(name).config) for name in stated}
        for name, completed in configs.items():
            _free_of_these_gpus(completed, stated[name])
        loaded = server.client.loaded()
        versions = {name: loaded[name] for name in configs}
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


def _install_requirements(launcher: Launcher, folder: Path, repository: Path) -> None:
    with_requirements = [file.parent for file in repository.glob("*/*/requirements.txt")]
    if not with_requirements:
        return
    try:
        launcher.install_requirements(NATIVE_BACKEND, with_requirements)
    except CannotHost as error:
        raise UnavailableError(f"{folder} cannot be served: {error}. Choose another --server.") from None


def _load(server: Server, folder: Path) -> None:
    try:
        server.client.load(folder.name)
    except RequestError as error:
        reason = "not loaded" if "failed to poll" in str(error) else str(error)  # then only the log has the cause
        cause = load_fault(folder.name, reason, server.log)
        if "unable to find backend library" in cause:
            raise UnavailableError(f"this Triton lacks the backend of {folder}. Use --server container.") from None
        raise UsageError(f"Triton cannot load {folder}: {cause}. Mend the folder.") from None


def _link_neighbours(folder: Path, repository: Path) -> None:
    """A model may read a file beside its folder, and carry on without it. No candidate has those, so the gate tells."""
    with contextlib.suppress(OSError):
        for neighbour in folder.absolute().parent.iterdir():
            if not (repository / neighbour.name).exists():
                (repository / neighbour.name).symlink_to(neighbour)


def _called_versions(configs: dict[str, Fields], latest: dict[str, int]) -> dict[str, set[int]]:
    """For each step of an ensemble, the versions that are called."""
    called: dict[str, set[int]] = {}
    for ensemble in configs.values():
        for step in ensemble.get("ensemble_scheduling", {}).get("step", ()):
            name = step["model_name"]
            number = int(step.get("model_version", 0))
            called.setdefault(name, set()).add(number if number >= 0 else latest[name])
    return called


def _copy(folder: Path, repository: Path, has_gpu: bool, notes: list[str]) -> dict[str, Fields]:
    """The model and, for an ensemble, its steps. Returns the fields that each one's own file states, by its name."""
    copy = repository / folder.name
    if copy.exists():
        return {}
    stated = tensorflow_folder.on_python(copy, _copy_one(folder, copy))
    notes += _notes_on_files(copy)
    if not has_gpu and _move_to_the_cpu(stated):
        notes.append(f"{folder.name} asks for a GPU, and this build has none, so it is checked and tuned for a CPU.")
    if stated:
        folders.save_config(copy, fields.message(stated))
    by_name = {folder.name: stated}
    for step in config.steps_of(fields.message(stated)):
        if Path(step).name != step or not folder.with_name(step).is_dir():
            raise UsageError(f"{folder.name} calls {step}, which is not beside it. Give the folder in its repository.")
        by_name |= _copy(folder.with_name(step), repository, has_gpu, notes)
    return by_name


def _copy_one(folder: Path, copy: Path) -> Fields:
    stated = {}
    try:
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("__pycache__"), copy_function=files.copy)
        for inner in (copy, *(path for path in copy.rglob("*") if path.is_dir())):
            inner.chmod(0o755)
        if (copy / config.FILE).is_file():
            stated = fields.from_text((copy / config.FILE).read_bytes(), folder / config.FILE)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{folder} cannot be read: {error}. Check the folder.") from None
    with contextlib.suppress(UsageError):
        if manifest.read(copy):  # of the release that this folder was
            (copy / manifest.FILE).unlink()
    return stated


def _move_to_the_cpu(stated: Fields) -> bool:
    """Returns whether any of its instances asked for a GPU."""
    moved = False
    for group in stated.get("instance_group", ()):
        gpus = group.pop("gpus", None)
        if gpus or group.get("kind") == "KIND_GPU":
            group["kind"] = "KIND_CPU"
            moved = True
    return moved


def _notes_on_files(home: Path) -> Iterator[str]:
    if (home / manifest.FILE).is_file():
        yield f"{home.name}/{manifest.FILE} is kept as {original.THEIR_MANIFEST}, since a release has one of its own."
    for path in home.rglob(".*"):
        if path.name in original.VERSION_CONTROL:
            yield f"{path.relative_to(home.parent)} is left out, since it may hold old files and keys."


def _portable(served: ModelConfig) -> Fields:
    """Without what the server has filled in for itself, or what belonged to an earlier release."""
    portable = fields.of(served)
    portable.pop("runtime", None)
    parameters = portable.get("parameters", {})
    portable["parameters"] = {key: value for key, value in parameters.items() if not key.startswith(config.OUR_PREFIX)}
    for group in portable.get("instance_group", ()):
        group.pop("name", None)
    return portable


def _free_of_these_gpus(completed: Fields, stated: Fields) -> None:
    """Where a group names no GPUs, Triton lists all of this machine's. A server with fewer would refuse that list."""
    stated_groups = stated.get("instance_group", ())
    for number, group in enumerate(completed.get("instance_group", ())):
        if number >= len(stated_groups) or not stated_groups[number].get("gpus"):
            group.pop("gpus", None)


def _refuse_other_kinds(configs: dict[str, Fields]) -> None:
    for name, completed in configs.items():
        if "sequence_batching" in completed:
            raise UsageError(f"{name} keeps state, so single requests cannot judge it. Build its file with --state.")
        if completed.get("model_transaction_policy", {}).get("decoupled"):
            raise UsageError(f"{name} streams its answers, so single requests cannot judge it. It cannot be adopted.")


def options_for(model: AdoptedFolder, folder: Path, options: BuildOptions) -> BuildOptions:
    """What clients rely on becomes config fields of the user's, under any that they state."""
    if kept := _relied_on(model.config, folder):
        options = replace(options, config=(json.dumps(kept), *options.config))
    if not model.has_rows:
        return replace(options, unbatched="a tensor has only one axis, and batching would give clients a second")
    most_rows = _most_rows(model, options.stated)
    if most_rows <= options.max_batch:
        return options
    return replace(options, batch_sizes=(*options.batch_sizes, most_rows), concurrency=options.clients)


def _relied_on(adopted: Fields, folder: Path) -> Fields:
    kept = {key: adopted.get(key) for key in ("parameters", "response_cache", "metric_tags")}
    kept["output"] = [
        {"name": tensor["name"], "label_filename": str(folder / tensor["label_filename"])}
        for tensor in adopted["output"]
        if "label_filename" in tensor
    ]
    kept["input"] = [
        {"name": tensor["name"], "format": tensor["format"]} for tensor in adopted["input"] if "format" in tensor
    ]
    kept["dynamic_batching"] = {
        key: value for key, value in adopted.get("dynamic_batching", {}).items() if key not in _TUNED
    }
    return {key: value for key, value in kept.items() if value}


def _most_rows(model: AdoptedFolder, stated_options: Collection[str]) -> int:
    """That a request of today's clients must still be able to hold. 0 if the options alone decide."""
    if model.config.get("max_batch_size"):
        return int(model.config["max_batch_size"])
    takes_any = all(model.wire_shape(tensor)[0] < 0 for tensor in model.config["input"])
    if takes_any and "batch_sizes" not in stated_options:
        return _ANY_ROWS
    return 0


def notes_on(model: AdoptedFolder, promoted: Path) -> Iterator[str]:
    most = config.read(promoted).max_batch_size
    if most and not model.config.get("max_batch_size") and model.wire_shape(model.config["input"][0])[0] < 0:
        yield f"With batching, a request may hold at most {most} rows. If clients send more, raise --batch-sizes."


def difference(model: AdoptedFolder, promoted: Path) -> str:
    """Between the configs as Triton reads them, without the warm-up and the parameters that only build-repo reads."""
    by_role = {step.rpartition(".")[2]: promoted.with_name(step) for step in config.steps_of(config.read(promoted))}
    pairs = [(model.name, promoted), *((name, by_role[name]) for name in model.configs if name in by_role)]
    lines: list[str] = []
    for name, folder in pairs:
        old = _shown(model.configs[name])
        new = _shown(_portable(config.read(folder)))
        lines += difflib.unified_diff(old, new, f"{name}, as adopted", f"{name}, as built", n=1, lineterm="")
    return "\n".join(lines)


def _shown(portable: Fields) -> list[str]:
    shown = {key: value for key, value in portable.items() if key not in ("model_warmup", "name")}
    return config.unparse(fields.message(shown)).splitlines()
