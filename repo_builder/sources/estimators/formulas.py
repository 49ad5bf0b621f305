"""The predictors that are a formula, as ONNX: linear models, naive Bayes, perceptrons, kernel machines and k-means."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators import answers, parts
from repo_builder.sources.estimators.allowed import unknown
from repo_builder.sources.estimators.answers import ERRORS, Answers
from repo_builder.sources.estimators.columns import Column, check_comparable, finite_matrix, float_type, looped
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.sketch import Sketch

_SOFTMAX = ("LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis")


def answers_of(g: Sketch, step: Step, columns: list[Column]) -> Answers:
    kind = parts.kind_of(step)
    if kind not in _CONVERTERS and not hasattr(step, "coef_"):
        raise unknown(f"{kind} as a predictor")
    if getattr(step, "binarize", None) is not None:
        check_comparable(columns, kind)
    dtype = float_type(columns)
    convert = _CONVERTERS.get(kind, _linear)
    result = convert(g, step, finite_matrix(g, columns, dtype, kind), dtype)
    is_narrow = any(column.dtype == np.float32 and column.rounded_by for column in columns) or dtype == np.float32
    return replace(result, error=ERRORS["float32" if is_narrow else "float64"])


def _affine(g: Sketch, value: str, weights: Array, offsets: Array | float) -> str:
    """`weights` has a row for each result."""
    product = g.MatMul(g.cast(value, np.float64), np.ascontiguousarray(np.atleast_2d(weights).T, np.float64))
    return g.Add(product, np.asarray(offsets, np.float64))


def _dense(weights: Array) -> Array:
    return np.asarray(weights.toarray() if hasattr(weights, "toarray") else weights)


def _linear(g: Sketch, step: Step, value: str, _: np.dtype) -> Answers:
    weights = np.atleast_2d(_dense(step.coef_))
    scores = _affine(g, value, weights, step.intercept_)
    if not hasattr(step, "classes_"):
        has_log_link = hasattr(step, "_base_loss") and type(step._base_loss.link).__name__ == "LogLink"
        if has_log_link:
            scores = g.Exp(scores)
        return Answers(scores)
    if getattr(getattr(step, "_label_binarizer", None), "y_type_", "").startswith("multilabel"):
        raise unknown(f"{parts.kind_of(step)} with several labels for a row")
    prediction = answers.by_decision(g, scores, len(weights))
    if not hasattr(step, "predict_proba"):
        return Answers(prediction, decision=scores)
    if parts.kind_of(step) in _SOFTMAX and len(weights) > 1:
        return Answers(prediction, g.Softmax(scores, axis=1), scores)
    if getattr(step, "loss", None) == "modified_huber":
        each = g.Div(g.Add(g.Clip(scores, -1.0, 1.0), 1.0), 2.0)
    else:
        each = answers.sigmoid(g, scores)
    if len(weights) == 1:
        return Answers(prediction, answers.both(g, each), scores)
    return Answers(prediction, answers.shares(g, each, 1 / len(weights)), scores)


def _of_likelihoods(g: Sketch, logarithms: str) -> Answers:
    return Answers(answers.best(g, logarithms), g.Softmax(logarithms, axis=1))


def _gaussian(g: Sketch, step: Step, value: str, _: np.dtype) -> Answers:
    means = step.theta_.astype(np.float64)
    variances = step.var_.astype(np.float64)
    distances = g.Sub(g.Unsqueeze(g.cast(value, np.float64), [1]), means)
    spread = g.ReduceSum(g.Div(g.Mul(distances, distances), variances), [2], keepdims=0)
    offsets = np.log(step.class_prior_) - 0.5 * np.log(2 * np.pi * variances).sum(1)
    return _of_likelihoods(g, g.Sub(offsets.astype(np.float64), g.Mul(spread, 0.5)))


def _counts(g: Sketch, step: Step, value: str, dtype: np.dtype) -> Answers:
    kind = parts.kind_of(step)
    weights = step.feature_log_prob_
    priors = step.class_log_prior_
    if kind == "BernoulliNB":
        if step.binarize is not None:
            value = g.Greater(value, dtype.type(step.binarize))
        absent = np.log(1 - np.exp(weights))
        weights = weights - absent
        priors = priors + absent.sum(1)
    if kind == "ComplementNB":
        priors = 0.0
    return _of_likelihoods(g, _affine(g, value, weights, priors))


def _perceptron(g: Sketch, step: Step, value: str, dtype: np.dtype) -> Answers:
    dtype = np.result_type(dtype, step.coefs_[0])
    value = g.cast(value, dtype)
    for number, (weights, offsets) in enumerate(zip(step.coefs_, step.intercepts_, strict=True)):
        if number:
            value = _activated(g, value, step.activation, dtype)
        value = g.Add(g.MatMul(value, weights.astype(dtype)), offsets.astype(dtype))
    value = g.cast(value, np.float64)
    if not hasattr(step, "classes_"):
        if step.out_activation_ == "exp":
            value = g.Exp(value)
        return Answers(value)
    if step.out_activation_ == "softmax":
        return _of_likelihoods(g, value)
    if step.n_outputs_ > 1:
        raise unknown("MLPClassifier with several labels for a row")
    return Answers(answers.by_decision(g, value, 1), answers.both(g, answers.sigmoid(g, value)))


def _activated(g: Sketch, value: str, activation: str, dtype: np.dtype) -> str:
    if activation == "logistic":
        return g.cast(answers.sigmoid(g, g.cast(value, np.float64)), dtype)
    if activation == "tanh":
        return g.Tanh(value)
    if activation == "relu":
        return g.Max(value, dtype.type(0))
    return value


def _squared_distances(g: Sketch, value: str, points: Array) -> str:
    """Measured from the points' middle, so that a large offset costs no digits."""
    middle = points.astype(np.float64).mean(0)
    value = g.Sub(g.cast(value, np.float64), middle)
    centred = points - middle
    return g.Add(_affine(g, value, -2 * centred, np.square(centred).sum(1)), g.ReduceSumSquare(value, [1]))


def _kernel(g: Sketch, step: Step, value: str) -> str:
    vectors = _dense(step.support_vectors_)
    gamma = float(step._gamma)
    if step.kernel == "rbf":
        return g.Exp(g.Mul(_squared_distances(g, value, vectors), -gamma))
    if step.kernel == "linear":
        return _affine(g, value, vectors, 0.0)
    inner = _affine(g, value, gamma * vectors, step.coef0)
    if step.kernel == "sigmoid":
        return g.Tanh(inner)
    return g.Pow(inner, float(step.degree))


def _kernel_machine(g: Sketch, step: Step, value: str, _: np.dtype) -> Answers:
    kernel = _kernel(g, step, value)
    weights = _dense(step.dual_coef_)
    if not hasattr(step, "classes_"):
        return Answers(_affine(g, kernel, weights, step.intercept_))
    count = len(step.classes_)
    pairs = [(first, second) for first in range(count) for second in range(first + 1, count)]
    if count == 2:  # scikit-learn has turned these around, so that the second class is the positive one
        decision = _affine(g, kernel, weights, step.intercept_)
        duels = g.Neg(decision)
    else:
        owners = np.repeat(np.arange(count), step.n_support_)
        rows = [_duel_weights(weights, owners, first, second) for first, second in pairs]
        duels = _affine(g, kernel, np.array(rows), step.intercept_)
        decision = None
    firsts, seconds = (np.eye(count)[list(side)] for side in zip(*pairs, strict=True))
    votes = _affine(g, g.Greater(duels, 0.0), (firsts - seconds).T, seconds.sum(0))
    if decision is None:
        margins = _affine(g, duels, (firsts - seconds).T, 0.0)
        decision = g.Add(votes, g.Div(margins, g.Mul(g.Add(g.Abs(margins), 1.0), 3.0)))
    if not hasattr(step, "predict_proba"):
        return Answers(answers.best(g, votes), decision=decision)
    wins = answers.sigmoid(g, g.Neg(g.Add(g.Mul(duels, step._probA), step._probB)))
    return Answers(answers.best(g, votes), _coupled(g, g.Clip(wins, 1e-7, 1 - 1e-7), firsts, seconds), decision)


def _duel_weights(weights: Array, owners: Array, first: int, second: int) -> Array:
    """Of each support vector, between two classes. libsvm has a row for each class but the vector's own."""
    return np.where(owners == first, weights[second - 1], np.where(owners == second, weights[first], 0.0))


def _coupled(g: Sketch, wins: str, firsts: Array, seconds: Array) -> str:
    """libsvm's probabilities from those of each pair. It stops long before they settle, so each step is repeated."""
    count = firsts.shape[1]
    losses = g.Sub(1.0, wins)
    diagonal = g.Add(g.MatMul(g.Mul(losses, losses), firsts), g.MatMul(g.Mul(wins, wins), seconds))
    between = np.einsum("pa,pb->pab", firsts, seconds)
    between = (between + between.transpose(0, 2, 1)).reshape(len(firsts), -1)
    off_diagonal = g.Reshape(g.MatMul(g.Neg(g.Mul(wins, losses)), between), [-1, count, count])
    form = g.Add(off_diagonal, g.Mul(g.Unsqueeze(diagonal, [2]), np.eye(count)))

    def slopes(body: Sketch, shares: str) -> tuple[str, str]:
        each = body.ReduceSum(body.Mul(form, body.Unsqueeze(shares, [1])), [2], keepdims=0)
        return each, body.ReduceSum(body.Mul(each, shares), [1])

    def sweep(body: Sketch, start: str) -> tuple[str, str]:
        each, mean = slopes(body, start)
        is_open = body.GreaterOrEqual(body.ReduceMax(body.Abs(body.Sub(each, mean)), [1]), 0.005 / count)
        shares = start
        for number in range(count):
            each, mean = slopes(body, shares)
            shortfall = body.Sub(mean, answers.column(body, each, number))
            change = body.Div(shortfall, answers.column(body, diagonal, number))
            shares = body.Div(body.Add(shares, body.Mul(change, np.eye(count)[number])), body.Add(change, 1.0))
        goes_on = body.cast(body.ReduceMax(body.cast(is_open, np.int64), keepdims=0), bool)
        return goes_on, body.Where(is_open, shares, start)

    even = g.Add(g.Mul(diagonal, 0.0), 1 / count)
    return looped(g, even, np.float64, sweep, max(100, count))


def _nearest_centre(g: Sketch, step: Step, value: str, _: np.dtype) -> Answers:
    return Answers(answers.best(g, g.Neg(_squared_distances(g, value, step.cluster_centers_))))


_CONVERTERS: dict[str, Callable[[Sketch, Step, str, np.dtype], Answers]] = {
    **dict.fromkeys(("MultinomialNB", "ComplementNB", "BernoulliNB"), _counts),
    **dict.fromkeys(("MLPClassifier", "MLPRegressor"), _perceptron),
    **dict.fromkeys(("SVC", "NuSVC", "SVR", "NuSVR"), _kernel_machine),
    **dict.fromkeys(("KMeans", "MiniBatchKMeans"), _nearest_centre),
    "GaussianNB": _gaussian,
}
