"""Rewrite a graph so that chosen nodes compute in fp16 or bf16. Its inputs and outputs keep their types."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from repo_builder.backends.onnx.graphs import Nodes

TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_FLOAT = ir.DataType.FLOAT
# ONNX Runtime has bf16 kernels for few operators, and these are where the time goes.
_BF16_OPERATORS = ("MatMul", "Gemm", "Conv")
BIAS = 5  # among MultiHeadAttention's inputs
_LEAST_FP16 = 6e-8
_KEEP_TINY = ("Expand", "Reshape", "Unsqueeze", "Squeeze", "Sqrt", "Identity")
# Its own operators have no schema in ONNX. As `fusing` writes them, all their tensors have the one float type.
_FUSED = ("MultiHeadAttention", "SkipLayerNormalization", "BiasGelu", "FastGelu")


def narrowable(model: ir.Model, precision: str) -> dict[str, list[int]]:
    """The nodes whose operator allows the narrow type, each with the positions of the inputs that would take it."""
    allowed, found = f"tensor({TYPES[precision].name.lower()})", {}
    for node in model.graph:
        has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if node.op_type in _FUSED and precision == "fp16":
            found[str(node.name)] = [position for position, value in enumerate(node.inputs) if value is not None]
        if node.domain or has_subgraph or (precision == "bf16" and node.op_type not in _BF16_OPERATORS):
            continue
        if any(value.dtype is None for value in (*node.inputs, *node.outputs) if value is not None):
            continue
        schema = onnx.defs.get_schema(node.op_type, model.opset_imports[""])
        variables = {rule.type_param_str for rule in schema.type_constraints if allowed in rule.allowed_type_strs}
        results = {variable for _, variable in _floats(node.outputs, schema.outputs)}
        inputs = {position: name for position, name in _floats(node.inputs, schema.inputs) if name in results}
        if results and results <= variables and results == set(inputs.values()):
            found[str(node.name)] = list(inputs)
    return found


def underflowing(model: ir.Model) -> set[str]:
    """The nodes from a guard against zero, such as `clamp(min=1e-9)`, to the division that it protects."""
    tiny, found = set[ir.Value | None](), set[str]()
    for node in model.graph:
        fixed = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
        floors = [abs(t.numpy().item()) for t in fixed if t.size == 1 and t.dtype == _FLOAT]
        guards = node.op_type in ("Add", "Clip", "Max") and any(0 < floor < _LEAST_FP16 for floor in floors)
        if guards or (node.op_type in _KEEP_TINY and not tiny.isdisjoint(node.inputs)):
            tiny.update(node.outputs)
        if not tiny.isdisjoint((*node.inputs, *node.outputs)):
            found.add(str(node.name))
    return found


def bound_biases(model: ir.Model) -> None:
    """A mask for attention holds the least fp32 number. One that fp16 can hold hides a token as well."""
    add = Nodes("bounded")
    for node in model.graph:
        if node.op_type == "MultiHeadAttention" and len(node.inputs) > BIAS and (bias := node.inputs[BIAS]):
            spread = bias.producer()
            assert spread is not None and spread.inputs[0] is not None  # noqa: PT018
            bounded = add("Max", spread.inputs[0], np.array(-30_000, np.float32))
            bounded.type = bias.type
            spread.replace_input_with(0, bounded)
    model.graph.extend(add.nodes)
    model.graph.sort()


def _floats(values: Any, formal: Any) -> Iterator[tuple[int, str]]:
    """The position and type variable of each fp32 value. The last formal parameter may stand for many."""
    for position, value in enumerate(values):
        if value is not None and value.dtype == _FLOAT:
            yield position, formal[min(position, len(formal) - 1)].type_str


def narrow(model: ir.Model, names: Collection[str], precision: str) -> None:
    graph, dtype, positions = model.graph, TYPES[precision], narrowable(model, precision)
    narrowed: dict[ir.Value, ir.Value] = {}

    def narrow_form(value: ir.Value, user: ir.Node) -> ir.Value:
        if value.is_initializer() and value.const_value is not None:
            weights = ir.tensor(value.const_value.numpy().astype(dtype.numpy()), name=f"{value.name}_{precision}")
            constant = ir.Value(name=weights.name, type=ir.TensorType(dtype), shape=value.shape, const_value=weights)
            graph.register_initializer(constant)
            return constant
        graph.insert_before(user, node := cast(value, dtype, f"{value.name}_{precision}"))
        return node.outputs[0]

    for node in [node for node in graph if node.name in names]:
        for position in positions[str(node.name)]:
            value = node.inputs[position]
            assert value is not None
            if value not in narrowed:
                narrowed[value] = narrow_form(value, node)
            node.replace_input_with(position, narrowed[value])
        for value in [value for value in node.outputs if value.dtype == _FLOAT]:
            back = cast(None, _FLOAT, str(value.name))
            redirect(value, [back], f"{value.name}_{precision}")
            value.type = ir.TensorType(dtype)
            narrowed[back.outputs[0]] = value
    RemoveUnusedNodesPass()(model)  # the casts back that only other narrow nodes would have read


def cast(value: ir.Value | None, dtype: ir.DataType, name: str) -> ir.Node:
    output = ir.Value(name=name, type=ir.TensorType(dtype))
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output], name=f"cast_to_{name}")


def redirect(value: ir.Value, nodes: list[ir.Node], new_name: str) -> None:
    """Send a node's output through `nodes`. The last one's output must have the name that `value` gives up."""
    producer = value.producer()
    assert producer is not None and producer.graph is not None  # noqa: PT018
    value.name = new_name
    nodes[-1].outputs[0].shape = value.shape
    value.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
    nodes[0].replace_input_with(0, value)
    producer.graph.insert_after(producer, nodes)
