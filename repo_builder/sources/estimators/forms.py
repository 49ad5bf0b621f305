"""Choose how each column travels: from the samples' own types, and from what the model knows of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from repo_builder.interfaces import Input
from repo_builder.runtime import frames
from repo_builder.runtime.frames import Form
from repo_builder.sources.estimators import vocabulary
from repo_builder.sources.estimators.learned import Learned

if TYPE_CHECKING:
    from pandas import CategoricalDtype, Series


def of_model(learned: Learned) -> Form | None:
    """With no samples to go by. None if the model does not tell."""
    if learned.vectorisers:
        return Form("object")
    if learned.categories is not None:
        import pandas as pd

        return _of_categories(pd.CategoricalDtype(learned.categories), closed=learned.is_closed, has_gaps=False)
    kinds = {type(cell) for cell in learned.cells}
    if kinds - {bool, int, float} or learned.has_gaps_among_objects:
        return _of_objects(learned.cells, learned)
    if learned.values and kinds in ({bool}, {int}) and not learned.encodes_gaps and not learned.is_nested:
        return _of_numbers([np.dtype(bool if kinds == {bool} else np.int64)], False, learned)
    if learned.is_number or learned.values:
        return Form("float64", "object" if learned.as_objects else None)
    return None


def as_input(name: str, learned: Learned) -> Input:
    """Enough to read the column from a file, or to make it up."""
    form = of_model(learned)
    if not form:
        return Input(name, None, (-1,))
    dtype = {"object": "str", "float64": "number"}.get(form.tensor, form.tensor)
    if learned.vectorisers:
        return Input(name, dtype, (-1,), examples=vocabulary.sentences(learned.vectorisers[0]))
    return Input(name, dtype, (-1,), examples=learned.cells or learned.typical)


def of_samples(pieces: Sequence[Series], learned: Learned) -> Form:
    """`pieces` are the column as each sample has it."""
    return replace(_of_pieces(pieces, learned), unused=not learned.is_used)


def _of_pieces(pieces: Sequence[Series], learned: Learned) -> Form:
    import pandas as pd

    filled = [piece for piece in pieces if piece.notna().any()] or pieces  # pandas guesses a type for gaps alone
    dtype = filled[0].dtype
    has_gaps = any(piece.hasnans for piece in pieces)
    if learned.categories is not None:
        return _of_booster(filled[0], learned, has_gaps)
    if dtype.name == "category":
        return _of_typed(filled, learned, has_gaps)
    if Form("object", str(dtype)).is_time:
        return Form("object", str(dtype), "NaN")
    if all(piece.dtype.kind in "biuf" for piece in filled) and not _are_objects(dtype, has_gaps, learned):
        form = _of_numbers([piece.dtype for piece in filled], has_gaps, learned)
        return replace(form, only_nan=bool(learned.gap or learned.values))
    form = _of_objects([cell for piece in pieces for cell in piece.tolist()], learned)
    if not isinstance(dtype, pd.StringDtype):
        return form
    if form.gap == "NaN" and not learned.encodes_gaps:  # the model asks for no other gap than the dtype's
        form = replace(form, gap=frames.gap_name(dtype.na_value))
    return replace(form, dtype=dtype.name)


def _are_objects(dtype: np.dtype[Any], has_gaps: bool, learned: Learned) -> bool:
    """To pandas, a few rows of objects may look like booleans or, if all are gaps, like floats."""
    was_fitted_on_objects = learned.has_gaps_among_objects or any(isinstance(cell, str) for cell in learned.cells)
    return isinstance(dtype, np.dtype) and (was_fitted_on_objects or (dtype.kind == "b" and has_gaps))


def _of_numbers(dtypes: Sequence[Any], has_gaps: bool, learned: Learned) -> Form:
    first = dtypes[0]
    if not isinstance(first, np.dtype):  # a nullable type may hold a gap that no sample shows
        return Form(np.dtype(first.numpy_dtype).name if first.kind == "f" else "float64", str(first))
    common = np.result_type(*dtypes)
    if common.kind != "f" and has_gaps:
        return Form("float64")
    gap = frames.LOWEST if common in (np.int32, np.int64) and _may_become_floats(learned) else None
    return Form(common.name, "object" if learned.as_objects else None, gap)


def _may_become_floats(learned: Learned) -> bool:
    """pandas makes floats of integers with a gap among them. That must not change the other rows of a batch."""
    are_short = all(abs(cell) < 2**53 for cell in learned.cells if isinstance(cell, int))
    return are_short and not learned.is_opaque


def _of_objects(cells: Sequence[object], learned: Learned) -> Form:
    kinds = {type(frames.plain(cell)).__name__ for cell in cells if not frames.gap_name(cell)}
    usual = kinds.pop() if len(kinds) == 1 and kinds <= frames.PARSERS.keys() else None
    if not learned.is_used:
        usual = "any"
    if learned.vectorisers or "" in learned.cells:
        return Form("object", cells=usual)
    gaps = [*learned.gaps, *filter(None, map(frames.gap_name, cells))]
    if not gaps and learned.is_opaque and not usual:  # the user's code may well read free text
        return Form("object")
    return Form("object", gap=next(iter(gaps), "NaN"), cells=usual)


def _of_typed(pieces: Sequence[Series], learned: Learned, has_gaps: bool) -> Form:
    """A pandas category. Those of the samples go to the server only for code that may read their order."""
    import pandas as pd

    merged = pd.api.types.union_categoricals(pieces, ignore_order=True).categories
    is_ordered = pieces[0].cat.ordered
    form = _of_categories(pd.CategoricalDtype(merged, is_ordered), closed=False, has_gaps=has_gaps)
    kept = merged if learned.is_opaque or learned.is_boosted else merged[:0]
    # Nothing else would say what the text of an interval or a date stands for.
    if others := [cell for cell in dict.fromkeys(learned.cells) if not _is_plain(cell) and cell not in kept]:
        kept = kept.append(pd.Index(others))
    return replace(form, categories=pd.CategoricalDtype(kept, is_ordered))


def _of_booster(series: Series, learned: Learned, has_gaps: bool) -> Form:
    """XGBoost wants the very type of categories that it was fitted on, which it has not kept."""
    import pandas as pd

    is_typed = series.dtype.name == "category"
    categories = pd.Index(learned.categories)
    if is_typed and series.cat.categories.dtype.kind == categories.dtype.kind:
        categories = categories.astype(series.cat.categories.dtype)
    dtype = pd.CategoricalDtype(categories, is_typed and series.cat.ordered)
    return _of_categories(dtype, closed=learned.is_closed, has_gaps=has_gaps)


def _is_plain(cell: object) -> bool:
    return isinstance(cell, (str, int, float))


def _of_categories(dtype: CategoricalDtype, *, closed: bool, has_gaps: bool) -> Form:
    categories = dtype.categories
    form = Form("object", "category", "NaN", categories=dtype, closed=closed)
    if categories.dtype.kind not in "biuf":
        if all(map(_is_plain, categories.tolist())):
            return form
        return replace(form, cells="any")
    number_type = np.dtype(getattr(categories.dtype, "numpy_dtype", categories.dtype))
    if number_type.kind != "f" and has_gaps:
        return replace(form, tensor="float64", gap=None)
    if number_type.kind == "i":
        return replace(form, tensor=number_type.name, gap=frames.LOWEST)
    return replace(form, tensor=number_type.name, gap=None)


def of_file(series: Series, learned: Learned, *, is_typed: bool) -> tuple[Series, Form]:
    """A file's column, and its form. Its types count for less than a DataFrame's, and a CSV file's for least."""
    by_model = of_model(learned)
    if learned.vectorisers:
        series = series.astype(object).fillna("")
    elif series.dtype == object and _wants_numbers(learned):  # such as True, False and gaps
        series = series.astype(float)
    elif by_model and (by_model.tensor == "object" or learned.gap == "null") and series.dtype.name != "category":
        series = _as_objects(series, learned)
    form = of_samples([series], learned)
    if by_model and by_model.tensor == "int64" and form.tensor != "object" and _are_whole(series):
        return series, replace(form, tensor="int64", gap=by_model.gap)
    # A spreadsheet saves 2.0 as 2, and the next row may have a gap.
    if not is_typed and form.tensor == "int64" and max(map(abs, series.tolist())) < 2**53:
        if not form.dtype and (learned.is_opaque or by_model is None):  # the model may need integers
            form = replace(form, dtype="int64")
        return series, replace(form, tensor="float64", gap=None)
    return series, form


def _wants_numbers(learned: Learned) -> bool:
    return not learned.is_opaque and (learned.is_number or (learned.is_boosted and learned.categories is None))


def _as_objects(series: Series, learned: Learned) -> Series:
    """A file has one kind of gap, and pandas reads whole numbers among gaps as floats."""
    gap = next(iter(learned.gaps), "NaN")
    is_as_fitted = gap == "NaN" and series.dtype.name in ("str", "string")
    if not series.hasnans or is_as_fitted:
        return series
    as_fitted = {cell: cell for cell in learned.cells}
    cells = [frames.gap_named(gap) if frames.gap_name(cell) else as_fitted.get(cell, cell) for cell in series.tolist()]
    return type(series)(cells, series.index, object)


def _are_whole(series: Series) -> bool:
    return all(isinstance(cell, (int, float)) and cell % 1 == 0 for cell in series.tolist())
