"""What an estimator is made of. Classes go by name, since any of the three libraries may be missing."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from repo_builder.runtime.estimator import Estimator

Step: TypeAlias = Any  # an estimator, a transformer or a booster of one of the libraries, none of which has types
Table: TypeAlias = Any  # what a step is given: a DataFrame, an array, a sparse matrix or a list of texts

LIBRARIES = ("sklearn", "xgboost", "lightgbm")
ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
VECTORISERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")
#: Those that hand their input, as it is, to the estimators within them: the attribute that holds these.
_MEMBERS = {
    **dict.fromkeys(("VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"), "estimators_"),
    **dict.fromkeys(("OneVsRestClassifier", "MultiOutputClassifier", "MultiOutputRegressor"), "estimators_"),
    **dict.fromkeys(("FixedThresholdClassifier", "TunedThresholdClassifierCV"), "estimator_"),
    "TransformedTargetRegressor": "regressor_",
}


def library_of(step: Step) -> str:
    return str(type(step).__module__.partition(".")[0])


def takes_nan(step: Step) -> bool:
    """As scikit-learn itself says, since that depends on its version and on the step's settings."""
    from sklearn.utils import get_tags

    return bool(get_tags(step).input_tags.allow_nan)


def kind_of(step: Step) -> str:
    """Its class, if that is a library's own. A subclass may do anything."""
    if library_of(step) in LIBRARIES:
        return type(step).__name__
    return ""


def fitted(model: object) -> Step:
    """Of what is served: the wrapper, or a bound method."""
    if isinstance(model, Estimator):
        return model.model
    if inspect.ismethod(model):
        return model.__self__
    return model


def contents_of(step: Step) -> list[Step] | None:
    """The steps, in order, of a pipeline, or of what only stands around another estimator. None for any other."""
    kind = kind_of(step)
    if step is None or isinstance(step, str):
        return []
    if kind.endswith("SearchCV"):
        return [step.best_estimator_]
    if kind == "FrozenEstimator":
        return [step.estimator]
    if kind == "Pipeline":
        return [inner for _, inner in step.steps]
    if kind == "FunctionTransformer" and (step.func is None or _only_checks(step.func)):
        return []
    return None


def _only_checks(function: object) -> bool:
    """Histogram boosting passes its numbers through check_array."""
    from sklearn.utils import check_array

    return getattr(function, "func", None) is check_array


def steps_of(model: Step) -> list[Step]:
    """In order, out of any searches and pipelines around them."""
    contents = contents_of(model)
    if contents is None:
        return [model]
    return [step for inner in contents for step in steps_of(inner)]


def members_of(step: Step) -> list[Step]:
    if kind_of(step) == "CalibratedClassifierCV":
        return [fold.estimator for fold in step.calibrated_classifiers_]
    if kind_of(step) not in _MEMBERS:
        return []
    members = getattr(step, _MEMBERS[kind_of(step)], None)
    if members is None:  # a fixed threshold may be put on a fitted estimator
        members = step.estimator
    if isinstance(members, list):
        return members
    return [members]


def branches(step: Step, width: int) -> Iterator[tuple[str, Step, Sequence[int]]]:
    """Of a ColumnTransformer or FeatureUnion: each name, transformer and the positions of its columns."""
    if kind_of(step) == "FeatureUnion":
        listed = [(name, inner, range(width)) for name, inner in step.transformer_list]
    else:
        listed = [(name, inner, step._transformer_to_input_indices[name]) for name, inner, _ in step.transformers_]
    for name, inner, positions in listed:
        if len(positions) and not (isinstance(inner, str) and inner == "drop"):
            yield name, inner, positions


def has_branches(step: Step) -> bool:
    return kind_of(step) in ("ColumnTransformer", "FeatureUnion")


def booster_of(step: Step) -> Step:
    """None for a step of another library."""
    if library_of(step) == "xgboost":
        if hasattr(step, "get_booster"):
            return step.get_booster()
        return step
    if library_of(step) == "lightgbm":
        return getattr(step, "booster_", step)
    return None


def is_stepwise(model: Step) -> bool:
    """Whether its answers jump where a value crosses a threshold."""
    return any(map(_is_stepwise, steps_of(model)))


def _is_stepwise(step: Step) -> bool:
    if booster_of(step) or hasattr(step, "tree_") or hasattr(step, "_predictors"):
        return True
    if kind_of(step) in ("KBinsDiscretizer", "Binarizer"):
        return True
    if has_branches(step):
        return any(is_stepwise(inner) for _, inner, _ in branches(step, 1))
    inner: Any = members_of(step) or getattr(step, "estimators_", [])
    return any(map(is_stepwise, getattr(inner, "flat", inner)))
