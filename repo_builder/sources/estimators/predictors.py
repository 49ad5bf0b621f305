"""A whole estimator as ONNX: its steps, and the estimators that combine others, such as calibrators and ensembles."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.sources.estimators import allowed, answers, calibration, formulas, parts, transformers, trees
from repo_builder.sources.estimators.answers import Answers
from repo_builder.sources.estimators.columns import Column, columns_of, refuse_odd_numbers
from repo_builder.sources.estimators.parts import Step, Table
from repo_builder.sources.sketch import Sketch

_SCALERS = ("StandardScaler", "RobustScaler", "MaxAbsScaler")


@dataclass(frozen=True)
class Given:
    """What a step is given: in the graph, and for some rows by the library itself, which shows how they are held."""

    columns: list[Column]
    example: Table


def last_step(g: Sketch, model: Step, given: Given) -> tuple[Step, Given]:
    *steps, last = allowed.steps_of(model)
    for step in steps:
        kind = parts.kind_of(step)
        is_sparse = hasattr(given.example, "toarray")
        if is_sparse and kind == "SimpleImputer" and parts.library_of(last) == "xgboost":
            raise allowed.unknown("XGBoost after SimpleImputer on a sparse matrix, where a filled zero is not a gap")
        columns = transformers.transformed(g, [step], given.columns)
        if is_sparse and kind in _SCALERS:  # there it multiplies by a reciprocal
            columns = [replace(column, rounded_by=kind) for column in columns]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            given = Given(columns, step.transform(given.example))
    return last, given


def answers_of(g: Sketch, model: Step, given: Given, *, is_inner: bool = True) -> Answers:
    """`is_inner` if another estimator goes on from these answers, so that their last digits count."""
    last, given = last_step(g, model, given)
    if combine := _COMBINERS.get(parts.kind_of(last)):
        return combine(g, last, given)
    if trees.are_trees(last):
        return trees.answers_of(g, last, given.columns, given.example, is_inner=is_inner)
    return formulas.answers_of(g, last, given.columns)


def _of_members(g: Sketch, step: Step, given: Given) -> list[Answers]:
    return [answers_of(g, member, given) for member in parts.members_of(step)]


def _error_of(answered: Sequence[Answers]) -> float:
    return max(member.error for member in answered)


def _response(answered: Answers, method: str) -> str:
    value = {"predict_proba": answered.probabilities, "decision_function": answered.decision}.get(
        method, answered.prediction
    )
    if value is None:
        raise allowed.unknown(f"{method} of an estimator within another")
    return value


def _confidence(g: Sketch, member: Step, answered: Answers) -> str:
    """As scikit-learn asks a member for it: the decision if there is one, and with one column for two classes."""
    if hasattr(member, "decision_function"):
        return _response(answered, "decision_function")
    probabilities = _response(answered, "predict_proba")
    if len(member.classes_) == 2:
        return answers.column(g, probabilities, 1)
    return probabilities


def _check_classes(step: Step, members: Sequence[Step]) -> None:
    if any(len(getattr(member, "classes_", ())) != len(step.classes_) for member in members):
        raise allowed.unknown(f"{parts.kind_of(step)} with a member that has not seen every class")


def _calibrated(g: Sketch, step: Step, given: Given) -> Answers:
    _check_classes(step, parts.members_of(step))
    folds = []
    errors = []
    for fold, answered in zip(step.calibrated_classifiers_, _of_members(g, step, given), strict=True):
        scores = _confidence(g, fold.estimator, answered)
        folds.append(calibration.probabilities(g, fold.calibrators, scores, answered.error))
        errors.append(answered.error * calibration.steepness(fold.calibrators))
    probabilities = answers.mean(g, folds)
    return Answers(answers.best(g, probabilities), probabilities, error=max(errors))


def _thresholded(g: Sketch, step: Step, given: Given) -> Answers:
    (member,) = parts.members_of(step)
    answered = answers_of(g, member, given)
    method = step.response_method
    if method == "auto":
        method = "predict_proba" if hasattr(member, "predict_proba") else "decision_function"
    if parts.kind_of(step) == "TunedThresholdClassifierCV":
        threshold = step.best_threshold_
        label = step._curve_scorer._get_pos_label()
        if parts.is_stepwise(member):
            raise allowed.unknown("a tuned threshold on trees, which may be one of their very scores")
    else:
        threshold = step.threshold
        if threshold == "auto":
            threshold = 0.5 if method == "predict_proba" else 0.0
        label = step.pos_label
    positive = 1 if label is None else step.classes_.tolist().index(label)
    score = _response(answered, method)
    if method == "predict_proba":
        score = answers.column(g, score, positive)
    elif positive == 0:
        score = g.Neg(score)
    is_positive = g.GreaterOrEqual(score, float(threshold))
    return replace(answered, prediction=g.Where(is_positive, float(positive), 1.0 - positive))


def _voted(g: Sketch, step: Step, given: Given) -> Answers:
    by_member = _of_members(g, step, given)
    weights = step._weights_not_none
    if not hasattr(step, "classes_"):
        return Answers(
            answers.mean(g, [answered.prediction for answered in by_member], weights), error=_error_of(by_member)
        )
    _check_classes(step, step.estimators_)
    if step.voting == "hard":
        votes = [answers.one_hot(g, answered.prediction, len(step.classes_)) for answered in by_member]
        return Answers(answers.best(g, answers.mean(g, votes, weights)))
    probabilities = answers.mean(g, [_response(answered, "predict_proba") for answered in by_member], weights)
    return Answers(answers.best(g, probabilities), probabilities, error=_error_of(by_member))


def _stacked(g: Sketch, step: Step, given: Given) -> Answers:
    if isinstance(getattr(step, "classes_", None), list):
        raise allowed.unknown("StackingClassifier with several labels for a row")
    if parts.is_stepwise(step.final_estimator_):
        raise allowed.unknown(f"{parts.kind_of(step)} that ends in trees, whose thresholds lie among rounded scores")
    by_member = _of_members(g, step, given)
    columns = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = step.transform(given.example)
    for answered, method, width in zip(by_member, step.stack_method_, step._n_feature_outs, strict=True):
        value = _response(answered, method)
        if method == "predict_proba" and width == 1:  # of two classes, only the second's is passed on
            value = answers.column(g, value, 1)
        columns += columns_of(value, width, float)
    if step.passthrough:
        columns += given.columns
    final = answers_of(g, step.final_estimator_, Given(columns, example))
    return replace(final, error=_error_of([final, *by_member]))


def _bagged(g: Sketch, step: Step, given: Given) -> Answers:
    """Each member has its own columns, of a plain matrix."""
    by_member = []
    for member, positions in zip(step.estimators_, step.estimators_features_, strict=True):
        if parts.booster_of(member) or parts.steps_of(member) != [member] or parts.members_of(member):
            raise allowed.unknown(f"{parts.kind_of(step)} of {type(member).__name__}")
        by_member.append(answers_of(g, member, Given([given.columns[position] for position in positions], None)))
    if not hasattr(step, "classes_"):
        return Answers(answers.mean(g, [answered.prediction for answered in by_member]), error=_error_of(by_member))
    _check_classes(step, step.estimators_)
    count = len(step.classes_)
    probabilities = answers.mean(
        g, [answered.probabilities or answers.one_hot(g, answered.prediction, count) for answered in by_member]
    )
    decisions = [answered.decision for answered in by_member if answered.decision]
    decision = answers.mean(g, decisions) if decisions else None
    return Answers(answers.best(g, probabilities), probabilities, decision, _error_of(by_member))


def _adaptively_boosted(g: Sketch, step: Step, given: Given) -> Answers:
    _check_classes(step, step.estimators_)
    refuse_odd_numbers(g, given.columns, np.float32, parts.kind_of(step), takes_nan=False)
    count = len(step.classes_)
    votes = []
    for member, weight in zip(step.estimators_, step.estimator_weights_, strict=False):
        if not hasattr(member, "tree_"):
            raise allowed.unknown(f"AdaBoostClassifier of {type(member).__name__}")
        chosen = g.Equal(answers_of(g, member, given).prediction, np.arange(count, dtype=np.float64)[None])
        votes.append(g.Where(chosen, float(weight), float(-1 / (count - 1) * weight)))
    scores = g.Div(g.fold("Add", votes), float(step.estimator_weights_.sum()))
    if count > 2:
        return Answers(answers.best(g, scores), g.Softmax(g.Div(scores, count - 1.0), axis=1), scores)
    decision = g.Sub(answers.column(g, scores, 1), answers.column(g, scores, 0))
    return Answers(answers.by_decision(g, decision, 1), answers.both(g, answers.sigmoid(g, decision)), decision)


def _one_against_the_rest(g: Sketch, step: Step, given: Given) -> Answers:
    by_member = _of_members(g, step, given)
    count = len(step.estimators_)
    scores = g.join(
        [_confidence(g, member, answered) for member, answered in zip(step.estimators_, by_member, strict=True)], 1
    )
    has_decision = hasattr(step.estimators_[0], "decision_function")
    if step.multilabel_ or count == 1:
        prediction = g.cast(g.Greater(scores, 0.0 if has_decision else 0.5), np.float64)
    else:
        prediction = answers.best(g, scores)
    probabilities = None
    if hasattr(step, "predict_proba"):
        probabilities = g.join(
            [answers.column(g, _response(answered, "predict_proba"), 1) for answered in by_member], 1
        )
        if count == 1:
            probabilities = answers.both(g, probabilities)
        elif not step.multilabel_:
            probabilities = answers.shares(g, probabilities, 0.0)
    return Answers(prediction, probabilities, scores if has_decision else None, _error_of(by_member))


def _side_by_side(g: Sketch, step: Step, given: Given) -> Answers:
    by_member = _of_members(g, step, given)
    return Answers(g.join([answered.prediction for answered in by_member], 1), error=_error_of(by_member))


_COMBINERS: dict[str, Callable[[Sketch, Step, Given], Answers]] = {
    "CalibratedClassifierCV": _calibrated,
    **dict.fromkeys(("FixedThresholdClassifier", "TunedThresholdClassifierCV"), _thresholded),
    **dict.fromkeys(("VotingClassifier", "VotingRegressor"), _voted),
    **dict.fromkeys(("StackingClassifier", "StackingRegressor"), _stacked),
    **dict.fromkeys(("BaggingClassifier", "BaggingRegressor"), _bagged),
    "AdaBoostClassifier": _adaptively_boosted,
    "OneVsRestClassifier": _one_against_the_rest,
    **dict.fromkeys(("MultiOutputRegressor", "MultiOutputClassifier"), _side_by_side),
}
