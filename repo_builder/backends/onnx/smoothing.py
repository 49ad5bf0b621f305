"""Even out the channels that enter a matrix product, so that int8 loses less of them.

An int8 input has one scale, so a few large channels leave the others a handful of levels. Dividing those channels, and
multiplying their rows of the weights, keeps the product as it was. This is SmoothQuant's idea (Xiao et al., 2023).
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from repo_builder.backends.onnx import graphs, int8, sensitivity
from repo_builder.runtime.structure import Array, Arrays

_UNEVEN = 2  # times the usual channel's peak; evening out less would not pay for the multiplication


def smooth(source: Path, target: Path, names: Collection[str], inputs: Iterable[Arrays]) -> int:
    """Write an fp32 graph with the same answers and node names. Returns how many products changed, perhaps none."""
    model = ir.load(source)
    products: dict[str, list[ir.Node]] = {}  # by their input, which one multiplication serves for all
    for node in model.graph:
        if node.name in names and (value := _input_of(node)):
            products.setdefault(str(value.name), []).append(node)
    if not products:
        return 0
    changed = 0
    for name, peaks in channel_peaks(source, list(products), inputs).items():
        if not peaks.any():
            continue
        usual = np.median(peaks[peaks > 0])
        if peaks.max() > _UNEVEN * usual:
            # The square root shares the unevenness between the input and the weights, which are rounded too.
            _rescale(model.graph, products[name], np.sqrt(np.maximum(peaks / usual, 1)).astype(np.float32))
            changed += len(products[name])
    if changed:
        ir.save(model, target, external_data=f"{target.stem}.data")
    return changed


def _input_of(node: ir.Node) -> ir.Value | None:
    """The input of a product whose channels are on the last axis, and whose matrix of weights is its own."""
    if node.op_type not in int8.PRODUCTS or node.attributes.get_int("transA"):
        return None
    value, weights = node.inputs[:2]
    if value is None or value.const_value is not None or weights is None or weights.const_value is None:
        return None
    is_shared = len(weights.uses()) != 1 or weights.is_graph_output()
    if is_shared or len(weights.const_value.shape) != 2:
        return None
    return value


def channel_peaks(source: Path, names: Sequence[str], inputs: Iterable[Arrays]) -> dict[str, Array]:
    """The largest finite size of each channel of these values."""
    model = ir.load(source)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    for number, name in enumerate(names):
        size = ir.Value(name=f"size_of_{number}", type=ir.TensorType(ir.DataType.FLOAT))
        model.graph.append(ir.node("Abs", [values[name]], outputs=[size]))
        model.graph.outputs.append(size)
    run = sensitivity.runner(model, source)
    peaks: Arrays = {}
    for arrays in inputs:
        for name, sizes in zip(names, run(arrays).values(), strict=True):
            largest = sizes.max(tuple(range(sizes.ndim - 1)), initial=0, where=np.isfinite(sizes))
            peaks[name] = np.maximum(peaks.get(name, 0), largest)
    return peaks


def _rescale(graph: ir.Graph, products: Sequence[ir.Node], factors: Array) -> None:
    """Divide the channels of these products' one input by the factors, and multiply their weights to match."""
    name = f"{products[0].name}_smoothing"
    inverse = graphs.initializer(graph, f"{name}_factors", 1 / factors)
    evened = ir.Value(name=f"{name}_output", type=ir.TensorType(ir.DataType.FLOAT))
    graph.insert_before(products[0], ir.node("Mul", [products[0].inputs[0], inverse], outputs=[evened], name=name))
    for node in products:
        weights = node.inputs[1]
        assert weights is not None
        assert weights.const_value is not None
        rows = factors if node.attributes.get_int("transB") else factors[:, None]
        weights.const_value = ir.tensor(weights.const_value.numpy() * rows, name=weights.name)
        node.replace_input_with(0, evened)
