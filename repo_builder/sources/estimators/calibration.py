"""The calibrators of one fold of CalibratedClassifierCV, as ONNX."""

from collections.abc import Sequence

import numpy as np

from repo_builder.sources.estimators import answers
from repo_builder.sources.estimators.allowed import unknown
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.sketch import Sketch

_MOST_ERROR = 1e-5  # in a probability, on the steepest ramp


def probabilities(g: Sketch, calibrators: Sequence[Step], scores: str, error: float) -> str:
    """`scores` has a column for each calibrator, and is off by up to `error` of its size."""
    if any(map(is_isotonic, calibrators)) and error * steepness(calibrators) > _MOST_ERROR:
        raise unknown("isotonic calibration with a ramp so steep that the rounding of its scores would show")
    each = [
        _calibrated(g, calibrator, answers.column(g, scores, number)) for number, calibrator in enumerate(calibrators)
    ]
    if len(each) == 1:
        return answers.both(g, each[0])
    return answers.shares(g, g.join(each, 1), 1 / len(each))


def is_isotonic(calibrator: Step) -> bool:
    return hasattr(calibrator, "X_thresholds_")


def steepness(calibrators: Sequence[Step]) -> float:
    """How much a probability moves, at most, for a change of its score by that score's size or by 1."""
    slopes = [1.0]
    for calibrator in calibrators:
        if is_isotonic(calibrator):
            knots = calibrator.X_thresholds_.astype(np.float64)
            slopes += (np.diff(calibrator.y_thresholds_) / np.diff(knots) * np.maximum(1, np.abs(knots[1:]))).tolist()
        else:
            slopes.append(abs(float(calibrator.a_)))
    return max(slopes)


def _calibrated(g: Sketch, calibrator: Step, score: str) -> str:
    if not is_isotonic(calibrator):
        return answers.sigmoid(g, g.Neg(g.Add(g.Mul(score, float(calibrator.a_)), float(calibrator.b_))))
    knots = calibrator.X_thresholds_.astype(np.float64)
    heights = calibrator.y_thresholds_.astype(np.float64)
    slopes = np.append(np.diff(heights) / np.diff(knots), 0.0)
    score = g.Clip(score, knots[0], knots[-1])
    # The last knot that the score has reached. From there it goes on in a straight line.
    reached = g.Sub(g.ReduceSum(g.cast(g.GreaterOrEqual(score, knots), np.int64), [1]), 1)
    return g.Add(g.Gather(heights, reached), g.Mul(g.Gather(slopes, reached), g.Sub(score, g.Gather(knots, reached))))
