"""A scikit-learn, XGBoost or LightGBM model as a function of arrays. This is pickled with it, by value."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np


class Estimator:
    """`columns` has, for a model that was fitted on a table, how to turn each tensor back into its column:

    "missing" is what "" stands for, "categories" are those of a pandas category, and "dtype" is any other type.
    `task` is "labels" or "probabilities" for a classifier, and else "prediction".
    """

    def __init__(self, model: Any, names: list[str], columns: dict[str, dict[str, Any]] | None, task: str) -> None:
        self.model, self.names, self.columns, self.task = model, names, columns, task

    def table(self, arrays: dict[str, Any]) -> Any:
        if self.columns is None:
            return arrays[self.names[0]]
        import pandas as pd

        def restored(array: Any, facts: dict[str, Any]) -> Any:
            array = np.array(array, object) if isinstance(array, list) else array
            if array.dtype == object and "missing" in facts:
                array = np.where(array == "", facts["missing"], array)
            if "categories" in facts:
                return pd.Categorical.from_codes(pd.Index(facts["categories"]).get_indexer(array), facts["categories"])
            return pd.Series(array, dtype=array.dtype).astype(facts.get("dtype", array.dtype))

        return pd.DataFrame({name: restored(arrays[name], facts) for name, facts in self.columns.items()})

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        table = self.table({**dict(zip(self.names, args, strict=False)), **kwargs})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # or each request would add to the server's log
            answer = np.asarray(getattr(self.model, "inplace_predict", self.model.predict)(table))
            if self.task == "prediction":
                return {"prediction": answer}
            if hasattr(self.model, "fit"):
                scores = {"probabilities": self.model.predict_proba(table)} if self.task == "probabilities" else {}
                return {"label": _plain(answer), **scores}
        if self.task == "labels":  # a bare booster from here on
            return {"label": answer.astype(np.int64)}
        both = np.stack([1 - answer, answer], 1) if answer.ndim == 1 else answer
        return {"label": np.argmax(both, 1), "probabilities": both}


def _plain(labels: Any) -> Any:
    """NumPy's fixed-width strings, and numbers that pandas kept as objects."""
    labels = np.array(labels.tolist()) if labels.dtype == object and labels.size else labels
    return labels.astype(object) if labels.dtype.kind == "U" else labels
