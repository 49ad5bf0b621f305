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
    """Each input that the file has, with the columns that it is made of."""
    others = dict(zip((item.name for item in inputs), renamed, strict=False))
    named = {item.name: find(item.name, columns) or find(others.get(item.name, item.name), columns) for item in inputs}
    by_name = [(item, [column]) for item in inputs if (column := named[item.name])]
    needed = [item for item in inputs if item.required] or list(inputs[:1])
    if inputs and all(named[item.name] for item in needed):
        return by_name
    texts = [name for name in columns if not all(values.is_number(row.cells.get(name)) for row in rows)]
    if not inputs:  # it takes *args
        return [(Input(""), [name]) for name in columns] if texts else [(Input(""), columns)]
    # In a table of text with no header, a further column is likelier to be an id or a label than an optional input.
    most = len(needed) if any(isinstance(rows[0].cells[name], Cell) for name in texts) else len(inputs)
    if all(name.removeprefix("arr_").isdecimal() for name in columns) and len(needed) <= len(columns) <= most:
        return [(item, [name]) for item, name in zip(inputs, columns, strict=False)]
    rest = [name for name in columns if name not in named.values()]
    if len(needed) == 1 and (taken := _of_only_input(needed[0], rest, texts, rows[0])):
        return [(needed[0], taken), *by_name]
    missing = [item.name for item in needed if not named[item.name]]
    raise UsageError(
        f"{path.name} has no {listed(missing)}, which the model takes. It has: {listed(columns)}. "
        "Name them as the model does, in a header if it is a table, and any label with --label."
    )


def _of_only_input(item: Input, columns: list[str], texts: Sequence[str], first: Row) -> list[str]:
    """The only column, the only one of text, or all as a matrix."""
    if len(columns) == 1:
        return columns
    own_texts = [name for name in columns if name in texts]
    if item.dtype in ("str", "bytes") or (not item.dtype and own_texts):
        return own_texts if len(own_texts) == 1 else []
    return columns if all(values.is_cell(first.cells[name]) for name in columns) else []


def listed(names: Iterable[str]) -> str:
    return brief(", ".join(names), 200)
