"""Find the nodes that a lower precision would overflow, or disturb most, by running edited fp32 graphs on the CPU.

ONNX Runtime's CPU kernels compute fp16 in fp32 and have no bf16, so the real graph would show little of either.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from repo_builder.accuracy.compare import scale_of
from repo_builder.backends.onnx import half
from repo_builder.interfaces import Runner
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, open_session, runner_of
from repo_builder.runtime.structure import Array, Arrays

_FP16_SAFE = 0.9 * 65504
_MOST_GROUPS = 64


def runner(model: ir.Model, source: Path) -> Runner:
    """The edited graph goes beside its source, whose weights it shares."""
    path = source.with_name("edited.onnx")
    ir.save(model, path)
    return runner_of(open_session(path, level=NO_OPTIMISATION, threads=1))


def overflowing(source: Path, names: Collection[str], inputs: Iterable[Arrays]) -> set[str]:
    """The nodes that read or write a finite value too large for fp16."""
    model = ir.load(source)
    touched = {str(node.name): _in_fp32((*node.inputs, *node.outputs)) for node in model.graph if node.name in names}
    values = list(dict.fromkeys(value for of_node in touched.values() for value in of_node))
    _output_peaks(model.graph, values)
    run = runner(model, source)
    too_large = set()
    for arrays in inputs:
        for value, peak in zip(values, run(arrays).values(), strict=True):
            if peak.max() > _FP16_SAFE:
                too_large.add(value)
    return {name for name, of_node in touched.items() if not too_large.isdisjoint(of_node)}


def _in_fp32(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.dtype == ir.DataType.FLOAT]


def _output_peaks(graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    """Have the graph give the largest finite magnitude of each of these values, and nothing else."""
    graph.outputs.clear()
    zero = ir.node("Constant", [], {"value": ir.tensor(np.zeros((), np.float32))})
    graph.append(zero)
    for number, value in enumerate(values):
        size = ir.node("Abs", [value])
        infinite = ir.node("IsInf", [value])
        finite = ir.node("Where", [infinite.outputs[0], zero.outputs[0], size.outputs[0]])
        peak = ir.Value(name=f"peak_of_{number}", type=value.type)
        graph.extend([size, infinite, finite, ir.node("ReduceMax", finite.outputs, outputs=[peak])])
        graph.outputs.append(peak)


def simulated(source: Path, names: Collection[str], precision: str) -> Runner:
    """The fp32 graph, with these nodes' values rounded as the precision would round them."""
    model = ir.load(source)
    for number, node in enumerate([node for node in model.graph if node.name in names]):
        if precision == "int8":
            _round_to_int8(model.graph, node)
        else:
            _round_to_half(model.graph, node, precision, f"rounded_{number}")
    return runner(model, source)


def _round_to_int8(graph: ir.Graph, node: ir.Node) -> None:
    """Its input and its weights. A bias and a result have more bits."""
    for position, value in enumerate(node.inputs[:2]):
        if value is not None and value.dtype == ir.DataType.FLOAT:
            _feed(graph, _to_int8(value, node), node, position)


def _round_to_half(graph: ir.Graph, node: ir.Node, precision: str, prefix: str) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None and value.dtype == ir.DataType.FLOAT:
            _feed(graph, _to_half(value, precision, f"{prefix}_{position}"), node, position)
    for value in _in_fp32(node.outputs):
        half.redirect(value, _to_half(None, precision, str(value.name)), f"{value.name}_exact")


def _feed(graph: ir.Graph, nodes: list[ir.Node], user: ir.Node, position: int) -> None:
    """Make the last of these new nodes the user's input at this position."""
    graph.insert_before(user, nodes)
    user.replace_input_with(position, nodes[-1].outputs[0])


def _to_half(value: ir.Value | None, precision: str, name: str) -> list[ir.Node]:
    down = half.cast(value, half.TYPES[precision], f"{name}_narrow")
    return [down, half.cast(down.outputs[0], ir.DataType.FLOAT, name)]


def _to_int8(value: ir.Value, user: ir.Node) -> list[ir.Node]:
    if value.const_value is None:
        down = ir.node("DynamicQuantizeLinear", [value], num_outputs=3)
        return [down, ir.node("DequantizeLinear", down.outputs)]
    weights = value.const_value.numpy()
    transposed = user.attributes.get_int("transB")
    channel = 0 if user.op_type == "Conv" or transposed else weights.ndim - 1
    others = tuple(axis for axis in range(weights.ndim) if axis != channel)
    step = np.maximum(np.abs(weights).max(others, keepdims=True), 1e-30) / 64
    return [ir.node("Constant", [], {"value": ir.tensor((np.round(weights / step) * step).astype(np.float32))})]


def ranked(source: Path, names: Sequence[str], precision: str, inputs: Sequence[Arrays]) -> list[tuple[str, float]]:
    """Each node with the error that it alone brings to the outputs, worst first. Neighbours share one trial if many."""
    exact = list(map(simulated(source, (), precision), inputs))
    size = math.ceil(len(names) / _MOST_GROUPS)
    errors = []
    for start in range(0, len(names), size):
        group = names[start : start + size]
        energy = error_of(simulated(source, group, precision), inputs, exact)
        errors += [(name, energy / len(group)) for name in group]
    return sorted(errors, key=lambda entry: -entry[1])


def error_of(run: Runner, inputs: Sequence[Arrays], exact: Sequence[Arrays]) -> float:
    answers = zip(map(run, inputs), exact, strict=True)
    return sum(_energy(got[name], want[name]) for got, want in answers for name in want)


def _energy(got: Array, want: Array) -> float:
    """Squared error over squared size. Such errors from separate nodes roughly add up."""
    if got.shape != want.shape:
        return 1.0
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size else 0.0
    ordinary = np.abs(want) <= scale_of(want)
    error = np.square(got[ordinary] - want[ordinary], dtype=np.float64).sum()
    size = max(np.square(want[ordinary], dtype=np.float64).sum(), 1e-300)
    return float(np.nan_to_num(error / size, nan=1e3).clip(0, 1e3))
