"""A scikit-learn, XGBoost or LightGBM model as a function of arrays. This is pickled with it, by value."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from .frames import Form, to_array, to_series
from .structure import Array


class Estimator:
    """The user's own object, given the table that the tensors stand for.

    `holder` is what it is given: a "frame" of all the tensors, or the one tensor as an "array", "list" or "series".
    `task` is "labels" or "probabilities" for a classifier, "multilabel" for a bare booster with several targets that
    are each yes or no, and else "prediction".
    """

    def __init__(self, model: Any, forms: dict[str, Form], holder: str, task: str, method: str = "predict") -> None:
        self.model, self.forms, self.holder, self.task, self.method = model, forms, holder, task, method
        self.names = list(forms)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        return self.answer(self.table({**dict(zip(self.names, args, strict=False)), **kwargs}))

    def table(self, tensors: dict[str, Any]) -> Any:
        arrays = {name: np.array(v, object) if isinstance(v, list) else v for name, v in tensors.items()}
        if self.holder == "frame":
            import pandas as pd

            return pd.DataFrame({name: to_series(arrays[name], form) for name, form in self.forms.items()})
        ((name, form),) = self.forms.items()
        if self.holder == "series":
            return to_series(arrays[name], form)
        cells = to_array(arrays[name], form)
        return cells.tolist() if self.holder == "list" else cells

    def answer(self, table: Any) -> dict[str, Array]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # or each request would add to the server's log
            predicted = np.asarray(self._predict(table))
            if self.task == "prediction":
                return {"prediction": predicted}
            if not hasattr(self.model, "fit"):
                return self._of_a_booster(predicted)
            if self.task == "labels":
                return {"label": _plain(predicted)}
            return {"label": _plain(predicted), "probabilities": np.asarray(self.model.predict_proba(_own(table)))}

    def _predict(self, table: Any) -> Any:
        if self.method == "DMatrix":
            import xgboost

            return self.model.predict(xgboost.DMatrix(table, enable_categorical=True))
        return getattr(self.model, self.method)(_own(table))

    def _of_a_booster(self, predicted: Array) -> dict[str, Array]:
        if self.task == "labels":
            return {"label": predicted.astype(np.int64)}
        if self.task == "multilabel":
            return {"label": (predicted > 0.5).astype(np.int64), "probabilities": predicted}
        both = np.stack([1 - predicted, predicted], 1) if predicted.ndim == 1 else predicted
        return {"label": np.argmax(both, 1), "probabilities": both}


def _own(table: Any) -> Any:
    """A copy for one call, since a step with `copy=False`, or one of the user's, may write to what it is given."""
    return table.copy()


def _plain(labels: Array) -> Array:
    """NumPy's fixed-width strings, and numbers that pandas kept as objects."""
    labels = np.array(labels.tolist()) if labels.dtype == object and labels.size else labels
    return labels.astype(object) if labels.dtype.kind == "U" else labels
