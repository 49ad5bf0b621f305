"""A CSV or TSV file, as a spreadsheet may have saved it."""

import collections
import csv
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.inspection.sample_files import values
from repo_builder.inspection.sample_files.rows import Cell, Request, Row, folded

_HEAD = 200  # lines, from which the separator and the header are told
_LONGEST_CELL = 16 << 20
Numbered = tuple[int, list[str]]


def rows(path: Path, request: Request) -> Generator[Row, None, None]:
    csv.field_size_limit(_LONGEST_CELL)
    wanted = {folded(name) for name in (*request.names, request.label) if name}
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = list(itertools.islice(file, _HEAD))
        separator = max(";\t,|", key=lambda mark: _merit(list(_records(head, mark)), wanted))
        if not (records := list(_records(head, separator))):
            return
        start, first = _header(records, wanted)
        is_data = all(values.is_number(Cell(text, "," in text)) for text in first)
        is_data &= not wanted.intersection(map(folded, first)) and not _counts(first)
        body = [text for number, record in records if number > start - is_data for text in record]
        comma = _has_decimal_comma(body, separator)
        columns = {n: str(n) for n in range(len(first))} if is_data else _columns(first, wanted, path)
        for number, record in _records(itertools.chain(head, file), separator):
            if number > start - is_data:
                if any(text.strip() for text in record[len(first) :]) or len(record) <= max(columns, default=0):
                    raise UsageError(
                        f"row {number} of {path.name} has {len(record)} cells, and row {start} has {len(first)}. "
                        f"Give each row the same columns, and put quotes around a cell that holds {separator!r}."
                    )
                yield Row(
                    f"row {number} of {path.name}",
                    {name: Cell(record[n].strip(), comma) for n, name in columns.items()},
                )


def _records(lines: Iterable[str], separator: str) -> Iterator[Numbered]:
    """Those that are not empty, by the number that a spreadsheet shows."""
    numbered = enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
    return ((number, record) for number, record in numbered if any(text.strip() for text in record))


def _matches(record: Sequence[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded, record)))


def _header(records: Sequence[Numbered], wanted: set[str]) -> Numbered:
    """The row that names most inputs, or else the first that is as wide as the table. A title may stand above it."""
    named = max(records[:20], key=lambda numbered: _matches(numbered[1], wanted))
    if _matches(named[1], wanted):
        return named
    width = collections.Counter(len(record) for _, record in records).most_common(1)[0][0]
    wide = [(number, record) for number, record in records if len(record) == width]
    filled = max(sum(map(bool, record)) for _, record in wide)
    return next(numbered for numbered in wide if sum(map(bool, numbered[1])) >= min(2, filled))


def _merit(records: Sequence[Numbered], wanted: set[str]) -> tuple[int, bool, int]:
    """Of the separator that gave these records."""
    if not records:
        return 0, False, 0
    start, header = _header(records, wanted)
    alike = sum(len(record) == len(header) for number, record in records if number >= start)
    return _matches(header, wanted), len(header) > 1 and alike > 0.9 * sum(n >= start for n, _ in records), alike


def _counts(record: Sequence[str]) -> bool:
    """As pandas names the columns of a plain matrix."""
    names = [text for text in record if text]
    return len(names) > 2 and names == [str(number) for number in range(len(names))]


def _columns(header: Sequence[str], wanted: set[str], path: Path) -> dict[int, str]:
    """One with no name is an index, or is empty."""
    columns: dict[int, str] = {}
    seen: set[str] = set()
    for position, name in ((n, text.strip()) for n, text in enumerate(header) if text.strip()):
        if name in seen and folded(name) in wanted:
            raise UsageError(f"{path.name} has two columns named {name}. Rename or remove one.")
        columns[position] = f"{name} (column {position + 1})" if name in seen else name
        seen.add(name)
    return columns


def _has_decimal_comma(texts: Sequence[str], separator: str) -> bool | None:
    """1,234 alone does not tell, unless semicolons do."""
    numbers = [text.strip() for text in texts if re.fullmatch(r"\s*[-+]?\d*[.,]\d+([eE][-+]?\d+)?\s*", text)]
    sure = {"," in text for text in numbers if not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text)}
    if sure:
        return sure.pop() if len(sure) == 1 else None
    return None if separator != ";" else any("," in text for text in numbers)
