"""A case with exactly the shapes at which a backend runs other kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case
from repo_builder.runtime.structure import Arrays

_TIMES = "-times-"


def case_at(gate: Gate, shapes: Sequence[tuple[int, ...]]) -> Case | None:
    """Where rows do not affect each other, a case's rows and their answers can be repeated to any number."""
    skip, cases = gate.reference.signature.batched, gate.reference.cases
    alike = [case for case in cases if [s[skip:] for s in case.shapes] == [s[skip:] for s in shapes] and case.rows]
    if exact := next((case for case in alike if list(case.shapes) == list(shapes) and not case.is_probe), None):
        return exact
    if not (alike and skip):
        return next(iter(alike), None)
    return _repeated(gate, alike[0], shapes[0][0])


def find(gate: Gate, case_id: str) -> Case:
    """A case of the reference, or one that `case_at` made."""
    own, _, rows = case_id.partition(_TIMES)
    case = next(case for case in (*gate.reference.cases, *gate.reference.sequences) if case.id == own)
    return _repeated(gate, case, int(rows)) if rows else case


def _repeated(gate: Gate, old: Case, rows: int) -> Case:
    case = replace(old, id=f"{old.id}{_TIMES}{rows}", title=f"{old.title}, in {rows} rows", rows=rows)
    case = replace(case, kind=old.kind if old.is_probe else "batch", shapes=tuple((rows, *s[1:]) for s in old.shapes))

    def repeated(arrays: Arrays) -> Arrays:
        return {name: array[np.arange(rows) % len(array)] for name, array in arrays.items()}

    gate.store.save(case, repeated(gate.store.inputs(old)), repeated(gate.store.answer(old)))
    return case
