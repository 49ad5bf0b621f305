"""Guard a graph of torch's operators. What decides each fault is exported, and becomes a guard in ONNX.

The network itself stays as it is. So what cannot be checked before it keeps its requests from merging.
"""

import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from repo_builder.backends.guards import hazards, of_onnx
from repo_builder.backends.guards.bounds import Integers
from repo_builder.backends.guards.origins import REFUSED, in_words
from repo_builder.backends.guards.sizes import Sizes
from repo_builder.backends.guards.steps import Cutter
from repo_builder.backends.guards.torch_graph import Flow, TorchGraph, Variable
from repo_builder.backends.guards.torch_hazards import Findings, Search
from repo_builder.backends.onnx import graphs
from repo_builder.backends.onnx.graphs import INT64, Nodes
from repo_builder.domain import Guard
from repo_builder.interfaces import Job

OPSET = 20
_HEAVY = re.compile(r"linear|matmul|mm$|conv|einsum|attention|transformer|lstm|gru|rnn|rand")


def guard(job: Job, graph: TorchGraph) -> Guard:
    search = Search(graph, job)
    found = _cheap_ones(search.findings(), search.flow)
    wanted = _variables(found)
    if not wanted:
        return Guard(why_alone=next(iter(found.obstacles), None))
    model = hazards.prepared(graph.to_onnx(search.flow.calls_for(wanted), wanted))
    _add_refusals(model, dict(zip(wanted, model.graph.outputs, strict=True)), found, search.flow, Sizes(model, job))
    graphs.name_refusals_apart(model)
    model = hazards.prepared(model)  # again, for the types of the new values

    sizes = Sizes(model, job)
    in_onnx = hazards.with_checks(model, sizes)
    in_onnx.obstacles[:0] = found.obstacles
    cutter = Cutter(model, sizes, job.signature, job.folder)
    before, later = of_onnx.placed(cutter, in_onnx.checks)
    why_alone = of_onnx.why_alone(in_onnx, [*later, *of_onnx.raise_when_merged(model, before)])
    reads = cutter.write_guard([check.refusal for check in before]) if before else ()
    return Guard(reads, why_alone=why_alone)


def with_inputs(model: ir.Model, names: Sequence[str], job: Job) -> ir.Model:
    """Give an exported part every input of the signature. The exporter knew them by `names`, and dropped the unused."""
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, spec in zip(names, job.signature.inputs, strict=True):
        value = kept.get(name) or ir.Value(name=name)
        model.graph.inputs.append(value)
        graphs.declare(value, spec, job.signature.batched)
    for value in graphs.computed_values(model.graph):  # shapes noted during export can hold the example's sizes
        value.shape = None
    return model


def _variables(found: Findings) -> list[Variable]:
    places = (lookup.places for lookup in found.lookups)
    conditions = (assertion.condition for assertion in found.assertions)
    return list(dict.fromkeys([*places, *found.divisors, *conditions]))


def _cheap_ones(found: Findings, flow: Flow) -> Findings:
    """The others become obstacles."""
    costly = []
    for variable in _variables(found):
        calls = (one for call in flow.calls_for([variable]) for one in call.with_inner())
        if any(_HEAVY.search(call.name) for call in calls):
            costly.append(variable)
    return Findings(
        [lookup for lookup in found.lookups if lookup.places not in costly],
        [divisor for divisor in found.divisors if divisor not in costly],
        [assertion for assertion in found.assertions if assertion.condition not in costly],
        [*found.obstacles, *(f"it can fail on what its layers make of {in_words(flow.of(one))}" for one in costly)],
    )


def _add_refusals(model: ir.Model, values: dict[Variable, ir.Value], found: Findings, flow: Flow, sizes: Sizes) -> None:
    add = Nodes("build_repo.torch")
    inputs = {str(value.name): value for value in model.graph.inputs}
    for assertion in found.assertions:
        holds = add("Cast", add("Reshape", values[assertion.condition], [1]), to=int(ir.DataType.BOOL))
        words = " ".join(assertion.message.split()).removeprefix(REFUSED) or "a condition in the model's code fails"
        add.one_unless(holds if assertion.raises_if else add("Not", holds), REFUSED + words)
    for lookup in dict.fromkeys(found.lookups):
        places = values[lookup.places]
        if not Integers(sizes).bounds_of(places).lie_within(lookup.size, wraps=lookup.wraps):
            end = lookup.size.computed(add, inputs)
            faults = hazards.outside(add, add("Cast", places, to=INT64), end, wraps=lookup.wraps)
            stated = None if lookup.size.axes else lookup.size.factor
            text = hazards.index_refusal(places, flow.of(lookup.places), stated, wraps=lookup.wraps)
            add.one_unless(add.any(faults), text)
    for divisor in found.divisors:
        is_zero = add("Equal", add("Cast", values[divisor], to=INT64), np.array(0))
        add.one_unless(add.any(is_zero), hazards.division_refusal(flow.of(divisor)))
    model.graph.extend(add.nodes)
