"""Files of lines, and JSON."""

import base64
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from repo_builder.errors import UsageError, brief
from repo_builder.inspection.loading.sample_files import chats
from repo_builder.inspection.loading.sample_files.drawing import Quota, draw
from repo_builder.inspection.loading.sample_files.rows import Drawn, Request, Row, find
from repo_builder.inspection.loading.sample_files.values import Packed, blaming

_MOST_JSON = 256 << 20  # bytes, since it is read whole
_DEEPEST = 30  # NumPy 1 has 32 axes, and the batch takes one
_LEAST_STREAMS = 4  # that are drawn, though they must be cut short for it
Numbered = tuple[int, object]  # an entry of a JSON file


@contextlib.contextmanager
def opened(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    with path.open(encoding="utf-8-sig", newline=newline) as file:
        if "\0" in file.read(8):  # UTF-16 with no byte-order mark decodes without an error
            raise UnicodeError
        file.seek(0)
        yield file


def lines(path: Path, request: Request) -> Drawn:
    with opened(path) as file:
        drawn, total = draw(_filled(file), request.quota)
    return Drawn([Row(f"line {number} of {path.name}", {"0": line.rstrip("\n")}) for number, line in drawn], total)


def json_lines(path: Path, request: Request) -> Drawn:
    """A line is parsed only if it is drawn, or for its label."""

    def label_of(numbered: tuple[int, str]) -> str:
        number, line = numbered
        return _label(_parsed(line, path, number, json.loads), request.label)

    with opened(path) as file:
        drawn, total = draw(_filled(file), request.quota, label_of if request.label else None)
    return Drawn([_row(f"line {number} of {path.name}", _parsed(line, path, number)) for number, line in drawn], total)


def json_file(path: Path, request: Request) -> Drawn:
    """perf_analyzer's `data` has requests, or streams of them. A plain list of records is taken too."""

    def label_of(numbered: Numbered) -> str:
        _, entry = numbered
        return _label(entry, request.label)

    if path.stat().st_size > _MOST_JSON:
        raise UsageError(f"{path.name} is over {_MOST_JSON >> 20} MiB, the limit for JSON. Give a part, or use .jsonl.")
    with opened(path) as file:
        entries = _entries(_parsed(file.read(), path), path)
    streams = []
    total = 0
    for entry in entries:
        stream = entry if _is_stream(entry) else [entry]
        streams.append(list(enumerate(stream, total)))
        total += len(stream)
    if total > max(len(streams), request.quota.rows):
        drawn = _of_streams(streams, request.quota.rows)
    else:
        steps = (step for stream in streams for step in stream)
        drawn, _ = draw(steps, request.quota, label_of if request.label else None)
    return Drawn([_with_tensors(_row(f"entry {number} of {path.name}", entry)) for number, entry in drawn], total)


def _filled(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return ((number, line) for number, line in enumerate(file, 1) if not line.isspace())


def _strictly(text: str) -> object:
    def as_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        by_key = dict(pairs)
        if len(by_key) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"it has the key {next(key for key in keys if keys.count(key) > 1)!r} twice")
        return by_key

    return json.loads(text, object_pairs_hook=as_object)


def _parsed(text: str, path: Path, line: int | None = None, parse: Callable[[str], object] = _strictly) -> object:
    """The whole file, or one of its lines."""
    try:
        return parse(text)
    except (ValueError, RecursionError) as error:
        raise _explained(error, path, line) from None


def _explained(error: Exception, path: Path, line: int | None) -> UsageError:
    place = f"line {line} of {path.name}" if line else path.name
    if isinstance(error, RecursionError):
        return _too_deep(place)
    if not isinstance(error, json.JSONDecodeError):
        return UsageError(f"{place}: {brief(str(error), 120)}. Correct the file.")
    advice = "Correct it."
    if line:
        advice = "Correct it: each line must be one whole value."
    elif error.msg == "Extra data":
        advice = "If it has a value on each line, name it .jsonl."
    place = f"line {line or error.lineno} of {path.name}"
    return UsageError(f"{place} is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}. {advice}")


def _too_deep(place: str) -> UsageError:
    return UsageError(f"{place} is nested too deep: the limit is {_DEEPEST} levels. Flatten it.")


def _label(value: object, label: str | None) -> str:
    if not label or not isinstance(value, dict):
        return ""
    key = find(label, value)
    return repr(value[key]) if key else ""


def _row(title: str, value: object) -> Row:
    level = [value]
    for _ in range(_DEEPEST):
        level = [inner for outer in level for inner in _containers_in(outer)]
    if level:
        raise _too_deep(title)
    return Row(title, value if isinstance(value, dict) else {"0": value})


def _containers_in(value: object) -> list[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, (list, dict))]


def _entries(content: object, path: Path) -> list[Any]:
    if chats.is_chat(content) or (isinstance(content, dict) and chats.is_chat(content.get("messages"))):
        return [content]
    entries = content.get("data") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UsageError(
            f'{path.name} has no list under "data". Write it as a list of rows, or as perf_analyzer\'s --input-data.'
        )
    if isinstance(content, dict) and "columns" in content:  # pandas' orient="split"
        return [dict(zip(map(str, content["columns"]), entry, strict=True)) for entry in entries]
    return entries


def _is_stream(entry: object) -> bool:
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], dict) and not chats.is_chat(entry)


def _of_streams(streams: Sequence[list[Numbered]], most: int) -> list[Numbered]:
    """Whole streams, or the starts of those that are long."""
    length = min(max(map(len, streams)), max(1, most // min(len(streams), _LEAST_STREAMS)))
    drawn, _ = draw(streams, Quota(most // length))
    return [step for stream in drawn for step in stream[:length]]


def _with_tensors(row: Row) -> Row:
    cells = {}
    for name, value in row.cells.items():
        with blaming(f"{row.title}, column {name}"):
            cells[name] = _tensor(value)
    return Row(row.title, cells)


def _tensor(value: object) -> object:
    """From perf_analyzer's forms. object other value stays as it is."""
    if not isinstance(value, dict) or not value.keys() <= {"content", "shape", "b64"}:
        return value
    content = value.get("content", value)
    shape = value.get("shape")
    if shape and not all(isinstance(size, int) for size in shape):
        raise ValueError(f"its shape is {json.dumps(shape)}, and must be a list of whole numbers")
    if _is_encoded(content):
        return Packed(base64.b64decode(content["b64"]), shape)
    if isinstance(content, list) and all(map(_is_encoded, content)):
        content = [base64.b64decode(item["b64"]) for item in content]
    if shape:
        return np.array(content, object).reshape(shape).tolist()
    return content


def _is_encoded(value: object) -> bool:
    return isinstance(value, dict) and "b64" in value
