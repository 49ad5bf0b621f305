"""Imputers and encoders of categories, as ONNX."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repo_builder.runtime import frames
from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators import parts
from repo_builder.sources.estimators.allowed import unknown
from repo_builder.sources.estimators.columns import (
    Column,
    bounded,
    check_comparable,
    columns_of,
    float_type,
    looked_up,
    matrix,
    refuse,
    spellings,
)
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.sketch import Sketch

_UNSEEN = "\x01unseen"
_AT_ONCE = 256  # categories, since each may become a row as wide as all of them


def imputed(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    keeps_objects = step._fit_dtype.kind == "O"
    numbers = [column for column in columns if column.dtype != object or not keeps_objects]
    filled = []
    gaps = []
    for column, filler in zip(columns, step.statistics_, strict=True):
        if keeps_objects and column.dtype == object:
            is_gap, result = _filled_text(g, step.missing_values, column, filler)
            result = replace(result, is_retyped=gives_frames(step))
        else:
            dtype = np.dtype(np.float64) if keeps_objects else float_type(numbers)
            is_gap, result = _filled_number(g, step, replace(column, dtype=dtype), matrix(g, [column], dtype), filler)
        gaps.append(is_gap)
        if step.keep_empty_features or frames.gap_name(filler) != "NaN":  # a column that was all gaps is dropped
            filled.append(result)
    if step.add_indicator:
        filled += [Column(gaps[position], 0, 1, np.dtype(bool)) for position in step.indicator_.features_]
    return filled


def gives_frames(step: Step) -> bool:
    from sklearn.utils._set_output import _get_output_config

    return bool(_get_output_config("transform", step)["dense"] != "default")


def _filled_text(g: Sketch, absent: object, column: Column, filler: object) -> tuple[str, Column]:
    """To pandas, all three kinds of gap are NA. Otherwise None is not NaN."""
    is_any = frames.gap_name(absent) == "NA"
    cells = [frames.gap_named(name) for name in frames.GAPS] if is_any else [absent]
    value = matrix(g, [column], object)
    is_gap = g.cast(looked_up(g, value, {text: 1 for cell in cells for text in spellings(cell, column.form)}, 0), bool)
    result = g.Where(is_gap, np.array(frames.text_of(filler, column.form), object), value)
    return is_gap, Column(result, 0, 1, column.dtype, column.form)


def _filled_number(g: Sketch, step: Step, column: Column, value: str, filler: object) -> tuple[str, Column]:
    absent = step.missing_values
    dtype = column.dtype
    if isinstance(filler, str) or isinstance(absent, str) or absent is None:
        raise unknown(f"SimpleImputer with {absent!r} filled by {filler!r}, in a column of numbers")
    if frames.gap_name(absent):
        is_gap = g.IsNaN(value)
    else:
        refuse(g, g.IsNaN(value), f"SimpleImputer fills {absent}, and takes no NaN")
        is_gap = g.Equal(value, np.array(absent, dtype))
    rounded = np.array(np.nan)
    if filler == filler:  # it is not NaN
        rounded = np.array(filler).astype(getattr(step, "_fill_dtype", dtype))
    result = g.Where(is_gap, np.array(rounded, dtype), value)
    return is_gap, Column(result, 0, 1, dtype, rounded_by=column.rounded_by)


def position_in(g: Sketch, column: Column, categories: Sequence[object]) -> str:
    """Of each row's cell, as a tensor of rank 1. One that is not among them has the position after the last."""
    unseen = len(categories)
    if column.is_retyped and any(map(frames.gap_name, categories)):
        raise unknown("a gap as a category, after a SimpleImputer whose output is a DataFrame")
    if column.dtype == object:
        table = {text: position for position, cell in enumerate(categories) for text in spellings(cell, column.form)}
        return g.Reshape(looked_up(g, matrix(g, [column], object), table, unseen), [-1])
    numbers = {
        cell: position for position, cell in enumerate(categories) if isinstance(cell, (int, float)) and cell == cell
    }
    gap = next((position for position, cell in enumerate(categories) if frames.gap_name(cell) == "NaN"), unseen)
    if column.dtype.kind in "iub":  # float64 would take two long identifiers for one
        whole = {int(cell): position for cell, position in numbers.items() if cell % 1 == 0 and abs(cell) < 2**63}
        whole = whole or {0: unseen}  # a table may not be empty
        table_of = {"keys_int64s": list(whole), "values_int64s": list(whole.values()), "default_int64": unseen}
        return g.Reshape(g.LabelEncoder(matrix(g, [column], np.int64), domain="ai.onnx.ml", **table_of), [-1])
    if any(float(cell) != cell for cell in numbers):
        raise unknown("categories that are too large for float64, in a column that may have gaps")
    value = matrix(g, [column], np.float64)
    hits = g.Concat(g.Equal(value, np.array([list(numbers)], np.float64)), g.IsNaN(value), axis=1)
    first = g.ArgMax(g.Pad(g.cast(hits, np.float32), [0, 0, 0, 1], np.float32(1)), axis=1, keepdims=0)
    return g.Gather([*numbers.values(), gap, unseen], first)


def encoded(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    check_comparable(columns, parts.kind_of(step), in_float64_too=True)
    return [result for number, column in enumerate(columns) for result in _encoded(g, step, number, column)]


def _encoded(g: Sketch, step: Step, number: int, column: Column) -> list[Column]:
    """The encoder itself says what each category becomes, so its rules on dropped and rare ones need no copy."""
    categories = [frames.plain(cell) for cell in step.categories_[number].tolist()]
    is_one_hot = parts.kind_of(step) == "OneHotEncoder"
    if is_one_hot and not step._n_features_outs[number]:
        return []
    position = position_in(g, column, categories)
    if getattr(step, "handle_unknown", None) == "error":
        reason = f"{parts.kind_of(step)} does not know a category: its column {number} takes one of {len(categories)}"
        refuse(g, g.Equal(position, len(categories)), reason)
        position = g.Min(position, len(categories) - 1)
        cells = categories
    else:
        cells = [*categories, _unseen_beside(step.categories_[number])]
    pieces = [_transformed(step, number, cells[start : start + _AT_ONCE]) for start in range(0, len(cells), _AT_ONCE)]
    width = pieces[0].shape[1]
    dtype = pieces[0].dtype
    if not is_one_hot:
        return columns_of(g.Gather(np.concatenate(pieces), position), width, dtype)
    hot = np.concatenate([np.where(piece.any(1), piece.argmax(1), -1) for piece in pieces])
    is_hot = g.Equal(g.Gather(hot[:, None], position), np.arange(width)[None])
    return bounded(columns_of(g.cast(is_hot, dtype), width, dtype))


def _unseen_beside(categories: Array) -> object:
    if categories.dtype.kind in "OU":
        return _UNSEEN
    taken = set(categories.tolist())
    return next(number for number in range(2, len(taken) + 3) if number not in taken)


def _transformed(step: Step, number: int, cells: Sequence[object]) -> Array:
    """What the encoder makes of these cells of one of its columns."""
    rows = np.empty((len(cells), len(step.categories_)), object)
    rows[:] = [categories[0] for categories in step.categories_]
    rows[:, number] = cells
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = step.transform(rows)
    count = len(step.categories_)
    widths = [result.shape[1] // count] * count
    if parts.kind_of(step) == "OneHotEncoder":
        widths = step._n_features_outs
    start = sum(widths[:number])
    if hasattr(result, "toarray"):
        return np.asarray(result[:, start : start + widths[number]].toarray())
    return np.asarray(result)[:, start : start + widths[number]]
