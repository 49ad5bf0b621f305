"""The part of an ONNX graph that some values follow from, and whether a guard can afford to run it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from repo_builder.backends.guards.origins import subgraphs_of

#: A guard leaves these to the network: they take time, and may come out otherwise alone than in a batch.
_HEAVY = re.compile(
    r"MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|Tree|SVM|Linear(Cl|Re)|TfIdf|Random|Bernoulli|Multin"
)
_LARGEST_CONSTANT = 64 << 20  # bytes that a guard may hold a second copy of


@dataclass(frozen=True)
class Slice:
    nodes: list[ir.Node]  # in no order
    constants: list[ir.Value]
    ends: list[ir.Value]  # that it takes from the rest of the graph, or from the request

    @property
    def is_cheap(self) -> bool:
        return not any(map(is_heavy, self.nodes)) and not any(map(_is_large, self.constants))


def is_heavy(node: ir.Node) -> bool:
    inner = (inner for graph in subgraphs_of(node) for inner in graph)
    return bool(_HEAVY.search(node.op_type)) or any(map(is_heavy, inner))


def _is_large(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.nbytes > _LARGEST_CONSTANT


def operands_of(node: ir.Node) -> Iterator[ir.Value]:
    """With those that its branches or its body take from outside."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs_of(node):
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        used = (*(value for inner in graph for value in operands_of(inner)), *graph.outputs)
        yield from (value for value in used if value not in own)


def costly_values(graph: ir.Graph) -> set[ir.Value]:
    """Those that no cheap slice gives."""
    costly = set(filter(_is_large, graph.initializers.values()))
    for node in graph:
        if is_heavy(node) or not costly.isdisjoint(operands_of(node)):
            costly.update(node.outputs)
    return costly


def slice_of(values: Iterable[ir.Value], is_end: Callable[[ir.Value], bool]) -> Slice:
    nodes: dict[ir.Node, None] = {}
    constants = []
    ends = []
    waiting = list(values)
    seen: set[ir.Value] = set()
    while waiting:
        value = waiting.pop()
        if value in seen:
            continue
        seen.add(value)
        producer = value.producer()
        if producer is None and value.const_value is not None:
            constants.append(value)
        elif producer is None or is_end(value):
            ends.append(value)
        else:
            nodes[producer] = None
            waiting.extend(operands_of(producer))
    return Slice(list(nodes), constants, ends)


def copy_of(model: ir.Model, part: Slice, inputs: Sequence[ir.Value]) -> ir.Model:
    """As a model of its own, with these inputs and no outputs yet. Its values keep their names."""
    wanted = set(part.nodes)
    nodes = [node for node in model.graph if node in wanted]
    view = ir.GraphView(inputs, [], nodes=nodes, initializers=part.constants, name="checks")
    graph = ir.serde.serialize_graph(view)  # type: ignore[arg-type]
    del graph.value_info[:]
    used = {"", *(node.domain for node in nodes)}
    if any(next(subgraphs_of(node), None) is not None for node in nodes):
        used = set(model.opset_imports)
    opsets = [onnx.helper.make_opsetid(name, version) for name, version in model.opset_imports.items() if name in used]
    return ir.from_proto(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version))
