"""Cut a table's text into records, and find the quotes that would merge some of them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from repo_builder.inspection.loading.sample_files import numerals

Record = tuple[int, list[str]]  # with the number that a spreadsheet shows for it
_LONGEST_CELL = 16 << 20
_QUOTED = r'"[^"]*(?:""[^"]*)*"'


class StrayQuote(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def leniently(lines: Iterable[str], separator: str) -> list[Record]:
    """Those that are not empty, whatever their quotes: enough to tell whether this is the separator."""
    return [(number, cells) for number, cells in enumerate(_reader(lines, separator), 1) if "".join(cells).strip()]


def quoted(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Those that are not empty, where a cell may be in quotes and then hold anything."""
    mark = re.escape(separator)
    # Between tabs, a bare quote even within a cell shows that the table's writer quoted nothing.
    ends = '\t"' if separator == "\t" else mark
    cell = rf' *(?:{_QUOTED} *|[^" \r\n{mark}][^\r\n{ends}]*)?'
    well_formed = re.compile(rf"{cell}(?:{mark}{cell})*[\r\n]*")
    record_lines: list[str] = []  # the lines of the record that is being read
    number = 0
    has_needed_quotes = False

    def remembered() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    try:
        for number, cells in enumerate(_reader(remembered(), separator), 1):
            if '"' in record_lines[0]:
                if not well_formed.fullmatch("".join(record_lines)):
                    raise StrayQuote(number)
                # Two lines may look like rows by chance, and a table that has quoted well so far is believed.
                is_suspect = len(record_lines) > (2 if has_needed_quotes else 1)
                if is_suspect and _are_rows(record_lines, separator, len(cells)):
                    raise StrayQuote(number)
                has_needed_quotes = has_needed_quotes or len(record_lines) > 1 or separator in "".join(cells)
            record_lines.clear()
            if "".join(cells).strip():
                yield number, cells
    except csv.Error:
        if len(record_lines) > 1:  # a cell that never ends
            raise StrayQuote(number + 1) from None
        raise


def unquoted(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Those that are not empty, where a quote is text like any other. A cell that was quoted on purpose is an error."""
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\r\n").split(separator)
        if '""' in line or number == 1:
            in_quotes = [text for text in cells if re.fullmatch(_QUOTED, text)]
            if any(number == 1 or '""' in text for text in in_quotes):
                raise StrayQuote(number)
        if line.strip():
            yield number, cells


def _reader(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether the lines of one record would each be a row, as when one starts a quotation and another ends in 12"."""
    rows = [line.rstrip("\r\n").split(separator) for line in lines if line.strip()]
    if width == 1 or any(len(row) != width for row in rows):
        return False
    beside = [(first, last) for first, last in zip(rows[0], rows[-1], strict=True) if not first.startswith('"')]
    return all(_look(first) == _look(last) for first, last in beside)


def _look(text: str) -> str:
    if numerals.is_numeral(text):
        return "number"
    return "text" if text[:1].strip() else "what follows a comma in prose"
