"""Lay the user's own config fields over a model's folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from repo_builder.domain.graph import Fields
from repo_builder.folders.config_file import save_config
from repo_builder.system import files
from repo_builder.triton import config, fields, own_warmup
from repo_builder.triton.overlay import Overlay

#: These are for the model that clients call. All others but `parameters` are for the one that does the work.
OUTER = ("input", "output", "response_cache", "version_policy", "metric_tags", "model_repository_agents")
_APPLIED_ELSEWHERE = ("name", "max_batch_size", "model_warmup")
_NOT_FOR_TRIALS = ("response_cache", "output")


def apply_fields(overlay: Overlay, folder: Path, *, is_outermost: bool, is_trial: bool) -> None:
    """To the model that does the work, or to an ensemble that holds it."""
    if not overlay.stated:
        return
    ours = fields.of(config.read(folder))
    stated = _fields_for(overlay, is_outermost=is_outermost, is_ensemble="ensemble_scheduling" in ours)
    if is_trial:
        stated = _without(stated, *_NOT_FOR_TRIALS)
    if "dynamic_batching" in stated:  # the delay comes by `Overlay.pin`, since the gate may raise it to force a merge
        stated["dynamic_batching"] = _without(stated["dynamic_batching"], "max_queue_delay_microseconds")
    if "direct" in stated.get("sequence_batching", ()):
        ours["sequence_batching"].pop("oldest", None)
    if "instance_group" in stated:
        our_groups = ours.get("instance_group", ())
        stated["instance_group"] = [_completed(group, our_groups) for group in stated["instance_group"]]
    if "output" in stated:
        stated["output"] = [_with_labels_copied(tensor, folder) for tensor in stated["output"]]
    save_config(folder, fields.message(fields.merged(ours, stated)))


def _fields_for(overlay: Overlay, *, is_outermost: bool, is_ensemble: bool) -> Fields:
    def applies(key: str) -> bool:
        if key in OUTER:
            return is_outermost
        return key == "parameters" or not is_ensemble

    return {key: value for key, value in _without(overlay.stated, *_APPLIED_ELSEWHERE).items() if applies(key)}


def _without(table: Fields, *keys: str) -> Fields:
    return {key: value for key, value in table.items() if key not in keys}


def _completed(group: Fields, our_groups: Sequence[Fields]) -> Fields:
    """The user's instance group, with our values for what it leaves open."""
    if group.get("kind") == "KIND_AUTO":
        group = _without(group, "kind")
    if not our_groups:
        return group
    return our_groups[0] | group


def _with_labels_copied(tensor: Fields, folder: Path) -> Fields:
    if not tensor.get("label_filename"):
        return tensor
    source = Path(tensor["label_filename"])
    name = source.name
    while _is_taken(folder / name, source):
        name = f"_{name}"
    if not (folder / name).exists():
        shutil.copyfile(source, folder / name)
    return tensor | {"label_filename": name}


def _is_taken(path: Path, source: Path) -> bool:
    """Whether something other than a copy of `source` is there, or will be."""
    if path.name in (config.FILE, "manifest.json") or path.is_dir():
        return True
    return path.exists() and files.sha256(path) != files.sha256(source)


def apply_warmups(overlay: Overlay, folder: Path) -> None:
    """If this model takes their inputs. An ensemble cannot be warmed up itself, so there that is one of its steps."""
    if not overlay.warmups:
        return
    parsed = config.read(folder)
    names = [tensor.name for tensor in parsed.input]
    required = [tensor.name for tensor in parsed.input if not tensor.optional]
    if parsed.ensemble_scheduling.step or not own_warmup.fits(overlay.warmups, required, names):
        return
    for replaced in parsed.model_warmup:
        for tensor in replaced.inputs.values():
            if tensor.input_data_file:
                (folder / "warmup" / tensor.input_data_file).unlink(missing_ok=True)
    for file, name in own_warmup.stored_names(overlay.warmups).items():
        (folder / "warmup").mkdir(exist_ok=True)
        shutil.copyfile(file, folder / "warmup" / name)
    save_config(folder, fields.message(fields.of(parsed) | {"model_warmup": own_warmup.as_stored(overlay.warmups)}))
