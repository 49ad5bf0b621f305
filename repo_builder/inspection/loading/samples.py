"""Draw the user's samples, once, as flat named arrays."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.loading import calls, strings
from repo_builder.inspection.loading.widening import check_depth, widened
from repo_builder.interfaces import LoadedModel, Parameters, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime import structure
from repo_builder.runtime.structure import Arrays, Node, StructureError
from repo_builder.worker.host import report
from repo_builder.worker.user_code import running

MAX_BYTES = 2 << 30  # samples are held in memory while the model is inspected
MAX_TENSORS = 2000  # in one sample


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


class _Calls:
    """The samples so far, and the one tree that describes them all."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.loaded_model, self.parameters = loaded_model, loaded_model.source.parameters(loaded_model.model)
        known = self.parameters
        self.binding: Node = {"positional": known.positional, "rest": known.rest, "defaults": known.defaults}
        self.items: list[Sample] = []
        self.classes: dict[str, type] = {}
        self.tree: Node = {}

    def bound(self, sample: Any) -> tuple[dict[str, Any], int]:
        """Its arguments by name, and how many of them it passes by position."""
        args, kwargs = calls.as_call(sample, self.parameters, self.loaded_model.io.names.get("inputs", ()))
        by_position = max(self.parameters.unnamed, min(len(args), len(self.parameters.positional)))
        return structure.bind(self.binding, args, kwargs), by_position

    def add(self, title: str, sample: Any, label: Any, others: Iterable[Any] = ()) -> Arrays:
        arguments, by_position = self.bound(sample)
        if not self.items:
            self.binding["by_position"] = by_position
            rest = self._bound_all(others)
            texts = strings.data_paths(arguments, rest, "", lists=self.loaded_model.source.text_lists)
            texts |= strings.ragged_paths(arguments, rest) if self.loaded_model.source.text_lists else set()
            self._adopt(structure.outline(arguments, "", self.classes, texts), {})
        arguments = structure.with_defaults(self.binding, self.tree, arguments)
        try:
            inputs = structure.flatten(self.tree, arguments, "")
        except StructureError:
            self._widen(arguments)
            inputs = structure.flatten(self.tree, arguments, "")
        self.items.append(Sample(title, inputs, _as_numpy(label)))
        return inputs

    def _bound_all(self, samples: Iterable[Any]) -> list[dict[str, Any]]:
        """As far as they can be. The one that cannot is named when its turn comes."""
        bound: list[dict[str, Any]] = []
        with contextlib.suppress(StructureError, LookupError, TypeError):
            bound.extend(self.bound(sample)[0] for sample in samples)
        return bound

    def _widen(self, arguments: dict[str, Any]) -> None:
        # A number that the samples so far left to its default is an input after all, so they get that value.
        defaults = {name: value for name, value in self.parameters.defaults.items() if isinstance(value, (int, float))}
        late = {name: defaults[name] for name in arguments if name in defaults and name not in self.tree["keys"]}
        added = [structure.outline(arguments[name], name, self.classes) for name in late]
        tree = self.tree | {"keys": [*self.tree["keys"], *late], "items": [*self.tree["items"], *added]}
        tree = widened(tree, self._arguments(self.items[-1]) if self.items else {}, arguments, self.classes)
        if missing := [
            name for name in self.parameters.required if name in self.tree["keys"] and name not in arguments
        ]:
            raise StructureError(f"{missing[0]} is missing, but the first sample has it")
        self._adopt(copy.deepcopy(tree), late)

    def _arguments(self, item: Sample) -> Any:
        def leaf(node: Node) -> Any:
            return structure.from_array(node, item.inputs[node["name"]], as_torch=node["form"] == "torch")

        return structure.rebuild(self.tree, leaf, self.classes, item.inputs)

    def _adopt(self, tree: Node, more: dict[str, Any], names: Sequence[str] | None = None) -> None:
        """Put its arguments in the model's order, name its tensors, and flatten the earlier samples by it."""
        items, known = dict(zip(tree["keys"], tree["items"], strict=True)), self.parameters
        keys = [key for key in dict.fromkeys([*known.positional, known.rest, *known.names, *items]) if key in items]
        tree = tree | {"keys": keys, "items": [items[key] for key in keys]}
        if not 0 < (count := sum(1 for _ in structure.tensors(tree))) <= MAX_TENSORS:
            over = f"it holds {count} tensors and numbers, and the limit is {MAX_TENSORS}; join them into arrays"
            raise StructureError(over if count else "it holds no tensor, array or number")
        calls.name_inputs(tree, names)
        for position, item in enumerate(self.items):
            self.items[position] = replace(item, inputs=structure.flatten(tree, self._arguments(item) | more, ""))
        self.tree = tree
        omitted = [n for n, name in enumerate(known.positional) if items.get(name, {}).get("optional") == "omitted"]
        self.binding["by_position"] = min([self.binding["by_position"], *omitted])

    def finished(self, notes: Sequence[str]) -> Samples:
        if names := self.loaded_model.io.names.get("inputs"):
            self._adopt(copy.deepcopy(self.tree), {}, names)
        _agree_on_dtypes(self.tree, self.items)
        layout = {"version": structure.version_of({"call": self.tree}), "parameters": self.binding, "call": self.tree}
        if self.loaded_model.io.columns:
            layout["columns"] = dict(self.loaded_model.io.columns)
        return Samples(self.items, layout, self.classes, tuple(notes))


def draw(
    loaded_model: LoadedModel, options: ModelOptions, accepts: Callable[[Samples], bool] = lambda _: True
) -> Samples:
    """`accepts` tries the model, where its parameters do not tell whether a sample holds a label."""
    seen, label_at, size = _Calls(loaded_model), None, 0
    parameters, notes = seen.parameters, []
    drawn: Iterator[tuple[str, Any, Any]] = itertools.islice(_read(loaded_model, parameters), options.max_samples + 1)
    head = list(itertools.islice(drawn, 1))
    # Only the other samples can tell whether a string is data, and whether lists are ragged.
    if head and (strings.has_text(head[0][1]) or strings.has_lists_of_lists(head[0][1])):
        head = [copy.deepcopy(entry) for entry in itertools.chain(head, drawn)]
        if len(parameters.positional) == 1 and not parameters.rest and _are_ragged_batches([s for _, s, _ in head]):
            head = [(title, (sample,), label) for title, sample, label in head]

    def works(sample: Any) -> bool:
        with contextlib.suppress(StructureError, UsageError):
            (trial := _Calls(replace(loaded_model, io=replace(loaded_model.io, names={})))).add("", sample, None)
            return accepts(trial.finished(()))
        return False

    for title, sample, label in itertools.chain(head, drawn):
        if len(seen.items) == options.max_samples or size > MAX_BYTES:
            limit = "they fill 2 GiB" if size > MAX_BYTES else "--max-samples raises that"
            notes.append(f"Only the first {len(seen.items)} samples are used; {limit}.")
            break
        if (
            not seen.items
            and not loaded_model.samples.yields_triples
            and not _keyed_by_tensor_names(sample, loaded_model)
        ):
            label_at, note = calls.find_label(sample, parameters, options.label, works)
            notes += [note] if note else []
        try:
            if label_at is not None:
                sample, label = calls.without_label(sample, label_at, parameters)
            others = (calls.without_label(other, label_at, parameters)[0] for _, other, _ in head[1:])
            inputs = seen.add(title, sample, label, others)
        except (StructureError, LookupError, TypeError) as error:
            cause = error if isinstance(error, StructureError) else f"it has no item {label_at!r}"
            advice = "Make all samples alike." if seen.items else f"The model takes {brief(str(parameters), 120)}."
            raise UsageError(f"{title} cannot be used: {cause}. {advice}") from error
        size += sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in inputs.values())
        report()
    if not seen.items:
        raise UsageError("the dataloader is empty. Have it yield at least one sample, like those in production.")
    return seen.finished(notes)


def _read(loaded_model: LoadedModel, parameters: Parameters) -> Iterator[tuple[str, Any, Any]]:
    """Each sample's title, the sample, and its label if the loader gives that separately."""
    loader = loaded_model.samples.loader
    if isinstance(loader, (Mapping, str)) or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise UsageError(f"the dataloader is {type(loader).__name__}. Return an iterable of samples, such as a list.")
    with running("the dataloader failed"):
        for index, item in enumerate(loader):
            check_depth(item, f"sample {index}")
            if not loaded_model.samples.yields_triples:
                yield f"sample {index}", as_sample(item, parameters), None
            elif isinstance(item, (tuple, list)) and len(item) == 3:
                ids = np.ravel(np.asarray(_as_numpy(item[0]), dtype=object))
                named = brief(", ".join(map(str, ids)), 40)
                title = str(item[0]) if isinstance(item[0], Title) else f"sample {index} (id {named})"
                yield title, as_sample(item[1], parameters), item[2]
            else:
                raise UsageError(
                    "get_dataloader_fn() must return a generator function that yields (ids, inputs, labels)."
                )


def as_sample(item: Any, parameters: Parameters) -> Any:
    """A list of strings is one batch, not as many arguments."""
    is_batch = isinstance(item, list) and bool(item) and all(isinstance(entry, (str, bytes)) for entry in item)
    return (item,) if is_batch and len(parameters.required) <= 1 else item


def _are_ragged_batches(samples: Sequence[Any]) -> bool:
    return all(map(strings.is_list_of_lists, samples)) and len({len(sample) for sample in samples}) > 1


def _keyed_by_tensor_names(sample: Any, loaded_model: LoadedModel) -> bool:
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


def _as_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_numpy(item) for key, item in value.items()}
    if structure.is_torch(value):
        value = structure.to_array(value, "the label")
    return value.copy() if isinstance(value, np.ndarray) else value


def label_rows(label: Any, rows: int, start: int, stop: int) -> Any:
    if isinstance(label, dict):
        return {key: label_rows(item, rows, start, stop) for key, item in label.items()}
    by_row = isinstance(label, (list, tuple)) or (isinstance(label, np.ndarray) and label.ndim > 0)
    return label[start:stop] if by_row and len(label) == rows else label
