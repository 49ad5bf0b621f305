"""Find the values that a network can hand to a later check: those of which each row is that request's own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from repo_builder.backends.guards.sizes import watching
from repo_builder.domain import TensorSpec
from repo_builder.interfaces import Job
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Array, Arrays

_ROWS = 3


def by_row(model: ir.Model, values: Sequence[ir.Value], job: Job) -> dict[ir.Value, TensorSpec]:
    """Those of the values that can be handed on, each with its type and rank.

    The graph runs on a few rows, alone and together in both orders. A value that is the same for two of them shows
    nothing, since the graph might have swapped those.
    """
    rows = _different_rows(job)
    values = [value for value in values if not isinstance(value.type, ir.SequenceType)]
    if len(rows) < 2 or not values:
        return {}
    run = watching(model, values, job.scratch)
    alone = [run(row) for row in rows]
    forwards = run(join(rows))
    backwards = run(join(rows[::-1]))
    found = {}
    for number, value in enumerate(values):
        own = [answers[number] for answers in alone]
        if _keeps_rows(forwards[number], own) and _keeps_rows(backwards[number], own[::-1]):
            found[value] = TensorSpec("", own[0].dtype.name, (-1,) * own[0].ndim)
    return found


def numbered(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(replace(spec, name=f"build_repo.evidence.{number}") for number, spec in enumerate(specs))


def _different_rows(job: Job) -> list[Arrays]:
    """Of one shape, and from the samples where those have enough."""
    wanted = min(_ROWS, job.signature.batch_limit)
    by_shape: dict[object, dict[str, Arrays]] = {}
    for case in job.gate.reference.cases:
        if case.far or case.may_refuse or job.gate.may_refuse(case):
            continue
        inputs = job.gate.store.inputs(case)
        alike = by_shape.setdefault(tuple(shape[1:] for shape in case.shapes), {})
        for number in range(min(case.rows, wanted)):
            row = take_rows(inputs, number, number + 1)
            alike[repr([array.tolist() for array in row.values()])] = row
            if len(alike) == wanted:
                return list(alike.values())
    return list(max(by_shape.values(), key=len, default={}).values())


def _keeps_rows(together: Array, alone: Sequence[Array]) -> bool:
    """Whether each row of a batch is far nearer to what that row gave alone than to what any other gave."""
    if together.dtype.kind not in "biuf" or together.shape[:1] != (len(alone),):
        return False
    if any(own.shape != (1, *together.shape[1:]) for own in alone):
        return False
    numbers = np.nan_to_num(np.concatenate(alone).astype(np.float64), posinf=1e30, neginf=-1e30)
    for place, row in enumerate(np.nan_to_num(together.astype(np.float64), posinf=1e30, neginf=-1e30)):
        distances = [np.abs(row - other).sum() for other in numbers]
        own = distances.pop(place)
        if not 10 * own < min(distances):
            return False
    return True
