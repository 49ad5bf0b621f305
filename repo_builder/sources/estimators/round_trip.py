"""The judge is the user's object on the user's samples. So the way through tensors must not change its answers."""

from collections.abc import Sequence

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime import frames
from repo_builder.runtime.estimator import Estimator
from repo_builder.runtime.structure import Arrays, StructureError
from repo_builder.sources.estimators.parts import Table

ADVICE = "Give it as numbers, strings, categories or dates, and convert it in the pipeline or with get_preprocess()."


def tensors(served: Estimator, table: Table) -> Arrays:
    if served.holder == "frame":
        return {name: frames.to_tensor(table[name], form, name) for name, form in served.forms.items()}
    return {name: frames.to_tensor(np.asarray(table), form, name) for name, form in served.forms.items()}


def answer(served: Estimator, table: Table) -> Arrays | None:
    """None if the model rejects the table."""
    try:
        return served.answer(table)
    except Exception:
        return None


def agree(got: Arrays | None, want: Arrays) -> bool:
    return got is not None and all(_alike(got[name], array) for name, array in want.items())


def _alike(got: np.ndarray, want: np.ndarray) -> bool:
    """A matrix product may round differently for another layout in memory."""
    if got.shape != want.shape or want.dtype.kind != "f":
        return np.array_equal(got, want)
    share = 1e-9 if want.dtype == np.float64 else 1e-5
    return bool(np.allclose(got, want, rtol=share, atol=share * np.nanmax(np.abs(want), initial=0), equal_nan=True))


def check(served: Estimator, tables: Sequence[Table]) -> None:
    for number, table in enumerate(tables):
        if not frames.is_frame(table):
            continue
        try:
            again = served.table(tensors(served, table))
        except StructureError:  # this is reported with the sample's title
            continue
        if number and frames.is_frame(again) and again.equals(table.reset_index(drop=True)):
            continue
        want = answer(served, table)
        # If it rejects the sample as it is, or answers at random, inspection will say so.
        if want is not None and not agree(answer(served, again), want) and agree(answer(served, table), want):
            raise UsageError(f"the model answers differently once {_culprit(served, table, again, want)}. {ADVICE}")


def _culprit(served: Estimator, table: Table, again: Table, want: Arrays) -> str:
    if not frames.is_frame(again):
        return "a sample is a plain matrix, which is how a table with no column names is served"
    for name in table:
        if not agree(answer(served, table.assign(**{name: again[name].set_axis(table.index)})), want):
            return f"column {name}, which is {table[name].dtype}, has travelled as a tensor"
    return "a sample has lost its index, which is not served"
