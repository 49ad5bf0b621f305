"""What an estimator is made of. Classes go by name, since any of the three libraries may be missing."""

import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any

from repo_builder.runtime.estimator import Estimator

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
VECTORISERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")


def kind_of(step: Any) -> str:
    """Its class, if that is a library's own. A subclass may do anything."""
    is_own = type(step).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    return type(step).__name__ if is_own else ""


def library_of(step: Any) -> str:
    return str(type(step).__module__.partition(".")[0])


def fitted(model: Any) -> Any:
    """Of what is served: the wrapper, or a bound method."""
    return model.model if isinstance(model, Estimator) else model.__self__ if inspect.ismethod(model) else model


def steps_of(model: Any) -> list[Any]:
    """In order, out of any searches and pipelines around them."""
    if kind_of(model).endswith("SearchCV"):
        return steps_of(model.best_estimator_)
    if kind_of(model) == "Pipeline":
        return [step for _, inner in model.steps for step in steps_of(inner)]
    # Histogram boosting passes its numbers through check_array.
    is_identity = kind_of(model) == "FunctionTransformer" and (
        model.func is None or getattr(getattr(model.func, "func", None), "__name__", "") == "check_array"
    )
    return [] if model is None or isinstance(model, str) or is_identity else [model]


def branches(step: Any) -> Iterator[tuple[str, Any, Sequence[int]]]:
    """Of a ColumnTransformer: each name, transformer and the positions of its columns."""
    for name, transformer, _ in step.transformers_:
        if not (isinstance(transformer, str) and transformer == "drop") and len(
            step._transformer_to_input_indices[name]
        ):
            yield name, transformer, step._transformer_to_input_indices[name]


def booster_of(step: Any) -> Any:
    if library_of(step) == "xgboost":
        return step.get_booster() if hasattr(step, "get_booster") else step
    return getattr(step, "booster_", step) if library_of(step) == "lightgbm" else None


def objective_of(booster: Any) -> str:
    if library_of(booster) == "xgboost":
        return str(json.loads(booster.save_config())["learner"]["objective"]["name"])
    return str(booster.dump_model(1).get("objective", "")).partition(" ")[0]


def has_trees(model: Any) -> bool:
    last = steps_of(model)[-1]
    inner = getattr(last, "estimators_", ())
    return bool(booster_of(last) or hasattr(last, "tree_") or hasattr(last, "_predictors")) or any(
        has_trees(part) for part in getattr(inner, "flat", inner)
    )


def categories_of(booster: Any) -> dict[int, list[Any]]:
    """By position, those of the columns that were pandas categories when it was fitted."""
    if library_of(booster) == "xgboost":
        if "c" not in (booster.feature_types or ()) or not hasattr(booster, "get_categories"):
            return {}
        found = booster.get_categories(export_to_arrow=True).to_arrow()
        return {position: values.to_pylist() for position, (_, values) in enumerate(found) if values is not None}
    if not booster.pandas_categorical:
        return {}
    stated = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or ()
    return dict(zip(sorted(map(int, stated)), booster.pandas_categorical, strict=False))
