"""A scikit-learn, XGBoost or LightGBM model as a function of arrays. This is pickled with it, by value."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from .frames import Form, to_array, to_series
from .structure import Array, Arrays


class Estimator:
    """The user's own object, given the table that the tensors stand for.

    `holder` is what it is given: a "frame" of all the tensors, or the one tensor as an "array", "list" or "series".
    `task` is "labels" or "probabilities" for a classifier, "multilabel" for a bare booster with several targets that
    are each yes or no, and else "prediction".
    """

    def __init__(self, model: Any, forms: dict[str, Form], holder: str, task: str, method: str = "predict") -> None:
        self.model = model
        self.forms = forms
        self.holder = holder
        self.task = task
        self.method = method
        self.names = list(forms)

    def __call__(self, /, *args: Array, **kwargs: Array) -> Arrays:
        tensors = dict(zip(self.names, args, strict=False)) | kwargs
        return self.answer(self.table(tensors))

    def table(self, tensors: Mapping[str, Array | list[object]]) -> Any:
        """What the model is given for these tensors, in its holder."""
        arrays = {
            name: np.array(tensor, object) if isinstance(tensor, list) else tensor for name, tensor in tensors.items()
        }
        if self.holder == "frame":
            import pandas as pd

            return pd.DataFrame({name: to_series(arrays[name], form) for name, form in self.forms.items()})
        ((name, form),) = self.forms.items()
        if self.holder == "series":
            return to_series(arrays[name], form)
        cells = to_array(arrays[name], form)
        if self.holder == "list":
            return cells.tolist()
        return cells

    def answer(self, table: Any) -> Arrays:
        """Each call gets a copy, since a step with `copy=False`, or one of the user's, may write to its table."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # or each request would add to the server's log
            predicted = np.asarray(self._predict(table))
            if self.task == "prediction":
                return {"prediction": predicted}
            if not hasattr(self.model, "fit"):
                return self._of_a_booster(predicted)
            if self.task == "labels":
                return {"label": _plain(predicted)}
            return {"label": _plain(predicted), "probabilities": np.asarray(self.model.predict_proba(table.copy()))}

    def _predict(self, table: Any) -> object:
        if self.method == "DMatrix":
            import xgboost

            return self.model.predict(xgboost.DMatrix(table, enable_categorical=True))
        return getattr(self.model, self.method)(table.copy())

    def _of_a_booster(self, predicted: Array) -> Arrays:
        if self.task == "labels":
            return {"label": predicted.astype(np.int64)}
        if self.task == "multilabel":
            return {"label": (predicted > 0.5).astype(np.int64), "probabilities": predicted}
        if predicted.ndim == 1:  # of two classes, it gives the second's probability alone
            predicted = np.stack([1 - predicted, predicted], 1)
        return {"label": np.argmax(predicted, 1), "probabilities": predicted}


def _plain(labels: Array) -> Array:
    """Numbers that pandas kept as objects become numbers, and NumPy's fixed-width strings become objects."""
    if labels.dtype == object and labels.size:
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "U":
        return labels.astype(object)
    return labels
