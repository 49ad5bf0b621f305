"""A Parquet file. Only its labels are read whole, and of the rest the row groups that hold a drawn row."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.inspection.loading.sample_files.drawing import draw
from repo_builder.inspection.loading.sample_files.rows import Drawn, Request, Row, find
from repo_builder.system.extras import required
from repo_builder.worker.host import report

if TYPE_CHECKING:
    import pyarrow

# The most that is decoded at a time.
_BATCH_BYTES = 32 << 20
_BATCH_ROWS = 1 << 14


def read(path: Path, request: Request) -> Drawn:
    with required("sklearn", f"reading {path.name}"):
        import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        total = file.metadata.num_rows
        if not total:
            return Drawn([], 0)
        row_bytes = 1 + sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)) // total
        batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        quota = request.quota.fitting(row_bytes)
        if label := find(request.label or "", names):
            batches = file.iter_batches(batch_rows, columns=[label])
            labels = (repr(value) for batch in batches for value in batch.column(0).to_pylist())
            drawn, _ = draw(enumerate(labels), quota, itemgetter(1))
            numbers = [number for number, _ in drawn]
        else:
            numbers, _ = draw(range(total), quota)
        table = pyarrow.Table.from_batches(_taken(file, numbers, batch_rows))
        table = table.replace_schema_metadata(file.schema_arrow.metadata)
    columns = [_cells(table[name].combine_chunks()) for name in names]
    rows = [
        Row(f"row {number + 1} of {path.name}", dict(zip(names, cells, strict=True)))
        for number, *cells in zip(numbers, *columns, strict=True)
    ]
    return Drawn(rows, total, table)


def _taken(
    file: "pyarrow.parquet.ParquetFile", numbers: Sequence[int], batch_rows: int
) -> Iterator["pyarrow.RecordBatch"]:
    """The rows with these numbers, which are in order."""

    def among(start: int, count: int) -> Sequence[int]:
        return numbers[bisect.bisect_left(numbers, start) : bisect.bisect_left(numbers, start + count)]

    start = 0
    for group in range(file.num_row_groups):
        count = file.metadata.row_group(group).num_rows
        if not among(start, count):
            start += count
            continue
        for batch in file.iter_batches(batch_rows, row_groups=[group]):
            if wanted := among(start, len(batch)):
                yield batch.take([number - start for number in wanted])
            start += len(batch)
            report()


def _cells(column: "pyarrow.Array") -> Iterable[object]:
    import pyarrow

    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pyarrow.types.is_integer(column.type) and column.null_count:  # NumPy would make floats of them
        return list(column.to_pylist())
    return list(column.to_numpy(zero_copy_only=False))
