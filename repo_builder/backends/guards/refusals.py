"""The named refusals that a graph has: which of them could fail other requests, and how to take those out."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.guards.bounds import axes_of
from repo_builder.backends.guards.origins import READ_SHAPES, Origins, is_refusal, source_of, subgraphs_of
from repo_builder.backends.guards.slices import slice_of

#: Their result has every element of their first input.
KEEP_ALL = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand")
_ANY = ("Add", "Cast", "ReduceMax", "Concat", "Reshape")  # what `Nodes.any` and `one_unless` put after the faults
_ALONG_AN_AXIS = {"ArgMax": 0, "ArgMin": 0, "TopK": -1, "Softmax": -1, "LogSoftmax": -1}  # with its default


def _condition_of(refusal: ir.Node) -> list[ir.Node]:
    """The nodes that decide it, as far back as shapes and other refusals."""

    def is_end(value: ir.Value) -> bool:
        producer = value.producer()
        return producer is not None and (is_refusal(producer) or producer.op_type in READ_SHAPES)

    assert refusal.inputs[1] is not None
    found = slice_of([refusal.inputs[1]], is_end)
    return [*found.nodes, *(producer for value in found.ends if (producer := value.producer()))]


def _is_constant(value: ir.Value | None, number: int | None = None) -> bool:
    constant = None if value is None else ir.convenience.get_const_tensor(source_of(value))
    return constant is not None and (number is None or constant.numpy().ravel().tolist() == [number])


def _is_compared_with_zero(node: ir.Node, comparison: str) -> bool:
    users = node.outputs[0].consumers()
    return all(user.op_type == comparison and _is_constant(user.inputs[1], 0) for user in users)


def concerns_others(refusal: ir.Node, origins: Origins) -> bool:
    """Whether it could fail a good request in a batch.

    One that reads a length cannot, and the proof of batching has tried the number of rows. That leaves their product.
    """
    if origins.of(refusal.inputs[1]):
        return True
    for node in _condition_of(refusal):
        multiplies = node.op_type == "Mul" and not any(map(_is_constant, node.inputs))
        if (multiplies or node.op_type in ("Size", "ReduceProd")) and not _is_compared_with_zero(node, "Equal"):
            return True
    return False


def passes_when_merged(refusal: ir.Node, origins: Origins) -> bool:
    """Whether requests that each pass it also pass together, as with "no id is negative" and not with a sum."""
    nodes = [node for node in _condition_of(refusal) if origins.of(*node.outputs)]
    joins = [node for node in nodes if _joins_rows(node)]
    if not nodes or len(joins) > 1:
        return False
    return all(map(_picks_one_row, joins))


def _joins_rows(node: ir.Node) -> bool:
    if node.op_type in _ALONG_AN_AXIS:
        axes = [node.attributes.get_int("axis", _ALONG_AN_AXIS[node.op_type])]
    elif node.op_type.startswith("Reduce") or node.op_type == "CumSum":
        axes = axes_of(node) or [0]
    else:
        return any(subgraphs_of(node))
    operand = node.inputs[0]
    rank = len(operand.shape) if operand is not None and operand.shape else 1
    return any(axis % rank == 0 for axis in axes)


def _picks_one_row(node: ir.Node) -> bool:
    """Among floats, NaN may win a maximum or not, by its place."""
    operand = node.inputs[0]
    assert operand is not None
    are_flags = source_of(operand, ("Cast", "Concat", "Reshape")).dtype == ir.DataType.BOOL
    if node.op_type == "ReduceSum":
        return are_flags and _is_compared_with_zero(node, "Greater")
    are_whole = operand.dtype is not None and operand.dtype.is_integer()
    return node.op_type in ("ReduceMax", "ReduceMin") and (are_flags or are_whole)


def kept_from_being_negative(graph: ir.Graph) -> set[ir.Value]:
    """The values of which a refusal says so, as one does where torch refuses an index that ONNX would take."""
    values = set()
    for refusal in filter(is_refusal, graph):
        assert refusal.inputs[1] is not None
        test = source_of(refusal.inputs[1], _ANY).producer()
        if test and test.op_type == "Less" and test.inputs[0] is not None and _is_constant(test.inputs[1], 0):
            values.add(source_of(test.inputs[0], KEEP_ALL))
    return values


def take_out(model: ir.Model) -> None:
    """Of the graph, every refusal that could fail other requests."""
    origins = Origins(model.graph)
    for refusal in list(filter(is_refusal, model.graph)):
        if concerns_others(refusal, origins):
            bypass(refusal)
    passes.RemoveUnusedNodesPass()(model)


def bypass(refusal: ir.Node) -> None:
    """Have what waits for it go on without it."""
    (one,) = refusal.outputs
    for user in one.consumers():
        if user.op_type == "Expand" and user.inputs[0] is not None:
            waiting = user.inputs[0]
            waiting.type = waiting.type or user.outputs[0].type
            user.outputs[0].replace_all_uses_with(waiting, replace_graph_outputs=True)
    assert refusal.inputs[0] is not None
    one.replace_all_uses_with(refusal.inputs[0], replace_graph_outputs=True)
