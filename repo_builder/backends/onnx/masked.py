"""Skip the places that a client padded. A model masks them, but computes them all the same."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.accuracy.compare import compare
from repo_builder.backends.onnx import FILE, graphs, observed, packing, sensitivity
from repo_builder.backends.onnx.graphs import Nodes
from repo_builder.domain import Mark
from repo_builder.interfaces import Exported, Job, NotApplicable
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Array, Arrays

_INT64 = int(ir.DataType.INT64)


def to_packed(job: Job) -> Exported:
    assert job.base
    if not job.gate.reference.marks or job.base.facts.get("needs_gpu"):
        raise NotApplicable("the samples hold too little padding")
    source, runs = observed.typed(job.base, job.scratch), observed.runs(job)
    shapes = observed.shapes(source, runs)
    if not (found := harmless_skip(job, source, shapes)):
        raise NotApplicable("no layer can skip the padded places without a change to some answer")
    mark, model = found
    graphs.save_as(model, job.signature, job.folder / FILE)
    return Exported(None, (note(mark),), optimise=job.base.optimise)


def note(mark: Mark) -> str:
    return f"Its per-token layers skip the places where {mark.name} is {mark.value}."


def harmless_skip(job: Job, source: Path, shapes: observed.Shapes) -> tuple[Mark, ir.Model] | None:
    """The first mark whose places can be skipped, wherever they lie, with no change to an answer; and that graph."""
    tolerance, whole = job.gate.tolerance, None
    if job.precision == "fp16":  # a CPU rounds to it only between some operators, and packing changes which
        tolerance = replace(tolerance, coarsest_float="float16")
    for mark in job.gate.reference.marks:
        try:
            if not (model := _skipping(source, shapes, mark, job)):
                continue
            whole = whole or sensitivity.runner(ir.load(source), source)
            skipping = sensitivity.runner(model, source)
            faults = (
                compare(name, got, want, tolerance.allowance(name, want, 0.0)).fault
                for inputs in _marked_anew(job, mark)
                for (name, want), got in zip(whole(inputs).items(), skipping(inputs).values(), strict=True)
            )
            if not (fault := next(filter(None, faults), None)):
                return mark, model
        except Exception as error:
            fault = str(error)
        print(f"The places where {mark.name} is {mark.value} are not skipped: {fault}")
    return None


def unmarked(add: Nodes, marked: ir.Value, mark: Mark, within: ir.Value | None = None) -> tuple[ir.Value, ir.Value]:
    """`packing.pack`'s two tensors, for the places that lack the mark. A row may have only the places `within`."""
    numbers = add("Cast", marked, to=int(ir.DataType.DOUBLE))
    real = add("Not", add("Equal", numbers, np.array(mark.value, np.float64)))
    real = add("And", real, within) if within is not None else real
    # Attention over a row that is all masked weighs every place, and a classifier reads the first, masked or not.
    is_empty = add("Equal", add("ReduceSum", add("Cast", real, to=_INT64), [1]), [0])
    length = add("Gather", add("Shape", marked), np.array(1))
    is_first = add("Equal", add("Range", np.array(0), length, np.array(1)), [0])
    real = add("Or", add("Or", real, is_empty), is_first)
    real = add("And", real, within) if within is not None else real
    counts = add("Cast", real, to=_INT64)
    flat = add("Reshape", counts, [-1])
    numbered = add("Reshape", add("CumSum", flat, np.array(0), exclusive=1), add("Shape", counts), allowzero=1)
    starts = add("Slice", numbered, [0], [1], [1])
    return add("Reshape", add("NonZero", flat), [-1]), add("Where", real, numbered, starts)


def _skipping(source: Path, shapes: observed.Shapes, mark: Mark, job: Job) -> ir.Model | None:
    model, add = ir.load(source), Nodes("masked")
    marked = model.graph.inputs[[spec.name for spec in job.signature.inputs].index(mark.name)]
    seen = packing.Seen(shapes, shapes[str(marked.name)])
    if not packing.pack(model.graph, seen, add, *unmarked(add, marked, mark)):
        return None
    model.graph.extend(add.nodes)
    model.graph.sort()
    return passes.RemoveUnusedNodesPass()(model).model


def _marked_anew(job: Job, mark: Mark) -> Iterator[Arrays]:
    """The fullest sample row, with its padding at either end, in between, nowhere and everywhere."""
    samples = (job.gate.store.inputs(case) for case in job.gate.reference.samples[:32] if case.rows)
    row = max((take_rows(inputs, 0, 1) for inputs in samples), key=lambda r: np.sum(r[mark.name] != mark.value))
    values, rng = row[mark.name], np.random.default_rng(0)
    full = np.resize(values[values != mark.value], values.shape)
    places, half = np.arange(length := values.shape[1]), values.shape[1] // 2
    padded: list[Array] = [places >= end for end in (half, 0, 1, length - 1, length)]
    padded += [places < end for end in (half, 1, length - 1)]
    padded += [rng.random(places.shape) < share for share in (0.3, 0.5, 0.5, 0.8)]
    rows = [row | {mark.name: np.where(where, mark.value, full).astype(values.dtype)} for where in padded]
    size = min(4, job.signature.batch_limit)
    for start in range(0, len(rows), size):
        yield join(rows[start : start + size])
