"""Where a table starts, and whether its first row names the columns or is data. Where neither shows, it says so."""

import collections
import re
from collections.abc import Sequence

from repo_builder.inspection.loading.sample_files import numerals
from repo_builder.inspection.loading.sample_files.records import Record
from repo_builder.inspection.loading.sample_files.rows import folded

#: What columns and parameters that hold text are usually called.
TEXT_WORDS = (
    *("text", "texts", "sentence", "sentences", "prompt", "prompts", "query", "queries", "question", "document"),
    *("documents", "passage", "review", "comment", "message", "tweet", "title", "description", "word", "string"),
)
_COLUMN_WORDS = {
    *TEXT_WORDS,
    *("id", "name", "code", "input", "output", "content", "body", "answer", "label", "class", "category", "kind"),
    *("type", "target", "source", "image", "audio", "file", "filename", "path"),
}
_MOST_ABOVE = 20  # rows over a header
_SURELY_COUNTED = 8  # columns, from which on a row of 0, 1, 2 and so on is no data


def matches(cells: Sequence[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded, cells)))


def first_row(records: Sequence[Record], wanted: set[str]) -> int:
    """The index of the row that names most inputs, or else of the first that is no title."""
    named = max(range(len(records[:_MOST_ABOVE])), key=lambda index: matches(records[index][1], wanted))
    if matches(records[named][1], wanted) and _could_head(records, named, wanted):
        return named
    width = _usual_width(records)
    wide = [index for index, (_, cells) in enumerate(records) if len(cells) == width]
    return next((index for index in wide if not _is_title(records[index][1])), wide[0])


def is_header(records: Sequence[Record], wanted: set[str]) -> bool | None:
    """Of the first of them. None if that cannot be told."""
    first, *below = [cells for _, cells in records]
    if matches(first, wanted) > 1:
        return True
    columns = [_column(below, position) for position in range(len(first))]
    if _counts_columns(first, columns):
        return True
    if len(first) > 2 and first == [str(position) for position in range(len(first))]:
        return None
    pairs = [(text.strip(), column) for text, column in zip(first, columns, strict=True)]
    votes = _votes_of_numbers(pairs)
    if matches(first, wanted):  # one input's name is enough, unless the row fits in among the numbers below
        return None if votes == {False} else True
    votes = votes or _votes_of_words(pairs)  # numbers tell more surely than the look of words does
    is_named_later = len(first) == 1 and any(matches(cells, wanted) for cells in below[:_MOST_ABOVE])
    if len(votes) != 1 or (is_named_later and False in votes):
        return None
    return votes.pop()


def _votes_of_numbers(pairs: Sequence[tuple[str, list[str]]]) -> set[bool]:
    """For each column of numbers, whether the text over it is a name."""
    return {
        not numerals.could_be_number(text)
        for text, column in pairs
        if _are_numbers(column) and not numerals.is_gap(text)
    }


def _votes_of_words(pairs: Sequence[tuple[str, list[str]]]) -> set[bool]:
    votes = (_is_name(text, column) for text, column in pairs)
    return {vote for vote in votes if vote is not None}


def _could_head(records: Sequence[Record], index: int, wanted: set[str]) -> bool:
    """Whether the rows above this one are a preamble. If not, it is data that happens to hold an input's name."""
    number, cells = records[index]
    if index == 0 or matches(cells, wanted) > 1:
        return True
    if any(map(numerals.is_numeral, cells)) or len(cells) != _usual_width(records[index:]):
        return False
    below = [row for _, row in records[index + 1 :]]
    heads_numbers = any(
        _are_numbers(_column(below, position)) and not numerals.could_be_number(text)
        for position, text in enumerate(cells)
    )
    above = [row for _, row in records[:index]]
    follows_titles = len(cells) > 1 and all(map(_is_title, above))
    follows_comments = all(row[0].startswith("#") for row in above)
    return heads_numbers or follows_titles or follows_comments or number > records[index - 1][0] + 1


def _usual_width(records: Sequence[Record]) -> int:
    return collections.Counter(len(cells) for _, cells in records).most_common(1)[0][0]


def _is_title(cells: Sequence[str]) -> bool:
    return not numerals.could_be_number(cells[0]) and not "".join(cells[1:]).strip()


def _column(rows: Sequence[Sequence[str]], position: int) -> list[str]:
    return [cells[position].strip() for cells in rows if position < len(cells)]


def _are_numbers(column: Sequence[str]) -> bool:
    filled = [text for text in column if not numerals.is_gap(text)]
    return sum(map(numerals.could_be_number, filled)) > len(filled) / 2


def _counts_columns(first: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """As pandas names the columns of a plain matrix, perhaps after an index or beside a label."""
    counted = [position for position, text in enumerate(first) if numerals.is_numeral(text)]
    if not counted or [first[position] for position in counted] != [str(count) for count in range(len(counted))]:
        return False
    has_index = not first[0] and all(columns[0])
    below = [text for position in counted for text in columns[position]]
    stands_out = bool(below) and not any(re.fullmatch(r"[-+]?\d+", text) for text in below)
    return has_index or stands_out or len(counted) >= _SURELY_COUNTED


def _is_name(text: str, column: Sequence[str]) -> bool | None:
    """Whether the text over a column of text is its name. None if it could be either."""
    if not text:
        return None
    words = folded(text).split()
    if text in column or len(words) > 3 or not re.fullmatch(r"[^\W\d][\w\s()-]*", text):
        return False
    if _COLUMN_WORDS.issuperset(word.rstrip("0123456789") for word in words if not word.isdecimal()):
        return True
    is_identifier = text.isidentifier() and text.islower()
    if is_identifier and column and not any(cell.islower() for cell in column):
        return True
    return None
