"""Turn the cells of a file's rows into the arrays that an input takes."""

import contextlib
import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.sample_files.rows import Cell, Row
from repo_builder.interfaces import Input
from repo_builder.runtime.structure import Array

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_TRUTH = {"true": True, "false": False}


@dataclass(frozen=True)
class Packed:
    """A tensor as Triton reads it: row-major, with each string after its length in four bytes."""

    content: bytes
    shape: list[int] | None


def is_cell(value: Any) -> bool:
    return not isinstance(value, (list, np.ndarray, Packed))


def is_number(value: Any) -> bool:
    if isinstance(value, Cell):
        text = value.text.strip().lower()
        return text in (*MISSING, *_TRUTH) or bool(re.fullmatch(r"[-+]?([\d.,]*\d\.?(e[-+]?\d+)?|inf(inity)?)", text))
    return value is None or isinstance(value, (int, float, np.number, np.bool_))


def labels(rows: Sequence[Row], column: str) -> list[Any]:
    cells = [row.cells.get(column) for row in rows]
    with contextlib.suppress(ValueError):
        return [number_in(cell) if isinstance(cell, Cell) else cell for cell in cells]
    return list(map(_text, cells))


def of_input(
    item: Input, columns: Sequence[str], rows: Sequence[Row], path: Path, floats: str | None, whole_numbers: bool
) -> list[Array]:
    """One array for each row. Where the type is unknown, `floats` is that of the model's weights."""
    kind, arrays = item.dtype, []
    cells = [row.cells.get(name) for row in rows for name in columns]
    if kind is None and are_strings(cells):
        kind = "bytes" if isinstance(cells[0], (bytes, dict)) else "str"
    for row in rows:
        parts = []
        for name in columns:
            with blaming(row.title if name == "0" and len(row.cells) == 1 else f"{row.title}, column {name}"):
                if name not in row.cells:
                    raise ValueError("it is missing")
                parts.append(_typed(_array(row.cells[name], kind, path), kind))
        with blaming(row.title + (f", columns {brief(', '.join(columns), 120)}" if len(columns) > 1 else "")):
            is_matrix = len(columns) > 1 or (
                item.shape is None and columns[0] != item.name and kind is None and isinstance(cells[0], Cell)
            )
            arrays.append(_shaped(np.stack(parts) if is_matrix else parts[0], item, row.whole))
    if kind not in (None, "number"):
        return arrays
    dtype = np.result_type(*{array.dtype for array in arrays})
    is_stated = isinstance(cells[0], (np.ndarray, np.generic))
    if dtype.kind == "f" or not (is_stated or (whole_numbers and not kind) or dtype.kind == "b"):
        dtype = np.dtype((None if kind else floats) or (dtype if is_stated else "float64"))
    return [array.astype(dtype) for array in arrays]


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise UsageError(f"{place}: {brief(str(error), 200).rstrip('.')}. Correct the file.") from error


def are_strings(cells: Sequence[Any]) -> bool:
    """Most, and not any: one slip in a column of numbers is an error."""
    leaves = [cell if is_cell(cell) else next(iter(np.array(cell, object).flat), 0) for cell in cells]
    filled = [leaf for leaf in leaves if _text(leaf) and not isinstance(leaf, Packed)]
    return sum(not is_number(leaf) for leaf in filled) > len(filled) / 2


def _array(cell: Any, kind: str | None, path: Path) -> Array:
    if isinstance(cell, Packed):
        return _unpacked(cell, kind).reshape(cell.shape or -1)
    if kind in ("str", "bytes"):
        given = np.array(cell, object)
        items = [_text(item) if kind == "str" else _content(item, path) for item in given.flat]
        return np.array(items, object).reshape(given.shape)
    if isinstance(cell, Cell):
        return np.array(number_in(cell))
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return np.stack([_array(item, kind, path) for item in cell])
    array = np.asarray(cell)
    if array.dtype == object:  # null
        array = np.array(cell, np.float64)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{brief(repr(cell), 40)} is not a number")
    return array


def _unpacked(packed: Packed, kind: str | None) -> Array:
    if kind not in ("str", "bytes"):
        return np.frombuffer(packed.content, {None: "float32", "number": "float64"}.get(kind, kind))
    items, content, at = [], packed.content, 0
    while at + 4 <= len(content):
        start = at + 4
        items.append(content[start : (at := start + struct.unpack_from("<I", content, at)[0])])
    items = items if at == len(content) else [content]
    return np.array([item.decode() if kind == "str" else item for item in items], object)


def _text(value: Any) -> str:
    if isinstance(value, Cell):
        return value.text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _content(value: Any, path: Path) -> bytes:
    """A file's bytes, its name, or both as Hugging Face's data sets have them."""
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else (path.parent / _text(value)).read_bytes()


def number_in(cell: Cell) -> float:
    text = cell.text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in MISSING or text in _TRUTH:
        return _TRUTH.get(text, math.nan)
    text = re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))", "", text)  # between thousands
    point, group = ",." if cell.decimal_comma else ".,"
    if group in text:
        grouped = re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?", text)
        if not (grouped and (cell.decimal_comma is not None or point in text)):
            raise ValueError(f"{cell.text!r} may have a decimal mark or a mark between thousands; write it as 1234.5")
    plain = text.replace(group, "").replace(point, ".")
    try:
        return int(plain) if re.fullmatch(r"[-+]?\d{1,18}", plain) else float(plain)
    except ValueError:
        raise ValueError(f"{brief(cell.text, 40)!r} is not a number") from None


def _typed(array: Array, kind: str | None) -> Array:
    if kind in (None, "number", "str", "bytes"):
        return array
    with np.errstate(invalid="ignore"):
        typed = array.astype(kind)
    if typed.dtype.kind != "f" and (wrong := typed != array).any():
        raise ValueError(f"the model takes {kind}, which cannot hold {array[wrong].flat[0]}")
    return typed


def _shaped(array: Array, item: Input, whole: bool) -> Array:
    """With its batch axis. Where the model states no shape, a row is one row."""
    if (shape := item.shape) is None:
        return array if whole else array[None]

    def fits(sizes: Sequence[int], stated: Sequence[int]) -> bool:
        return len(sizes) == len(stated) and all(want in (-1, size) for size, want in zip(sizes, stated, strict=True))

    if shape and fits(array.shape, shape[1:]):
        return array[None]
    if fits(array.shape, shape):
        return array
    for flat in ((1, *shape[1:]), shape) if array.ndim <= 1 and shape else ():
        with contextlib.suppress(ValueError):
            return array.reshape(flat)
    raise ValueError(f"it has shape {list(array.shape)}, and a row of {item.name} has {list(shape[1:])}")
