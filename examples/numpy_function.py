"""A plain NumPy function: robust z-scores of each row of readings. It is served on Triton's Python backend."""

import numpy as np


def robust_scores(readings):
    centre = np.median(readings, axis=1, keepdims=True)
    spread = np.median(np.abs(readings - centre), axis=1, keepdims=True)
    scores = (readings - centre) / (1.4826 * spread + 1e-6)
    return {"scores": scores, "outliers": (np.abs(scores) > 3.5).sum(axis=1)}


def get_model():
    return robust_scores


def get_dataloader():
    rng = np.random.default_rng(0)
    return [rng.normal(20, 3, (4, length)).astype(np.float32) for length in (24, 48, 24, 96)]
