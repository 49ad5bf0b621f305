"""Free the batch axis of an ONNX graph that was exported for one row."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass


def freed(model: ir.Model) -> ir.Model:
    """It may or may not be right now. An exporter writes the 1 into shapes, which here become "whatever fits"."""
    graph = model.graph
    for value in (value for value in graph.inputs if value.shape is not None and not value.is_initializer()):
        value.shape = ir.Shape(["batch", *list(value.shape or ())[1:]])
    rows = next(value for value in graph.inputs if not value.is_initializer())
    count = ir.node("Gather", [(sizes := ir.node("Shape", [rows])).outputs[0], (first := _constant([0])).outputs[0]])
    graph.insert_before(graph[0], [sizes, first, count])
    reached = {value for value in graph.inputs if not value.is_initializer()}
    for node in list(graph):
        if node.op_type != "Shape" and reached.intersection(node.inputs):
            reached.update(node.outputs)
        for value in node.outputs:
            value.shape = None
        known = node.op_type == "Reshape" and node.inputs[0] in reached and node.inputs[1]
        if known and (tensor := ir.convenience.get_const_tensor(known)) and tensor.numpy()[:1].tolist() == [1]:
            rest = _constant(tensor.numpy()[1:])
            shape = ir.node("Concat", [count.outputs[0], rest.outputs[0]], {"axis": 0})
            graph.insert_before(node, [rest, shape])
            node.replace_input_with(1, shape.outputs[0])
    NameFixPass()(model)
    return model


def _constant(numbers: Any) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.array(numbers, np.int64))})
