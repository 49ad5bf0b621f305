"""Samples from a file of data. A reader draws some of its rows, and these are then fitted to the model's inputs."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from repo_builder.errors import RepoBuilderError, UsageError, describe
from repo_builder.inspection.loading.sample_files import (
    arrays,
    chats,
    dataframes,
    folders,
    parquet,
    tables,
    text_files,
    values,
)
from repo_builder.inspection.loading.sample_files.drawing import Quota, draw
from repo_builder.inspection.loading.sample_files.headers import TEXT_WORDS
from repo_builder.inspection.loading.sample_files.pairing import Paired, listed, pair
from repo_builder.inspection.loading.sample_files.rows import Cell, Drawn, Reader, Request, Row, find, folded
from repo_builder.interfaces import Input, LoadedModel, TextGenerator, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime.structure import Array
from repo_builder.worker.user_code import running

_READERS: dict[str, Reader] = {
    **dict.fromkeys((".npz", ".npy"), arrays.read),
    **dict.fromkeys((".csv", ".tsv"), tables.read),
    **dict.fromkeys((".jsonl", ".ndjson"), text_files.json_lines),
    ".parquet": parquet.read,
    ".json": text_files.json_file,
    ".txt": text_files.lines,
}
_STEPS = 8  # neighbouring samples that are drawn together for a model with state


@dataclass(frozen=True)
class _Labelled:
    drawn: Drawn
    columns: list[str]  # but for the label
    labels: Sequence[object]  # one for each row, which is None if the file has none


def holds_data(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() != ".py"


def reader_of(path: Path) -> Reader:
    if path.is_dir():
        return folders.read
    if path.suffix.lower() not in _READERS:
        raise UsageError(
            f"--dataloader cannot tell from its suffix how to read {path.name}. Give a folder of images or audio, or "
            f"save it as one of: {', '.join(_READERS)}, or .py for code."
        )
    return _READERS[path.suffix.lower()]


def as_table(path: Path, loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel | None:
    """The model with the file's rows as a DataFrame, if the model takes one and the file holds one."""
    reader = reader_of(path)
    if not loaded_model.samples.with_table or reader not in (tables.read, text_files.json_lines, parquet.read):
        return None
    file = _labelled(path, loaded_model.io.inputs, loaded_model, options)
    rows = file.drawn.rows
    if loaded_model.io.inputs:
        paired = pair(loaded_model.io.inputs, loaded_model.io.names.get("inputs", ()), file.columns, rows, path)
        wanted = [(item, columns[0]) for item, columns in paired]
    else:
        wanted = [(Input(name), name) for name in file.columns]
    is_typed = reader is parquet.read
    frame = dataframes.from_parquet(wanted, file.drawn) if is_typed else dataframes.from_cells(wanted, rows)
    with running(f"the model cannot take the rows of {path.name}", "Make the samples match what the model takes."):
        with_rows = loaded_model.samples.with_table(frame, is_typed)
    if with_rows is None:
        return None
    if any(label is not None for label in file.labels):
        labelled = zip(with_rows.samples.loader, file.labels, strict=True)
        with_rows = with_rows.with_loader(
            [(title, sample, np.array([label])) for (title, sample, _), label in labelled]
        )
    notes = _notes(file, [column for _, column in wanted], len(rows), path)
    return replace(with_rows, notes=(*with_rows.notes, *notes))


def readings(path: Path, loaded_model: LoadedModel, options: ModelOptions) -> list[LoadedModel]:
    """The model with the file's samples: once, or in each way that its cells may be meant, likeliest first."""
    parameters = loaded_model.source.parameters(loaded_model.model)
    inputs = loaded_model.io.inputs or [Input(name, required=name in parameters.required) for name in parameters.names]
    file = _labelled(path, inputs, loaded_model, options)
    rows = file.drawn.rows
    paired = pair(inputs, loaded_model.io.names.get("inputs", ()), file.columns, rows, path)
    floats = next((array.dtype.name for array in loaded_model.weights.arrays), None)
    by_name = all(parameters.accepts(item.name) for item, _ in paired)

    def reading(texts: Sequence[str], whole_numbers: bool) -> LoadedModel:
        by_input = []
        for item, columns in paired:
            typed = replace(item, dtype="str") if columns[0] in texts else item
            by_input.append((item, values.of_input(typed, columns, rows, path, floats, whole_numbers)))
        samples = list(_samples(by_input, rows, file.labels, loaded_model.samples.rows, by_name))
        # There are more where a row turned out to be a whole batch.
        loader, _ = draw(samples, Quota(options.max_samples))
        used_rows = len(rows) * len(loader) // len(samples)
        notes = _notes(file, [name for _, columns in paired for name in columns], used_rows, path)
        return replace(
            loaded_model,
            notes=(*loaded_model.notes, *notes),
            samples=replace(loaded_model.samples, loader=loader, yields_triples=True),
        )

    likeliest, *others = _ways(paired, rows, has_weights=floats is not None)
    possible = [reading(*likeliest)]
    for way in others:
        with contextlib.suppress(UsageError):
            possible.append(reading(*way))
    return possible


def _ways(paired: Paired, rows: Sequence[Row], has_weights: bool) -> list[tuple[list[str], bool]]:
    """To read the inputs whose types are unknown: which columns are text, and whether whole numbers stay whole."""
    untyped = [(item, columns) for item, columns in paired if not item.dtype]
    if not untyped:
        return [([], False)]
    texts = []
    is_table = has_long_numbers = False
    for item, columns in untyped:
        cells = [row.cells.get(name) for row in rows for name in columns]
        if not isinstance(cells[0], Cell):
            continue
        is_table = True
        if len(columns) == 1 and not has_weights and (_is_named_as_text(item) or values.are_codes(cells)):
            texts.append(columns[0])
        has_long_numbers = has_long_numbers or values.has_long_numbers(cells)
    # A spreadsheet saves 2.0 as 2, but no float as a number of 19 digits.
    stay_whole = [False, True] if is_table and not has_long_numbers else [True, False]
    text_choices = [texts, []] if texts else [[]]
    return list(itertools.product(text_choices, stay_whole))


def _is_named_as_text(item: Input) -> bool:
    name = folded(item.name)
    return name in TEXT_WORDS or name.endswith(" text")


def _labelled(path: Path, inputs: Sequence[Input], loaded_model: LoadedModel, options: ModelOptions) -> _Labelled:
    """As many rows as the build uses."""
    stated = options.label
    if not stated or stated.lower() == "none":
        stated = None
    names = [*(item.name for item in inputs), *loaded_model.io.names.get("inputs", ())]
    drawn = _read(path, Request(names, stated, options.trust_code, _quota(inputs, loaded_model, options)))
    if isinstance(loaded_model.model, TextGenerator) and not loaded_model.model.extractor:
        has_template = bool(loaded_model.model.tokenizer.chat_template)
        drawn = replace(drawn, rows=chats.as_prompts(drawn.rows, inputs[0].name, has_template))
    in_any_row = dict.fromkeys(name for row in drawn.rows for name in row.cells)
    label = _label_column(stated, in_any_row, path)
    # An input that only later rows have is not passed over.
    columns = [name for name in in_any_row if name in drawn.rows[0].cells or find(name, names)]
    labels = values.labels(drawn.rows, label) if label else [None] * len(drawn.rows)
    return _Labelled(drawn, [name for name in columns if name not in (label, chats.ANSWER)], labels)


def _quota(inputs: Sequence[Input], loaded_model: LoadedModel, options: ModelOptions) -> Quota:
    in_a_sample = max([loaded_model.samples.rows, *(item.shape[0] for item in inputs if item.shape)])
    neighbours = in_a_sample * _STEPS if options.state else in_a_sample
    return Quota(in_a_sample * options.max_samples, neighbours)


def _label_column(stated: str | None, columns: Collection[str], path: Path) -> str | None:
    """The one that --label names, or else the one that a reader has made of a folder's name or a chat's answer."""
    if not stated:
        return next((name for name in (folders.LABEL, chats.ANSWER) if name in columns), None)
    column = find(stated, columns)
    if not column:
        raise UsageError(f"--label {stated} is not in {path.name}. Choose from: {listed(columns)}.")
    return column


def _read(path: Path, request: Request) -> Drawn:
    try:
        drawn = reader_of(path)(path, request)
    except RepoBuilderError:
        raise
    except UnicodeError:
        raise UsageError(f"{path.name} is not UTF-8 text. Save it as that.") from None
    except Exception as error:
        raise UsageError(f"{path.name} cannot be read: {describe(error, 160)}. Save it again.") from error
    if not drawn.rows:
        raise UsageError(f"{path.name} holds no samples. Give it at least one, like those in production.")
    return drawn


def _notes(file: _Labelled, columns: Sequence[str], rows: int, path: Path) -> list[str]:
    """On what is left out, given the columns and the number of rows that are used."""
    notes = []
    if unused := [name for name in file.columns if name not in columns]:
        notes.append(f"The model does not take these of {path.name}: {listed(unused)}.")
    if rows < file.drawn.total:
        notes.append(
            f"{rows:,} of the {file.drawn.total:,} rows of {path.name} are used, drawn from all over it; "
            "--max-samples raises that, up to 2 GiB."
        )
    return notes


def _samples(
    by_input: Sequence[tuple[Input, Sequence[Array]]],
    rows: Sequence[Row],
    labels: Sequence[object],
    least: int,
    by_name: bool,
) -> Iterator[tuple[Title, object, object]]:
    """Rows go together where the model fixes its batch, or wants several. `by_input` has an array for each row."""
    fixed = max((item.shape[0] for item, arrays in by_input if item.shape and len(arrays[0]) == 1), default=0)
    if len(rows) < fixed:
        raise UsageError(f"the model takes {fixed} rows at a time, and the file has {len(rows)}. Add more.")
    size = max(least, fixed)
    end = len(rows)
    if fixed > 1:  # so it cannot take what is left over
        end -= len(rows) % size
    for start in range(0, end, size):
        part = slice(start, start + size)
        title = _title(rows[part])
        given = [_joined(item, arrays[part], title) for item, arrays in by_input]
        label = None if labels[start] is None else values.unrounded(labels[part])
        if by_name:
            yield title, {item.name: value for (item, _), value in zip(by_input, given, strict=True)}, label
        else:
            yield title, tuple(given), label


def _joined(item: Input, arrays: Sequence[Array], title: str) -> object:
    """One input of one sample. A model that states no type gets its strings as a list."""
    if len({array.shape for array in arrays}) > 1:
        raise UsageError(f"{title} go in one batch, but differ in the shape of {item.name}. Pad them.")
    joined = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    if joined.dtype == object and not item.dtype:
        return joined.tolist()
    return joined


def _title(rows: Sequence[Row]) -> Title:
    if len(rows) == 1:
        return Title(rows[0].title)
    if len(rows) == 2:
        return Title(f"{rows[0].title} and the next")
    return Title(f"{rows[0].title} and the next {len(rows) - 1}")
