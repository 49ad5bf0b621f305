"""Run the native model on the user's samples: learn how to call it, what it returns, and whether it repeats itself."""

from __future__ import annotations

import copy
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node, StructureError, outline, tensors
from repo_builder.source import calls
from repo_builder.source.axes import Axis, resize
from repo_builder.source.examiner import Examiner
from repo_builder.source.forks import Lost
from repo_builder.source.model_file import Subject
from repo_builder.source.samples import Sample, Samples
from repo_builder.source.user_code import running

_ADVICE = "Make the samples match what the model takes."


def first_call(subject: Subject, samples: Samples) -> NativeModel:
    """A module gets tensors and a function gets arrays. If that fails, it gets them as the samples have them."""
    as_given = NativeModel(subject.model, copy.deepcopy(samples.layout), dict(samples.classes))
    preferred = replace(as_given, layout=copy.deepcopy(samples.layout))
    for _, node in tensors(preferred.layout["call"]):
        if node["form"] in ("torch", "numpy"):
            node["form"] = "torch" if subject.source in ("module", "torchscript") else "numpy"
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
    try:
        result = outline(value, "result", native.classes)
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
    before = _state(native.model)
    native.call(inputs)
    changed = [cause for cause, state in _state(native.model).items() if before.get(cause) != state]
    return changed[0] if changed else "it keeps hidden state between calls, or has a random generator of its own"


def _state(model: Any) -> dict[str, bytes]:
    state = {
        "it draws random numbers from Python's generator": pickle.dumps(random.getstate()),
        "it draws random numbers from NumPy": pickle.dumps(np.random.get_state()),
    }
    if torch := sys.modules.get("torch"):
        state["it draws random numbers from torch, even in eval mode"] = torch.get_rng_state().numpy().tobytes()
        for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
            for name, value in {**vars(module), **dict(module.named_buffers(recurse=False))}.items():
                if isinstance(value, (int, float, torch.Tensor)):
                    summary = value.detach().double().sum().item() if isinstance(value, torch.Tensor) else value
                    state[f"it keeps state between calls, in `{f'{prefix}.{name}'.lstrip('.')}`"] = repr(
                        summary
                    ).encode()
    return state
