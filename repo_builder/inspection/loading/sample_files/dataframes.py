"""A file's rows as a DataFrame, in the types that pandas gives them, unless the model knows better."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from repo_builder.inspection.loading.sample_files import numerals, values
from repo_builder.inspection.loading.sample_files.rows import Cell, Drawn, Row
from repo_builder.interfaces import Input

if TYPE_CHECKING:
    import pandas as pd

Wanted = Sequence[tuple[Input, str]]  # each of the model's inputs, with the file's column for it


def from_parquet(wanted: Wanted, drawn: Drawn) -> "pd.DataFrame":
    """The file says what pandas had: categories, dates and nullable types."""
    frame = drawn.table.to_pandas().rename(columns=str)
    if any(column not in frame for _, column in wanted):
        frame = frame.reset_index()
    frame = frame[[column for _, column in wanted]].set_axis([item.name for item, _ in wanted], axis=1)
    for item, column in wanted:
        if frame[item.name].dtype.kind == "f" and any(numerals.is_long(row.cells[column]) for row in drawn.rows):
            frame[item.name] = _column(item, column, drawn.rows)  # its gaps made floats of it
    return frame.set_axis([row.title for row in drawn.rows])


def from_cells(wanted: Wanted, rows: Sequence[Row]) -> "pd.DataFrame":
    import pandas as pd

    columns = {item.name: _column(item, column, rows) for item, column in wanted}
    return pd.DataFrame(columns, index=[row.title for row in rows])


def _column(item: Input, column: str, rows: Sequence[Row]) -> object:
    is_text = item.dtype == "str" or (
        item.dtype is None and values.are_strings([row.cells.get(column) for row in rows])
    )
    # A table's cells have lost the spaces around them, which a category may have.
    categories = {}
    if is_text:
        categories = {str(value).strip(): value for value in item.examples}
    cells: list[Any] = []
    for row in rows:
        with values.blaming(f"{row.title}, column {column}"):
            if column not in row.cells:
                raise ValueError("it is missing")
            cell = row.cells[column]
            cells.append(_text(cell, categories) if is_text else values.number_of(cell))
    if is_text or not any(map(numerals.is_long, cells)):
        return cells
    with values.blaming(f"column {column}"):
        return _unrounded(cells, item)


def _text(cell: object, categories: dict[str, object]) -> object:
    if isinstance(cell, (dict, list)):
        return values.text_of(cell)  # which refuses it
    if not isinstance(cell, Cell):
        return math.nan if cell is None else cell
    if cell.text in categories:
        return categories[cell.text]
    is_gap = not cell.text or (categories and numerals.is_gap(cell.text))
    return math.nan if is_gap else cell.text


def _unrounded(numbers: Sequence[float], item: Input) -> object:
    """pandas makes floats of whole numbers beside a gap, which rounds the long ones."""
    import pandas as pd

    filled = [number for number in numbers if not math.isnan(number)]
    takes_floats = item.dtype in ("number", "float32", "float64")
    if any(number % 1 for number in filled) or (takes_floats and max(map(abs, filled)) >= 2**63):
        return list(map(float, numbers))
    dtype = values.whole_type(filled)
    whole = [None if math.isnan(number) else int(number) for number in numbers]
    if len(filled) == len(numbers):
        return pd.Series(whole, dtype=dtype).to_numpy()
    return pd.array(whole, dtype={"int64": "Int64", "uint64": "UInt64"}[dtype.name])
