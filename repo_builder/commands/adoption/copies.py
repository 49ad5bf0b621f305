"""Copy a hand-written model, and make that copy one that this machine can serve."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder import folders
from repo_builder.backends import original
from repo_builder.commands.adoption import layout
from repo_builder.errors import UsageError
from repo_builder.release import manifest
from repo_builder.sources import tensorflow_folder
from repo_builder.system import files
from repo_builder.system.cache import key_of
from repo_builder.triton import config, fields, versions
from repo_builder.triton.fields import Fields

#: Of an earlier release's parameters, those that its own code reads.
_READ_BY_OUR_CODE = (config.PARTS_PARAMETER, config.STATE_PARAMETER)


@dataclass(frozen=True)
class Copy:
    untouched: Path
    digest: str  # of its files
    stated: Fields  # what the config of the copy that is served states
    steps: tuple[str, ...]  # if it is an ensemble
    notes: tuple[str, ...]
    fault: str | None = None  # why its config cannot be read


def make(folder: Path, untouched: Path, served: Path, *, has_gpu: bool) -> Copy:
    notes = _copy_files(folder, untouched)
    digest = key_of(files.hashes(untouched))[:32]
    files.link_tree(untouched, served)
    try:
        stated = _stated(served, folder)
    except UsageError as error:
        return Copy(untouched, digest, {}, tuple(layout.steps_named(served)), tuple(notes), str(error))

    steps = [step.get("model_name", "") for step in stated.get("ensemble_scheduling", {}).get("step", ())]
    if steps and not versions.in_folder(served):
        for copy in (untouched, served):
            (copy / "1").mkdir()
        notes.append(f"{folder.name} had no version folder, as Git keeps no empty one. It is version 1.")
    stated = tensorflow_folder.on_python(served, stated)
    if not has_gpu and _move_to_the_cpu(stated):
        notes.append(f"{folder.name} asks for a GPU, and this build has none, so it is checked and tuned for a CPU.")
    if stated:
        folders.save_config(served, fields.message(stated))
    return Copy(untouched, digest, stated, tuple(dict.fromkeys(steps)), tuple(notes))


def _copy_files(folder: Path, copy: Path) -> list[str]:
    """Returns notes on what is not kept as it is."""
    notes = []

    def left_out(where: str, names: list[str]) -> list[str]:
        for name in original.VERSION_CONTROL.intersection(names):
            path = Path(where, name).relative_to(folder.parent)
            notes.append(f"{path} is left out, since it may hold old files and keys.")
        return [*original.VERSION_CONTROL, "__pycache__"]

    try:
        shutil.copytree(folder, copy, ignore=left_out, copy_function=files.copy)
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error}. Check the folder.") from None
    for inner in (copy, *(path for path in copy.rglob("*") if path.is_dir())):
        inner.chmod(0o755)
    with contextlib.suppress(UsageError):
        if manifest.read(copy):  # of the release that this folder was
            (copy / manifest.FILE).unlink()
    if (copy / manifest.FILE).is_file():
        theirs = f"{copy.name}/{manifest.FILE}"
        notes.append(f"{theirs} is kept as {original.THEIR_MANIFEST}, since a release has one of its own.")
    return notes


def _stated(copy: Path, folder: Path) -> Fields:
    if not (copy / config.FILE).is_file():
        return {}
    return fields.from_text((copy / config.FILE).read_bytes(), folder / config.FILE)


def _move_to_the_cpu(stated: Fields) -> bool:
    """Returns whether any of its instances asked for a GPU."""
    moved = False
    for group in stated.get("instance_group", ()):
        gpus = group.pop("gpus", None)
        if gpus or group.get("kind") == "KIND_GPU":
            group["kind"] = "KIND_CPU"
            moved = True
    return moved


def portable(served: ModelConfig) -> Fields:
    """Without what the server has filled in for itself, or what belonged to an earlier release."""
    kept = fields.of(served)
    kept.pop("runtime", None)
    kept["parameters"] = {
        key: value
        for key, value in kept.get("parameters", {}).items()
        if key in _READ_BY_OUR_CODE or not key.startswith(config.OUR_PREFIX)
    }
    for group in kept.get("instance_group", ()):
        group.pop("name", None)
    return {"input": [], "output": []} | kept


def free_of_these_gpus(completed: Fields, stated: Fields) -> None:
    """Where a group names no GPUs, Triton lists all of this machine's. A server with fewer would refuse that list."""
    stated_groups = stated.get("instance_group", ())
    for number, group in enumerate(completed.get("instance_group", ())):
        if number >= len(stated_groups) or not stated_groups[number].get("gpus"):
            group.pop("gpus", None)
