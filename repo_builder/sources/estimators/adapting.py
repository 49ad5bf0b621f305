"""Give an estimator its tensors, and turn the user's samples into them without changing what the model gets."""

import copy
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input, LoadedModel, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime import frames
from repo_builder.runtime.estimator import Estimator
from repo_builder.runtime.frames import Form
from repo_builder.runtime.structure import Arrays, StructureError
from repo_builder.sources.estimators import boosters, forms, learned, parts, round_trip, vocabulary
from repo_builder.sources.estimators.parts import Step, Table
from repo_builder.worker.user_code import running

Entry = tuple[object, Table, object]  # a sample's ids, its table and its label


def adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    model = parts.fitted(loaded_model.model)
    if parts.booster_of(model) is not model:
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(model)
    loaded_model = replace(loaded_model, judging=replace(loaded_model.judging, stepwise=parts.is_stepwise(model)))
    if inspect.ismethod(loaded_model.model):
        first_samples, loaded_model = _by_row(loaded_model).peek(1)
        if not any(frames.is_frame(_without_label(sample, None)[0]) for sample in first_samples):
            return loaded_model
    if "get_preprocess" in loaded_model.code.hooks:
        served, _ = _by_the_model(model, None)
        return replace(_by_row(loaded_model), model=served)
    if entries := _entries(loaded_model, options):
        return _with_samples(loaded_model, model, entries, options.label)
    return _without_samples(loaded_model, model, options)


def _by_row(loaded_model: LoadedModel) -> LoadedModel:
    """A dataloader that is a whole DataFrame or Series is a sample for each row."""
    table: Table = loaded_model.samples.loader
    if not (frames.is_frame(table) or frames.is_series(table)):
        return loaded_model
    rows = (table.iloc[row : row + 1] for row in range(len(table)))
    return replace(loaded_model, samples=replace(loaded_model.samples, loader=rows))


def _entries(loaded_model: LoadedModel, options: ModelOptions) -> list[Entry]:
    """One more than the build uses, so that it can say that it left some out."""
    if not loaded_model.samples.has_loader or isinstance(loaded_model.samples.loader, (Mapping, str)):
        return []
    paired = _by_row(loaded_model).with_samples(_without_label)
    with running("the dataloader failed"):
        # Copied, since a loader may fill one buffer again and again.
        return list(map(copy.deepcopy, itertools.islice(paired.samples.loader, options.max_samples + 1)))


def _without_label(sample: Table, label: object) -> tuple[Table, object]:
    if isinstance(sample, (tuple, list)) and len(sample) in (1, 2):
        is_call = frames.is_frame(sample[0]) or (isinstance(sample, tuple) and np.ndim(sample[0]) > 0)
        if is_call and len(sample) == 2:
            return sample[0], np.ravel(sample[1])
        if is_call:
            return sample[0], label
    return sample, label


def _served(model: Step, chosen: dict[str, Form], holder: str) -> Estimator:
    if parts.booster_of(model) is model:
        return Estimator(model, chosen, holder, boosters.task_of(model), boosters.method_of(model))
    if hasattr(model, "predict_proba") and not isinstance(getattr(model, "classes_", None), list):
        return Estimator(model, chosen, holder, "probabilities")
    return Estimator(model, chosen, holder, "labels" if hasattr(model, "classes_") else "prediction")


def _serving(loaded_model: LoadedModel, served: Estimator) -> LoadedModel:
    return replace(
        loaded_model,
        model=served,
        io=replace(loaded_model.io, columns={name: form.stated() for name, form in served.forms.items()}),
    )


def _by_the_model(model: Step, default: str | None) -> tuple[Estimator, list[Input]]:
    """What to serve, and its inputs, with no samples to go by.

    `default` is the type of a column about which the model knows nothing.
    """
    if names := learned.column_names(model):
        return _by_named_columns(model, names, default)
    width = learned.width_of(model)
    columns = learned.of_columns(model, width or 1)
    if learned.reads_text(model):
        examples = [text for step in columns[0].vectorisers for text in vocabulary.sentences(step)]
        return _for_texts(model, None), [Input("text", "str", (-1,), examples=examples)]
    return _by_matrix_columns(model, columns, width)


def _by_named_columns(model: Step, names: list[str], default: str | None) -> tuple[Estimator, list[Input]]:
    columns = dict(zip(names, learned.of_columns(model, len(names)), strict=True))
    chosen = {
        name: forms.of_model(column) or Form("float64", unused=not column.is_used) for name, column in columns.items()
    }
    inputs = [forms.as_input(name, column) for name, column in columns.items()]
    return _served(model, chosen, "frame"), [replace(spec, dtype=spec.dtype or default) for spec in inputs]


def _by_matrix_columns(model: Step, columns: Sequence[learned.Learned], width: int) -> tuple[Estimator, list[Input]]:
    """One tensor holds them all, so it is of strings if any column is. `width` is 0 if the model does not say."""
    inputs = [forms.as_input("X", column) for column in columns]
    if any(spec.dtype == "str" for spec in inputs):
        form = Form("object", gap=_gap_of(columns))
        dtype = "str"
    else:
        form = Form("float64")
        dtype = "number"
    drawn = []
    for seed, spec in enumerate(inputs):
        choices = spec.examples if len(spec.examples) else learned.SPREAD
        drawn.append(np.random.default_rng(seed).choice(np.array(choices, form.tensor), 64))
    examples = frames.to_tensor(np.stack(drawn, 1), form, "X").tolist()
    shape = (-1, width) if width else None
    return _served(model, {"X": form}, "array"), [Input("X", dtype, shape, examples=examples)]


def _gap_of(columns: Sequence[learned.Learned]) -> str | None:
    """What "" stands for in a matrix of strings."""
    if any("" in column.cells or column.vectorisers for column in columns):
        return None
    return next((gap for column in columns for gap in column.gaps), "NaN")


def _without_samples(loaded_model: LoadedModel, model: Step, options: ModelOptions) -> LoadedModel:
    """They are yet to be read from a file, or made up."""
    served, inputs = _by_the_model(model, None if options.dataloader else "number")
    described = _serving(loaded_model, served).with_inputs(inputs)
    if served.holder == "frame":
        if not options.dataloader:
            described = described.with_inputs(_as_text(item, served.forms[item.name]) for item in inputs)
        return _awaiting_file(described, model)
    is_unknown = learned.is_opaque(parts.steps_of(model)[0]) and not learned.width_of(model)
    if is_unknown and options.dataloader and options.dataloader.suffix.lower() != ".txt":
        described = described.with_inputs(())  # only the file can say what its columns are
        return _awaiting_file(described, model)
    return described


def _awaiting_file(loaded_model: LoadedModel, model: Step) -> LoadedModel:
    """A file of samples is then read as one DataFrame, which decides the tensors."""
    with_table = partial(_with_file, loaded_model, model)
    return replace(loaded_model, samples=replace(loaded_model.samples, with_table=with_table))


def _as_text(item: Input, form: Form) -> Input:
    if form.tensor != "object":
        return item
    return replace(item, examples=[frames.text_of(cell, form) for cell in item.examples])


def _with_file(loaded_model: LoadedModel, model: Step, frame: Table, is_typed: bool) -> LoadedModel | None:
    if not learned.column_names(model) and not _needs_names(model, frame):
        return None
    chosen = {}
    frame = frame.copy()
    for name, column in zip(frame, learned.of_columns(model, frame.shape[1], frame), strict=True):
        frame[name], chosen[name] = forms.of_file(frame[name], column, is_typed=is_typed)
    served = _served(model, chosen, "frame")
    table = frame.reset_index(drop=True)
    entries = [(Title(title), table.iloc[row : row + 1], None) for row, title in enumerate(frame.index)]
    round_trip.check(served, [table])
    return _with_entries(loaded_model, served, entries)


def _needs_names(model: Step, frame: Table) -> bool:
    """A pipeline that starts with the user's own step has not kept whether it was fitted on a DataFrame."""
    if not learned.is_opaque(parts.steps_of(model)[0]):
        return False
    served = _served(model, {}, "frame")
    named = round_trip.answer(served, frame)
    if named is None or any(len(array) != len(frame) for array in named.values()):
        return False
    are_numbers = all(dtype.kind in "biuf" for dtype in frame.dtypes)
    return not (are_numbers and round_trip.agree(round_trip.answer(served, frame.to_numpy()), named))


def _with_samples(
    loaded_model: LoadedModel, model: Step, entries: list[Entry], label_column: str | None
) -> LoadedModel:
    if any(hasattr(table, "toarray") for _, table, _ in entries):
        raise UsageError("a sample is a sparse matrix, which Triton cannot carry. Give the pipeline that made it.")
    names = learned.column_names(model)
    first = entries[0][1]
    if names:
        entries = [(ids, _as_frame(table, names), label) for ids, table, label in entries]
    if label_column and label_column.lower() != "none":
        entries = [_with_label_from(label_column, *entry) for entry in entries]
    if not names and frames.is_frame(first) and _needs_names(model, entries[0][1]):
        names = list(map(str, entries[0][1].columns))
    if names:
        entries = [(ids, _columns_named(table, names), label) for ids, table, label in entries]
        served = _for_frames(model, [table for _, table, _ in entries])
    else:
        entries = [(ids, _as_rows(model, table), label) for ids, table, label in entries]
        served = _for_rows(model, [table for _, table, _ in entries], first)
    round_trip.check(served, [table for _, table, _ in entries])
    return _with_entries(loaded_model, served, entries)


def _with_entries(loaded_model: LoadedModel, served: Estimator, entries: Sequence[Entry]) -> LoadedModel:
    loader = [(ids, _tensors(served, table, ids), label) for ids, table, label in entries]
    return _serving(loaded_model, served).with_loader(loader)


def _tensors(served: Estimator, table: Table, ids: object) -> Arrays:
    try:
        return round_trip.tensors(served, table)
    except StructureError as error:
        title = ids if isinstance(ids, Title) else "a sample"
        raise UsageError(f"{title} cannot be used: {error}. {round_trip.ADVICE}") from None


def _as_frame(sample: Table, names: list[str]) -> Table:
    import pandas as pd

    if frames.is_frame(sample):
        return sample
    if frames.is_series(sample) or (isinstance(sample, Mapping) and not any(map(np.ndim, sample.values()))):
        return pd.DataFrame([dict(sample)])
    if isinstance(sample, Mapping):
        return pd.DataFrame(sample)
    if isinstance(sample, list) and sample and isinstance(sample[0], Mapping):
        return pd.DataFrame(sample)
    rows = sample if isinstance(sample, np.ndarray) else np.array(sample, object)
    return pd.DataFrame(np.atleast_2d(rows), columns=names).infer_objects()


def _with_label_from(column: str, ids: object, table: Table, label: object) -> Entry:
    if not frames.is_frame(table) or (column not in table and label is not None):
        return ids, table, label
    (series,) = _series_named(table, [column])
    return ids, table.drop(columns=series.name), series.to_numpy()


def _series_named(frame: Table, names: Sequence[str]) -> list[Table]:
    columns = frames.columns_in(frame)
    if missing := [name for name in names if name not in columns]:
        raise UsageError(f"a sample has no column {missing[0]}. It has: {', '.join(map(str, frame.columns))}.")
    return [columns[name] for name in names]


def _columns_named(frame: Table, names: list[str]) -> Table:
    """In the model's order, and under its names."""
    if list(frame.columns) == names:
        return frame
    return frame[[series.name for series in _series_named(frame, names)]].set_axis(names, axis=1)


def _for_frames(model: Step, tables: Sequence[Table]) -> Estimator:
    import pandas as pd

    names = list(tables[0].columns)
    # Joined, columns whose categories differ would no longer be categories.
    is_typed = any(dtype.name == "category" for dtype in tables[0].dtypes)
    columns = learned.of_columns(model, len(names), tables[0] if is_typed else pd.concat(tables))
    pieces = {name: [table[name] for table in tables] for name in names}
    chosen = {name: forms.of_samples(pieces[name], column) for name, column in zip(names, columns, strict=True)}
    return _served(model, chosen, "frame")


def _as_rows(model: Step, sample: Table) -> Table:
    """With a batch axis. A DataFrame stays one, so that the model can be asked about it as it is."""
    if isinstance(sample, Mapping):
        sample = sample["text" if learned.reads_text(model) else "X"]
    if frames.is_frame(sample):
        return sample
    array = np.asarray(sample)
    if array.dtype.kind not in "biuf":
        array = np.array(sample, object)
    return np.array(array, ndmin=1 if learned.reads_text(model) else 2)


def _for_texts(model: Step, sample: Table) -> Estimator:
    """The user's own step gets them as the sample holds them. Even `.str.lower()` depends on a Series' dtype."""
    if not learned.of_columns(model, 1)[0].is_opaque or isinstance(sample, np.ndarray):
        return _served(model, {"text": Form("object")}, "array")
    if isinstance(sample, list):
        return _served(model, {"text": Form("object")}, "list")
    import pandas as pd

    series = sample if frames.is_series(sample) else pd.Series([""])
    dtype = None if series.dtype == "category" else series.dtype.name
    return _served(model, {"text": Form("object", dtype)}, "series")


def _for_rows(model: Step, tables: Sequence[Table], first: Table) -> Estimator:
    if learned.reads_text(model):
        return _for_texts(model, first)
    dtype = np.result_type(*{np.asarray(table).dtype for table in tables})
    if dtype.kind != "O":
        return _served(model, {"X": Form(dtype.name)}, "array")
    columns = learned.of_columns(model, np.shape(tables[0])[1])
    return _served(model, {"X": Form("object", gap=_gap_of(columns))}, "array")
