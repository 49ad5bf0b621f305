"""Refuse the operands that torch and TensorFlow raise on, and that ONNX's operators take or crash on.

A Gather counts a negative index from the end. An embedding refuses it, but `table[ids]` does not, and both become a
Gather. So a check is left out if it fires on a case that the native model answers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.onnx import MAX_IR, refusals
from repo_builder.backends.onnx.bounds import Bounds
from repo_builder.backends.onnx.graphs import INT64, Nodes
from repo_builder.errors import refusal_in
from repo_builder.interfaces import Job
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, open_session, runner_of

_LOOKUPS = ("Gather", "GatherElements", "ScatterElements")
_RECURRENT = ("LSTM", "GRU", "RNN")
_DIVISIONS = ("Div", "Mod")
_LENGTHS = 4  # the position of a recurrent operator's input that holds each row's length


@dataclass(frozen=True)
class _Check:
    node: int  # its place among all the graph's nodes, which a copy of the graph shares
    operand: int
    refusal: str


def add_checks(job: Job, model: ir.Model) -> None:
    """The graph's inputs are the signature's, in order."""
    checks = list(_checks(job, _with_types(model)))
    while checks and (needless := _first_to_fire(job, model, checks)):
        checks.remove(needless)
    _insert(model, checks)


def _with_types(model: ir.Model) -> ir.Model:
    """A copy whose divisors have their types, since only a division of integers is refused."""
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    divisors = [node.inputs[1] for node in nodes if node.op_type in _DIVISIONS]
    if all(divisor is not None and divisor.dtype is not None for divisor in divisors):
        return model
    return passes.ShapeInferencePass(check_type=False, strict_mode=False)(model.clone()).model


def _checks(job: Job, model: ir.Model) -> Iterator[_Check]:
    bounds = Bounds(model.graph)
    names = {value: spec.name for value, spec in zip(model.graph.inputs, job.signature.inputs, strict=False)}
    taken: set[str] = set()
    for place, node in enumerate(ir.traversal.RecursiveGraphIterator(model.graph)):
        if not (suspect := _suspect(node, bounds)):
            continue
        position, words = suspect
        refusal = f"refused: {words.format(_described(node.inputs[position], names))}"
        while refusal in taken:  # no two nodes may have one name
            refusal += " "
        taken.add(refusal)
        yield _Check(place, position, refusal)


def _suspect(node: ir.Node, bounds: Bounds) -> tuple[int, str] | None:
    """The operand that a request could make wrong, and the words for that."""

    def can_be_below(position: int, limit: int) -> bool:
        operand = node.inputs[position] if position < len(node.inputs) else None
        return bounds.is_from_values(operand) and bounds.least(operand) < limit

    if node.op_type in _LOOKUPS and can_be_below(1, 0):
        return 1, "{} holds a negative index"
    if node.op_type == "OneHot" and bounds.is_from_values(node.inputs[0]):
        return 0, "{} holds a class that is out of range"
    if node.op_type in _RECURRENT and can_be_below(_LENGTHS, 1):
        return _LENGTHS, "{} holds a length below 1"
    if node.op_type in _DIVISIONS and can_be_below(1, 1) and _is_integer(node.inputs[1]):
        return 1, "{} holds a 0, by which the model divides"
    return None


def _is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def _described(operand: ir.Value | None, names: dict[ir.Value, str]) -> str:
    if operand in names:
        return names[operand]
    sources = []
    waiting = [operand]
    seen = set()
    while waiting:
        value = waiting.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        producer = value.producer()
        if value in names:
            sources.append(names[value])
        elif producer and producer.op_type != "Shape":
            waiting += producer.inputs
    return f"what the model computes from {' and '.join(sorted(sources)[:3]) or 'the inputs'}"


def _insert(model: ir.Model, checks: Sequence[_Check]) -> list[ir.Value]:
    """Returns the checks' results, but for those within a branch or a loop."""
    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    at_the_end = refusals.new_nodes(model, "index")
    late = []
    early = []
    for check in checks:
        node = nodes[check.node]
        is_outermost = node.graph is model.graph
        if is_outermost and node.op_type in (*_LOOKUPS, "OneHot"):  # a bad index does no harm until the answer
            late.append(at_the_end.one_unless(_fault(at_the_end, node, check.operand), check.refusal))
            continue
        one = _check_before(node, check, refusals.new_nodes(model, "operand"))
        if is_outermost:
            early.append(one)
    if late:
        refusals.before_answering(model.graph, at_the_end, late)
    return [*early, *late]


def _check_before(node: ir.Node, check: _Check, add: Nodes) -> ir.Value:
    operand = node.inputs[check.operand]
    assert operand is not None
    assert node.graph is not None
    one = add.one_unless(_fault(add, node, check.operand), check.refusal)
    checked = add("Reshape", add("Expand", operand, one), add("Shape", operand))  # a scalar stays one
    node.graph.insert_before(node, add.nodes)
    node.replace_input_with(check.operand, checked)
    return one


def _fault(add: Nodes, node: ir.Node, position: int) -> ir.Value:
    operand = node.inputs[position]
    assert operand is not None
    if operand.dtype != ir.DataType.INT64:
        operand = add("Cast", operand, to=INT64)
    zero = np.array(0, np.int64)
    if node.op_type in _LOOKUPS:
        return add.any(add("Less", operand, zero))
    if node.op_type in _RECURRENT:
        return add.any(add("Less", operand, np.array(1, np.int64)))
    if node.op_type == "OneHot":
        assert node.inputs[1] is not None
        is_past_the_end = add("Not", add("Less", operand, add("Cast", node.inputs[1], to=INT64)))
        return add.any(add("Or", add("Less", operand, zero), is_past_the_end))
    return add.any(add("Equal", operand, zero))


def _first_to_fire(job: Job, model: ir.Model, checks: Sequence[_Check]) -> _Check | None:
    """On a case that needs its answer. Only as much of the graph is run as the checks read."""
    trial = model.clone()
    results = _insert(trial, checks)
    if len(results) == len(checks):
        trial.graph.outputs.clear()
        trial.graph.outputs.extend(results)
    passes.RemoveUnusedNodesPass()(trial)
    trial.ir_version = min(trial.ir_version, MAX_IR)
    path = job.scratch / "checks.onnx"
    ir.save(trial, path, external_data="checks.data")
    run = runner_of(open_session(path, level=NO_OPTIMISATION, threads=1))
    names = [str(value.name) for value in trial.graph.inputs]
    by_refusal = {check.refusal: check for check in checks}
    for case in job.gate.cases(job.gate.max_batch):
        if case.may_refuse:
            continue
        inputs = job.gate.store.inputs(case)
        try:
            run({name: inputs[spec.name] for name, spec in zip(names, job.signature.inputs, strict=False)})
        except Exception as error:
            if fired := by_refusal.get(refusal_in(str(error)) or ""):
                return fired
    return None
