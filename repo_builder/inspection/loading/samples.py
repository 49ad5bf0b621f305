"""Draw the user's samples, once, as flat named arrays."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.loading import calls, strings
from repo_builder.inspection.loading.widening import check_depth, widened
from repo_builder.interfaces import LoadedModel, Parameters, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime import structure
from repo_builder.runtime.structure import Array, Arrays, Node, StructureError
from repo_builder.worker.host import report
from repo_builder.worker.user_code import running

MAX_BYTES = 2 << 30  # samples are held in memory while the model is inspected
MAX_TENSORS = 2000  # in one sample


@dataclass(frozen=True)
class Sample:
    title: str
    inputs: Arrays
    label: object = None


@dataclass(frozen=True)
class Samples:
    items: list[Sample]
    layout: Node  # all but the result
    classes: dict[str, type]
    notes: tuple[str, ...]


class _Entry(NamedTuple):
    """A sample as the loader gave it."""

    title: str
    sample: object
    label: object  # if the loader gives that separately


class _Calls:
    """The samples so far, and the one tree that describes them all."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.loaded_model = loaded_model
        self.parameters = parameters = loaded_model.source.parameters(loaded_model.model)
        self.binding: Node = {
            "positional": parameters.positional,
            "rest": parameters.rest,
            "defaults": parameters.defaults,
        }
        self.items: list[Sample] = []
        self.classes: dict[str, type] = {}
        self.tree: Node = {}

    def add(self, title: str, sample: object, label: object, others: Iterable[object] = ()) -> Arrays:
        """With the first sample, `others` show which of its strings and lists vary."""
        arguments, by_position = self._bound(sample)
        if not self.items:
            self.binding["by_position"] = by_position
            self._start(arguments, self._bound_all(others))
        arguments = structure.with_defaults(self.binding, self.tree, arguments)
        try:
            inputs = structure.flatten(self.tree, arguments, "")
        except StructureError:
            self._widen(arguments)
            inputs = structure.flatten(self.tree, arguments, "")
        self.items.append(Sample(title, inputs, _as_numpy(label)))
        return inputs

    def _bound(self, sample: object) -> tuple[dict[str, object], int]:
        """Its arguments by name, and how many of them it passes by position."""
        args, kwargs = calls.as_call(sample, self.parameters, self.loaded_model.io.names.get("inputs", ()))
        by_position = max(self.parameters.unnamed, min(len(args), len(self.parameters.positional)))
        return structure.bind(self.binding, args, kwargs), by_position

    def _bound_all(self, samples: Iterable[object]) -> list[dict[str, object]]:
        """As far as they can be. The one that cannot is named when its turn comes."""
        bound = []
        with contextlib.suppress(StructureError, LookupError, TypeError):
            for sample in samples:
                arguments, _ = self._bound(sample)
                bound.append(arguments)
        return bound

    def _start(self, arguments: dict[str, object], others: Sequence[dict[str, object]]) -> None:
        takes_lists = self.loaded_model.source.text_lists
        texts = strings.data_paths(arguments, others, "", lists=takes_lists)
        if takes_lists:
            texts |= strings.ragged_paths(arguments, others)
        self._use_tree(structure.outline(arguments, "", self.classes, texts), {})

    def _widen(self, arguments: dict[str, object]) -> None:
        # A number that the samples so far left to its default is an input after all, so they get that value.
        defaults = {name: value for name, value in self.parameters.defaults.items() if isinstance(value, (int, float))}
        late = {name: defaults[name] for name in arguments if name in defaults and name not in self.tree["keys"]}
        added = [structure.outline(arguments[name], name, self.classes) for name in late]
        tree = self.tree | {"keys": [*self.tree["keys"], *late], "items": [*self.tree["items"], *added]}
        previous = self._arguments(self.items[-1]) if self.items else {}
        tree = widened(tree, previous, arguments, self.classes)
        for name in self.parameters.required:
            if name in self.tree["keys"] and name not in arguments:
                raise StructureError(f"{name} is missing, but the first sample has it")
        self._use_tree(copy.deepcopy(tree), late)

    def _arguments(self, item: Sample) -> dict[str, object]:
        def leaf(node: Node) -> object:
            return structure.from_array(node, item.inputs[node["name"]], as_torch=node["form"] == "torch")

        arguments: dict[str, object] = structure.rebuild(self.tree, leaf, self.classes, item.inputs)
        return arguments

    def _use_tree(self, tree: Node, defaults: Mapping[str, object], names: Sequence[str] | None = None) -> None:
        """Put its arguments in the model's order, name its tensors, and flatten the earlier samples by it."""
        parameters = self.parameters
        nodes = dict(zip(tree["keys"], tree["items"], strict=True))
        in_order = dict.fromkeys([*parameters.positional, parameters.rest, *parameters.names, *nodes])
        keys = [key for key in in_order if key in nodes]
        tree = tree | {"keys": keys, "items": [nodes[key] for key in keys]}
        _check_tensor_count(tree)
        calls.name_inputs(tree, names)
        for position, item in enumerate(self.items):
            arguments = {**self._arguments(item), **defaults}
            self.items[position] = replace(item, inputs=structure.flatten(tree, arguments, ""))
        self.tree = tree
        for position, name in enumerate(parameters.positional):
            if nodes.get(name, {}).get("optional") == "omitted":  # those after it can only be passed by name
                self.binding["by_position"] = min(self.binding["by_position"], position)

    def finished(self, notes: Sequence[str]) -> Samples:
        if names := self.loaded_model.io.names.get("inputs"):
            self._use_tree(copy.deepcopy(self.tree), {}, names)
        _agree_on_dtypes(self.tree, self.items)
        layout = {"version": structure.version_of({"call": self.tree}), "parameters": self.binding, "call": self.tree}
        if self.loaded_model.io.columns:
            layout["columns"] = dict(self.loaded_model.io.columns)
        return Samples(self.items, layout, self.classes, tuple(notes))


def _check_tensor_count(tree: Node) -> None:
    count = len(list(structure.tensors(tree)))
    if not count:
        raise StructureError("it holds no tensor, array or number")
    if count > MAX_TENSORS:
        raise StructureError(
            f"it holds {count} tensors and numbers, and the limit is {MAX_TENSORS}; join them into arrays"
        )


def draw(
    loaded_model: LoadedModel, options: ModelOptions, accepts: Callable[[Samples], bool] = lambda _: True
) -> Samples:
    """`accepts` tries the model, where its parameters do not tell whether a sample holds a label."""
    drawn = _Calls(loaded_model)
    parameters = drawn.parameters
    entries = itertools.islice(_read(loaded_model, parameters), options.max_samples + 1)
    head = _read_ahead(entries, parameters)
    if not head:
        raise UsageError("the dataloader is empty. Have it yield at least one sample, like those in production.")
    label_at, label_note = _find_label(head[0].sample, loaded_model, parameters, options.label, accepts)
    notes = [label_note] if label_note else []
    size = 0
    for entry in itertools.chain(head, entries):
        if len(drawn.items) == options.max_samples or size > MAX_BYTES:
            limit = "they fill 2 GiB" if size > MAX_BYTES else "--max-samples raises that"
            notes.append(f"Only the first {len(drawn.items)} samples are used; {limit}.")
            break
        inputs = _add(drawn, entry, label_at, head[1:])
        size += sum(map(_bytes_in, inputs.values()))
        report()
    return drawn.finished(notes)


def _read_ahead(entries: Iterator[_Entry], parameters: Parameters) -> list[_Entry]:
    """The first entry, or all: only the others can tell whether a string is data, and whether lists are ragged."""
    first = next(entries, None)
    if first is None:
        return []
    if not strings.has_text(first.sample) and not strings.has_lists_of_lists(first.sample):
        return [first]
    head = [copy.deepcopy(entry) for entry in itertools.chain([first], entries)]  # a loader may reuse its objects
    takes_one = len(parameters.positional) == 1 and not parameters.rest
    if takes_one and _are_ragged_batches([entry.sample for entry in head]):
        return [entry._replace(sample=(entry.sample,)) for entry in head]
    return head


def _find_label(
    first: object,
    loaded_model: LoadedModel,
    parameters: Parameters,
    stated: str | None,
    accepts: Callable[[Samples], bool],
) -> tuple[int | str | None, str | None]:
    """Which item of each sample is its label, and a note on that."""
    if loaded_model.samples.yields_triples or _keyed_by_tensor_names(first, loaded_model):
        return None, None
    unnamed = replace(loaded_model, io=replace(loaded_model.io, names={}))  # the names may be one too few for a trial

    def works(sample: object) -> bool:
        with contextlib.suppress(StructureError, UsageError):
            trial = _Calls(unnamed)
            trial.add("", sample, None)
            return accepts(trial.finished(()))
        return False

    return calls.find_label(first, parameters, stated, works)


def _add(drawn: _Calls, entry: _Entry, label_at: int | str | None, others: Sequence[_Entry]) -> Arrays:
    parameters = drawn.parameters
    title, sample, label = entry
    try:
        if label_at is not None:
            sample, label = calls.without_label(sample, label_at, parameters)
        unlabelled = (calls.without_label(other.sample, label_at, parameters)[0] for other in others)
        return drawn.add(title, sample, label, unlabelled)
    except (StructureError, LookupError, TypeError) as error:
        cause = f"it has no item {label_at!r}"
        if isinstance(error, StructureError):
            cause = str(error)
        advice = f"The model takes {brief(str(parameters), 120)}."
        if drawn.items:
            advice = "Make all samples alike."
        raise UsageError(f"{title} cannot be used: {cause}. {advice}") from error


def _bytes_in(array: Array) -> int:
    if array.dtype == object:
        return sum(map(len, array.flat))
    return array.nbytes


def _read(loaded_model: LoadedModel, parameters: Parameters) -> Iterator[_Entry]:
    loader = loaded_model.samples.loader
    if isinstance(loader, (Mapping, str)) or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise UsageError(f"the dataloader is {type(loader).__name__}. Return an iterable of samples, such as a list.")
    with running("the dataloader failed"):
        for index, item in enumerate(loader):
            check_depth(item, f"sample {index}")
            if not loaded_model.samples.yields_triples:
                yield _Entry(f"sample {index}", as_sample(item, parameters), None)
            elif isinstance(item, (tuple, list)) and len(item) == 3:
                ids, sample, label = item
                yield _Entry(_title(index, ids), as_sample(sample, parameters), label)
            else:
                raise UsageError(
                    "get_dataloader_fn() must return a generator function that yields (ids, inputs, labels)."
                )


def _title(index: int, ids: object) -> str:
    if isinstance(ids, Title):
        return str(ids)
    each = np.ravel(np.asarray(_as_numpy(ids), dtype=object))
    return f"sample {index} (id {brief(', '.join(map(str, each)), 40)})"


def as_sample(item: object, parameters: Parameters) -> object:
    """A list of strings is one batch, not as many arguments."""
    is_batch = isinstance(item, list) and bool(item) and all(isinstance(entry, (str, bytes)) for entry in item)
    return (item,) if is_batch and len(parameters.required) <= 1 else item


def _are_ragged_batches(samples: Sequence[Any]) -> bool:
    return all(map(strings.is_list_of_lists, samples)) and len({len(sample) for sample in samples}) > 1


def _keyed_by_tensor_names(sample: object, loaded_model: LoadedModel) -> bool:
    return isinstance(sample, Mapping) and set(sample) == set(loaded_model.io.names.get("inputs", ()))


def _agree_on_dtypes(call: Node, items: list[Sample]) -> None:
    for _, node in structure.tensors(call):
        name = node["name"]
        having = [item for item in items if name in item.inputs]
        if node["form"] in ("int", "float") and any(item.inputs[name].dtype == np.float64 for item in having):
            node["form"] = "float"  # Python users write 1 and 0.5 for the same argument
            for item in having:
                item.inputs[name] = item.inputs[name].astype(np.float64)
        first = max(having, key=lambda item: item.inputs[name].size > 0).inputs[name].dtype
        for item in having:
            if not item.inputs[name].size:  # `torch.tensor([])` is float32, whatever the other lists held
                item.inputs[name] = item.inputs[name].astype(first)
            if item.inputs[name].dtype != first:
                raise UsageError(
                    f"{item.title} cannot be used: {name} is {item.inputs[name].dtype}, but {first} in the first "
                    "sample. Make all samples alike."
                )


def _as_numpy(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _as_numpy(item) for key, item in value.items()}
    if structure.is_torch(value):
        value = structure.to_array(value, "the label")
    return value.copy() if isinstance(value, np.ndarray) else value


def label_rows(label: object, rows: int, start: int, stop: int) -> object:
    """The label of some of a sample's `rows`. One that has no entry for each row stays whole."""
    if isinstance(label, dict):
        return {key: label_rows(item, rows, start, stop) for key, item in label.items()}
    if isinstance(label, (list, tuple)) and len(label) == rows:
        return label[start:stop]
    if isinstance(label, np.ndarray) and label.shape[:1] == (rows,):
        return label[start:stop]
    return label
