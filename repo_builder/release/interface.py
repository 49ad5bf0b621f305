"""Read a config that anyone may have written: its release, its steps, and the tensors that clients rely on."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from repo_builder.errors import BuildError, brief
from repo_builder.triton.config import RELEASE_PARAMETER, steps_of

CONFIG = "config.pbtxt"
CACHE_MIB = 256
CACHE_ARGUMENT = f"--cache-config=local,size={CACHE_MIB << 20}"  # without it, a config's response_cache does nothing


def parse(data: bytes | None, *, newer_fields: bool = False) -> Any | None:
    """`newer_fields` skips those that we do not know, so the result must not be written back."""
    with contextlib.suppress(text_format.ParseError, ValueError):
        if data:
            return text_format.Parse(data, model_config_pb2.ModelConfig(), allow_unknown_field=newer_fields)
    return None


def steps(config: Any | None) -> set[str]:
    if not config:
        return set()
    return set(steps_of(config))


def release_id(config: Any) -> str | None:
    if RELEASE_PARAMETER not in config.parameters:  # to ask for it would add it
        return None
    return str(config.parameters[RELEASE_PARAMETER].string_value)


def changes(old: Any, new: Any) -> str | None:
    """The differences that break a client of the old config. A further output, or optional input, breaks none."""
    found = []
    for side in ("input", "output"):
        if not getattr(new, side):  # Triton will read them from the model's file
            continue
        before, after = _forms(old, side), _forms(new, side)
        gone = [name for name in before if name not in after]
        needed = _required(new) if side == "input" else set()
        found += [f"{side} {name} is gone" for name in gone]
        found += [f"{side} {name} is new" for name in after if name not in before and (gone or name in needed)]
        found += [
            f"{side} {name} was {form} and is {after[name]}"
            for name, form in before.items()
            if after.get(name, form) != form
        ]
        found += _resized(old, new, side)
    optional = {tensor.name for tensor in old.input if tensor.optional}
    found += [f"input {name} is no longer optional" for name in sorted(optional & _required(new))]
    return brief("; ".join(found)) or None


def _resized(old: Any, new: Any, side: str) -> Iterator[str]:
    """The tensors with an axis that had one fixed size, and has another."""
    before = {tensor.name: list(tensor.dims) for tensor in getattr(old, side)}
    for tensor in getattr(new, side):
        sizes = before.get(tensor.name)
        if sizes and _forms(old, side)[tensor.name] == _forms(new, side)[tensor.name]:
            from_the_end = zip(reversed(sizes), reversed(tensor.dims), strict=False)  # only one may have a batch axis
            if any(had != has and min(had, has) >= 0 for had, has in from_the_end):
                yield f"{side} {tensor.name} had the sizes {sizes} and has {list(tensor.dims)}"


def changed_labels(old: Sequence[str], new: Sequence[str]) -> str | None:
    """Clients know a label by its name and by its place. One that is added at the end breaks none of them."""
    if not new:  # the model no longer says what they are
        return None
    for place, label in enumerate(old):
        if label not in new[place : place + 1]:
            return brief(f"label {label} has moved" if label in new else f"label {label} is gone")
    return None


def changed_label_files(old: Path, new: Path) -> str | None:
    """For two model folders."""
    after = _labels_in(new)
    for output, labels in _labels_in(old).items():
        if output not in after:
            return f"output {output} has no label file any more"
        if changed := changed_labels(labels, after[output]):
            return f"in {output}, {changed}"
    return None


def _labels_in(folder: Path) -> dict[str, list[str]]:
    """By output."""
    config = parse((folder / CONFIG).read_bytes()) if (folder / CONFIG).is_file() else None
    files = {tensor.name: folder / tensor.label_filename for tensor in config.output} if config else {}
    return {name: file.read_text("utf-8", "replace").splitlines() for name, file in files.items() if file.is_file()}


def _required(config: Any) -> set[str]:
    return {tensor.name for tensor in config.input if not tensor.optional}


def refuse_changes(old: Any, new: Any, where: str) -> None:
    if changed := changes(old, new):
        raise BuildError(f"this would break the clients of {where}: {changed}. Pass --force if they are ready for it.")


def _forms(config: Any, side: str) -> dict[str, str]:
    forms = {}
    for tensor in getattr(config, side):
        rank = len(tensor.dims)
        if config.max_batch_size:
            rank += 1
        forms[tensor.name] = f"{model_config_pb2.DataType.Name(tensor.data_type).removeprefix('TYPE_')} of rank {rank}"
    return forms
