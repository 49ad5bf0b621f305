"""A CSV or TSV file, as a spreadsheet may have saved it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.loading.sample_files import headers, numerals, records, text_files
from repo_builder.inspection.loading.sample_files.drawing import draw
from repo_builder.inspection.loading.sample_files.records import Record, StrayQuote
from repo_builder.inspection.loading.sample_files.rows import Cell, Drawn, Request, Row, find, folded

_HEAD = 200  # lines, from which the separator and the header are told


@dataclass(frozen=True)
class _Layout:
    first: Record  # the header, or the first row of a table that has none
    has_header: bool
    columns: dict[int, str]  # by position


def read(path: Path, request: Request) -> Drawn:
    with text_files.opened(path, newline="") as file:
        head = list(itertools.islice(file, _HEAD))
    wanted = _wanted(request)
    separators = "\t;,|" if path.suffix.lower() == ".tsv" else ";\t,|"  # the first wins a tie
    separator = max(separators, key=lambda mark: _merit(records.leniently(head, mark), wanted))
    try:
        return _read(path, request, separator, records.quoted)
    except StrayQuote as stray:
        row = stray.row
    if separator == "\t":  # many programs write these with no quoting at all
        with contextlib.suppress(StrayQuote, UsageError):
            return _read(path, request, separator, records.unquoted)
    raise UsageError(
        f"row {row} of {path.name} has a stray quote, which would merge cells or rows. Put that whole cell in quotes, "
        'and write each quote inside it twice, as in "a 12"" disc". Or save the rows as .jsonl.'
    )


def _wanted(request: Request) -> set[str]:
    """The names that show a row to be the header. A number, as in --label 4, shows nothing."""
    return {folded(name) for name in (*request.names, request.label) if name and not numerals.is_numeral(name)}


def _merit(head: Sequence[Record], wanted: set[str]) -> tuple[int, bool, int]:
    """Of the separator that gave these records."""
    if not head:
        return 0, False, 0
    table = [cells for _, cells in head[headers.first_row(head, wanted) :]]
    alike = [cells for cells in table if len(cells) == len(table[0])]
    # Prose has commas too, but seldom around a bare number. So a table of numbers shows despite some faulty rows.
    with_numbers = [cells for cells in alike if any(map(numerals.is_numeral, cells))]
    is_regular = len(alike) > 0.9 * len(table) or len(with_numbers) >= len(table) / 2
    return headers.matches(table[0], wanted), len(table[0]) > 1 and is_regular, len(alike)


def _read(path: Path, request: Request, separator: str, cut: Callable[[Iterable[str], str], Iterator[Record]]) -> Drawn:
    with text_files.opened(path, newline="") as file:
        all_records = cut(file, separator)
        head = list(itertools.islice(all_records, _HEAD))
        if not head:
            return Drawn([], 0)
        layout = _layout(head, request, separator, path)
        body = _body(itertools.chain(head, all_records), layout, separator, path)
        drawn, total = draw(body, request.quota, _label_reader(layout, request.label))
    seen = [cells for _, cells in (*_body(head, layout, separator, path), *drawn)]
    columns = [[cells[position] for cells in seen] for position in layout.columns]
    marks = numerals.marks(columns, separator if len(layout.first[1]) > 1 else "")
    rows = []
    for number, cells in drawn:
        marked = zip(layout.columns.items(), marks, strict=True)
        named = {name: Cell(cells[position].strip(), *mark) for (position, name), mark in marked}
        rows.append(Row(f"row {number} of {path.name}", named))
    return Drawn(rows, total)


def _layout(head: Sequence[Record], request: Request, separator: str, path: Path) -> _Layout:
    wanted = _wanted(request)
    start = headers.first_row(head, wanted)
    number, cells = head[start]
    has_header = headers.is_header(head[start:], wanted)
    if has_header is None:
        raise UsageError(
            f"row {number} of {path.name} may be a header or a sample: {brief(', '.join(cells), 80)}. Start the file "
            f"with a header that names the model's inputs, as in: {brief(', '.join(request.names), 80) or 'x'}."
        )
    if has_header:
        return _Layout(head[start], True, _named_columns(cells, wanted, path))
    # With no header, what looked like a title may be a row with a gap, or the name of one column of 1,5 and 2,5.
    is_matrix = all(map(numerals.could_be_number, cells)) and (len(cells), separator) != (2, ",")
    is_apart = number > head[start - 1][0] + 1
    first = head[start] if is_matrix or is_apart else head[0]
    filled = [position for _, row in head[start:] for position, text in enumerate(row) if text.strip()]
    width = min(max(filled) + 1, len(first[1]))  # a spreadsheet may add empty columns
    return _Layout(first, False, {position: str(position) for position in range(width)})


def _named_columns(header: Sequence[str], wanted: set[str], path: Path) -> dict[int, str]:
    """One with no name is an index, or is empty. So is one that pandas has read and saved again."""
    columns: dict[int, str] = {}
    seen: set[str] = set()
    for position, name in enumerate(map(str.strip, header)):
        if not name or (name.startswith("Unnamed: ") and folded(name) not in wanted):
            continue
        if name in seen and folded(name) in wanted:
            raise UsageError(f"{path.name} has two columns named {name}. Rename or remove one.")
        columns[position] = f"{name} (column {position + 1})" if name in seen else name
        seen.add(name)
    return columns


def _body(all_records: Iterable[Record], layout: _Layout, separator: str, path: Path) -> Iterator[Record]:
    start, first = layout.first
    least = max(layout.columns, default=0) + 1
    for record in all_records:
        number, cells = record
        # Files that were joined repeat their header.
        is_header = layout.has_header and (number == start or (cells == first and len(first) > 1))
        if number < start or is_header:
            continue
        if len(cells) != len(first) and (len(cells) < least or "".join(cells[len(first) :]).strip()):
            if any("\n" in text for text in cells):
                raise StrayQuote(number)
            raise UsageError(
                f"row {number} of {path.name} has {len(cells)} cells, and row {start} has {len(first)}. "
                f"Give each row the same columns, and put quotes around a cell that holds {separator!r}."
            )
        yield record


def _label_reader(layout: _Layout, label: str | None) -> Callable[[Record], str] | None:
    positions = {name: position for position, name in layout.columns.items()}
    if not label or not (column := find(label, positions)):
        return None
    return lambda record: record[1][positions[column]].strip()
