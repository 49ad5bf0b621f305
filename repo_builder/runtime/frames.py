"""A pandas DataFrame as Triton carries it: a tensor for each column, with "" for a string that is missing."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def column(series: Any) -> Any:
    if series.dtype.name == "category":
        is_text = series.cat.categories.dtype.kind not in "biuf"
        series = series.astype(object if is_text else float if series.hasnans else series.cat.categories.dtype)
    if series.dtype.kind in "biuf":
        plain = getattr(series.dtype, "numpy_dtype", series.dtype)
        return (
            series.to_numpy(plain if plain.kind == "f" else float, na_value=np.nan)
            if series.hasnans
            else series.to_numpy(plain)
        )
    texts = ["" if missing else str(value) for value, missing in zip(series, series.isna(), strict=True)]
    return np.array(texts, dtype=object)
