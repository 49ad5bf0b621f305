"""Rewrite a graph so that chosen nodes compute in fp16 or bf16. Its inputs and outputs keep their types."""

from collections.abc import Collection, Iterator, Sequence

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
    narrowable_inputs = {}
    for node in model.graph:
        if node.op_type in _FUSED and precision == "fp16":
            narrowable_inputs[str(node.name)] = [place for place, value in enumerate(node.inputs) if value is not None]
        if _is_candidate(node, precision) and (positions := _narrow_inputs(node, model.opset_imports[""], precision)):
            narrowable_inputs[str(node.name)] = positions
    return narrowable_inputs


def _is_candidate(node: ir.Node, precision: str) -> bool:
    """Whether it is a standard operator with no graph inside, all of whose values have known types."""
    has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if node.domain or has_subgraph or (precision == "bf16" and node.op_type not in _BF16_OPERATORS):
        return False
    return all(value.dtype is not None for value in (*node.inputs, *node.outputs) if value is not None)


def _narrow_inputs(node: ir.Node, opset: int, precision: str) -> list[int]:
    """The inputs whose type decides that of its fp32 outputs. Empty unless those can all be made narrow so."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    narrow_type = f"tensor({TYPES[precision].name.lower()})"
    may_be_narrow = {rule.type_param_str for rule in schema.type_constraints if narrow_type in rule.allowed_type_strs}
    of_outputs = {variable for _, variable in _floats(node.outputs, schema.outputs)}
    inputs = {place: variable for place, variable in _floats(node.inputs, schema.inputs) if variable in of_outputs}
    if of_outputs <= may_be_narrow and of_outputs == set(inputs.values()):
        return list(inputs)
    return []


def underflowing(model: ir.Model) -> set[str]:
    """The nodes from a guard against zero, such as `clamp(min=1e-9)`, to the division that it protects."""
    tiny: set[ir.Value | None] = set()
    names = set()
    for node in model.graph:
        if _guards_against_zero(node) or (node.op_type in _KEEP_TINY and not tiny.isdisjoint(node.inputs)):
            tiny.update(node.outputs)
        if not tiny.isdisjoint((*node.inputs, *node.outputs)):
            names.add(str(node.name))
    return names


def _guards_against_zero(node: ir.Node) -> bool:
    """With a constant that is zero in fp16."""
    if node.op_type not in ("Add", "Clip", "Max"):
        return False
    constants = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
    floors = [abs(tensor.numpy().item()) for tensor in constants if tensor.size == 1 and tensor.dtype == _FLOAT]
    return any(0 < floor < _LEAST_FP16 for floor in floors)


def bias_of(node: ir.Node) -> ir.Value | None:
    """What a MultiHeadAttention node adds to its scores, if anything."""
    if node.op_type == "MultiHeadAttention" and len(node.inputs) > BIAS:
        return node.inputs[BIAS]
    return None


def bound_biases(model: ir.Model) -> None:
    """A mask for attention holds the least fp32 number. One that fp16 can hold hides a token as well."""
    add = Nodes("bounded")
    for node in model.graph:
        if bias := bias_of(node):
            spread = bias.producer()  # the Expand that `fusing` put there
            assert spread is not None
            assert spread.inputs[0] is not None
            bounded = add("Max", spread.inputs[0], np.array(-30_000, np.float32))
            bounded.type = bias.type
            spread.replace_input_with(0, bounded)
    model.graph.extend(add.nodes)
    model.graph.sort()


def _floats(
    values: Sequence[ir.Value | None], formal: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> Iterator[tuple[int, str]]:
    """The position and type variable of each fp32 value. The last formal parameter may stand for many."""
    for position, value in enumerate(values):
        if value is not None and value.dtype == _FLOAT:
            yield position, formal[min(position, len(formal) - 1)].type_str


def narrow(model: ir.Model, names: Collection[str], precision: str) -> None:
    """Have these nodes compute in the narrow type, with casts wherever they meet others."""
    graph = model.graph
    dtype = TYPES[precision]
    positions = narrowable(model, precision)
    narrowed: dict[ir.Value, ir.Value] = {}  # by fp32 value

    def narrow_form(value: ir.Value, user: ir.Node) -> ir.Value:
        if value.is_initializer() and value.const_value is not None:
            weights = ir.tensor(value.const_value.numpy().astype(dtype.numpy()), name=f"{value.name}_{precision}")
            constant = ir.Value(name=weights.name, type=ir.TensorType(dtype), shape=value.shape, const_value=weights)
            graph.register_initializer(constant)
            return constant
        node = cast(value, dtype, f"{value.name}_{precision}")
        graph.insert_before(user, node)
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
    assert producer is not None
    assert producer.graph is not None
    value.name = new_name
    nodes[-1].outputs[0].shape = value.shape
    value.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
    nodes[0].replace_input_with(0, value)
    producer.graph.insert_after(producer, nodes)
