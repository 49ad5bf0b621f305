"""What each library does around its trees: the features that it compares, and how scores become answers."""

import copy
import json
import re
from collections.abc import Callable

import numpy as np
import treelite

from repo_builder.runtime import frames
from repo_builder.sources.estimators import answers, boosters, encoders, forests, parts, transformers
from repo_builder.sources.estimators.allowed import unknown
from repo_builder.sources.estimators.answers import ERRORS, Answers
from repo_builder.sources.estimators.columns import Column, check_comparable, float_type, matrix, refuse_odd_numbers
from repo_builder.sources.estimators.parts import Step, Table
from repo_builder.sources.sketch import Sketch

_SINGLE = ("DecisionTree", "ExtraTreeC", "ExtraTreeR")
_FORESTS = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting")
_ZERO = float(np.float32(1e-35))  # LightGBM takes a value up to this size for zero
#: In the decision_type of a LightGBM node: whether it splits categories, and what it takes for a gap.
_IS_CATEGORICAL = 0b0001
_GAP_BITS = 0b1100
_ZERO_IS_GAP = 0b0100
_NAN_IS_GAP = 0b1000


def are_trees(step: Step) -> bool:
    return bool(parts.booster_of(step)) or parts.kind_of(step).startswith((*_SINGLE, *_FORESTS))


def compares_in_float32(step: Step) -> bool:
    return parts.library_of(step) != "lightgbm" and not hasattr(step, "_predictors")


def read(step: Step) -> treelite.Model:
    booster = parts.booster_of(step)
    if parts.library_of(step) == "lightgbm":
        return treelite.frontend.from_lightgbm(_with_zeros_apart(booster))
    if booster:
        best = booster.attr("best_iteration")
        if best and booster is not step:  # only a wrapper stops there
            booster = booster[: int(best) + 1]
        content = json.loads(booster.save_raw("json"))
        inner = content["learner"]["gradient_booster"]
        inner.get("gbtree", inner)["model"].pop("cats", None)  # Treelite refuses their names; our graph looks them up
        return treelite.frontend.from_xgboost_json(json.dumps(content))
    if isinstance(getattr(step, "classes_", None), list):
        raise unknown(f"{parts.kind_of(step)} with several labels for a row")
    if parts.kind_of(step).startswith(_SINGLE):
        from sklearn import ensemble

        forest = ensemble.RandomForestClassifier(1) if hasattr(step, "classes_") else ensemble.RandomForestRegressor(1)
        vars(forest).update({name: value for name, value in vars(step).items() if name.endswith("_")})
        forest.estimators_ = [step]
        return treelite.sklearn.import_model(forest)
    if getattr(step, "_preprocessor", None):  # it is converted as a step before this one
        step = copy.copy(step)
        step._preprocessor = None
    return treelite.sklearn.import_model(step)


def _with_zeros_apart(booster: Step) -> Step:
    """Treelite ignores zero_as_missing. So such nodes get a second copy of the features, which has NaN for zero."""
    import lightgbm

    width = booster.num_feature()
    text = booster.model_to_string()

    def moved(match: re.Match[str]) -> str:
        features, types = (np.array(match[name].split(), int) for name in ("features", "types"))
        is_moved = types & (_GAP_BITS | _IS_CATEGORICAL) == _ZERO_IS_GAP
        features[is_moved] += width
        types[is_moved] += _NAN_IS_GAP - _ZERO_IS_GAP
        return (
            f"split_feature={' '.join(map(str, features))}\n{match['between']}decision_type={' '.join(map(str, types))}"
        )

    nodes = r"split_feature=(?P<features>.*)\n(?P<between>(?:.*\n)*?)decision_type=(?P<types>.*)"
    changed = re.sub(nodes, moved, text)
    if changed == text:
        return booster
    header = {
        "max_feature_idx": str(2 * width - 1),
        "feature_names": " ".join(f"Column_{number}" for number in range(2 * width)),
        "feature_infos": " ".join(["none"] * 2 * width),
    }
    for name, value in header.items():
        changed = re.sub(rf"(?m)^{name}=.*", f"{name}={value}", changed, count=1)
    changed = re.sub(r"(?m)^(tree_sizes|monotone_constraints)=.*\n", "", changed)
    return lightgbm.Booster(model_str=changed)


def features(g: Sketch, step: Step, forest: treelite.Model, columns: list[Column], example: Table) -> str:
    """As the trees' own library sees them, in the type that it compares them in."""
    kind = parts.kind_of(step)
    library = parts.library_of(step)
    if inner := getattr(step, "_preprocessor", None):
        columns = transformers.transformed(g, [inner], columns)
    if booster := parts.booster_of(step):
        columns = _with_codes(g, booster, columns, example)
    check_comparable(columns, kind, in_float64_too=kind.startswith("HistGradientBoosting"))
    dtype = np.dtype(np.float32) if compares_in_float32(step) else float_type(columns)
    if library == "lightgbm":
        return _for_lightgbm(g, columns, example, forest.num_feature > len(columns))
    if booster is step:  # a DMatrix checks, and a wrapper does not make one
        refuse_odd_numbers(g, columns, dtype, "XGBoost", takes_nan=True)
    elif library != "xgboost" and compares_in_float32(step):
        takes_nan = parts.takes_nan(step) and not hasattr(example, "toarray")
        refuse_odd_numbers(g, columns, dtype, kind, takes_nan=takes_nan)
    value = matrix(g, columns, dtype)
    if library == "xgboost":
        markers = [getattr(step, "missing", np.nan)]
        if hasattr(example, "toarray"):  # to XGBoost, what a sparse matrix leaves out is missing, and not zero
            markers.append(0.0)
        for marker in markers:
            if not frames.gap_name(marker):
                value = g.Where(g.Equal(value, np.float32(marker)), np.float32(np.nan), value)
    return value


def _with_codes(g: Sketch, booster: Step, columns: list[Column], example: Table) -> list[Column]:
    """A booster splits a pandas category by its codes. One that it never saw is a gap."""
    if not frames.is_frame(example):
        return columns
    stored = boosters.categories_of(booster, example)
    result = list(columns)
    for position, dtype in enumerate(example.dtypes):
        if dtype.name == "category":
            if position not in stored:
                raise unknown("a booster that has not kept the names of its categories")
            codes = np.array([*range(len(stored[position])), np.nan], np.float32)[:, None]
            category = encoders.position_in(g, columns[position], [frames.plain(cell) for cell in stored[position]])
            result[position] = Column(g.Gather(codes, category), 0, 1, codes.dtype)
    return result


def _for_lightgbm(g: Sketch, columns: list[Column], example: Table, has_zeros_apart: bool) -> str:
    """It reads a matrix of integers as float32, and a DataFrame in a type that holds all its columns."""
    are_whole = not frames.is_frame(example) and example.dtype.kind in "iub"
    value = g.cast(matrix(g, columns, np.float32), np.float64) if are_whole else matrix(g, columns, np.float64)
    is_zero = g.LessOrEqual(g.Abs(value), _ZERO)
    plain = g.Where(is_zero, 0.0, value)
    if has_zeros_apart:
        return g.Concat(plain, g.Where(is_zero, np.nan, value), axis=1)
    return plain


def answers_of(g: Sketch, step: Step, columns: list[Column], example: Table, *, is_inner: bool) -> Answers:
    forest = read(step)
    value = g.cast(features(g, step, forest, columns, example), np.float64)
    link = _link_of(step, forest)
    is_lightgbm = parts.library_of(step) == "lightgbm"
    margins = forests.margins(g, forest, value, truncates=is_lightgbm, in_full=is_inner or link == "exponential")
    if link not in _LINKS:
        raise unknown(f"trees that end in {link}")
    scores = _LINKS[link](g, margins, float(forests.field(forest, "sigmoid_alpha")[0]))
    linked = from_scores(g, step, scores, forests.score_count(forest))
    error = ERRORS["float32" if parts.library_of(step) == "xgboost" else "float64"]
    prediction = linked.prediction
    decision = None
    if hasattr(step, "decision_function"):
        decision = margins
        if parts.kind_of(step) == "GradientBoostingClassifier" and len(step.classes_) == 2:  # a tie goes the other way
            prediction = g.cast(g.GreaterOrEqual(margins, 0.0), np.float64)
    return Answers(prediction, linked.probabilities, decision, error)


def _link_of(step: Step, forest: treelite.Model) -> str:
    if parts.kind_of(step) == "HistGradientBoostingRegressor":
        if step.loss in ("poisson", "gamma"):
            return "exponential"
        return "identity"
    link = str(forests.field(forest, "postprocessor"))
    if link == "max_index":
        return "softmax"
    return link


def is_as_treelite_ends(step: Step, forest: treelite.Model) -> bool:
    return _link_of(step, forest) == str(forests.field(forest, "postprocessor"))


def from_scores(g: Sketch, step: Step, scores: str, count: int) -> Answers:
    """`scores` are what the link gave."""
    if parts.booster_of(step) is step:
        task = boosters.task_of(step)
    else:
        task = "probabilities" if hasattr(step, "classes_") else "prediction"
    if task == "prediction":
        return Answers(scores)
    booster = parts.booster_of(step)
    if booster and boosters.task_of(booster) == "multilabel":
        return Answers(g.cast(g.Greater(scores, 0.5), np.float64), scores)
    probabilities = answers.both(g, scores) if count == 1 else scores
    return Answers(answers.best(g, probabilities), probabilities)


_LINKS: dict[str, Callable[[Sketch, str, float], str]] = {
    **dict.fromkeys(("identity", "identity_multiclass"), lambda g, value, _: value),
    **dict.fromkeys(("sigmoid", "multiclass_ova"), lambda g, value, alpha: answers.sigmoid(g, g.Mul(value, alpha))),
    "softmax": lambda g, value, _: g.Softmax(value, axis=1),
    "exponential": lambda g, value, _: g.Exp(value),
    "signed_square": lambda g, value, _: g.Mul(value, g.Abs(value)),
    "logarithm_one_plus_exp": lambda g, value, _: g.Log(g.Add(1.0, g.Exp(value))),
    "hinge": lambda g, value, _: g.cast(g.Greater(value, 0.0), np.float64),
}
