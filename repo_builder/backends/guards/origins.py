"""Which of a request's inputs each value of an ONNX graph follows from.

Only their values count, and not their shapes. Triton merges only requests of one shape, so a bad shape fails no good
request.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

#: Each element of their result is an element of their first input.
MOVERS = frozenset(
    {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile", "Slice", "Split"}
    | {"Gather", "GatherElements", "GatherND"}
)
READ_SHAPES = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")
REFUSED = "refused: "
_MOST_NAMED = 12


def is_refusal(node: ir.Node) -> bool:
    """As `Nodes.one_unless` makes it."""
    return node.op_type == "Reshape" and (node.name or "").startswith(REFUSED)


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


class Origins:
    def __init__(self, graph: ir.Graph) -> None:
        self._names: defaultdict[ir.Value | None, frozenset[str]] = defaultdict(frozenset)
        for value in graph.inputs:
            if value.const_value is None:
                self._names[value] = frozenset([str(value.name)])
        self._follow(graph)

    def of(self, *values: ir.Value | None) -> frozenset[str]:
        """The names of the inputs."""
        return frozenset().union(*(self._names[value] for value in values))

    def _follow(self, graph: ir.Graph) -> None:
        for node in graph:
            if node.op_type == "If":
                self._follow_branches(node)
            elif node.op_type in ("Loop", "Scan"):
                self._follow_loop(node)
            elif node.op_type == "CastLike" or is_refusal(node):
                self._add(node.outputs, self.of(node.inputs[0]))
            elif node.op_type not in READ_SHAPES:
                self._add(node.outputs, self.of(*node.inputs))
                for body in subgraphs_of(node):
                    self._add(body.inputs, self.of(*node.inputs))
                    self._follow(body)
                    self._add(node.outputs, self.of(*body.outputs))

    def _follow_branches(self, node: ir.Node) -> None:
        for branch in subgraphs_of(node):
            self._follow(branch)
            for result, of_branch in zip(node.outputs, branch.outputs, strict=True):
                self._add([result], self.of(of_branch, node.inputs[0]))

    def _follow_loop(self, node: ir.Node) -> None:
        """Each carried value is followed by itself, or a loop's own counter would seem to come from the request."""
        (body,) = subgraphs_of(node)
        for parameter, given in zip(body.inputs, node.inputs, strict=True):
            self._add([parameter], self.of(given))
        if node.op_type == "Loop":
            carried = list(zip(body.inputs[1:], body.outputs, strict=False))
            deciders = [*node.inputs[:2], body.outputs[0]]  # of how long it goes on
        else:
            kept = len(body.inputs) - node.attributes.get_int("num_scan_inputs", 0)
            carried = list(zip(body.inputs[:kept], body.outputs, strict=False))
            deciders = []
        while True:
            before = list(map(self.of, body.inputs))
            self._follow(body)
            self._add(body.inputs, self.of(*deciders))
            for parameter, result in carried:
                self._add([parameter], self.of(result))
            if before == list(map(self.of, body.inputs)):
                break
        results = body.outputs[len(body.outputs) - len(node.outputs) :]
        for number, (result, of_body) in enumerate(zip(node.outputs, results, strict=True)):
            first = node.inputs[2 + number : 3 + number] if node.op_type == "Loop" else ()  # if it never runs
            self._add([result], self.of(of_body, *first, *deciders))

    def _add(self, values: Iterable[ir.Value], names: frozenset[str]) -> None:
        for value in values:
            self._names[value] |= names


def source_of(value: ir.Value, through: Iterable[str] = (*MOVERS, "Cast")) -> ir.Value:
    """The value whose elements this one holds."""
    while (producer := value.producer()) and producer.op_type in through and producer.inputs[0] is not None:
        value = producer.inputs[0]
    return value


def in_words(names: Iterable[str]) -> str:
    """As in "a, b or c". A wide table has too many inputs to name."""
    *others, last = sorted(names) or ["the request"]
    if len(others) > _MOST_NAMED:
        return f"{', '.join(others[:_MOST_NAMED])} or another input"
    if others:
        return f"{', '.join(others)} or {last}"
    return last
