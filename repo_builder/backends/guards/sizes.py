"""The sizes of a graph's values, in terms of a request's own, so that a guard knows them without running the graph."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from repo_builder.backends.onnx import observed, sensitivity
from repo_builder.backends.onnx.graphs import Nodes, computed_values, name_refusals_apart
from repo_builder.domain import Signature
from repo_builder.interfaces import Job
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays

Axis = tuple[str, int]  # of the input with this name


@dataclass(frozen=True)
class Size:
    """A number, times the sizes of these axes."""

    factor: int
    axes: tuple[Axis, ...] = ()

    def computed(self, add: Nodes, inputs: Mapping[str, ir.Value]) -> ir.Value:
        """With shape [1]."""
        size = add("Identity", [self.factor])
        for name, axis in self.axes:
            size = add("Mul", size, add.size(inputs[name], axis))
        return size


def open_axes(signature: Signature) -> list[Axis]:
    return [(spec.name, axis) for spec in signature.inputs for axis, size in enumerate(spec.shape) if size < 0]


def telling_runs(job: Job) -> list[Arrays]:
    """Inputs that differ on every open axis that the cases vary, and reach the greatest size of each."""
    reference = job.gate.reference
    cases = [case for case in reference.cases if not (case.far or case.may_refuse or job.gate.may_refuse(case))]
    cases = [case for case in cases if case.rows]
    names = [spec.name for spec in job.signature.inputs]
    longest = []
    for name, axis in open_axes(job.signature):
        if axis or not job.signature.batched:
            sizes = [case.shapes[names.index(name)][axis] for case in cases]
            longest.append(cases[sizes.index(max(sizes))])
    runs = [job.gate.store.inputs(case) for case in {case.id: case for case in longest}.values()]
    if job.signature.batched:
        runs = [take_rows(inputs, 0, 1) for inputs in runs]
    return [*observed.runs(job), *runs]


def explained(sizes: Sequence[int], runs: Sequence[Arrays], signature: Signature) -> Size | None:
    """The simplest rule that gives these sizes on these runs. None if there is none, or the runs cannot tell."""
    lengths = {(name, axis): [inputs[name].shape[axis] for inputs in runs] for name, axis in open_axes(signature)}
    if any(len(set(seen)) == 1 for seen in lengths.values()):
        return None
    for count in range(3):
        for axes in itertools.combinations(lengths, count):
            products = [math.prod(lengths[axis][run] for axis in axes) for run in range(len(runs))]
            factor = sizes[0] // max(1, products[0])
            if [factor * product for product in products] == list(sizes):
                return Size(factor, axes)
    return None


def watching(model: ir.Model, values: Sequence[ir.Value], scratch: Path) -> Callable[[Arrays], list[Array]]:
    """A function from a request to these values."""
    copy, source = _saved(model, scratch)
    by_name = {value.name: value for value in computed_values(copy.graph)}
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(by_name[value.name] for value in values)
    run = sensitivity.runner(copy, source)
    return lambda inputs: list(run(inputs).values())


def _saved(model: ir.Model, scratch: Path) -> tuple[ir.Model, Path]:
    """A copy to change, and its file."""
    source = scratch / "watched.onnx"
    name_refusals_apart(model)
    ir.save(model, source, external_data="watched.data")
    return ir.load(source), source


class Sizes:
    """From ONNX's own inference where that knows them. For the rest the graph is run, which few graphs need."""

    def __init__(self, model: ir.Model, job: Job) -> None:
        self._model = model
        self._job = job

    @staticmethod
    def stated(value: ir.Value, axis: int) -> int | None:
        """A size that is the same for every request, and known without a run."""
        shape = value.shape if value.const_value is None else value.const_value.shape
        size = None if shape is None else shape[axis]
        return size if isinstance(size, int) else None

    def of(self, value: ir.Value, axis: int) -> Size | None:
        if (size := self.stated(value, axis)) is not None:
            return Size(size)
        shapes = self._seen.get(str(value.name), [])
        if len(set(map(len, shapes))) != 1:
            return None
        return explained([shape[axis] for shape in shapes], self._runs, self._job.signature)

    def shape_of(self, value: ir.Value) -> list[Size] | None:
        """None unless every size is known."""
        shape = value.shape
        if shape is None and str(value.name) not in self._seen:
            return None
        rank = len(self._seen[str(value.name)][0] if shape is None else shape)
        sizes = [size for axis in range(rank) if (size := self.of(value, axis))]
        return sizes if len(sizes) == rank else None

    @cached_property
    def _runs(self) -> list[Arrays]:
        return telling_runs(self._job)

    @cached_property
    def _seen(self) -> observed.Shapes:
        copy, source = _saved(self._model, self._job.scratch)
        values = [*copy.graph.inputs, *computed_values(copy.graph)]
        tensors = [value for value in values if value.name and not isinstance(value.type, ir.SequenceType)]
        return observed.shapes_of(copy, tensors, source, self._runs)
