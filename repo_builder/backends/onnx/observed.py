"""Learn the type and shape of every value in a graph by running it, since exporters leave most of them unknown."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.onnx import FILE, sensitivity
from repo_builder.backends.onnx.graphs import computed_values
from repo_builder.domain import Artifact, Case
from repo_builder.interfaces import Job
from repo_builder.runtime.onnx_session import graph_file
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Arrays

Shapes = dict[str, list[tuple[int, ...]]]  # by a value's name, its shape on each run


def typed(base: Artifact, scratch: Path) -> Path:
    """A copy of its graph for `shapes`, with every value typed and named."""
    model = ir.load(graph_file(base.folder / FILE))
    for step in (passes.ShapeInferencePass(strict_mode=False), passes.NameFixPass()):
        model = step(model).model
    source = scratch / "source.onnx"
    ir.save(model, source, external_data="source.data")
    return source


def runs(job: Job) -> list[Arrays]:
    """Two inputs that differ on the axes that vary, where the cases allow, and in which no two of those are equal."""
    reference = job.gate.reference
    cases = [case for case in reference.cases if not (case.far or case.may_refuse or reference.is_beyond(case.shapes))]
    specs = reference.signature.inputs

    def lengths(case: Case) -> list[int]:
        """Its sizes on the axes that vary, less the first."""
        pairs = zip(specs, case.shapes, strict=True)
        return [size for spec, shape in pairs for dim, size in zip(spec.shape[1:], shape[1:], strict=True) if dim < 0]

    def best_without(taken: set[int]) -> Case:
        def drawbacks(case: Case) -> tuple[bool, int, bool, list[int]]:
            return not case.rows, len(taken.intersection(lengths(case))), case.is_probe, lengths(case)

        return min(cases, key=drawbacks)

    batch_sizes = {0, 1, 2, 3}  # a length that equals one of these could be taken for the batch
    first = best_without(batch_sizes)
    second = best_without(batch_sizes.union(lengths(first)))
    inputs = [job.gate.store.inputs(first), job.gate.store.inputs(second)]
    if reference.signature.batch_limit < 2:
        return inputs
    row_counts = (2, 3) if reference.signature.batch_limit > 2 else (1, 2)
    return [join([take_rows(arrays, 0, 1)] * rows) for arrays, rows in zip(inputs, row_counts, strict=True)]


def shapes(source: Path, runs: Sequence[Arrays]) -> Shapes:
    """`source` has its weights in a file beside it. Values within If and Loop are left out."""
    model = ir.load(source)
    values = [value for value in computed_values(model.graph) if isinstance(value.type, ir.TensorType)]
    return shapes_of(model, [*values, *model.graph.inputs], source, runs)


def shapes_of(model: ir.Model, values: Sequence[ir.Value], source: Path, runs: Sequence[Arrays]) -> Shapes:
    """`model` was loaded from `source`, and is used up."""
    model.graph.outputs.clear()
    for number, value in enumerate(values):
        size = ir.Value(name=f"shape_of_{number}", type=ir.TensorType(ir.DataType.INT64))
        model.graph.append(ir.node("Shape", [value], outputs=[size]))
        model.graph.outputs.append(size)
    answers = [list(answer.values()) for answer in map(sensitivity.runner(model, source), runs)]
    return {
        str(value.name): [tuple(answer[number].tolist()) for answer in answers] for number, value in enumerate(values)
    }


def declare(model: ir.Model, seen: Shapes) -> None:
    """Give each value the shape that it was seen to have, unless its rank changed between the runs."""
    for value in (*model.graph.inputs, *computed_values(model.graph)):
        on_each_run = seen.get(str(value.name), [])
        if len(set(map(len, on_each_run))) == 1:
            value.shape = ir.Shape([_dimension(sizes) for sizes in zip(*on_each_run, strict=True)])


def _dimension(sizes: Sequence[int]) -> int | str:
    """For an axis that had these sizes. Axes that vary, and had the same sizes on all runs, get one name."""
    if len(set(sizes)) == 1:
        return sizes[0]
    return "size_" + "_".join(map(str, sizes))
