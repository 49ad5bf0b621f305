"""Turn the cells of a file's rows into the arrays that an input takes."""

import contextlib
import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.loading.sample_files import chats, numerals
from repo_builder.inspection.loading.sample_files.rows import Cell, Row
from repo_builder.interfaces import Input
from repo_builder.runtime.structure import Array


@dataclass(frozen=True)
class Packed:
    """A tensor as Triton reads it: row-major, with each string after its length in four bytes."""

    content: bytes
    shape: list[int] | None


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise UsageError(f"{place}: {brief(str(error), 200).rstrip('.')}. Correct the file.") from error


def is_cell(value: object) -> bool:
    return not isinstance(value, (list, np.ndarray, Packed))


def is_number(value: object) -> bool:
    if isinstance(value, Cell):
        return numerals.could_be_number(value.text)
    return value is None or isinstance(value, (int, float, Decimal, np.number, np.bool_))


def are_strings(cells: Sequence[object]) -> bool:
    """Most, and not any: one slip in a column of numbers is an error. NA and true could be either, and do not count."""
    leaves = [leaf for leaf in map(_first_leaf, cells) if leaf is not None and not isinstance(leaf, Packed)]
    words = sum(not is_number(leaf) for leaf in leaves)
    numbers = sum(numerals.is_numeral(leaf.text) if isinstance(leaf, Cell) else is_number(leaf) for leaf in leaves)
    return words > numbers


def are_codes(cells: Sequence[object]) -> bool:
    """Whether a table's cells could be numbers, but are likelier to be text: 007, or nothing but NA and None."""
    texts = [cell.text for cell in cells if isinstance(cell, Cell) and cell.text.lower() not in ("", "nan")]
    return bool(texts) and (any(re.fullmatch(r"0\d+", text) for text in texts) or all(map(numerals.is_gap, texts)))


def has_long_numbers(cells: Sequence[object]) -> bool:
    with contextlib.suppress(ValueError):
        return any(numerals.is_long(number_of(cell)) for cell in cells if is_cell(cell))
    return False


def _first_leaf(value: object) -> object:
    while isinstance(value, (list, np.ndarray)):
        entries = value.flat if isinstance(value, np.ndarray) else value
        value = next(iter(entries), None)
    return value


def labels(rows: Sequence[Row], column: str) -> list[object]:
    cells = [row.cells.get(column) for row in rows]
    if not all(isinstance(cell, Cell) for cell in cells):
        return cells
    if are_codes(cells) or not all(map(is_number, cells)):
        return list(map(text_of, cells))
    numbers: list[object] = []
    for row, cell in zip(rows, cells, strict=True):
        with blaming(f"{row.title}, column {column}"):
            numbers.append(number_of(cell))
    return numbers


def unrounded(values: object) -> Array:
    """As `np.array`, which makes floats of 1 and 2**63, or of a long number beside a gap. Those stay objects here."""
    array = np.array(values)
    if array.dtype.kind != "f" or not (np.abs(array) >= numerals.EXACT).any():
        return array
    objects = np.array(values, object)
    if all(isinstance(value, int) and value >= 0 for value in objects.flat):
        return objects.astype(np.uint64)
    if any(map(numerals.is_long, objects.flat)):
        return objects
    return array


def of_input(
    item: Input, columns: Sequence[str], rows: Sequence[Row], path: Path, floats: str | None, whole_numbers: bool
) -> list[Array]:
    """One array for each row. Where the type is unknown, `floats` is that of the model's weights."""
    cells = [row.cells.get(name) for row in rows for name in columns]
    kind = item.dtype
    if kind is None and are_strings(cells):
        kind = "bytes" if _is_file(cells[0]) else "str"
    # A table's only column is still a matrix of one column, unless it has the input's name.
    is_unnamed_column = item.shape is None and columns[0] != item.name and kind is None and isinstance(cells[0], Cell)
    is_matrix = len(columns) > 1 or is_unnamed_column
    arrays = []
    for row in rows:
        parts = [_of_cell(row, name, kind, path) for name in columns]
        place = row.title
        if len(columns) > 1:
            place += f", columns {brief(', '.join(columns), 120)}"
        with blaming(place):
            array = _stacked(parts) if is_matrix else parts[0]
            arrays.append(_shaped(array, item, row.whole))
    if kind not in (None, "number"):
        return arrays
    with blaming(f"{path.name}, for {item.name or 'the model'}"):
        is_stated = isinstance(cells[0], (np.ndarray, np.generic))  # by the file
        dtype = _number_type(arrays, kind, is_stated, floats, whole_numbers)
        return [array.astype(dtype) for array in arrays]


def _of_cell(row: Row, column: str, kind: str | None, path: Path) -> Array:
    is_whole_row = column == "0" and len(row.cells) == 1
    with blaming(row.title if is_whole_row else f"{row.title}, column {column}"):
        if column not in row.cells:
            raise ValueError("it is missing")
        return _typed(_array(row.cells[column], kind, path), kind)


def _number_type(
    arrays: Sequence[Array], kind: str | None, is_stated: bool, floats: str | None, whole_numbers: bool
) -> np.dtype[Any]:
    if kind == "number":  # float64, unless the file says otherwise
        return _shared_type(arrays, is_stated, None, whole_numbers=False)
    if whole_numbers:
        dtype = _of_long_numbers(arrays)
        if dtype is not None:
            return dtype
    return _shared_type(arrays, is_stated, floats, whole_numbers)


def _stacked(parts: Sequence[Array]) -> Array:
    is_mixed = len({part.dtype for part in parts}) > 1
    if is_mixed and any(numerals.is_long(part.item()) for part in parts):
        return unrounded([part.item() for part in parts])
    return np.stack(parts)


def _shared_type(arrays: Sequence[Array], is_stated: bool, floats: str | None, whole_numbers: bool) -> np.dtype[Any]:
    dtype = np.result_type(*{np.dtype(float) if array.dtype == object else array.dtype for array in arrays})
    if dtype.kind == "b" or (dtype.kind != "f" and (is_stated or whole_numbers)):
        return dtype
    if floats:
        return np.dtype(floats)
    return dtype if is_stated else np.dtype("float64")


def _of_long_numbers(arrays: Sequence[Array]) -> np.dtype[Any] | None:
    """The type for whole numbers that are written in several, if a float would round them."""
    if len({array.dtype for array in arrays}) == 1 and arrays[0].dtype != object:
        return None
    if all(array.dtype.kind == "f" for array in arrays):
        return None
    numbers = [number for array in arrays for number in array.ravel().tolist()]
    long = next(filter(numerals.is_long, numbers), None)
    if long is None or any(number % 1 > 0 for number in numbers):
        return None
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"a gap makes floats of the numbers, and a float cannot hold all the digits of {long}")
    return whole_type(numbers)


def whole_type(numbers: Sequence[float]) -> np.dtype[Any]:
    for dtype in (np.dtype("int64"), np.dtype("uint64")):
        if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
            return dtype
    raise ValueError(f"no type of 64 bits holds the numbers from {min(numbers)} to {max(numbers)}")


def _array(cell: object, kind: str | None, path: Path) -> Array:
    if isinstance(cell, Packed):
        return _unpacked(cell, kind).reshape(cell.shape or -1)
    if chats.is_chat(cell):
        raise ValueError("it holds a chat, which only a model that generates text takes")
    if kind in ("str", "bytes"):
        given = np.array(cell, object)
        items: list[str] | list[bytes]
        if kind == "str":
            items = [text_of(item) for item in given.flat]
        else:
            items = [_content(item, path) for item in given.flat]
        return np.array(items, object).reshape(given.shape)
    if isinstance(cell, np.ndarray) and cell.dtype == object and cell.size:
        return np.stack([_array(item, kind, path) for item in cell])
    if isinstance(cell, (np.ndarray, np.generic)) and cell.dtype.kind in "biuf":
        return np.asarray(cell)
    return unrounded(_numbers(cell))


def _numbers(value: object) -> object:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return [item if type(item) in (int, float) else _numbers(item) for item in value]
    return number_of(value)


def number_of(value: Any) -> Any:
    """JSON often has a long number as a string, since JavaScript would round it."""
    if isinstance(value, str) and not re.search(r"[,\s]", value.strip()):  # or it may be several
        value = Cell(value)
    if isinstance(value, Cell):
        return numerals.number_in(value)
    if not is_number(value):
        raise ValueError(f"{_shown(value)} is not a number")
    if isinstance(value, Decimal):
        return numerals.number_in(Cell(str(value)))
    return math.nan if value is None else value


def text_of(value: object) -> str:
    if isinstance(value, Cell):
        return value.text
    if isinstance(value, (dict, list, tuple, np.ndarray)):
        raise ValueError(f"{_shown(value)} is not text; give each text a column, or lists of one length")
    if value is None or (isinstance(value, (float, np.floating)) and math.isnan(value)):
        return ""
    if isinstance(value, (bool, np.bool_)):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode()
    return str(value).encode().decode()  # encoding finds the half of an emoji that JSON may hold


def _shown(value: object) -> str:
    return brief(json.dumps(value, ensure_ascii=False, default=str), 40)


def _unpacked(packed: Packed, kind: str | None) -> Array:
    if kind not in ("str", "bytes"):
        return np.frombuffer(packed.content, {None: "float32", "number": "float64"}.get(kind, kind))
    strings = _length_prefixed(packed.content)
    if kind == "str":
        return np.array([string.decode() for string in strings], object)
    return np.array(strings, object)


def _length_prefixed(content: bytes) -> list[bytes]:
    """The strings in it, or all of it as one if their lengths do not add up."""
    strings = []
    position = 0
    while position + 4 <= len(content):
        (length,) = struct.unpack_from("<I", content, position)
        start = position + 4
        position = start + length
        strings.append(content[start:position])
    return strings if position == len(content) else [content]


def _is_file(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, dict) and bool(value.keys() & {"bytes", "path"}))


def _content(value: object, path: Path) -> bytes:
    """A file's bytes, its name, or both as Hugging Face's data sets have them."""
    if isinstance(value, dict) and _is_file(value):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    return (path.parent / text_of(value)).read_bytes()


def _typed(array: Array, kind: str | None) -> Array:
    if kind in (None, "number", "str", "bytes") or array.dtype == kind:
        return array
    dtype = np.dtype(kind)
    if dtype.kind in "iub":
        _check_whole(array, dtype)
    return array.astype(dtype)


def _check_whole(array: Array, dtype: np.dtype[Any]) -> None:
    """In Python's numbers, since NumPy compares long ones as floats."""
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for number in dict.fromkeys(array.ravel().tolist()):
        if isinstance(number, float) and math.isnan(number):
            raise ValueError(f"the model takes {dtype}, which cannot hold a gap")
        if not least <= number <= most or number % 1:
            raise ValueError(f"the model takes {dtype}, which cannot hold {number}")
        if isinstance(number, float) and abs(number) > numerals.EXACT:
            raise ValueError(f"the model takes {dtype}, and {number} was saved as a float, without its last digits")


def _shaped(array: Array, item: Input, whole: bool) -> Array:
    """With its batch axis. Where the model states no shape, a row is one row."""
    shape = item.shape
    if shape is None:
        return array if whole else array[None]

    def fits(sizes: Sequence[int], stated: Sequence[int]) -> bool:
        return len(sizes) == len(stated) and all(want in (-1, size) for size, want in zip(sizes, stated, strict=True))

    if shape and fits(array.shape, shape[1:]):
        return array[None]
    if fits(array.shape, shape):
        return array
    if array.ndim <= 1 and shape:  # flat values, of one row or of a whole batch
        for target in ((1, *shape[1:]), shape):
            with contextlib.suppress(ValueError):
                return array.reshape(target)
    raise ValueError(f"it has shape {list(array.shape)}, and a row of {item.name} has {list(shape[1:])}")
