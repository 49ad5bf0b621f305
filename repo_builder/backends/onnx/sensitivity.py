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
    ir.save(model, path := source.with_name("edited.onnx"))
    return runner_of(open_session(path, level=NO_OPTIMISATION, threads=1))


def overflowing(source: Path, names: Collection[str], inputs: Iterable[Arrays]) -> set[str]:
    """The nodes that read or write a finite value too large for fp16."""
    model = ir.load(source)
    touched = {
        str(node.name): [v for v in (*node.inputs, *node.outputs) if v is not None and v.dtype == ir.DataType.FLOAT]
        for node in model.graph
        if node.name in names
    }
    values = list(dict.fromkeys(value for values in touched.values() for value in values))
    model.graph.outputs.clear()
    zero = ir.node("Constant", [], {"value": ir.tensor(np.zeros((), np.float32))})
    model.graph.append(zero)
    for number, value in enumerate(values):
        size, infinite = ir.node("Abs", [value]), ir.node("IsInf", [value])
        finite = ir.node("Where", [infinite.outputs[0], zero.outputs[0], size.outputs[0]])
        peak = ir.Value(name=f"peak_of_{number}", type=value.type)
        model.graph.extend([size, infinite, finite, ir.node("ReduceMax", finite.outputs, outputs=[peak])])
        model.graph.outputs.append(peak)
    run = runner(model, source)
    large = {
        v for item in inputs for v, peak in zip(values, run(item).values(), strict=True) if peak.max() > _FP16_SAFE
    }
    return {name for name, values in touched.items() if not large.isdisjoint(values)}


def simulated(source: Path, names: Collection[str], precision: str) -> Runner:
    """The fp32 graph, with these nodes' values rounded as the precision would round them."""
    model = ir.load(source)
    for number, node in enumerate([node for node in model.graph if node.name in names]):
        for position, value in enumerate(node.inputs[: 2 if precision == "int8" else None]):
            if value is not None and value.dtype == ir.DataType.FLOAT:
                name = f"rounded_{number}_{position}"
                nodes = _to_int8(value, node) if precision == "int8" else _to_half(value, precision, name)
                model.graph.insert_before(node, nodes)
                node.replace_input_with(position, nodes[-1].outputs[0])
        for value in [] if precision == "int8" else [v for v in node.outputs if v.dtype == ir.DataType.FLOAT]:
            half.redirect(value, _to_half(None, precision, str(value.name)), f"{value.name}_exact")
    return runner(model, source)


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
    size, found = math.ceil(len(names) / _MOST_GROUPS), []
    for group in (names[start : start + size] for start in range(0, len(names), size)):
        energy = error_of(simulated(source, group, precision), inputs, exact)
        found += [(name, energy / len(group)) for name in group]
    return sorted(found, key=lambda entry: -entry[1])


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
    return float(
        np.nan_to_num(error / max(np.square(want[ordinary], dtype=np.float64).sum(), 1e-300), nan=1e3).clip(0, 1e3)
    )
