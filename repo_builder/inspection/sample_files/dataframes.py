"""A file's rows as a DataFrame, in the types that pandas gives them, unless the model knows better."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repo_builder.inspection.sample_files import values
from repo_builder.inspection.sample_files.rows import Cell, Row
from repo_builder.interfaces import Input

Wanted = Sequence[tuple[Input, str]]  # each of the model's inputs, with the file's column for it


def from_parquet(path: Path, wanted: Wanted, rows: Sequence[Row]) -> Any:
    """The file says what pandas had: categories, dates and nullable types."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        table = pyarrow.Table.from_batches([next(file.iter_batches(len(rows)))])
    frame = table.replace_schema_metadata(file.schema_arrow.metadata).to_pandas().rename(columns=str)
    if any(column not in frame for _, column in wanted):
        frame = frame.reset_index()
    frame = frame[[column for _, column in wanted]].set_axis([item.name for item, _ in wanted], axis=1)
    return frame.set_axis([row.title for row in rows])


def from_cells(wanted: Wanted, rows: Sequence[Row]) -> Any:
    import pandas as pd

    columns = {item.name: _column(item, column, rows) for item, column in wanted}
    return pd.DataFrame(columns, index=[row.title for row in rows])


def _column(item: Input, column: str, rows: Sequence[Row]) -> list[Any]:
    is_text = item.dtype == "str" or (item.dtype is None and values.are_strings([r.cells.get(column) for r in rows]))
    # A table's cells have lost the spaces around them, which a category may have.
    known = {str(value).strip(): value for value in item.examples} if is_text else {}
    cells = []
    for row in rows:
        with values.blaming(f"{row.title}, column {column}"):
            if column not in row.cells:
                raise ValueError("it is missing")
            cell = row.cells[column]
            cells.append(_text(cell, known) if is_text else _number(cell))
    return cells


def _text(cell: Any, known: dict[str, Any]) -> Any:
    if not isinstance(cell, Cell):
        return math.nan if cell is None else cell
    if cell.text in known:
        return known[cell.text]
    is_gap = not cell.text or (known and cell.text.lower() in values.MISSING)
    return math.nan if is_gap else cell.text


def _number(cell: Any) -> Any:
    if isinstance(cell, Cell):
        return values.number_in(cell)
    if not values.is_number(cell):
        raise ValueError(f"{cell!r:.40} is not a number")
    return math.nan if cell is None else cell
