"""Run the native model on the user's samples: learn how to call it, what it returns, and whether it repeats itself."""

import contextlib
import copy
import inspect
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.errors import UsageError
from repo_builder.inspection import calls, strings
from repo_builder.inspection.examiner import Examiner
from repo_builder.inspection.samples import Sample, Samples
from repo_builder.interfaces import Subject
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node, StructureError, is_torch, outline, tensors, to_array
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


def with_result(
    native: NativeModel, subject: Subject, samples: Sequence[Sample], axes: Sequence[Axis], examiner: Examiner
) -> NativeModel:
    """Add the result's tree to the layout. It is taken from several rows, since `squeeze()` drops the axis of one."""
    leading = next((axis for axis in axes if axis.leading), None)
    sample = max(samples, key=lambda sample: min(2, leading.size(sample.inputs))) if leading else samples[0]
    with running(f"the model rejects {sample.title}", _ADVICE):
        value = native.call(sample.inputs)
        others = (native.call(other.inputs) for other in samples)
        texts = strings.data_paths(value, others, "result", lists=subject.source.text_lists)
    try:
        result = outline(value, "result", native.classes, texts)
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
    if not calls.name_outputs(result, subject.names.get("outputs"), list(sample.inputs)):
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


def why_it_varies(native: NativeModel, inputs: Arrays) -> str:
    """Name the cause of a model's disagreeing with itself, by what one more call changes."""
    return watched(native, inputs)[1] or "it keeps hidden state between calls, or has a random generator of its own"


def watched(native: NativeModel, inputs: Arrays) -> tuple[Arrays, str | None]:
    """The answer, and what else the call changed, if that can be seen."""
    before = _state(native.model)
    result = native(inputs)
    return result, next((cause for cause, state in _state(native.model).items() if before.get(cause) != state), None)


def _state(model: Any) -> dict[str, object]:
    """A summary of each thing that a call might change, under the words for its changing."""
    state: dict[str, object] = {
        "it draws random numbers from Python's generator": random.getstate(),
        "it draws random numbers from NumPy": pickle.dumps(np.random.get_state()),
    }
    if torch := sys.modules.get("torch"):
        state["it draws random numbers from torch, even in eval mode"] = torch.get_rng_state().numpy().tobytes()
    return state | {f"it keeps state between calls, in `{name}`": _summary(value) for name, value in _variables(model)}


def _variables(model: Any) -> Iterator[tuple[str, Any]]:
    """A module's attributes and buffers, a callable object's attributes, or the variables that a function names."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        for prefix, module in model.named_modules():
            for name, value in {**vars(module), **dict(module.named_buffers(recurse=False))}.items():
                if not (name.startswith("_") and isinstance(value, (dict, set))):  # torch's own tables
                    yield f"{prefix}.{name}".lstrip("."), value
    elif inspect.isfunction(model):
        with contextlib.suppress(ValueError):  # a closure's variable may have no value yet
            named = inspect.getclosurevars(model)
            yield from {**named.globals, **named.nonlocals}.items()
    else:
        yield from getattr(getattr(model, "__self__", model), "__dict__", {}).items()


def _summary(value: Any, depth: int = 2) -> object:
    if isinstance(value, (int, float, np.number)):
        return repr(value)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, (list, dict, set, deque)) and depth:
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_summary(item, depth - 1) for item in itertools.islice(items, 8)]
    with contextlib.suppress(StructureError), np.errstate(all="ignore"):
        array = to_array(value, "") if is_torch(value) or isinstance(value, np.ndarray) else None
        if array is not None and array.dtype.kind in "biuf" and array.size < 1 << 20:  # anything larger is a weight
            return array.shape, repr(array.sum(dtype=np.float64))
    return None
