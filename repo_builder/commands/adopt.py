"""What an ordinary build does otherwise for a model that was written by hand. `adoption` starts such builds."""

import difflib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from repo_builder.commands.adoption import memory
from repo_builder.commands.adoption.copies import portable
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.folders.placement import ANY_ROWS
from repo_builder.interfaces import AdoptedFolder
from repo_builder.options import BuildOptions
from repo_builder.release.history import Release
from repo_builder.runtime.rows import shared_rows
from repo_builder.sources import tensorflow_folder
from repo_builder.triton import config, fields
from repo_builder.triton.fields import Fields

_PROVED_ROWS = 64  # the most that are merged, for a model that took any number
_TUNED = ("preferred_batch_size", "max_queue_delay_microseconds")


@dataclass(frozen=True)
class Adoptee:
    folder: AdoptedFolder
    origin: Path  # the user's own folder
    digest: str  # of its files
    callees: tuple[Release, ...] = ()  # as they will be promoted


def options_for(model: AdoptedFolder, folder: Path, options: BuildOptions) -> BuildOptions:
    """What clients rely on becomes config fields of the user's, under any that they state."""
    if kept := _relied_on(model.config, folder):
        options = replace(options, config=(json.dumps(kept), *options.config))
    if not model.has_rows:
        return replace(options, unbatched="a tensor has only one axis, and batching would give clients a second")
    if takes_any_rows(model) and any(shared_rows(request) == 0 for request in model.samples):
        return replace(options, unbatched="it is sent requests with no rows, which Triton refuses to a batched model")
    most_rows = _most_rows(model, options.stated)
    if most_rows <= options.max_batch:
        return options
    return replace(options, batch_sizes=(*options.batch_sizes, most_rows), concurrency=options.clients)


def _relied_on(adopted: Fields, folder: Path) -> Fields:
    kept = {key: adopted.get(key) for key in ("response_cache", "metric_tags")}
    kept["parameters"] = _own_parameters(adopted)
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
    if _needs_one_instance(adopted, folder):
        kept["instance_group"] = [{"count": 1}]
    return {key: value for key, value in kept.items() if value}


def _needs_one_instance(adopted: Fields, folder: Path) -> str | None:
    """The place in its code that says so. If it has several already, no client can rely on what one remembers."""
    if adopted.get("backend") != NATIVE_BACKEND or _instances(adopted) > 1:
        return None
    if any(map(tensorflow_folder.is_moved, folder.iterdir())):  # its only code is ours
        return None
    return memory.first_write(folder)


def _instances(stated: Fields) -> int:
    return sum(group.get("count", 1) for group in stated.get("instance_group", ()))


def _own_parameters(adopted: Fields) -> Fields:
    parameters = adopted.get("parameters", {})
    return {key: value for key, value in parameters.items() if not key.startswith(config.OUR_PREFIX)}


def _most_rows(model: AdoptedFolder, stated_options: Collection[str]) -> int:
    """That the gate must send in one request. 0 if the options alone decide."""
    if model.config.get("max_batch_size"):
        return int(model.config["max_batch_size"])
    if takes_any_rows(model) and "batch_sizes" not in stated_options:
        return _PROVED_ROWS
    return 0


def takes_any_rows(model: AdoptedFolder) -> bool:
    if model.config.get("max_batch_size"):
        return False
    return all(model.wire_shape(tensor)[0] < 0 for tensor in model.config["input"])


def notes_on(model: AdoptedFolder, promoted: Path) -> Iterator[str]:
    built = config.read(promoted)
    place = _needs_one_instance(model.config, model.repository / model.name)
    if place and _instances(fields.of(built)) == 1:
        yield (
            f"It keeps one instance, since {place} may remember something between requests. If no answer depends on "
            "that, set a count in --config's instance_group."
        )
    most = built.max_batch_size
    if 0 < most < ANY_ROWS and takes_any_rows(model):
        yield f"With batching, a request may hold at most {most} rows. If clients send more, raise --batch-sizes."
    if most and takes_any_rows(model):
        yield "With batching, Triton refuses a request with no rows. If clients send such, set max_batch_size to 0."


def difference(model: AdoptedFolder, promoted: Path) -> str:
    """Between the configs as Triton reads them, without the warm-up and the parameters that only build-repo reads."""
    old = _shown(model.config)
    new = _shown(portable(config.read(promoted)))
    titles = f"{model.name}, as adopted", f"{model.name}, as built"
    return "\n".join(difflib.unified_diff(old, new, *titles, n=1, lineterm=""))


def _shown(stated: Fields) -> list[str]:
    shown = {key: value for key, value in stated.items() if key not in ("model_warmup", "name")}
    return config.unparse(fields.message(shown | {"parameters": _own_parameters(stated)})).splitlines()
