"""What the graph of a predictor gives, and the arithmetic that several of them end in."""

from dataclasses import dataclass

import numpy as np

from repo_builder.sources.sketch import Sketch

#: How far a score may be from the library's own, as a share of its size, by the type in which either computes it.
ERRORS = {"float32": 1e-6, "float64": 1e-13}


@dataclass(frozen=True)
class Answers:
    """Each is a tensor of float64 with rank 2, or None where the estimator has no such method."""

    #: What `predict` gives. For a classifier, it is the position in `classes_`.
    prediction: str
    probabilities: str | None = None
    decision: str | None = None  # with one column for two classes
    error: float = ERRORS["float64"]


def best(g: Sketch, scores: str) -> str:
    """The first, in a tie."""
    return g.cast(g.ArgMax(scores, axis=1), np.float64)


def by_decision(g: Sketch, decision: str, width: int) -> str:
    if width == 1:
        return g.cast(g.Greater(decision, 0.0), np.float64)
    return best(g, decision)


def sigmoid(g: Sketch, value: str) -> str:
    """ONNX Runtime's own is right only absolutely, and far out a share of a tiny sum may count."""
    return g.Div(1.0, g.Add(1.0, g.Exp(g.Neg(value))))


def both(g: Sketch, positive: str) -> str:
    return g.Concat(g.Sub(1.0, positive), positive, axis=1)


def column(g: Sketch, value: str, index: int) -> str:
    return g.Gather(value, [index], axis=1)


def shares(g: Sketch, value: str, of_nothing: float) -> str:
    """Each row over its sum. A row of zeros gets `of_nothing` in each place."""
    total = g.ReduceSum(value, [1])
    return g.Where(g.Equal(total, 0.0), of_nothing, g.Div(value, total))


def one_hot(g: Sketch, prediction: str, count: int) -> str:
    return g.cast(g.Equal(prediction, np.arange(count, dtype=np.float64)[None]), np.float64)


def mean(g: Sketch, values: list[str], weights: list[float] | None = None) -> str:
    if weights is None:
        return g.Div(g.fold("Add", values), float(len(values)))
    weighted = [g.Mul(value, float(weight)) for value, weight in zip(values, weights, strict=True)]
    return g.Div(g.fold("Add", weighted), float(np.sum(weights)))
