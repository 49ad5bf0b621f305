"""Which of a file's columns each of the model's inputs is made of."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.loading.sample_files import values
from repo_builder.inspection.loading.sample_files.rows import Cell, Row, find
from repo_builder.interfaces import Input

Paired = list[tuple[Input, list[str]]]


def pair(
    inputs: Sequence[Input], renamed: Sequence[str], columns: list[str], rows: Sequence[Row], path: Path
) -> Paired:
    """Each input that the file has, with the columns that it is made of. `renamed` are the inputs' tensor names."""
    tensor_names = dict(zip((item.name for item in inputs), renamed, strict=False))
    column_of = {}
    for item in inputs:
        if column := find(item.name, columns) or find(tensor_names.get(item.name, item.name), columns):
            column_of[item.name] = column
    by_name = [(item, [column_of[item.name]]) for item in inputs if item.name in column_of]
    needed = [item for item in inputs if item.required] or list(inputs[:1])
    missing = [item.name for item in needed if item.name not in column_of]
    if inputs and not missing:
        return by_name
    if by_name and len(by_name) == len(columns) and not any(item.required for item in inputs):
        return by_name

    texts = _text_columns(columns, rows)
    if not inputs:
        return _for_any_arguments(columns, texts)
    if _go_by_position(columns, texts, rows[0], len(needed), len(inputs)):
        return [(item, [name]) for item, name in zip(inputs, columns, strict=False)]
    if len(needed) == 1:
        rest = [name for name in columns if name not in column_of.values()]
        if taken := _of_only_input(needed[0], rest, texts, rows[0]):
            return [(needed[0], taken), *by_name]
    raise UsageError(
        f"{path.name} has no {listed(missing)}, which the model takes. It has: {listed(columns)}. "
        "Name them as the model does, in a header if it is a table, and any label with --label."
    )


def _text_columns(columns: Sequence[str], rows: Sequence[Row]) -> list[str]:
    return [name for name in columns if not all(values.is_number(row.cells.get(name)) for row in rows)]


def _for_any_arguments(columns: list[str], texts: Sequence[str]) -> Paired:
    """For a model that takes *args: one matrix, unless a column holds text."""
    if texts:
        return [(Input(""), [name]) for name in columns]
    return [(Input(""), columns)]


def _go_by_position(columns: Sequence[str], texts: Sequence[str], first: Row, needed: int, most: int) -> bool:
    """Whether the columns have no names, and are as many as the model could take."""
    # In a table of text with no header, a further column is likelier to be an id or a label than an optional input.
    if any(isinstance(first.cells[name], Cell) for name in texts):
        most = needed
    return all(name.removeprefix("arr_").isdecimal() for name in columns) and needed <= len(columns) <= most


def _of_only_input(item: Input, columns: list[str], texts: Sequence[str], first: Row) -> list[str]:
    """The only column, the only one of text, or all as a matrix."""
    if len(columns) == 1:
        return columns
    text_columns = [name for name in columns if name in texts]
    if item.dtype in ("str", "bytes") or (not item.dtype and text_columns):
        return text_columns if len(text_columns) == 1 else []
    return columns if all(values.is_cell(first.cells[name]) for name in columns) else []


def listed(names: Iterable[str]) -> str:
    return brief(", ".join(names), 200)
