"""Samples from a file of data. A reader yields its rows, and these are then fitted to the model's inputs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import RepoBuilderError, UsageError, brief, describe
from repo_builder.inspection.sample_files import dataframes, readers, tables, values
from repo_builder.inspection.sample_files.rows import Reader, Request, Row, find
from repo_builder.inspection.samples import MAX_BYTES
from repo_builder.interfaces import Input, Subject, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime.structure import Array
from repo_builder.worker.user_code import running

_READERS: dict[str, Reader] = {
    **dict.fromkeys((".npz", ".npy"), readers.arrays),
    **dict.fromkeys((".csv", ".tsv"), tables.rows),
    **dict.fromkeys((".jsonl", ".ndjson"), readers.json_lines),
    ".parquet": readers.parquet,
    ".json": readers.perf_analyzer_input,
    ".txt": readers.lines,
}
_OTHERS = (".xlsx", ".xls", ".ods", ".pkl", ".pt", ".h5", ".feather", ".gz", ".zip", *readers.MEDIA)


def holds_data(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (*_READERS, *_OTHERS)


def as_table(path: Path, subject: Subject, options: ModelOptions) -> Subject | None:
    """The subject with the file's rows as a DataFrame, if the model takes one and the file holds one."""
    reader = _READERS.get(path.suffix.lower())
    if not subject.with_table or path.is_dir() or reader not in (tables.rows, readers.json_lines, readers.parquet):
        return None
    rows, label = _labelled_rows(path, subject.inputs, subject, options)
    columns = [name for name in rows[0].cells if name != label]
    if subject.inputs:
        paired = _pair(subject.inputs, subject.names.get("inputs", ()), columns, rows, path)
        wanted = [(item, taken[0]) for item, taken in paired]
    else:
        wanted = [(Input(name), name) for name in columns]
    is_typed = reader is readers.parquet
    frame = dataframes.from_parquet(path, wanted, rows) if is_typed else dataframes.from_cells(wanted, rows)
    with running(f"the model cannot take the rows of {path.name}", "Make the samples match what the model takes."):
        read = subject.with_table(frame, is_typed)
    if read is None:
        return None
    notes = _on_unused(columns, [column for _, column in wanted], path)
    if label:
        labels = values.labels(rows, label)
        loader = [(title, sample, np.array([own])) for (title, sample, _), own in zip(read.loader, labels, strict=True)]
        read = replace(read, loader=loader)
    return replace(read, notes=(*read.notes, *notes))


def readings(path: Path, subject: Subject, options: ModelOptions) -> list[Subject]:
    """The subject with the file's samples: once, or in each way that its numbers may be meant, likeliest first."""
    parameters = subject.source.parameters(subject.model)
    inputs = subject.inputs or [Input(name, required=name in parameters.required) for name in parameters.names]
    rows, label = _labelled_rows(path, inputs, subject, options)
    columns = [name for name in rows[0].cells if name != label]
    paired = _pair(inputs, subject.names.get("inputs", ()), columns, rows, path)
    notes = _on_unused(columns, [name for _, taken in paired for name in taken], path)
    floats = next((array.dtype.name for array in subject.weights.arrays), None)
    labels = values.labels(rows, label) if label else [None] * len(rows)
    by_name = all(parameters.accepts(item.name) for item, _ in paired)

    def reading(whole_numbers: bool) -> Subject:
        arrays = [values.of_input(item, taken, rows, path, floats, whole_numbers) for item, taken in paired]
        loader = list(_samples([item for item, _ in paired], arrays, rows, labels, subject.rows, by_name))
        return replace(subject, loader=loader, yields_triples=True, notes=(*subject.notes, *notes))

    if all(item.dtype for item, _ in paired):
        return [reading(False)]
    is_table = _READERS.get(path.suffix.lower()) is tables.rows  # a spreadsheet saves 2.0 as 2
    return [reading(not is_table), reading(is_table)]


def _labelled_rows(
    path: Path, inputs: Sequence[Input], subject: Subject, options: ModelOptions
) -> tuple[list[Row], str | None]:
    """As many rows as the build uses, and the column that holds their labels."""
    label = None if (options.label or "none").lower() == "none" else options.label
    request = Request([*(item.name for item in inputs), *subject.names.get("inputs", ())], label, options.trust_code)
    together = max([subject.rows, *(item.shape[0] for item in inputs if item.shape)])
    rows = _read(path, request, together * (options.max_samples + 1))
    if label and not (label := find(label, rows[0].cells)):
        raise UsageError(f"--label {options.label} is not in {path.name}. Choose from: {_listed(rows[0].cells)}.")
    return rows, label or find(readers.FOLDER, rows[0].cells)


def _on_unused(columns: Sequence[str], used: Sequence[str], path: Path) -> list[str]:
    unused = [name for name in columns if name not in used]
    return [f"The model does not take these of {path.name}: {_listed(unused)}."] if unused else []


def _read(path: Path, request: Request, most: int) -> list[Row]:
    if not (reader := readers.folder if path.is_dir() else _READERS.get(path.suffix.lower())):
        raise UsageError(f"--dataloader cannot read {path.name}. Give a folder, or one of: {', '.join(_READERS)}, .py.")
    rows, size = list[Row](), 0
    try:
        with contextlib.closing(reader(path, request)) as found:
            for row in itertools.islice(found, most):
                rows.append(row)
                size += sum(len(v) if isinstance(v, bytes) else getattr(v, "nbytes", 0) for v in row.cells.values())
                if size > MAX_BYTES:
                    break
    except RepoBuilderError:
        raise
    except UnicodeError:
        raise UsageError(f"{path.name} is not UTF-8 text. Save it as that.") from None
    except RecursionError:
        raise UsageError(f"{path.name} is nested too deep to hold tensors. Flatten it.") from None
    except Exception as error:
        raise UsageError(f"{path.name} cannot be read: {describe(error, 160)}. Save it again.") from error
    if not rows:
        raise UsageError(f"{path.name} holds no samples. Give it at least one, like those in production.")
    return rows


def _pair(
    inputs: Sequence[Input], renamed: Sequence[str], columns: list[str], rows: Sequence[Row], path: Path
) -> list[tuple[Input, list[str]]]:
    """Each input that the file has, with the columns that it is made of."""
    others = dict(zip((item.name for item in inputs), renamed, strict=False))
    named = {item.name: find(item.name, columns) or find(others.get(item.name, item.name), columns) for item in inputs}
    needed = [item for item in inputs if item.required] or list(inputs[:1])
    if inputs and all(named[item.name] for item in needed):
        return [(item, [column]) for item in inputs if (column := named[item.name])]
    numbers = [name for name in columns if all(values.is_number(row.cells.get(name)) for row in rows[:20])]
    if not inputs:  # it takes *args
        return [(Input(""), columns)] if numbers == columns else [(Input(""), [name]) for name in columns]
    unnamed = all(name.removeprefix("arr_").isdecimal() for name in columns)
    if unnamed and len(needed) <= len(columns) <= len(inputs):
        return [(item, [name]) for item, name in zip(inputs, columns, strict=False)]
    if len(needed) == 1:
        rest = [name for name in columns if name not in named.values()]
        texts = [name for name in rest if name not in numbers]
        is_text = needed[0].dtype in ("str", "bytes") or (not needed[0].dtype and bool(texts))
        taken = texts if is_text and len(rest) > 1 else rest
        if len(taken) == 1 or (not is_text and all(values.is_cell(rows[0].cells[name]) for name in taken) and taken):
            return [(needed[0], taken), *((item, [column]) for item in inputs if (column := named[item.name]))]
    missing = [item.name for item in needed if not named[item.name]]
    raise UsageError(
        f"{path.name} has no {_listed(missing)}, which the model takes. It has: {_listed(columns)}. "
        "Name them as the model does, and any label with --label."
    )


def _samples(
    inputs: Sequence[Input],
    arrays: Sequence[Sequence[Array]],
    rows: Sequence[Row],
    labels: Sequence[Any],
    least: int,
    by_name: bool,
) -> Iterator[tuple[Title, Any, Any]]:
    """Rows go together where the model fixes its batch, or wants several."""
    fixed = max(
        (item.shape[0] for item, own in zip(inputs, arrays, strict=True) if item.shape and len(own[0]) == 1), default=0
    )
    size = max(least, fixed)
    if len(rows) < fixed:
        raise UsageError(f"the model takes {fixed} rows at a time, and the file has {len(rows)}. Add more.")
    for start in range(0, len(rows) - (len(rows) % size if fixed > 1 else 0), size):
        part, given = slice(start, start + size), []
        title = rows[start].title if len(rows[part]) == 1 else f"{rows[start].title} and the next {len(rows[part]) - 1}"
        for item, own in zip(inputs, arrays, strict=True):
            if len({array.shape for array in own[part]}) > 1:
                raise UsageError(f"{title} go in one batch, but differ in the shape of {item.name}. Pad them.")
            joined = np.concatenate(own[part]) if len(own[part]) > 1 else own[start]
            given.append(joined.tolist() if joined.dtype == object and not item.dtype else joined)
        sample = {item.name: value for item, value in zip(inputs, given, strict=True)} if by_name else tuple(given)
        yield (
            Title(title.removesuffix(" 1") if len(rows[part]) == 2 else title),
            sample,
            None if labels[start] is None else np.array(labels[part]),
        )


def _listed(names: Any) -> str:
    return brief(", ".join(names), 200)
