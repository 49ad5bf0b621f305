"""Free the batch axis of an ONNX graph that was exported for one row."""

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import NameFixPass


def freed(model: ir.Model) -> ir.Model:
    """It may or may not be right now. An exporter writes the 1 into shapes, which here become "whatever fits"."""
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for value in inputs:
        if value.shape is not None:
            value.shape = ir.Shape(["batch", *list(value.shape)[1:]])
    sizes = ir.node("Shape", [inputs[0]])
    first_axis = _constant([0])
    rows = ir.node("Gather", [sizes.outputs[0], first_axis.outputs[0]])
    graph.insert_before(graph[0], [sizes, first_axis, rows])
    from_inputs = set(inputs)  # the values that are made of the inputs' values
    for node in list(graph):
        if node.op_type != "Shape" and from_inputs.intersection(node.inputs):
            from_inputs.update(node.outputs)
        for value in node.outputs:
            value.shape = None
        if node.op_type == "Reshape" and node.inputs[0] in from_inputs:
            _free_reshape(graph, node, rows.outputs[0])
    NameFixPass()(model)
    return model


def _free_reshape(graph: ir.Graph, reshape: ir.Node, rows: ir.Value) -> None:
    """If its shape is a constant that starts with 1, have that start with the number of rows."""
    fixed = reshape.inputs[1] and ir.convenience.get_const_tensor(reshape.inputs[1])
    if fixed and fixed.numpy()[:1].tolist() == [1]:
        rest = _constant(fixed.numpy()[1:])
        shape = ir.node("Concat", [rows, rest.outputs[0]], {"axis": 0})
        graph.insert_before(reshape, [rest, shape])
        reshape.replace_input_with(1, shape.outputs[0])


def _constant(numbers: ArrayLike) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.array(numbers, np.int64))})
