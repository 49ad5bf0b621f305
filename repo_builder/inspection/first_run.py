"""Run the native model on the user's samples, to learn how to call it and what it returns."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.errors import UsageError
from repo_builder.inspection import calls, strings
from repo_builder.inspection.examiner import Examiner
from repo_builder.inspection.samples import Sample, Samples
from repo_builder.inspection.widening import check_depth, widened
from repo_builder.interfaces import Subject
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node, StructureError, is_flexible, outline, tensors
from repo_builder.worker.forks import Lost
from repo_builder.worker.user_code import running

_ADVICE = "Make the samples match what the model takes."


def first_call(subject: Subject, samples: Samples) -> NativeModel:
    """A model gets the kind of tensor that its source names. If that fails, it gets them as the samples have them."""
    as_given = NativeModel(subject.model, copy.deepcopy(samples.layout), dict(samples.classes))
    preferred = replace(as_given, layout=copy.deepcopy(samples.layout))
    for _, node in tensors(preferred.layout["call"]):
        if node["form"] in ("torch", "numpy"):
            node["form"] = subject.source.tensors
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


def accepts(subject: Subject, samples: Samples) -> bool:
    try:
        first_call(subject, samples)
    except UsageError:
        return False
    return True


def with_result(
    native: NativeModel, subject: Subject, samples: Sequence[Sample], axes: Sequence[Axis], examiner: Examiner
) -> NativeModel:
    """Add the result's tree to the layout. It is taken from several rows, since `squeeze()` drops the axis of one."""
    leading = next((axis for axis in axes if axis.leading and axis.size(samples[0].inputs)), None)
    sample = max(samples, key=lambda sample: min(2, leading.size(sample.inputs))) if leading else samples[0]
    with running(f"the model rejects {sample.title}", _ADVICE):
        value = native.call(sample.inputs)
        check_depth(value, "the model's result")
        others = (native.call(other.inputs) for other in samples)
        texts = strings.data_paths(value, others, "result", lists=subject.source.text_lists)
    try:
        result = outline(value, "result", native.classes, texts)
        for other in samples if is_flexible(native.layout["call"]) else ():  # a list in may give a list out
            with running(f"the model rejects {other.title}", _ADVICE):
                theirs = native.call(other.inputs)
            result = widened(result, value, theirs, native.classes, optional=False)
    except StructureError as error:
        raise UsageError(f"the model's {error}.") from error
    layout = {**native.layout, "result": result}
    if leading:
        sized = [resize(sample.inputs, leading, rows) for rows in (1, max(2, leading.size(sample.inputs)))]
        one, many = examiner.ask(lambda inputs: outline(native.call(inputs), "result", {}), sized)
        if not isinstance(one, Lost) and not isinstance(many, Lost):
            for node, alone, merged in _matching(result, one, many):
                if alone["rank"] == merged["rank"] - 1:
                    node.update(rank=merged["rank"], squeezed=True)
                    layout["rows_from"] = leading.members[0][0]
    if not calls.name_outputs(result, subject.names.get("outputs"), [n["name"] for _, n in tensors(layout["call"])]):
        raise UsageError("the model returns no tensor, array or number. Have it return its answer.")
    return replace(native, layout=layout)


def _matching(*trees: Node) -> Iterator[tuple[Node, ...]]:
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
