"""Work out how a sample is passed to the model, and what its tensors are called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.interfaces import Parameters
from repo_builder.runtime.structure import Node, tensors

_LABEL_LIKE = ("label", "labels", "target", "targets", "y", "label_ids")
_SETTLE = "If it is a label, pass --label {}; if not, --label none hides this note."


def find_label(
    sample: Any, parameters: Parameters, stated: str | None, works: Callable[[object], bool]
) -> tuple[int | str | None, str | None]:
    """Which item of each sample is its label, if any, and what to tell the user about that."""
    if stated is not None:
        return _stated_label(sample, stated), None
    # A wrapper that takes *args or **kwargs says nothing of what the model inside it takes, so that is asked.
    suspects = _suspects(sample, parameters)
    if suspects and len(sample) > 1 and not works(sample):
        for key in suspects:
            unlabelled, _ = without_label(sample, key, parameters)
            if works(unlabelled):
                return key, f"The model takes each sample only without item {key!r}, so that is used as its label."
    if isinstance(sample, Mapping):
        return _label_by_name(sample, parameters)
    if isinstance(sample, (list, tuple)) and len(sample) > 1:
        return _label_by_position(sample, parameters)
    return None, None


def _suspects(sample: object, parameters: Parameters) -> list[int | str]:
    """The items that may be a label, among those that only *args or **kwargs would take."""
    if isinstance(sample, Mapping) and parameters.any_keyword:
        return [key for key in sample if key in _LABEL_LIKE] or list(sample)[-1:]
    if isinstance(sample, (list, tuple)) and parameters.rest and len(sample) > len(parameters.positional):
        return [len(sample) - 1]
    return []


def _label_by_name(sample: Mapping[str, object], parameters: Parameters) -> tuple[str | None, str | None]:
    extra = [key for key in sample if not parameters.accepts(key)]
    if len(extra) == 1 and len(sample) > 1:
        return extra[0], f"The model takes no {extra[0]!r}, so that item of each sample is used as its label."
    for key in sample:
        if key in _LABEL_LIKE and key not in parameters.required:
            return None, f"{key!r} is passed to the model, but might be a label. {_SETTLE.format(key)}"
    return None, None


def _label_by_position(sample: Sequence[object], parameters: Parameters) -> tuple[int | None, str | None]:
    last = len(sample) - 1
    one_too_many = last == len(parameters.positional) and not parameters.rest
    if one_too_many or (last == 1 and _is_whole_call(sample[0], parameters, spare=1)):
        return last, f"Each sample has one item more than the model takes, so item {last} is used as its label."
    if last < len(parameters.positional):
        name = parameters.positional[last]
        if name not in parameters.required:
            return None, f"Item {last} fills the optional `{name}`, but might be a label. {_SETTLE.format(last)}"
    return None, None


def _stated_label(sample: object, stated: str) -> int | str | None:
    if isinstance(sample, Mapping) and stated in sample:
        return stated
    if stated.lower() == "none":
        return None
    items: list[object] = []
    if isinstance(sample, Mapping):
        items += sample
    elif isinstance(sample, (list, tuple)):
        fields: tuple[str, ...] = getattr(sample, "_fields", ())
        if stated in fields:
            return fields.index(stated)
        if stated.removeprefix("-").isdecimal() and -len(sample) <= int(stated) < len(sample):
            return int(stated) % len(sample)
        items += range(len(sample))
    choices = ", ".join(map(str, [*items, "none"]))
    raise UsageError(f"--label {stated} is not an item of the samples. Choose from: {choices}.")


def _is_whole_call(value: object, parameters: Parameters, spare: int = 0) -> bool:
    """Whether `value` is the model's arguments, not its first argument. `spare` more arguments follow it."""
    if isinstance(value, Mapping):
        return bool(value) and all(key in parameters.names for key in value) and set(parameters.required) <= set(value)
    return isinstance(value, (list, tuple)) and 1 + spare < len(parameters.required) <= len(value)


def without_label(sample: Any, label: int | str | None, parameters: Parameters) -> tuple[object, object]:
    """The sample as the model takes it, and its label."""
    if label is None:
        return sample, None
    if isinstance(sample, Mapping):
        return {key: value for key, value in sample.items() if key != label}, sample[label]
    rest = [value for index, value in enumerate(sample) if index != label]
    if len(rest) == 1 and _is_whole_call(rest[0], parameters):
        return rest[0], sample[label]
    return rest, sample[label]


def as_call(
    sample: object, parameters: Parameters, input_names: Sequence[str]
) -> tuple[Sequence[object], dict[str, object]]:
    """A sample's positional and keyword arguments."""
    if isinstance(sample, (list, tuple)):
        return sample, {}
    if not isinstance(sample, Mapping):
        return [sample], {}
    if all(parameters.accepts(key) for key in sample):
        return [], dict(sample.items())
    if set(sample) == set(input_names):  # keyed by the tensor names that get_model gave
        return [sample[name] for name in input_names], {}
    if len(parameters.required) == 1 and not any(key in parameters.names for key in sample):
        return [sample], {}  # the model takes the mapping itself
    return [], dict(sample.items())


def name_inputs(call: Node, stated: Sequence[str] | None) -> list[str]:
    return _assign(call, [".".join(map(str, path)) for path, _ in tensors(call)], stated, "inputs", ())


def name_outputs(result: Node, stated: Sequence[str] | None, inputs: Sequence[str]) -> list[str]:
    paths = [path or (0,) for path, _ in tensors(result)]
    if result["type"] in ("tensor", "list", "tuple"):
        # Numbered without gaps, even past a None: the PyTorch backend reads the number as a position.
        numbers = {first: number for number, first in enumerate(dict.fromkeys(path[0] for path in paths))}
        paths = [(f"output__{numbers[path[0]]}", *path[1:]) for path in paths]
    return _assign(result, [".".join(map(str, path)) for path in paths], stated, "outputs", inputs)


def _assign(tree: Node, derived: list[str], stated: Sequence[str] | None, side: str, taken: Sequence[str]) -> list[str]:
    """Write a distinct name into each tensor node. ONNX has one namespace for inputs and outputs."""
    if stated is None:
        names = _distinct(derived, taken)
    else:
        names = list(stated)
        _check_stated(names, derived, side, taken)
    for name, (_, node) in zip(names, tensors(tree), strict=True):
        node["name"] = name
    return names


def _distinct(derived: Sequence[str], taken: Sequence[str]) -> list[str]:
    names: list[str] = []
    for wanted in derived:
        name = f"{wanted}_out" if wanted in taken else wanted or "_"
        while name in names or name in taken:
            name += "_"
        names.append(name)
    return names


def _check_stated(names: list[str], derived: Sequence[str], side: str, taken: Sequence[str]) -> None:
    if len(names) != len(derived):
        raise UsageError(
            f"get_model() names {len(names)} {side}, but the model has {len(derived)}: {', '.join(derived)}. "
            "Give one name for each."
        )
    every_name = [*names, *taken]
    if not all(name and isinstance(name, str) for name in names) or len(set(every_name)) < len(every_name):
        raise UsageError(f"get_model() names its {side} {names}. Give every tensor a distinct, non-empty string.")
