"""Skip the places that a client padded. A model masks them, but computes them all the same."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.accuracy.compare import compare
from repo_builder.backends.guards import of_onnx
from repo_builder.backends.onnx import FILE, graphs, observed, packing, sensitivity
from repo_builder.backends.onnx.graphs import INT64, Nodes
from repo_builder.domain import Mark
from repo_builder.interfaces import Exported, Job, NotApplicable, Runner
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Array, Arrays


def to_packed(job: Job) -> Exported:
    assert job.base
    if not job.gate.reference.marks or job.base.facts.get("needs_gpu"):
        raise NotApplicable("the samples hold too little padding")
    of_onnx.require_checks_before(job.base)
    source = observed.typed(job.base, job.scratch)
    shapes = observed.shapes(source, observed.runs(job))
    skip = harmless_skip(job, source, shapes)
    if not skip:
        raise NotApplicable("no layer can skip the padded places without a change to some answer")
    mark, model = skip
    graphs.save_as(model, job.signature, job.folder / FILE)
    return Exported(None, (note(mark),), optimise=job.base.optimise, guard=of_onnx.as_for_the_base(job, model))


def note(mark: Mark) -> str:
    return f"Its per-token layers skip the places where {mark.name} is {mark.value}."


def harmless_skip(job: Job, source: Path, shapes: observed.Shapes) -> tuple[Mark, ir.Model] | None:
    """The first mark whose places can be skipped, wherever they lie, with no change to an answer; and that graph."""
    whole: Runner | None = None
    for mark in job.gate.reference.marks:
        try:
            model = _skipping(source, shapes, mark, job)
            if not model:
                continue
            whole = whole or sensitivity.runner(ir.load(source), source)
            fault = _first_difference(job, mark, whole, sensitivity.runner(model, source))
            if not fault:
                return mark, model
        except Exception as error:
            fault = str(error)
        print(f"The places where {mark.name} is {mark.value} are not skipped: {fault}")
    return None


def _first_difference(job: Job, mark: Mark, whole: Runner, skipping: Runner) -> str | None:
    tolerance = job.gate.tolerance
    if job.precision == "fp16":  # a CPU rounds to it only between some operators, and packing changes which
        tolerance = replace(tolerance, coarsest_float="float16")
    for inputs in _marked_anew(job, mark):
        for (name, want), got in zip(whole(inputs).items(), skipping(inputs).values(), strict=True):
            if fault := compare(name, got, want, tolerance.allowance(name, want, 0.0)).fault:
                return fault
    return None


def unmarked(add: Nodes, marked: ir.Value, mark: Mark, within: ir.Value | None = None) -> tuple[ir.Value, ir.Value]:
    """`packing.pack`'s two tensors, for the places that lack the mark. A row may have only the places `within`."""
    numbers = add("Cast", marked, to=int(ir.DataType.DOUBLE))
    real = add("Not", add("Equal", numbers, np.array(mark.value, np.float64)))
    if within is not None:
        real = add("And", real, within)
    # Attention over a row that is all masked weighs every place, and a classifier reads the first, masked or not.
    is_empty = add("Equal", add("ReduceSum", add("Cast", real, to=INT64), [1]), [0])
    length = add("Gather", add("Shape", marked), np.array(1))
    is_first = add("Equal", add("Range", np.array(0), length, np.array(1)), [0])
    real = add("Or", add("Or", real, is_empty), is_first)
    if within is not None:
        real = add("And", real, within)
    counts = add("Cast", real, to=INT64)
    flat = add("Reshape", counts, [-1])
    numbered = add("Reshape", add("CumSum", flat, np.array(0), exclusive=1), add("Shape", counts), allowzero=1)
    starts = add("Slice", numbered, [0], [1], [1])
    kept = add("Reshape", add("NonZero", flat), [-1])
    tokens = add("Where", real, numbered, starts)  # a skipped place gets its own row's first token
    return kept, tokens


def _skipping(source: Path, shapes: observed.Shapes, mark: Mark, job: Job) -> ir.Model | None:
    """The graph that skips this mark's places. None if it has no layer that could."""
    model = ir.load(source)
    add = Nodes("masked")
    marked = model.graph.inputs[[spec.name for spec in job.signature.inputs].index(mark.name)]
    seen = packing.Seen(shapes, shapes[str(marked.name)])
    kept, tokens = unmarked(add, marked, mark)
    if not packing.pack(model.graph, seen, add, kept, tokens):
        return None
    model.graph.extend(add.nodes)
    model.graph.sort()
    return passes.RemoveUnusedNodesPass()(model).model


def _marked_anew(job: Job, mark: Mark) -> Iterator[Arrays]:
    """The fullest sample row, with its padding at either end, in between, nowhere and everywhere."""
    samples = (job.gate.store.inputs(case) for case in job.gate.reference.samples[:32] if case.rows)
    first_rows = (take_rows(inputs, 0, 1) for inputs in samples)
    fullest = max(first_rows, key=lambda row: np.sum(row[mark.name] != mark.value))
    values = fullest[mark.name]
    unpadded = np.resize(values[values != mark.value], values.shape)
    rows = [
        fullest | {mark.name: np.where(is_padded, mark.value, unpadded).astype(values.dtype)}
        for is_padded in _paddings(values.shape[1])
    ]
    size = min(4, job.signature.batch_limit)
    for start in range(0, len(rows), size):
        yield join(rows[start : start + size])


def _paddings(length: int) -> list[Array]:
    """Each says which places of a row are padded."""
    places = np.arange(length)
    rng = np.random.default_rng(0)
    at_the_end = [places >= end for end in (length // 2, 0, 1, length - 1, length)]
    at_the_start = [places < end for end in (length // 2, 1, length - 1)]
    anywhere = [rng.random(places.shape) < share for share in (0.3, 0.5, 0.5, 0.8)]
    return [*at_the_end, *at_the_start, *anywhere]
