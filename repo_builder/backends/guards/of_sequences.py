"""Guard an ONNX graph whose state Triton keeps.

No step may come before the sequence batcher, which must see every start and end. And a verdict alone comes too late,
when the state has been stored. So the network checks each row itself, without raising. A row that fails keeps its old
state, and the verdict refuses it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.guards import FILE, VERDICT
from repo_builder.backends.guards.steps import Checks, Cutter
from repo_builder.backends.onnx.graphs import INT64, Nodes
from repo_builder.domain import TensorSpec

#: For each row, the number of the first refusal that it fails. If it fails none, the number of refusals.
FIRST_FAULT = TensorSpec("build_repo.first_fault", "int64", (-1, 1))


def keep_failed_states(cutter: Cutter, refusals: Sequence[ir.Node], evidence: Mapping[ir.Value, TensorSpec]) -> None:
    """Change a graph in which nothing waits for these refusals any more. `FIRST_FAULT` becomes its last output.

    `evidence` has the costly values from which they are decided, as for a verdict.
    """
    graph = cutter.model.graph
    inputs = {str(value.name): value for value in graph.inputs}
    by_row = inputs | {spec.name: value for value, spec in evidence.items()}
    body = _for_one_row(cutter.cut_verdict(refusals, evidence), refusals, by_row)

    add = Nodes("build_repo.rows")
    rows = add("Gather", add("Shape", graph.inputs[0]), np.array(0))
    first_fault = add("Loop", rows, np.array(True), body=body)
    has_failed = add("Less", add("Reshape", first_fault, [-1]), [len(refusals)])
    row_numbers = add("Range", np.array(0), rows, np.array(1))
    places = add("Add", row_numbers, add("Mul", add("Cast", has_failed, to=INT64), rows))
    outputs = [spec.name for spec in cutter.signature.outputs]
    for taken, returned in cutter.signature.states.items():
        position = outputs.index(returned)
        new = graph.outputs[position]
        # A failed row is taken from the second half. Unlike Where, these two operators take every type.
        graph.outputs[position] = add("Gather", add("Concat", new, inputs[taken], axis=0), places)
        graph.outputs[position].type = new.type
    graph.outputs.append(add("Reshape", first_fault, [-1, 1]))
    graph.extend(add.nodes)


def _for_one_row(checks: Checks, refusals: Sequence[ir.Node], by_row: Mapping[str, ir.Value]) -> ir.Graph:
    """The body of a loop over the rows. A condition such as a sum must see one request at a time."""
    graph = checks.model.graph
    graph.extend(checks.add.nodes)
    add = Nodes("build_repo.row")
    copies = {node.outputs[0].name: node for node in graph if node.outputs}
    sizes = [copies[refusal.outputs[0].name].inputs[1] for refusal in refusals]  # 2 on a fault, and else 1
    faults = add("Cast", add("Concat", *filter(None, sizes), [2], axis=0), to=int(ir.DataType.FLOAT))
    first_fault = add("ArgMax", faults)
    first_fault.type = ir.TensorType(ir.DataType.INT64)

    number = ir.val("number", ir.DataType.INT64, [])
    goes_on = ir.val("goes_on", ir.DataType.BOOL, [])
    still_goes_on = add("Identity", goes_on)
    still_goes_on.type = goes_on.type
    graph.outputs.extend([still_goes_on, first_fault])
    graph.inputs.clear()
    graph.inputs.extend([number, goes_on])

    row = add("Reshape", number, [1])
    picks = {name: add("Gather", by_row[name], row) for name, value in checks.inputs.items() if value.uses()}
    for name, pick in picks.items():
        checks.inputs[name].replace_all_uses_with(pick)
    graph.extend(add.nodes)
    graph.sort()
    passes.RemoveUnusedNodesPass()(checks.model)
    _set_apart(graph)
    return graph


def _set_apart(body: ir.Graph) -> None:
    """A copy has the names of what it was copied from, which the graph around it may still use."""
    for graph in (body, *body.subgraphs()):
        computed = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *computed):
            if value.name:
                value.name = f"build_repo.in_loop.{value.name}"


def write_verdict(cutter: Cutter, words: Sequence[str], outputs: Sequence[TensorSpec]) -> None:
    """`words` are those of each refusal, and `outputs` those of the network, with `FIRST_FAULT` last."""
    *answers, evidence = cutter.signature.on_the_wire(outputs)
    checks = Checks.of_file(cutter.folder / VERDICT / FILE, cutter.signature)
    first_fault = checks.inputs[evidence.name] = ir.Value(name=evidence.name)
    for number, text in enumerate(words):
        checks.add.one_unless(checks.add.any(checks.add("Equal", first_fault, [number])), text)
    cutter.write_verdict(checks, [evidence], answers)
