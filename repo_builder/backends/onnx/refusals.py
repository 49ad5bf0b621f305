"""Have a graph refuse requests. It cannot raise, so each refusal is a node that fails, and whose name says why."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from repo_builder.accuracy.rules import Finite, Rule, SameSize, Sizes
from repo_builder.backends.onnx import FILE, graphs, ragged
from repo_builder.backends.onnx.graphs import Nodes
from repo_builder.domain import Artifact

_FLOAT = int(ir.DataType.FLOAT)


def new_nodes(model: ir.Model, purpose: str) -> Nodes:
    """With names that the graph does not have, however often it has been rewritten."""
    return Nodes(f"{purpose}_{sum(1 for _ in ir.traversal.RecursiveGraphIterator(model.graph))}")


def before_answering(graph: ir.Graph, add: Nodes, checks: Iterable[ir.Value]) -> None:
    """Make the first output depend on these results of `one_unless`. Other nodes stay as optimisers expect them."""
    unchecked = checked = graph.outputs[0]
    for one in checks:
        checked = add("Expand", checked, one)
    checked.type = unchecked.type
    checked.shape = unchecked.shape
    graph.extend(add.nodes)
    graph.outputs[0] = checked
    if unchecked.producer() and unchecked not in graph.outputs:
        checked.name, unchecked.name = unchecked.name, checked.name


def from_flags(model: ir.Model) -> None:
    """A source reports each of the model's own conditions as a further output, which is true if it fails."""
    graph = model.graph
    flags = [value for value in graph.outputs if str(value.name).startswith("refused: ")]
    if not flags:
        return
    add = new_nodes(model, "condition")
    checks: list[ir.Value] = []
    for flag in flags:
        graph.outputs.remove(flag)
        refusal = str(flag.name)
        flag.name = f"flag_{len(checks)}_of_a_condition"
        checks.append(add.one_unless(add("Reshape", flag, [1]), refusal))
    before_answering(graph, add, checks)


def confine(artifact: Artifact, rules: Sequence[Rule]) -> None:
    """Rewrite the artifact's graph so that it fails on a request that breaks one of these rules."""

    def enforce(model: ir.Model) -> None:
        inputs = {str(value.name): value for value in model.graph.inputs}
        on_values = [rule for rule in rules if isinstance(rule, Finite)]
        on_sizes = [rule for rule in rules if not isinstance(rule, Finite)]
        if on_values:
            add = new_nodes(model, "finite")
            checks = [add.one_unless(_holds(add, inputs[rule.name], rule), rule.refusal) for rule in on_values]
            before_answering(model.graph, add, checks)
        if on_sizes:
            _check_sizes_first(model, inputs, on_sizes)

    first_to_run = artifact.folder / ragged.GUARD if ragged.is_ragged(artifact) else artifact.folder
    graphs.rewrite(first_to_run / FILE, enforce)


def _holds(add: Nodes, value: ir.Value, rule: Finite) -> ir.Value:
    """Whether the input holds what the rule refuses."""
    if not rule.refuses_infinity:
        return add.any(add("IsNaN", value))
    if rule.refuses_nan:
        return add.any(add("IsNaN", add("Sub", value, value)))  # infinity less itself is NaN
    if value.dtype == ir.DataType.FLOAT16:  # which IsInf takes only from opset 20
        value = add("Cast", value, to=_FLOAT)
    return add.any(add("IsInf", value))


def _check_sizes_first(model: ir.Model, inputs: dict[str, ir.Value], rules: Sequence[Sizes | SameSize]) -> None:
    """An operator may abort on a wrong size. So all that reads such an input reads a copy, made after the checks."""
    add = new_nodes(model, "range")
    uses = {name: list(value.uses()) for name, value in inputs.items()}
    checked: dict[str, ir.Value] = {}
    for rule in rules:
        if isinstance(rule, Sizes):
            names = [rule.name]
            size = add.size(inputs[rule.name], rule.axis)
            fault = add("Or", add("Less", size, [rule.low]), add("Greater", size, np.array([rule.high], np.int64)))
        else:
            names = [rule.first[0], rule.second[0]]
            first, second = (add.size(inputs[name], axis) for name, axis in (rule.first, rule.second))
            fault = add("Not", add("Equal", first, second))
        one = add.one_unless(fault, rule.refusal)
        for name in names:
            checked[name] = add("Expand", checked.get(name, inputs[name]), one)
    for name, copy in checked.items():
        copy.type = inputs[name].type
        copy.shape = inputs[name].shape
        for node, position in uses[name]:
            node.replace_input_with(position, copy)
    model.graph.insert_before(model.graph[0], add.nodes)
