"""An estimator in the "onnx" and "trees" forms."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import ConversionError, Exported, Job, NotApplicable, Trees
from repo_builder.runtime.estimator import Estimator
from repo_builder.sources.estimators import parts
from repo_builder.sources.sketch import Sketch
from repo_builder.system import extras

with extras.required("sklearn", "converting an estimator"):
    import onnxmltools
    from skl2onnx.common import data_types

    from repo_builder.sources.estimators import columns, trees


def exact(job: Job) -> Exported:
    g, last = Sketch(), parts.steps_of(parts.fitted(job.network.subject.model))[-1]
    inputs, table = _features(g, job)
    if model := trees.read(last):
        scores = trees.scores(g, model, _as_compared(g, job, table, np.float64))
        answers = _from_scores(g, job, scores, trees.score_count(model))
    else:
        answers = _from_library(g, job, columns.by_skl2onnx(g, last, table)[0])
    return Exported(g.model(inputs, answers))


def as_trees(job: Job) -> Exported:
    before, after = Sketch(), Sketch()
    if not (model := trees.read(parts.steps_of(parts.fitted(job.network.subject.model))[-1])):
        raise NotApplicable("it does not end in a tree ensemble")
    inputs, table = _features(before, job)
    count, scores = trees.score_count(model), after.name()
    answers = _from_scores(after, job, after.cast(scores, np.float64), count)
    first = before.model(inputs, [(_as_compared(before, job, table, np.float32), np.float32)])
    last = after.model({scores: TensorSpec(scores, "float32", (-1, count))}, answers)
    return Exported(Trees(first, model.serialize_bytes(), last, len(table), count))


def by_library(job: Job) -> Exported:
    """The whole model, by skl2onnx or onnxmltools alone, which compute in float32."""
    g, served = Sketch(), job.network.subject.model
    model, (inputs, table) = parts.fitted(served), _inputs(g, job)
    groups = (
        {name: [column] for name, column in zip(served.names, table, strict=True)}
        if _is_table(served)
        else {"X": table}
    )
    if _is_table(served) and parts.kind_of(parts.steps_of(model)[0]) != "ColumnTransformer":
        groups = {"X": table}
    dtypes = {name: object if group[0].dtype == object else np.float32 for name, group in groups.items()}
    converter = getattr(onnxmltools, f"convert_{parts.library_of(model)}") if parts.booster_of(model) else None
    types = onnxmltools.convert.common.data_types if converter else data_types
    tensors = {object: types.StringTensorType, np.float32: types.FloatTensorType}
    declared = [(name, tensors[dtypes[name]]([None, len(group)])) for name, group in groups.items()]
    if converter:
        graph = converter(
            model, initial_types=declared, **{"zipmap": False} if parts.library_of(model) == "lightgbm" else {}
        )
    else:
        graph = columns.converted(model, declared)
    values = [columns.matrix(g, group, dtypes[name]) for name, group in groups.items()]
    return Exported(g.model(inputs, _from_library(g, job, g.include(graph, values))))


def _is_table(served: Any) -> bool:
    return isinstance(served, Estimator) and served.columns is not None


def _inputs(g: Sketch, job: Job) -> tuple[dict[str, TensorSpec], list[columns.Column]]:
    inputs, table = {g.name(): spec for spec in job.signature.inputs}, []
    if len(inputs) > 1 and not _is_table(job.network.subject.model):
        raise ConversionError("the method is given more than its table")
    for name, spec in inputs.items():
        if len(spec.shape) > 2 or -1 in spec.shape[1:]:
            raise ConversionError(f"{spec.name} is not a table")
        value, width = (name, spec.shape[1]) if len(spec.shape) == 2 else (g.Unsqueeze(name, [1]), 1)
        table += columns.columns_of(value, width, spec.dtype)
    return inputs, table


def _features(g: Sketch, job: Job) -> tuple[dict[str, TensorSpec], list[columns.Column]]:
    """The graph's inputs, and what the last step gets."""
    inputs, table = _inputs(g, job)
    *steps, last = parts.steps_of(parts.fitted(job.network.subject.model))
    table = columns.transformed(g, [*steps, *filter(None, [getattr(last, "_preprocessor", None)])], table)
    booster = parts.booster_of(last)
    for position, categories in parts.categories_of(booster).items() if booster else ():
        codes = np.array([*range(len(categories)), np.nan])[:, None]
        found = columns.position_in(g, table[position], categories, len(categories))
        table[position] = columns.Column(g.Gather(codes, found), 0, 1, codes.dtype)
    return inputs, table


def _as_compared(g: Sketch, job: Job, table: Sequence[columns.Column], dtype: Any) -> str:
    """The features as the trees' own library sees them."""
    served = job.network.subject.model
    *steps, last = parts.steps_of(parts.fitted(served))
    value = columns.matrix(
        g, table, own := np.float32 if trees.compares_in_float32(last) else columns.float_type(table)
    )
    if parts.library_of(last) == "xgboost":
        arrays = replace(job.network.native, model=lambda *args, **kwargs: [*args, *kwargs.values()]).call(
            job.example()
        )
        given = (
            served.table(dict(zip(served.names, arrays, strict=True))) if isinstance(served, Estimator) else arrays[0]
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in steps:
                given = step.transform(given)
        # To XGBoost, what a sparse matrix leaves out is missing, and not zero.
        absent = 0.0 if hasattr(given, "toarray") else getattr(last, "missing", None)
        if absent is not None and absent == absent:
            value = g.Where(g.Equal(value, np.array(absent, own)), np.array(np.nan, own), value)
    return g.cast(value, dtype)


def _wanted(job: Job) -> list[str]:
    """What each output is."""
    served = job.network.subject.model
    if isinstance(served, Estimator):
        return {"probabilities": ["label", "probabilities"], "labels": ["label"]}.get(served.task, ["prediction"])
    if served.__name__ == "predict_proba":
        return ["probabilities"]
    return ["label" if hasattr(served.__self__, "classes_") else "prediction"]


def _from_scores(g: Sketch, job: Job, scores: str, count: int) -> list[tuple[str, str]]:
    wanted = _wanted(job)
    if wanted == ["prediction"]:
        return _as_outputs(g, job, [scores])
    both = g.Concat(g.Sub(1.0, scores), scores, axis=1) if count == 1 else scores
    label = g.ArgMax(both, axis=1, keepdims=0)
    if (
        classes := getattr(parts.fitted(job.network.subject.model), "classes_", None)
    ) is not None and "label" in wanted:
        label = g.Gather(np.array(classes.tolist(), job.signature.outputs[0].dtype), label)
    return _as_outputs(g, job, [label if name == "label" else both for name in wanted])


def _from_library(g: Sketch, job: Job, outputs: Sequence[str]) -> list[tuple[str, str]]:
    return _as_outputs(g, job, [outputs[name == "probabilities"] for name in _wanted(job)])


def _as_outputs(g: Sketch, job: Job, values: Sequence[str]) -> list[tuple[str, str]]:
    answers = []
    for value, spec in zip(values, job.signature.outputs, strict=True):
        value = value if spec.dtype == "object" else g.cast(value, spec.dtype)
        answers.append((g.Reshape(value, [-1, *spec.shape[1:]]), spec.dtype))
    return answers
