"""NumPy's files. Of their arrays, only the drawn rows are held."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from repo_builder.errors import UsageError
from repo_builder.inspection.loading.sample_files.drawing import draw
from repo_builder.inspection.loading.sample_files.rows import Drawn, Request, Row, find
from repo_builder.runtime.structure import Array


@dataclass(frozen=True)
class _Stored:
    file: IO[bytes]
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]
    start: int  # of its values in the file

    @classmethod
    def of(cls, file: IO[bytes]) -> "_Stored":
        read_header = npy.read_array_header_2_0
        if npy.read_magic(file) == (1, 0):
            read_header = npy.read_array_header_1_0
        return cls(file, *read_header(file), file.tell())

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def whole(self) -> Array:
        self.file.seek(0)
        return npy.read_array(self.file, allow_pickle=True)

    def rows(self, numbers: Sequence[int]) -> list[object]:
        if self.dtype.hasobject:
            return list(self.whole()[list(numbers)])
        if self.by_column:  # as DataFrame.to_numpy() gives them
            size = self.shape[0] * self.dtype.itemsize
            columns = [self._values(n * size, size)[list(numbers)] for n in range(math.prod(self.shape[1:]))]
            return [row.reshape(self.shape[1:], order="F")[()] for row in np.stack(columns, 1)]
        size = self.row_bytes
        return [self._values(number * size, size).reshape(self.shape[1:])[()] for number in numbers]

    def as_labels(self) -> Iterator[bytes | str]:
        """For each row, something that is equal for equal rows."""
        if self.dtype.hasobject:
            return map(repr, self.whole())
        if self.by_column:
            return (row.tobytes() for row in self.whole())
        size = self.row_bytes
        return (self.file.read(size) for _ in range(self.shape[0]))

    def _values(self, offset: int, size: int) -> Array:
        self.file.seek(self.start + offset)
        values = np.frombuffer(self.file.read(size), self.dtype)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def read(path: Path, request: Request) -> Drawn:
    """Axis 0 counts the rows. Arrays that do not agree on that are one sample."""
    with contextlib.ExitStack() as stack:
        stored = {name: _Stored.of(file) for name, file in _files(path, request, stack).items()}
        if not stored:
            return Drawn([], 0)
        if not request.trust_code and any(array.dtype.hasobject for array in stored.values()):
            raise UsageError(f"{path.name} holds a pickle. Save plain arrays or, to run it, pass --trust-code.")
        lengths = {array.shape[:1] for array in stored.values()}
        if len(lengths) > 1 or () in lengths:
            return Drawn([Row(path.name, {name: array.whole() for name, array in stored.items()}, whole=True)], 1)
        (total,) = lengths.pop()
        quota = request.quota.fitting(sum(array.row_bytes for array in stored.values()))
        if label := find(request.label or "", stored):
            drawn, _ = draw(enumerate(stored[label].as_labels()), quota, itemgetter(1))
            numbers = [number for number, _ in drawn]
        else:
            numbers, _ = draw(range(total), quota)
        columns = [array.rows(numbers) for array in stored.values()]
    rows = [
        Row(f"row {number} of {path.name}", dict(zip(stored, cells, strict=True)))
        for number, *cells in zip(numbers, *columns, strict=True)
    ]
    return Drawn(rows, total)


def _files(path: Path, request: Request, stack: contextlib.ExitStack) -> dict[str, IO[bytes]]:
    """Those of the inputs and the label, or all if none has an input's name."""
    if not zipfile.is_zipfile(path):
        return {"0": stack.enter_context(path.open("rb"))}
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    if named := {find(name, members) for name in request.names} - {None}:
        named.add(find(request.label or "", members))
        members = {name: member for name, member in members.items() if name in named}
    return {name: stack.enter_context(archive.open(member)) for name, member in members.items()}
