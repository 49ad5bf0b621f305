"""Run the native model on the user's samples, to learn how to call it and what it returns."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.errors import UsageError
from repo_builder.inspection.loading import calls, strings
from repo_builder.inspection.loading.native_runner import NativeRunner
from repo_builder.inspection.loading.samples import Sample, Samples
from repo_builder.inspection.loading.widening import check_depth, widened
from repo_builder.interfaces import LoadedModel
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import shared_rows
from repo_builder.runtime.structure import (
    Arrays,
    Node,
    StructureError,
    flatten,
    is_flexible,
    json_node,
    members,
    outline,
    tensors,
    version_of,
)
from repo_builder.worker.forks import Lost
from repo_builder.worker.user_code import running

_ADVICE = "Make the samples match what the model takes."


def first_call(loaded_model: LoadedModel, samples: Samples) -> NativeModel:
    """A model gets the kind of tensor that its source names. If that fails, it gets them as the samples have them."""
    as_given = NativeModel(loaded_model.model, copy.deepcopy(samples.layout), dict(samples.classes))
    preferred = replace(as_given, layout=copy.deepcopy(samples.layout))
    for _, node in tensors(preferred.layout["call"]):
        if node["form"] in ("torch", "numpy"):
            node["form"] = loaded_model.source.tensors
    first = samples.items[0]
    with running(f"the model rejects {first.title}", _ADVICE):
        try:
            preferred.call(first.inputs)
        except Exception as error:
            if preferred.layout == as_given.layout:
                raise
            try:
                as_given.call(first.inputs)
            except Exception:
                raise error from None
            return as_given
    return preferred


def accepts(loaded_model: LoadedModel, samples: Samples) -> bool:
    try:
        first_call(loaded_model, samples)
    except UsageError:
        return False
    return True


def with_result(
    native: NativeModel,
    loaded_model: LoadedModel,
    samples: Sequence[Sample],
    axes: Sequence[Axis],
    runner: NativeRunner,
) -> NativeModel:
    """Add the result's tree to the layout. It is taken from several rows, since `squeeze()` drops the axis of one."""
    leading = next((axis for axis in axes if axis.leading and axis.size(samples[0].inputs)), None)
    sample = samples[0]
    if leading:
        sample = max(samples, key=lambda sample: min(2, leading.size(sample.inputs)))
    if _needs_json(native, loaded_model, samples):
        layout = {**native.layout, "result": _as_json(native, loaded_model, samples)}
        with contextlib.suppress(StructureError):  # what JSON cannot hold, no tensor can; the outline names its place
            flatten(layout["result"], _result_for(native, sample), "result")
            return replace(native, layout=layout | {"version": version_of(layout)})
    try:
        result = _outlined(native, loaded_model, samples, sample)
    except StructureError as error:
        raise UsageError(f"the model's {error}.") from error
    layout = {**native.layout, "result": result}
    if leading and _mark_squeezed(result, native, runner, sample, leading):
        layout["rows_from"] = leading.members[0][0]
    if not calls.name_outputs(result, loaded_model.io.names.get("outputs"), input_names(native)):
        raise UsageError("the model returns no tensor, array or number. Have it return its answer.")
    return replace(native, layout=layout)


def input_names(native: NativeModel) -> list[str]:
    return [node["name"] for _, node in tensors(native.layout["call"])]


def _needs_json(native: NativeModel, loaded_model: LoadedModel, samples: Sequence[Sample]) -> bool:
    if loaded_model.io.as_json:
        return True
    return loaded_model.source.text_lists and not has_one_form(native, loaded_model, samples)


def _mark_squeezed(result: Node, native: NativeModel, runner: NativeRunner, sample: Sample, leading: Axis) -> bool:
    """Mark the outputs that have one axis less for one row than for several. True if there are any."""
    several = max(2, leading.size(sample.inputs))
    sized = [resize(sample.inputs, leading, rows) for rows in (1, several)]
    for_one, for_several = runner.ask(lambda inputs: outline(native.call(inputs), "result", {}), sized)
    if isinstance(for_one, Lost) or isinstance(for_several, Lost):
        return False
    is_squeezed = False
    for node, alone, merged in _matching(result, for_one, for_several):
        if alone["rank"] == merged["rank"] - 1:
            node.update(rank=merged["rank"], squeezed=True)
            is_squeezed = True
    return is_squeezed


def _result_for(native: NativeModel, sample: Sample) -> object:
    with running(f"the model rejects {sample.title}", _ADVICE):
        value = native.call(sample.inputs)
    check_depth(value, "the model's result")
    return value


def _outlined(native: NativeModel, loaded_model: LoadedModel, samples: Sequence[Sample], sample: Sample) -> Node:
    value = _result_for(native, sample)
    others = (_result_for(native, other) for other in samples)
    texts = strings.data_paths(value, others, "result", lists=loaded_model.source.text_lists)
    result = outline(value, "result", native.classes, texts)
    if is_flexible(native.layout["call"]):  # a list in may give a list out
        for other in samples:
            result = widened(result, value, _result_for(native, other), native.classes, optional=False)
    return result


def has_one_form(native: NativeModel, loaded_model: LoadedModel, samples: Sequence[Sample]) -> bool:
    """False only where a result with lists in it cannot be served as tensors."""
    if not _holds_lists(_result_for(native, samples[0])):
        return True
    try:
        tree = _outlined(native, loaded_model, samples, samples[0])
        for number, (_, node) in enumerate(tensors(tree)):
            node["name"] = str(number)
        return all(flatten(tree, _result_for(native, sample), "result") for sample in samples)
    except StructureError:
        return False


def _holds_lists(value: object) -> bool:
    return isinstance(value, list) or any(map(_holds_lists, (members(value) or {}).values()))


def _as_json(native: NativeModel, loaded_model: LoadedModel, samples: Sequence[Sample]) -> Node:
    """One string a row, if the results have an entry for each. Otherwise one for the whole."""
    holders = {_row_holder(_result_for(native, sample), shared_rows(sample.inputs)) for sample in samples}
    holder = holders.pop() if len(holders) == 1 else None
    node = json_node(holder) if holder else json_node("list", rank=0)
    if stated := loaded_model.io.names.get("outputs"):
        return node | {"name": stated[0]}
    return node | {"name": "result_out" if "result" in input_names(native) else "result"}


def _row_holder(result: object, rows: int | None) -> str | None:
    """How a result holds an entry for each row: as a "list", as "columns", or not at all."""

    def has_each_row(column: Any) -> bool:
        return bool(isinstance(column, (list, tuple)) or getattr(column, "ndim", 0)) and len(column) == rows

    if isinstance(result, Mapping):
        return "columns" if result and all(map(has_each_row, result.values())) else None
    return "list" if has_each_row(result) else None


def _matching(*trees: Node) -> Iterator[tuple[Node, ...]]:
    """The tensors that are at the same place in all these trees."""
    nodes = [dict(tensors(tree)) for tree in trees]
    return (tuple(tree[path] for tree in nodes) for path in nodes[0] if all(path in tree for tree in nodes))


def answer(native: NativeModel, sample: Sample, like: Arrays | None) -> Arrays:
    with running(f"the model rejects {sample.title}", _ADVICE):
        try:
            return same_dtypes(native(sample.inputs), like)
        except StructureError as error:
            raise UsageError(
                f"the model's result for {sample.title} cannot be served: {error}. Always return the same form."
            ) from error


def same_dtypes(result: Arrays, like: Arrays | None) -> Arrays:
    for name, array in result.items():
        if like and array.dtype != like[name].dtype:
            raise StructureError(f"{name} is {array.dtype}, but {like[name].dtype} in the first sample")
    return result
