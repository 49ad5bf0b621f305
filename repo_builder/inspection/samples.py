"""Draw the user's samples, once, as flat named arrays."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from repo_builder.errors import UsageError, brief
from repo_builder.inspection import calls, strings
from repo_builder.interfaces import Parameters, Subject
from repo_builder.options import ModelOptions
from repo_builder.runtime import structure
from repo_builder.runtime.structure import Arrays, Node, StructureError
from repo_builder.worker.host import report
from repo_builder.worker.user_code import running

MAX_BYTES = 2 << 30  # samples are held in memory while the model is inspected


@dataclass(frozen=True)
class Sample:
    title: str
    inputs: Arrays
    label: Any = None


@dataclass(frozen=True)
class Samples:
    items: list[Sample]
    layout: Node  # all but the result
    classes: dict[str, type]
    notes: tuple[str, ...]


def draw(subject: Subject, options: ModelOptions) -> Samples:
    parameters = subject.source.parameters(subject.model)
    binding: Node = {"positional": parameters.positional, "rest": parameters.rest, "defaults": parameters.defaults}
    items: list[Sample] = []
    classes: dict[str, type] = {}
    call: Node = {}
    texts: set[str] = set()
    notes, label_at, size = [], None, 0
    drawn: Iterator[tuple[str, Any, Any]] = itertools.islice(_read(subject, parameters), options.max_samples + 1)
    head = list(itertools.islice(drawn, 1))
    if head and strings.has_text(head[0][1]):  # only the other samples can tell whether a string is data
        head = [copy.deepcopy(entry) for entry in itertools.chain(head, drawn)]

    def arguments_of(sample: Any) -> dict[str, Any]:
        sample = calls.without_label(sample, label_at, parameters)[0]
        return structure.bind(binding, *calls.as_call(sample, parameters, subject.names.get("inputs", ())))

    for title, sample, label in itertools.chain(head, drawn):
        if len(items) == options.max_samples or size > MAX_BYTES:
            limit = "they fill 2 GiB" if size > MAX_BYTES else "--max-samples raises that"
            notes.append(f"Only the first {len(items)} samples are used; {limit}.")
            break
        if not items and not subject.yields_triples and not _keyed_by_tensor_names(sample, subject):
            label_at, note = calls.find_label(sample, parameters, options.label)
            notes += [note] if note else []
        try:
            if label_at is not None:
                sample, label = calls.without_label(sample, label_at, parameters)
            args, kwargs = calls.as_call(sample, parameters, subject.names.get("inputs", ()))
            arguments = structure.bind(binding, args, kwargs)
            if not items:
                binding["by_position"] = min(len(args), len(parameters.positional))
                others = (arguments_of(other) for _, other, _ in head[1:])
                texts = strings.data_paths(arguments, others, "", lists=subject.source.text_lists)
                call = _outline_call(arguments, parameters, subject, classes, texts)
            arguments = structure.with_defaults(binding, call, arguments)
            if late := [name for name in arguments if name not in call["keys"] and _is_number(name, parameters)]:
                call = _outline_call(arguments, parameters, subject, classes, texts)
                _fill_in_defaults(items, call, {name: parameters.defaults[name] for name in late})
            inputs = structure.flatten(call, arguments, "")
        except (StructureError, LookupError, TypeError) as error:
            cause = error if isinstance(error, StructureError) else f"it has no item {label_at!r}"
            advice = "Make all samples alike." if items else f"The model takes {brief(str(parameters), 120)}."
            raise UsageError(f"{title} cannot be used: {cause}. {advice}") from error
        items.append(Sample(title, inputs, _as_numpy(label)))
        size += sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in inputs.values())
        report()
    if not items:
        raise UsageError("the dataloader is empty. Have it yield at least one sample, like those in production.")
    _agree_on_dtypes(call, items)
    return Samples(
        items, {"version": structure.LAYOUT_VERSION, "parameters": binding, "call": call}, classes, tuple(notes)
    )


def _read(subject: Subject, parameters: Parameters) -> Iterator[tuple[str, Any, Any]]:
    """Each sample's title, the sample, and its label if the loader gives that separately."""
    loader = subject.loader
    if isinstance(loader, (Mapping, str)) or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise UsageError(f"the dataloader is {type(loader).__name__}. Return an iterable of samples, such as a list.")
    with running("the dataloader failed"):
        for index, item in enumerate(loader):
            if not subject.yields_triples:
                yield f"sample {index}", as_sample(item, parameters), None
            elif isinstance(item, (tuple, list)) and len(item) == 3:
                ids = np.ravel(np.asarray(_as_numpy(item[0]), dtype=object))
                named = brief(", ".join(map(str, ids)), 40)
                yield f"sample {index} (id {named})", as_sample(item[1], parameters), item[2]
            else:
                raise UsageError(
                    "get_dataloader_fn() must return a generator function that yields (ids, inputs, labels)."
                )


def as_sample(item: Any, parameters: Parameters) -> Any:
    """A list of strings is one batch, not as many arguments."""
    is_batch = isinstance(item, list) and bool(item) and all(isinstance(entry, (str, bytes)) for entry in item)
    return (item,) if is_batch and len(parameters.required) <= 1 else item


def _keyed_by_tensor_names(sample: Any, subject: Subject) -> bool:
    return isinstance(sample, Mapping) and set(sample) == set(subject.names.get("inputs", ()))


def _outline_call(
    arguments: dict[str, Any], parameters: Parameters, subject: Subject, classes: dict[str, type], texts: set[str]
) -> Node:
    order = dict.fromkeys([*parameters.positional, parameters.rest, *parameters.names, *arguments])
    call = structure.outline({name: arguments[name] for name in order if name in arguments}, "", classes, texts)
    if not calls.name_inputs(call, subject.names.get("inputs")):
        raise StructureError("it holds no tensor, array or number")
    return call


def _is_number(name: str, parameters: Parameters) -> bool:
    return isinstance(parameters.defaults.get(name), (int, float))


def _fill_in_defaults(items: list[Sample], call: Node, defaults: dict[str, Any]) -> None:
    """A number that the samples so far left to its default is an input after all, so they get that value."""
    for item in items:
        known = dict(item.inputs)
        item.inputs.clear()
        for path, node in structure.tensors(call):
            item.inputs[node["name"]] = np.array([defaults[path[0]]]) if path[0] in defaults else known[node["name"]]


def _agree_on_dtypes(call: Node, items: list[Sample]) -> None:
    for _, node in structure.tensors(call):
        name = node["name"]
        if node["form"] in ("int", "float") and any(item.inputs[name].dtype == np.float64 for item in items):
            node["form"] = "float"  # Python users write 1 and 0.5 for the same argument
            for item in items:
                item.inputs[name] = item.inputs[name].astype(np.float64)
        first = items[0].inputs[name].dtype
        if odd := next((item for item in items if item.inputs[name].dtype != first), None):
            raise UsageError(
                f"{odd.title} cannot be used: {name} is {odd.inputs[name].dtype}, but {first} in the first sample. "
                "Make all samples alike."
            )


def _as_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_numpy(item) for key, item in value.items()}
    if structure.is_torch(value):
        value = value.detach().cpu().numpy()
    return value.copy() if isinstance(value, np.ndarray) else value
