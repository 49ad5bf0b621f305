"""Run the layers that treat each token alone on the real tokens only, and pad again for the rest, such as attention.

A value holds tokens if its shape is [rows, length, channels] or [length, rows, channels], or has those two axes as one.
Packed, it keeps its rank, as [1, tokens, channels] or [tokens, channels], so no node's attributes need to change.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from repo_builder.backends.onnx.graphs import Nodes, computed_values
from repo_builder.backends.onnx.observed import Shapes

_PRODUCTS = ("MatMul", "MatMulInteger", "Gemm")
_ELEMENTWISE = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sigmoid", "Softplus"),
    *("Sqrt", "Sub", "Tanh", "Where", "QuantizeLinear", "DequantizeLinear"),
)
# Their result has the tokens' axes only if they work along the channels.
_BY_SHAPE = ("Concat", "Split", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum")
_BY_AXIS = ("LayerNormalization", "Softmax", "LogSoftmax")
_REARRANGING = ("Reshape", "Transpose")


@dataclass(frozen=True)
class Seen:
    """What a few runs of the graph showed."""

    shapes: Shapes
    sizes: Sequence[tuple[int, ...]]  # the rows and the length of each run


@dataclass(frozen=True)
class _Layout:
    """How a value holds its tokens."""

    rows_first: bool
    rank: int
    channels: int

    @property
    def packed(self) -> list[int]:
        """The shape of its packed form."""
        return [1, -1, self.channels][-self.rank :]


_Layouts = dict[ir.Value | None, _Layout]


def pack(graph: ir.Graph, seen: Seen, add: Nodes, kept: ir.Value, tokens: ir.Value) -> bool:
    """Pack what can be. False, with the graph unchanged, if that is nothing.

    `kept` is each token's place among the rows' places, and `tokens` is the token for each, as [rows, length].
    """
    layouts = _layouts(graph, seen)
    per_token = [node for node in _unmasked(graph, layouts) if _is_per_token(node, layouts, seen)]
    chosen = _around_products(per_token)
    if not chosen:
        return False
    rows = add.size(tokens, 0)
    length = add.size(tokens, 1)
    tails = dict(_tails(graph, chosen, layouts))
    in_a_tail = {node for tail in tails.values() for node in tail}
    _run_on(add, [node for node in chosen if node not in in_a_tail], layouts, kept, tokens)
    for place, tail in tails.items():  # these keep one token of each row, which then stands in all that row's places
        row_numbers = add("Range", np.array(0), add("Squeeze", rows), np.array(1))
        picked = add("Add", add("Mul", row_numbers, length), add("Mod", [place], length))
        token_of_row = add("Expand", add("Unsqueeze", row_numbers, [1]), add("Shape", tokens))
        _run_on(add, [node for node in chosen if node in tail], layouts, picked, token_of_row)
    return True


def _tails(graph: ir.Graph, chosen: Sequence[ir.Node], layouts: _Layouts) -> Iterator[tuple[int, set[ir.Node]]]:
    """A classifier reads one place of each row. Yields that place, and the nodes whose other places nothing reads."""
    readers_by_place: dict[int, set[ir.Node]] = {}
    for node in graph:
        place = _place_read(node, layouts)
        if place is not None:
            readers_by_place.setdefault(place, set()).add(node)
    for place, readers in readers_by_place.items():
        tail: set[ir.Node] = set()
        for node in reversed(chosen):
            users = {user for user in node.successors() if user.op_type != "Shape"}
            if users and users <= tail | readers and not any(value.is_graph_output() for value in node.outputs):
                tail.add(node)
        if any(node.op_type in _PRODUCTS for node in tail):
            yield place, tail


def _place_read(node: ir.Node, layouts: _Layouts) -> int | None:
    """For a node that picks one fixed place along the length, that place."""
    if node.op_type != "Gather" or node.inputs[0] not in layouts or node.inputs[1] is None:
        return None
    layout = layouts[node.inputs[0]]
    length_axis = 1 if layout.rows_first else 0
    index = ir.convenience.get_const_tensor(node.inputs[1])
    if index and index.size == 1 and layout.rank == 3 and node.attributes.get_int("axis", 0) == length_axis:
        place: int = index.numpy().item()
        return place
    return None


def _run_on(add: Nodes, chosen: Sequence[ir.Node], layouts: _Layouts, kept: ir.Value, tokens: ir.Value) -> None:
    """Put a copy of each node, on the kept tokens, in its place.

    Each result is padded again for whatever reads it. Where only other copies do, that is left unused.
    """
    rows = add.size(tokens, 0)
    length = add.size(tokens, 1)
    kept_length_first = add("Add", add("Mul", add("Mod", kept, length), rows), add("Div", kept, length))
    # Both are by a layout's `rows_first`.
    places = {True: kept, False: kept_length_first}
    sources = {True: tokens, False: add("Transpose", tokens)}
    packed: dict[ir.Value, ir.Value] = {}  # by the padded value

    def packed_form(value: ir.Value | None) -> ir.Value:
        assert value is not None
        if value not in packed:
            layout = layouts[value]
            listed = add("Gather", add("Reshape", value, [-1, layout.channels]), places[layout.rows_first])
            packed[value] = add("Reshape", listed, layout.packed)
        return packed[value]

    def padded_form(result: ir.Value, layout: _Layout) -> ir.Value:
        listed = add("Reshape", result, [-1, layout.channels])
        source = sources[layout.rows_first]
        if layout.rank != 3:
            source = add("Reshape", source, [-1])
        return add("Gather", listed, source)

    for node in chosen:
        if node.op_type in _REARRANGING:
            results = [add("Reshape", packed_form(node.inputs[0]), layouts[node.outputs[0]].packed)]
        else:
            operands = [packed_form(value) if value in layouts else value for value in node.inputs]
            results = list(add.like(node, operands))
        for old, result in zip(node.outputs, results, strict=True):
            padded = padded_form(result, layouts[old])
            old.replace_all_uses_with(padded, replace_graph_outputs=True)
            packed[padded] = result
            layouts[padded] = layouts[old]


def _layouts(graph: ir.Graph, seen: Seen) -> _Layouts:
    """For each value that holds tokens."""
    layouts: _Layouts = {}
    for value in (*graph.inputs, *computed_values(graph)):
        shapes = seen.shapes.get(str(value.name), [])
        if len({(len(shape), shape[-1:]) for shape in shapes}) != 1:  # its rank or its channels vary
            continue
        producer = value.producer()
        has_one_token_axis = [shape[:-1] for shape in shapes] == [(math.prod(size),) for size in seen.sizes]
        if producer and has_one_token_axis:
            rows_first = _order_when_joined(producer, layouts, seen)
        elif len(shapes[0]) == 3:
            rows_first = _has_rows_first(value, seen)
        else:
            continue
        if rows_first is not None and shapes[0][-1]:
            layouts[value] = _Layout(rows_first, len(shapes[0]), shapes[0][-1])
    return layouts


def _has_rows_first(value: ir.Value | None, seen: Seen) -> bool | None:
    """True if its first axes are [rows, length], False if they are [length, rows], and else None."""
    leading = [shape[:2] for shape in seen.shapes.get(str(value and value.name), ())]
    if leading == list(seen.sizes):
        return True
    if leading == [size[::-1] for size in seen.sizes]:
        return False
    return None


def _order_when_joined(producer: ir.Node, layouts: _Layouts, seen: Seen) -> bool | None:
    """The same, for a value that has those two axes as one. Only what it was made from can tell."""
    if producer.op_type == "Reshape":
        rows_first = _has_rows_first(producer.inputs[0], seen)
        if rows_first is not None:
            return rows_first
    return next((layouts[operand].rows_first for operand in producer.inputs if operand in layouts), None)


def _unmasked(graph: ir.Graph, layouts: Collection[ir.Value | None]) -> Iterator[ir.Node]:
    """Not those that read tokens straight from the inputs. Applying a mask decides what the padded places hold."""
    learned: set[ir.Value | None] = set()  # values that have been through weights
    for node in graph:
        is_table = node.op_type == "Gather" and node.inputs[0] is not None and node.inputs[0].const_value is not None
        if is_table or node.op_type in _PRODUCTS or (node.op_type != "Shape" and not learned.isdisjoint(node.inputs)):
            learned.update(node.outputs)
        if node.op_type in _PRODUCTS or all(value in learned for value in node.inputs if value in layouts):
            yield node


def _is_per_token(node: ir.Node, layouts: _Layouts, seen: Seen) -> bool:
    """Whether each token of its result depends on that token alone."""
    if node.domain or not node.inputs or not all(value in layouts for value in node.outputs):
        return False
    result = layouts[node.outputs[0]]
    if node.op_type in _REARRANGING:
        return _only_moves_tokens(node, layouts.get(node.inputs[0]), result)
    if node.op_type in _PRODUCTS:
        tokens, weights, *rest = node.inputs
        is_matrix = weights is not None and len(_fixed_shape(weights, seen) or ()) == 2
        takes_tokens = _is_alike(layouts.get(tokens), result) and not node.attributes.get_int("transA")
        return takes_tokens and is_matrix and all(_is_shared(value, seen) for value in rest)
    along_channels = node.op_type in _BY_AXIS and node.attributes.get_int("axis", -1) in (-1, result.rank - 1)
    if not along_channels and node.op_type not in (*_ELEMENTWISE, *_BY_SHAPE):
        return False
    return all(_is_alike(layouts.get(value), result) or _is_shared(value, seen) for value in node.inputs)


def _only_moves_tokens(node: ir.Node, operand: _Layout | None, result: _Layout) -> bool:
    """A Transpose must swap the rows and the length, and a Reshape must keep their order."""
    if operand is None or operand.channels != result.channels:
        return False
    swaps = operand.rows_first != result.rows_first
    return swaps == (node.op_type == "Transpose")


def _is_alike(operand: _Layout | None, result: _Layout) -> bool:
    return operand is not None and operand.rows_first == result.rows_first and operand.rank == result.rank


def _is_shared(value: ir.Value | None, seen: Seen) -> bool:
    """Whether it is the same for all tokens, as a bias is, or is left out."""
    if value is None:
        return True
    shape = _fixed_shape(value, seen)
    return shape is not None and math.prod(shape[:-1]) == 1


def _fixed_shape(value: ir.Value, seen: Seen) -> tuple[int, ...] | None:
    if value.const_value is not None:
        return tuple(value.const_value.shape.numpy())
    shapes = set(seen.shapes.get(str(value.name), ()))
    return shapes.pop() if len(shapes) == 1 else None


def _around_products(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those that are joined to a matrix product. Anywhere else, packing would cost more than it saves."""
    unreached = set(nodes)
    waiting = [node for node in nodes if node.op_type in _PRODUCTS]
    while waiting:
        node = waiting.pop()
        if node in unreached:
            unreached.remove(node)
            waiting += [*node.predecessors(), *node.successors()]
    return [node for node in nodes if node not in unreached]
