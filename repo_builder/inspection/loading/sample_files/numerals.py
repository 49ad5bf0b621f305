"""Numbers as tables write them."""

import math
import re
from collections.abc import Iterable, Sequence

from repo_builder.errors import brief
from repo_builder.inspection.loading.sample_files.rows import Cell

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
TRUTH = {"true": True, "false": False}
EXACT = 2**53  # up to here, a float64 holds every whole number
_UNGROUPED = re.compile(r"[-+]?((\d+([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.234 is about one in London, and over a thousand in Rome
_BETWEEN_THOUSANDS = re.compile(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}](?<=\d.)(?=\d{3}(?!\d))")
_WHOLE = re.compile(r"[-+]?(\d+|\d{16,}\.0*)")  # as a float, the second would be rounded
_OTHER = {".": ",", ",": "."}


def _plain(text: str) -> str:
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    return _BETWEEN_THOUSANDS.sub("", text)


def is_numeral(text: str) -> bool:
    if _UNGROUPED.fullmatch(text):  # most are, and a wide table has many
        return True
    text = _plain(text)
    return bool(_UNGROUPED.fullmatch(text)) or _is_grouped(text, ",") or _is_grouped(text, ".")


def is_gap(text: str) -> bool:
    return text.strip().lower() in MISSING


def could_be_number(text: str) -> bool:
    return is_numeral(text) or is_gap(text) or text.strip().lower() in TRUTH


def marks(columns: Sequence[Sequence[str]], separator: str) -> list[tuple[str, str]]:
    """The `point` and `group` of each column: as its own numbers show them, or else as the other columns' do."""
    numerals = [_numerals(column) for column in columns]
    shown = [_points_shown(column) for column in numerals]
    # Thousands speak only for their own column, since 192.168.100.200 looks like them.
    in_table: set[str] = set()
    for points, column in zip(shown, numerals, strict=True):
        if all(text.count(".") < 2 for text in column):
            in_table |= points
    if not in_table and separator == ";":
        # Semicolons go with decimal commas, so 1.234 may well be a thousand.
        has_commas = any("," in text for column in numerals for text in column)
        in_table = {","} if has_commas else {",", "."}
    return [_marks_of(points or in_table) for points in shown]


def _marks_of(points: set[str]) -> tuple[str, str]:
    if not points:
        return ".", ""
    if len(points) > 1:
        return "", ""
    (point,) = points
    return point, _OTHER[point]


def _numerals(column: Sequence[str]) -> list[str]:
    """None of a column of text, where 1.5 may be a version."""
    numerals = [_plain(text) for text in column if is_numeral(text)]
    words = sum(not could_be_number(text) for text in column)
    return numerals if len(numerals) > words else []


def _points_shown(numerals: Iterable[str]) -> set[str]:
    points = set()
    for text in numerals:
        last = max(".,", key=text.rfind)
        if last in text and not _EITHER_WAY.fullmatch(text):
            points.add(last if text.count(last) == 1 else _OTHER[last])
    return points


def _is_grouped(text: str, group: str) -> bool:
    """In threes, or in India's twos before the last three."""
    return bool(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{_OTHER[group]}]\d*)?", text))


def number_in(cell: Cell) -> float:
    """A whole number is an int, of any length."""
    text = _plain(cell.text)
    if text in MISSING:
        return math.nan
    if text in TRUTH:
        return TRUTH[text]
    if not is_numeral(text):
        raise ValueError(f"{brief(cell.text, 40)!r} is not a number")
    text = _with_point(text, cell)
    if _WHOLE.fullmatch(text):
        return int(text.partition(".")[0])
    return float(text)


def _with_point(text: str, cell: Cell) -> str:
    """As Python writes it."""
    if cell.point == "." and "," not in text and text.count(".") < 2:
        return text
    points = _points_shown([text]) or {cell.point}
    is_unclear = _EITHER_WAY.fullmatch(text) and not any(mark and mark in text for mark in (cell.point, cell.group))
    if is_unclear:
        thousands = re.sub("[.,]", "", text)
        raise ValueError(
            f"{cell.text!r} may have a decimal mark or a mark between thousands; write it as "
            f"{text.replace(',', '.')}0 or as {thousands}"
        )
    point = points.pop() or "."
    return text.replace(_OTHER[point], "").replace(point, ".")


def is_long(value: object) -> bool:
    """Whether it is a whole number that a float might round."""
    return isinstance(value, int) and abs(value) > EXACT
