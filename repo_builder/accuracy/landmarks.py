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
    batched = gate.reference.signature.batched

    def within_a_row(tensor_shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return [shape[1:] if batched else shape for shape in tensor_shapes]

    alike = [case for case in gate.reference.cases if case.rows and within_a_row(case.shapes) == within_a_row(shapes)]
    if not alike:
        return None
    for case in alike:
        if list(case.shapes) == list(shapes) and not case.is_probe:
            return case
    if not batched:
        return alike[0]
    return _repeated(gate, alike[0], shapes[0][0])


def find(gate: Gate, case_id: str) -> Case:
    """A case of the reference, or one that `case_at` made."""
    original_id, _, rows = case_id.partition(_TIMES)
    case = next(case for case in gate.reference.all_cases if case.id == original_id)
    if rows:
        return _repeated(gate, case, int(rows))
    return case


def _repeated(gate: Gate, original: Case, rows: int) -> Case:
    case = replace(
        original,
        id=f"{original.id}{_TIMES}{rows}",
        kind=original.kind if original.is_probe else "batch",
        title=f"{original.title}, in {rows} rows",
        rows=rows,
        shapes=tuple((rows, *shape[1:]) for shape in original.shapes),
    )

    def repeated(arrays: Arrays) -> Arrays:
        return {name: array[np.arange(rows) % len(array)] for name, array in arrays.items()}

    gate.store.save(case, repeated(gate.store.inputs(original)), repeated(gate.store.answer(original)))
    return case
