"""The predictors that are a formula, as ONNX: linear models, naive Bayes, perceptrons, kernel machines and k-means."""

from collections.abc import Callable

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
    convert = _CONVERTERS.get(kind, _linear if hasattr(step, "coef_") else None)
    if convert is None:
        raise unknown(f"{kind} as a predictor")
    if getattr(step, "binarize", None) is not None:
        check_comparable(columns, kind)
    dtype = float_type(columns)
    found = convert(g, step, finite_matrix(g, columns, dtype, kind), dtype)
    is_narrow = any(column.dtype == np.float32 and column.rounded_by for column in columns) or dtype == np.float32
    return Answers(found.prediction, found.probabilities, found.decision, ERRORS["float32" if is_narrow else "float64"])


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
        return Answers(g.Exp(scores) if has_log_link else scores)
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
    probabilities = answers.both(g, each) if len(weights) == 1 else answers.shares(g, each, 1 / len(weights))
    return Answers(prediction, probabilities, scores)


def _of_likelihoods(g: Sketch, logarithms: str) -> Answers:
    return Answers(answers.best(g, logarithms), g.Softmax(logarithms, axis=1))


def _gaussian(g: Sketch, step: Step, value: str, _: np.dtype) -> Answers:
    means, variances = step.theta_.astype(np.float64), step.var_.astype(np.float64)
    distances = g.Sub(g.Unsqueeze(g.cast(value, np.float64), [1]), means)
    spread = g.ReduceSum(g.Div(g.Mul(distances, distances), variances), [2], keepdims=0)
    offsets = np.log(step.class_prior_) - 0.5 * np.log(2 * np.pi * variances).sum(1)
    return _of_likelihoods(g, g.Sub(offsets.astype(np.float64), g.Mul(spread, 0.5)))


def _counts(g: Sketch, step: Step, value: str, dtype: np.dtype) -> Answers:
    kind, weights, priors = parts.kind_of(step), step.feature_log_prob_, step.class_log_prior_
    if kind == "BernoulliNB":
        if step.binarize is not None:
            value = g.Greater(value, dtype.type(step.binarize))
        absent = np.log(1 - np.exp(weights))
        weights, priors = weights - absent, priors + absent.sum(1)
    return _of_likelihoods(g, _affine(g, value, weights, 0.0 if kind == "ComplementNB" else priors))


def _perceptron(g: Sketch, step: Step, value: str, dtype: np.dtype) -> Answers:
    dtype = np.result_type(dtype, step.coefs_[0])
    value = g.cast(value, dtype)
    for number, (weights, offsets) in enumerate(zip(step.coefs_, step.intercepts_, strict=True)):
        if number:
            value = _activated(g, value, step.activation, dtype)
        value = g.Add(g.MatMul(value, weights.astype(dtype)), offsets.astype(dtype))
    value = g.cast(value, np.float64)
    if not hasattr(step, "classes_"):
        return Answers(g.Exp(value) if step.out_activation_ == "exp" else value)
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
    return g.Max(value, dtype.type(0)) if activation == "relu" else value


def _squared_distances(g: Sketch, value: str, points: Array) -> str:
    """Measured from the points' middle, so that a large offset costs no digits."""
    middle = points.astype(np.float64).mean(0)
    value, centred = g.Sub(g.cast(value, np.float64), middle), points - middle
    return g.Add(_affine(g, value, -2 * centred, np.square(centred).sum(1)), g.ReduceSumSquare(value, [1]))


def _kernel(g: Sketch, step: Step, value: str) -> str:
    vectors, gamma = _dense(step.support_vectors_), float(step._gamma)
    if step.kernel == "rbf":
        return g.Exp(g.Mul(_squared_distances(g, value, vectors), -gamma))
    if step.kernel == "linear":
        return _affine(g, value, vectors, 0.0)
    inner = _affine(g, value, gamma * vectors, step.coef0)
    return g.Tanh(inner) if step.kernel == "sigmoid" else g.Pow(inner, float(step.degree))


def _kernel_machine(g: Sketch, step: Step, value: str, _: np.dtype) -> Answers:
    kernel, weights = _kernel(g, step, value), _dense(step.dual_coef_)
    if not hasattr(step, "classes_"):
        return Answers(_affine(g, kernel, weights, step.intercept_))
    count = len(step.classes_)
    pairs = [(first, second) for first in range(count) for second in range(first + 1, count)]
    if count == 2:  # scikit-learn has turned these around, so that the second class is the positive one
        decision = _affine(g, kernel, weights, step.intercept_)
        duels = g.Neg(decision)
    else:
        owners = np.repeat(np.arange(count), step.n_support_)
        rows = [weights[b - 1] * (owners == a) + weights[a] * (owners == b) for a, b in pairs]
        duels, decision = _affine(g, kernel, np.array(rows), step.intercept_), None
    firsts, seconds = (np.eye(count)[list(side)] for side in zip(*pairs, strict=True))
    votes = _affine(g, g.Greater(duels, 0.0), (firsts - seconds).T, seconds.sum(0))
    if decision is None:
        margins = _affine(g, duels, (firsts - seconds).T, 0.0)
        decision = g.Add(votes, g.Div(margins, g.Mul(g.Add(g.Abs(margins), 1.0), 3.0)))
    if not hasattr(step, "predict_proba"):
        return Answers(answers.best(g, votes), decision=decision)
    wins = answers.sigmoid(g, g.Neg(g.Add(g.Mul(duels, step._probA), step._probB)))
    return Answers(answers.best(g, votes), _coupled(g, g.Clip(wins, 1e-7, 1 - 1e-7), firsts, seconds), decision)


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
            own = body.Sub(mean, answers.column(body, each, number))
            change = body.Div(own, answers.column(body, diagonal, number))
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
