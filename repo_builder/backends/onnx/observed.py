"""Learn the type and shape of every value in a graph by running it, since exporters leave most of them unknown."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.onnx import FILE, sensitivity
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
    ir.save(model, source := scratch / "source.onnx", external_data="source.data")
    return source


def runs(job: Job) -> list[Arrays]:
    """Two inputs that differ on the axes that vary, where the cases allow, and in which no two of those are equal."""
    reference = job.gate.reference
    cases = [case for case in reference.cases if not case.far and not reference.is_beyond(case.shapes)]
    specs = reference.signature.inputs

    def sizes(case: Case) -> list[int]:
        pairs = zip(specs, case.shapes, strict=True)
        return [size for spec, shape in pairs for dim, size in zip(spec.shape[1:], shape[1:], strict=True) if dim < 0]

    chosen: list[Case] = []
    for _ in range(2):
        taken = {0, 1, 2, 3}.union(*map(sizes, chosen))
        chosen.append(min(cases, key=lambda c: (not c.rows, len(taken.intersection(sizes(c))), c.is_probe, sizes(c))))
    inputs = list(map(job.gate.store.inputs, chosen))
    if reference.signature.batch_limit < 2:
        return inputs
    counts = (2, 3) if reference.signature.batch_limit > 2 else (1, 2)
    return [join([take_rows(one, 0, 1)] * rows) for one, rows in zip(inputs, counts, strict=True)]


def shapes(source: Path, runs: Sequence[Arrays]) -> Shapes:
    """`source` has its weights in a file beside it. Values within If and Loop are left out."""
    model = ir.load(source)
    values = [value for node in model.graph for value in node.outputs if isinstance(value.type, ir.TensorType)]
    values.extend(model.graph.inputs)
    model.graph.outputs.clear()
    for number, value in enumerate(values):
        size = ir.Value(name=f"shape_of_{number}", type=ir.TensorType(ir.DataType.INT64))
        model.graph.append(ir.node("Shape", [value], outputs=[size]))
        model.graph.outputs.append(size)
    answers = [list(answer.values()) for answer in map(sensitivity.runner(model, source), runs)]
    return {str(value.name): [tuple(answer[n].tolist()) for answer in answers] for n, value in enumerate(values)}


def declare(model: ir.Model, seen: Shapes) -> None:
    """Axes that had the same sizes on all runs get one name."""
    for value in (*model.graph.inputs, *(value for node in model.graph for value in node.outputs)):
        if len({len(shape) for shape in seen.get(str(value.name), ())}) == 1:
            axes = zip(*seen[str(value.name)], strict=True)
            value.shape = ir.Shape([s[0] if len(set(s)) == 1 else "size_" + "_".join(map(str, s)) for s in axes])
