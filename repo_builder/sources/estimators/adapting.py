"""Read an estimator's inputs from what it learned, and turn the user's DataFrames into tensors."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input, Subject
from repo_builder.options import ModelOptions
from repo_builder.runtime import frames
from repo_builder.runtime.estimator import Estimator
from repo_builder.sources.estimators import parts

_SPREAD = np.linspace(-2, 2, 41)
_OBJECTIVES = {
    **dict.fromkeys(("binary:logistic", "multi:softprob", "binary", "multiclass", "multiclassova"), "probabilities"),
    **dict.fromkeys(("multi:softmax", "binary:hinge"), "labels"),
}
Facts = dict[str, Any]  # those of `Estimator.columns`, and of an `Input` its "kind" and "examples"


def adapt(subject: Subject, options: ModelOptions) -> Subject:
    table: Any = subject.loader
    if frames.is_frame(table):
        subject = replace(subject, loader=(table.iloc[row : row + 1] for row in range(len(table))))
    head, subject = subject.peek(1)
    first: Any = head[0][0] if head and isinstance(head[0], (tuple, list)) and head[0] else next(iter(head), None)
    model = parts.fitted(subject.model)
    if parts.booster_of(model) is not model:
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(model)
    subject = replace(subject, stepwise=parts.has_trees(model))
    if inspect.ismethod(subject.model) and not frames.is_frame(first):
        return subject
    steps, names = parts.steps_of(model), _column_names(model)
    width = len(names) or _width(steps[0])
    facts: list[Facts] = [{} for _ in range(width or 1)]
    _learn(steps, facts)
    if names:
        for name, own in zip(names, facts, strict=True):
            own |= _from_sample(first[name], own) if frames.is_frame(first) and name in first else {}
        inputs = [
            Input(n, f.get("kind"), (-1,), examples=f.get("examples", ())) for n, f in zip(names, facts, strict=True)
        ]
        if not subject.has_loader and not options.dataloader:
            inputs = [replace(item, dtype=item.dtype or "number") for item in inputs]
    elif parts.kind_of(steps[0]) in parts.VECTORISERS:
        inputs = [Input("text", "str", (-1,), examples=facts[0].get("examples", ()))]
    else:
        kind = "str" if any(own.get("kind") == "str" for own in facts) else "number"
        examples = [np.random.default_rng(n).choice(own.get("examples", _SPREAD), 64) for n, own in enumerate(facts)]
        inputs = [Input("X", kind, (-1, width) if width else None, examples=np.stack(examples, 1).tolist())]
    kept: list[Facts] = [{key: own[key] for key in ("missing", "categories", "dtype") if key in own} for own in facts]
    columns = dict(zip(names, kept, strict=True)) if names else None
    served = Estimator(model, [item.name for item in inputs], columns, _task(model))
    subject = replace(subject, model=served)
    if "get_preprocess" in subject.hooks:
        return subject
    return replace(subject, inputs=tuple(inputs)).with_samples(lambda *pair: _as_tensors(served, options.label, *pair))


def _task(model: Any) -> str:
    if parts.booster_of(model) is model:
        return _OBJECTIVES.get(parts.objective_of(model), "prediction")
    has_classes = hasattr(model, "classes_")
    if hasattr(model, "predict_proba") and not isinstance(getattr(model, "classes_", None), list):
        return "probabilities"
    return "labels" if has_classes else "prediction"


def _column_names(model: Any) -> list[str]:
    """LightGBM names a plain matrix's columns itself."""
    if parts.booster_of(model) is model:
        names = model.feature_name() if parts.library_of(model) == "lightgbm" else model.feature_names
    else:
        names = getattr(parts.steps_of(model)[0], "feature_names_in_", getattr(model, "feature_names_in_", None))
    names = [] if names is None else list(map(str, names))
    return [] if names == [f"Column_{number}" for number in range(len(names))] else names


def _width(step: Any) -> int:
    counter = getattr(step, "num_feature", None) or getattr(step, "num_features", None)
    return int(counter() if counter else getattr(step, "n_features_in_", 0))


def _learn(steps: Sequence[Any], columns: Sequence[Facts]) -> None:
    """What the first step that reads each column's values knows of it. An imputer only passes them on."""
    for step in steps:
        kind = parts.kind_of(step)
        if kind == "ColumnTransformer":
            for _, transformer, positions in parts.branches(step):
                _learn(parts.steps_of(transformer), [columns[position] for position in positions])
        elif kind == "FeatureUnion":
            for _, transformer in step.transformer_list:
                _learn(parts.steps_of(transformer), columns)
        elif inner := getattr(step, "_preprocessor", None):
            _learn([inner], columns)
        else:
            for own, facts in zip(columns, _facts(step, len(columns)), strict=False):
                own |= facts | own
        if kind != "SimpleImputer":
            break


def _facts(step: Any, count: int) -> Iterator[Facts]:
    kind, booster = parts.kind_of(step), parts.booster_of(step)
    categories = parts.categories_of(booster) if booster else {}
    for position in range(count):
        if kind in parts.VECTORISERS:
            words = sorted(getattr(step, "vocabulary_", ()))[:2000]
            yield {"kind": "str", "examples": [" ".join(words[start::97][:8]) for start in range(min(97, len(words)))]}
        elif kind in parts.ENCODERS:
            yield _categorical(step.categories_[position].tolist())
        elif position in categories:
            yield _categorical(categories[position]) | {"categories": categories[position]}
        elif kind == "SimpleImputer":
            is_text = isinstance(step.statistics_[position], str)
            yield {"missing": step.missing_values} if is_text and not isinstance(step.missing_values, str) else {}
        elif kind == "StandardScaler" and step.mean_ is not None and step.scale_ is not None:
            yield {"kind": "number", "examples": step.mean_[position] + step.scale_[position] * _SPREAD}
        else:
            yield {"kind": "number"} if kind and kind != "FunctionTransformer" else {}


def _categorical(values: list[Any]) -> Facts:
    known = [value for value in values if value is not None and value == value]
    if any(isinstance(value, str) for value in known):
        missing = {} if "" in known else {"missing": None if None in values else np.nan}
        return {"kind": "str", "examples": known, **missing}
    kinds = {type(value) for value in values}
    return {"kind": "bool" if kinds == {bool} else "int64" if kinds == {int} else "number", "examples": known}


def _from_sample(series: Any, known: Facts) -> Facts:
    if series.dtype.name == "category" and not known:
        return {"categories": series.cat.categories.tolist()}
    return {"dtype": str(series.dtype)} if series.dtype.kind in "mM" else {}


def _as_tensors(served: Estimator, stated: str | None, sample: Any, label: Any) -> tuple[Any, Any]:
    if (
        isinstance(sample, (tuple, list))
        and len(sample) in (1, 2)
        and np.ndim(sample[0]) > 0
        and (isinstance(sample, tuple) or frames.is_frame(sample[0]))
    ):
        sample, label = sample[0], np.ravel(sample[1]) if len(sample) == 2 else label
    if hasattr(sample, "toarray"):
        raise UsageError("a sample is a sparse matrix, which Triton cannot carry. Give the pipeline that made it.")
    if served.columns is None:
        if frames.is_frame(sample) and stated in sample:
            sample, label = sample.drop(columns=stated), sample[stated].to_numpy()
        array = np.asarray(sample[served.names[0]] if isinstance(sample, Mapping) else sample)
        array = np.array(array, object if array.dtype.kind in "OU" else None, ndmin=1 + (served.names == ["X"]))
        return {served.names[0]: array}, label
    import pandas as pd

    if not frames.is_frame(sample):
        is_row = isinstance(sample, pd.Series) or (
            isinstance(sample, Mapping) and all(map(np.isscalar, sample.values()))
        )
        plain = {} if is_row or isinstance(sample, Mapping) else {"columns": served.names}
        sample = pd.DataFrame([dict(sample)] if is_row else np.atleast_2d(sample) if plain else sample, **plain)
    # LightGBM has put underscores for the spaces.
    columns = {spelt: series for name, series in sample.items() for spelt in (str(name).replace(" ", "_"), str(name))}
    wanted = [*served.names, *[stated] * (stated not in (None, "none"))]
    if missing := [name for name in wanted if name not in columns]:
        raise UsageError(f"a sample has no column {missing[0]}. It has: {', '.join(map(str, sample.columns))}.")
    tensors = {name: frames.column(columns[name]) for name in served.names}
    return tensors, columns[stated].to_numpy() if stated in columns else label
