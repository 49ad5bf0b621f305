"""Run the layers that treat each token alone on the real tokens only, and pad again for the rest, such as attention.

A value holds tokens if its shape is [rows, length, channels] or [length, rows, channels], or has those two axes as one.
Packed, it keeps its rank, as [1, tokens, channels] or [tokens, channels], so no node's attributes need to change.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from repo_builder.backends.onnx.graphs import Nodes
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
    shapes: Shapes
    sizes: Sequence[tuple[int, ...]]  # the rows and the length of each run


@dataclass(frozen=True)
class _Layout:
    rows_first: bool
    rank: int
    channels: int

    @property
    def packed(self) -> list[int]:
        return [1, -1, self.channels][-self.rank :]


_Layouts = dict[ir.Value | None, _Layout]


def pack(graph: ir.Graph, seen: Seen, add: Nodes, kept: ir.Value, tokens: ir.Value) -> bool:
    """`kept` is each token's place among the rows' places, and `tokens` is the token for each, as [rows, length]."""
    layouts = _layouts(graph, seen)
    able = [node for node in _unmasked(graph, layouts) if _is_per_token(node, layouts, seen)]
    if not (chosen := _around_products(able)):
        return False
    rows, length = (add("Gather", add("Shape", tokens), [axis]) for axis in (0, 1))
    tails = dict(_tails(graph, chosen, layouts))
    _run_on(add, [node for node in chosen if not any(node in t for t in tails.values())], layouts, kept, tokens)
    for place, tail in tails.items():
        numbers = add("Range", np.array(0), add("Squeeze", rows), np.array(1))
        picked = add("Add", add("Mul", numbers, length), add("Mod", [place], length))
        own = add("Expand", add("Unsqueeze", numbers, [1]), add("Shape", tokens))
        _run_on(add, [node for node in chosen if node in tail], layouts, picked, own)
    return True


def _tails(graph: ir.Graph, chosen: Sequence[ir.Node], layouts: _Layouts) -> Iterator[tuple[int, set[ir.Node]]]:
    """A classifier reads one place of each row. Yields that place, and the nodes whose other places nothing reads."""
    readers: dict[int, set[ir.Node]] = {}
    for node in (node for node in graph if node.op_type == "Gather" and node.inputs[0] in layouts):
        layout, index = layouts[node.inputs[0]], node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1])
        if index and index.size == 1 and layout.rank == 3 and node.attributes.get_int("axis", 0) == layout.rows_first:
            readers.setdefault(index.numpy().item(), set()).add(node)
    for place, picks in readers.items():
        tail: set[ir.Node] = set()
        for node in reversed(chosen):
            users = {user for user in node.successors() if user.op_type != "Shape"}
            if users and users <= tail | picks and not any(value.is_graph_output() for value in node.outputs):
                tail.add(node)
        if any(node.op_type in _PRODUCTS for node in tail):
            yield place, tail


def _run_on(add: Nodes, chosen: Sequence[ir.Node], layouts: _Layouts, kept: ir.Value, tokens: ir.Value) -> None:
    rows, length = (add("Gather", add("Shape", tokens), [axis]) for axis in (0, 1))
    turned = add("Add", add("Mul", add("Mod", kept, length), rows), add("Div", kept, length))
    places, sources = {True: kept, False: turned}, {True: tokens, False: add("Transpose", tokens)}
    packed: dict[ir.Value, ir.Value] = {}

    def packed_form(value: ir.Value | None) -> ir.Value:
        assert value is not None
        if value not in packed:
            layout = layouts[value]
            listed = add("Gather", add("Reshape", value, [-1, layout.channels]), places[layout.rows_first])
            packed[value] = add("Reshape", listed, layout.packed)
        return packed[value]

    for node in chosen:
        if node.op_type in _REARRANGING:
            results = [add("Reshape", packed_form(node.inputs[0]), layouts[node.outputs[0]].packed)]
        else:
            given = [packed_form(value) if value in layouts else value for value in node.inputs]
            results = list(add.like(node, given))
        for old, result in zip(node.outputs, results, strict=True):
            layout = layouts[old]
            source = sources[layout.rows_first]
            listed = add("Reshape", result, [-1, layout.channels])
            padded = add("Gather", listed, source if layout.rank == 3 else add("Reshape", source, [-1]))
            old.replace_all_uses_with(padded, replace_graph_outputs=True)
            packed[padded], layouts[padded] = result, layout


def _layouts(graph: ir.Graph, seen: Seen) -> _Layouts:
    def order(value: ir.Value | None) -> bool | None:
        leading = [shape[:2] for shape in seen.shapes.get(str(value and value.name), ())]
        return True if leading == list(seen.sizes) else False if leading == [s[::-1] for s in seen.sizes] else None

    layouts: _Layouts = {}
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        shapes, node = seen.shapes.get(str(value.name), []), value.producer()
        if len({(len(shape), shape[-1:]) for shape in shapes}) != 1:
            continue
        rows_first = order(value) if len(shapes[0]) == 3 else None
        if node and [shape[:-1] for shape in shapes] == [(math.prod(size),) for size in seen.sizes]:
            inherited = (layouts[given].rows_first for given in node.inputs if given in layouts)
            rows_first = order(node.inputs[0]) if node.op_type == "Reshape" else None
            rows_first = next(inherited, None) if rows_first is None else rows_first
        if rows_first is not None and shapes[0][-1]:
            layouts[value] = _Layout(rows_first, len(shapes[0]), shapes[0][-1])
    return layouts


def _unmasked(graph: ir.Graph, layouts: Collection[ir.Value | None]) -> Iterator[ir.Node]:
    """Not those that read tokens straight from the inputs. Applying a mask decides what the padded places hold."""
    learned: set[ir.Value | None] = set()
    for node in graph:
        is_table = node.op_type == "Gather" and node.inputs[0] is not None and node.inputs[0].const_value is not None
        if is_table or node.op_type in _PRODUCTS or (node.op_type != "Shape" and not learned.isdisjoint(node.inputs)):
            learned.update(node.outputs)
        if node.op_type in _PRODUCTS or all(value in learned for value in node.inputs if value in layouts):
            yield node


def _is_per_token(node: ir.Node, layouts: _Layouts, seen: Seen) -> bool:
    if node.domain or not all(value in layouts for value in node.outputs) or not node.inputs:
        return False
    result, first = layouts[node.outputs[0]], layouts.get(node.inputs[0])
    if node.op_type in _REARRANGING:
        turns = node.op_type == "Transpose"
        return bool(first and first.channels == result.channels and (first.rows_first != result.rows_first) == turns)

    def fixed_shape(value: ir.Value) -> tuple[int, ...] | None:
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        shapes = set(seen.shapes.get(str(value.name), ()))
        return shapes.pop() if len(shapes) == 1 else None

    def is_shared(value: ir.Value | None) -> bool:
        shape = () if value is None else fixed_shape(value)
        return shape is not None and math.prod(shape[:-1]) == 1

    def is_alike(value: ir.Value | None) -> bool:
        return value in layouts and (layouts[value].rows_first, layouts[value].rank) == (result.rows_first, result.rank)

    if node.op_type in _PRODUCTS:
        tokens, weights, *rest = node.inputs
        is_matrix = weights is not None and len(fixed_shape(weights) or ()) == 2
        return is_alike(tokens) and is_matrix and not node.attributes.get_int("transA") and all(map(is_shared, rest))
    along_channels = node.op_type in _BY_AXIS and node.attributes.get_int("axis", -1) in (-1, result.rank - 1)
    return (along_channels or node.op_type in (*_ELEMENTWISE, *_BY_SHAPE)) and all(
        is_alike(value) or is_shared(value) for value in node.inputs
    )


def _around_products(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those that are joined to a matrix product. Anywhere else, packing would cost more than it saves."""
    able, waiting, chosen = set(nodes), [node for node in nodes if node.op_type in _PRODUCTS], set[ir.Node]()
    while waiting:
        if (node := waiting.pop()) in able and node not in chosen:
            chosen.add(node)
            waiting += [*node.predecessors(), *node.successors()]
    return [node for node in nodes if node in chosen]
