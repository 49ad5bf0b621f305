"""A pandas DataFrame as Triton carries it: a tensor for each column, from which the very same column is made again.

A column of numbers is a tensor of numbers, with NaN for a gap. Any other is a tensor of strings. There, a string is
itself, "" is the column's usual gap, and a cell of the column's usual type is as `str` writes it. Any further cell is
`MARK` and then its JSON, so that None, NaN, "", 7 and "7" stay five different things.
"""

import contextlib
import dataclasses
import datetime
import decimal
import json
import math
import numbers
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .structure import Array, StructureError

if TYPE_CHECKING:
    import pandas as pd

MARK = "\x1f"  # ASCII's unit separator
GAPS = ("NaN", "null", "NA")  # the names of float("nan"), None and pandas.NA
#: In a tensor of signed integers, the type's lowest value may stand for a gap.
LOWEST = "lowest"
_TRUTH = {"True": True, "False": False, "true": True, "false": False}
PARSERS: dict[str, Callable[[str], object]] = {
    "bool": _TRUTH.__getitem__,
    "int": int,
    "float": float,
    "date": datetime.date.fromisoformat,
    "Decimal": decimal.Decimal,
}
_STATED = ("dtype", "gap", "cells", "only_nan", "unused")
_TIMES = ("datetime64", "timedelta64", "period")


@dataclasses.dataclass(frozen=True)
class Form:
    """How one column travels."""

    tensor: str  # NumPy's name for the tensor's type
    dtype: str | None = None  # pandas' name for the type that the model gets, if that is another
    gap: str | None = None  # one of GAPS, for what "" stands for; or LOWEST
    #: The usual type of cells that are not strings: one of PARSERS, or "any" if all that `str` writes is taken.
    cells: str | None = None
    only_nan: bool = False  # for numbers, whether None would be something else than a gap to the model
    unused: bool = False  # the model wants the column to be there, and drops it
    categories: Any = None  # a pandas.CategoricalDtype, for the dtype "category"
    closed: bool = False  # whether a value outside the categories is a gap, or else becomes one more category

    def stated(self) -> dict[str, Any]:
        """What a client must know. That leaves out the categories, which may come from the user's samples."""
        return {name: getattr(self, name) for name in _STATED if getattr(self, name)}

    @classmethod
    def from_stated(cls, tensor: str, stated: dict[str, Any]) -> "Form":
        return cls(tensor, **{name: stated[name] for name in _STATED if name in stated})

    @property
    def is_time(self) -> bool:
        return (self.dtype or "").startswith(_TIMES)

    @property
    def has_one_gap(self) -> bool:
        """Whether pandas makes no difference between None, NaN and NA in such a column."""
        return self.dtype == "category" or self.is_time


def is_frame(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def is_series(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].Series)


def columns_in(frame: "pd.DataFrame") -> dict[str, "pd.Series"]:
    """By name, and also by the name that LightGBM gives a column, which has underscores for its spaces."""
    respelt = {str(name).replace(" ", "_"): series for name, series in frame.items()}
    return respelt | {str(name): series for name, series in frame.items()}


def gap_name(cell: object) -> str | None:
    """Which of GAPS the cell is, if any."""
    pandas = sys.modules.get("pandas")
    if cell is None:
        return "null"
    if pandas and cell is pandas.NA:
        return "NA"
    if (isinstance(cell, (float, np.floating)) and math.isnan(cell)) or (pandas and cell is pandas.NaT):
        return "NaN"
    return None


def gap_named(name: str) -> object:
    if name == "NA":
        import pandas as pd

        return pd.NA
    if name == "null":
        return None
    return np.nan


def plain(cell: object) -> object:
    """A NumPy scalar as Python's own."""
    return cell.item() if isinstance(cell, (np.number, np.bool_, np.str_)) else cell


def text_of(cell: object, form: Form) -> str:
    """The string that stands for a cell in a column of this form."""
    cell = plain(cell)
    if gap := gap_name(cell):
        if gap == form.gap or form.has_one_gap:
            return ""
        return MARK + gap
    if isinstance(cell, str):
        if _stands_for_itself(cell, form):
            return cell
        return MARK + json.dumps(cell)
    if type(cell).__name__ == form.cells or form.is_time:
        return str(cell)
    if isinstance(cell, (bool, int, float)):
        return MARK + json.dumps(cell)
    if form.cells == "any":
        return str(cell)
    raise StructureError(f"holds a {type(cell).__name__}, which cannot travel in its tensor of strings")


def cell_of(text: str, form: Form) -> object:
    """The reverse of `text_of`. What that would not have written is an ordinary string."""
    if not text:
        return gap_named(form.gap) if form.gap else text
    if text[0] == MARK:
        return _marked(text, form)
    if form.cells in PARSERS:
        with contextlib.suppress(KeyError, ValueError, ArithmeticError):
            cell = PARSERS[form.cells](text)
            if str(cell) == text or isinstance(cell, bool):
                return cell
    return text


def _marked(text: str, form: Form) -> object:
    """The cell for a text that starts with MARK. That is the text itself, unless `text_of` would have written it."""
    body = text[1:]
    if body in GAPS:
        return np.nan if form.has_one_gap else gap_named(body)
    with contextlib.suppress(ValueError, RecursionError):
        cell = json.loads(body)
        needs_mark = isinstance(cell, (int, float)) or (isinstance(cell, str) and not _stands_for_itself(cell, form))
        if needs_mark and json.dumps(cell) == body:
            return cell
    return text


def _stands_for_itself(text: str, form: Form) -> bool:
    cell = cell_of(text, form)
    return isinstance(cell, str) and cell == text


def to_tensor(values: "pd.Series", form: Form, name: str) -> Array:
    """A Series or an array as its tensor. What would come out as something else is refused."""
    try:
        if form.tensor != "object":
            return _as_numbers(values, form)
        if form.is_time:
            _check_times(values, form)
        cells = np.asarray(values.astype(object))
        if is_series(values) and values.dtype.kind in "biuf":  # to the libraries, NA among numbers is an ordinary gap
            cells = np.where(values.isna(), np.array(gap_named(form.gap or "NaN"), object), cells)
        return np.array([text_of(cell, form) for cell in cells.flat], object).reshape(cells.shape)
    except StructureError as error:
        if form.unused:
            return np.full(values.shape, "" if form.tensor == "object" else 0, form.tensor)
        raise StructureError(f"{name} {error}") from None


def _check_times(values: "pd.Series", form: Form) -> None:
    """The hour of a moment depends on its time zone."""
    import pandas as pd

    zones = [str(getattr(dtype, "tz", None)) for dtype in (values.dtype, pd.api.types.pandas_dtype(form.dtype))]
    if values.dtype.kind == "M" and zones[0] != zones[1]:
        raise StructureError(f"is {values.dtype}, but the model takes {form.dtype}")


def _as_numbers(values: "pd.Series", form: Form) -> Array:
    wanted = np.dtype(form.tensor)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        given = np.asarray(values)
        if given.dtype == wanted:
            return given
        gaps = given != given
    else:
        given = np.asarray(values.astype(object))
        gaps = np.array([bool(gap_name(cell)) for cell in given.flat], bool).reshape(given.shape)
        if not all(isinstance(cell, (numbers.Real, decimal.Decimal, np.bool_)) for cell in given[~gaps]):
            raise StructureError(f"is not numbers, but the model takes {wanted}")
        if form.only_nan and any(cell is None for cell in given[gaps]):
            raise StructureError(f"holds None, which {wanted} cannot carry, and which the model does not take for NaN")
    tensor = np.zeros(given.shape, wanted)
    with np.errstate(invalid="ignore"), contextlib.suppress(OverflowError):
        tensor[~gaps] = given[~gaps]
    if not _holds(tensor[~gaps], given[~gaps]):
        raise StructureError(f"has values that do not fit {wanted}, which the model takes")
    if gaps.any():
        tensor[gaps] = _gap_in(wanted, form)
    return tensor


def _holds(tensor: Array, given: Array) -> bool:
    """Floats are rounded to the tensor's type, as any client would have to round them. Nothing else may change."""
    if tensor.dtype.kind == "f" and given.dtype.kind == "f":
        return True
    pairs = zip(tensor.tolist(), map(plain, given.tolist()), strict=True)
    return all(got == cell or (tensor.dtype.kind == "f" and not isinstance(cell, int)) for got, cell in pairs)


def _gap_in(dtype: np.dtype[Any], form: Form) -> float:
    if dtype.kind == "f":
        return math.nan
    if form.gap == LOWEST:
        return int(np.iinfo(dtype).min)
    raise StructureError(f"has a gap, but the model takes {dtype}, since no sample of its build had one there")


def to_array(tensor: Array, form: Form) -> Array:
    """The cells that a tensor stands for."""
    if form.gap == LOWEST and tensor.dtype.kind == "i":
        gaps = tensor == np.iinfo(tensor.dtype).min
        if gaps.any():
            return np.where(gaps, np.nan, tensor.astype(object) if form.dtype else tensor)
    if tensor.dtype != object:
        return tensor
    return np.array([cell_of(text, form) for text in tensor.flat], object).reshape(tensor.shape)


def to_series(tensor: Array, form: Form) -> "pd.Series":
    """The column that the model gets. It has the form's dtype, unless that would change a cell."""
    import pandas as pd

    cells = to_array(tensor, form)
    if form.dtype == "category":
        return pd.Series(_as_categories(cells, form))
    series = pd.Series(cells, dtype=cells.dtype)
    if form.dtype is None:
        return series
    if form.is_time:
        return series.astype(form.dtype)
    if tensor.dtype == object:
        dtypes_gap = "NA" if form.dtype == "string" else "NaN"
        if all(isinstance(cell, str) or gap_name(cell) == dtypes_gap for cell in cells):
            return series.astype(form.dtype)
        return series
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        typed = series.astype(form.dtype)
        if typed.astype(series.dtype).equals(series):
            return typed
    return series


def _as_categories(cells: Array, form: Form) -> "pd.Categorical":
    import pandas as pd

    categories = form.categories.categories.tolist()
    codes: dict[object, int] = {value: code for code, value in enumerate(categories)}
    if form.cells == "any":
        codes = {str(value): code for value, code in codes.items()} | codes
    unseen: list[object] = []
    cell_codes = []
    for cell in cells.tolist():
        if cell not in codes and not (form.closed or gap_name(cell)):
            codes[cell] = len(categories) + len(unseen)
            unseen.append(cell)
        cell_codes.append(codes.get(cell, -1))
    dtype = form.categories
    if unseen:
        dtype = pd.CategoricalDtype([*categories, *unseen], form.categories.ordered)
    return pd.Categorical.from_codes(cell_codes, dtype=dtype)


def as_text(series: "pd.Series") -> Array:
    """For a model that states no form: each cell as `str` writes it, with "" for a gap."""
    return np.array(["" if gap_name(cell) else str(cell) for cell in series.astype(object)], object)
