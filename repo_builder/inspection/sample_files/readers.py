"""The rows of each kind of file but a table. None reads further than it is asked to, where the format allows."""

import base64
import contextlib
import json
import math
import zipfile
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from repo_builder.errors import UsageError
from repo_builder.inspection.sample_files.rows import Request, Row, find
from repo_builder.inspection.sample_files.values import Packed
from repo_builder.system.extras import required

Rows = Generator[Row, None, None]
FOLDER = "(its folder)"  # the column that is the label of a file in a folder of its class
MEDIA = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"),
)
_MOST_JSON = 256 << 20  # bytes, since it is read whole


def lines(path: Path, _: Request) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row(f"line {number} of {path.name}", {"0": line.rstrip("\n")})


def json_lines(path: Path, request: Request) -> Rows:
    for row in lines(path, request):
        try:
            yield _record(row.title, json.loads(row.cells["0"]))
        except json.JSONDecodeError as error:
            raise UsageError(f"{row.title} is not JSON: {error.msg} at column {error.colno}. Correct it.") from None


def _record(title: str, value: Any) -> Row:
    return Row(title, dict(value) if isinstance(value, Mapping) else {"0": value})


def perf_analyzer_input(path: Path, _: Request) -> Rows:
    """Its `data` has requests, or streams of them. A plain list of records is taken too."""
    if path.stat().st_size > _MOST_JSON:
        raise UsageError(f"{path.name} is over {_MOST_JSON >> 20} MiB, the limit for JSON. Give a part, or use .jsonl.")
    content = json.loads(path.read_text(encoding="utf-8-sig"))
    entries = content.get("data") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UsageError(f'{path.name} has no list under "data". Write it as perf_analyzer\'s --input-data.')
    streams = (e if isinstance(e, list) and e and isinstance(e[0], dict) else [e] for e in entries)
    for number, entry in enumerate(step for stream in streams for step in stream):
        row = _record(f"entry {number} of {path.name}", entry)
        yield Row(row.title, {name: _tensor(value) for name, value in row.cells.items()})


def _tensor(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    content, shape = value.get("content", value), value.get("shape")
    if isinstance(content, dict):
        return Packed(base64.b64decode(content["b64"]), shape)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        content = [base64.b64decode(item["b64"]) for item in content]
    return np.array(content, object).reshape(shape).tolist() if shape else content


def parquet(path: Path, _: Request) -> Rows:
    with required("sklearn", f"reading {path.name}"):
        import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        number = 0
        for batch in file.iter_batches(256, columns=names):
            columns = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
            for cells in zip(*columns, strict=True):
                yield Row(f"row {(number := number + 1)} of {path.name}", dict(zip(names, cells, strict=True)))


def folder(path: Path, _: Request) -> Rows:
    """The classes take turns, or the first samples would all be of one."""
    classes: dict[Path, list[Path]] = {}
    for file in path.rglob("*"):
        name = file.relative_to(path)
        if file.suffix.lower() in MEDIA and file.is_file() and not any(part.startswith(".") for part in name.parts):
            classes.setdefault(name.parent, []).append(name)
    if not classes:
        raise UsageError(f"{path} holds no images or audio. Give it files that end in one of: {', '.join(MEDIA)}.")
    for _turn, name in sorted(pair for names in classes.values() for pair in enumerate(sorted(names))):
        label = {} if Path() in classes else {FOLDER: name.parent.name}
        yield Row(str(name), {"0": (path / name).read_bytes(), **label})


def arrays(path: Path, request: Request) -> Rows:
    """Axis 0 counts the rows. Arrays that do not agree on that are one sample."""
    with contextlib.ExitStack() as stack:
        files: dict[str, IO[bytes]] = {"0": stack.enter_context(path.open("rb"))}
        if zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            files = {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()}
        if named := {find(name, files) for name in request.names} - {None}:
            files = {name: file for name, file in files.items() if name in (*named, find(request.label or "", files))}
        headers = {name: _header(file) for name, file in files.items()}
        if not request.trust_code and any(dtype.hasobject for *_, dtype in headers.values()):
            raise UsageError(f"{path.name} holds a pickle. Save plain arrays or, to run it, pass --trust-code.")
        if len({shape[:1] for shape, *_ in headers.values()} | {()}) != 2 or not all(h[0] for h in headers.values()):
            yield from [Row(path.name, {name: _whole(file) for name, file in files.items()}, whole=True)] * bool(files)
            return
        columns = [_rows(file, *headers[name]) for name, file in files.items()]
        for number, cells in enumerate(zip(*columns, strict=True)):
            yield Row(f"row {number} of {path.name}", dict(zip(files, cells, strict=True)))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _whole(file: IO[bytes]) -> Any:
    file.seek(0)
    return npy.read_array(file, allow_pickle=True)


def _rows(file: IO[bytes], shape: tuple[int, ...], by_column: bool, dtype: np.dtype[Any]) -> Iterator[Any]:
    if by_column or dtype.hasobject:
        return (row for row in _whole(file))
    size = math.prod(shape[1:]) * dtype.itemsize
    return (np.frombuffer(file.read(size), dtype).reshape(shape[1:])[()] for _ in range(shape[0]))
