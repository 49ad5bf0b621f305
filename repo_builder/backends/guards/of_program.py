"""Guard an AOTInductor package, by the program that it was compiled from."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch
from torch import fx

from repo_builder.backends.guards import of_torch
from repo_builder.backends.guards.torch_graph import Assertion, Call, TorchGraph, Variable
from repo_builder.domain import Artifact, Guard
from repo_builder.interfaces import Job
from repo_builder.runtime.structure import Arrays

_ASSERTS = ("aten::_assert_async", "aten::_assert_scalar")


def guard(job: Job, _: Artifact) -> Guard:
    """Even where requests run alone, since compiled code may end the process in place of raising."""
    module = torch.export.load(job.scratch / "program.pt2").module()
    given = (Variable(node.name) for node in module.graph.nodes if node.op == "placeholder")
    inputs = dict(zip(given, (spec.name for spec in job.signature.inputs), strict=True))
    program = _Program(module, job)
    return of_torch.guard(job, TorchGraph(inputs, list(_calls(module, "")), program.runner, program.to_onnx))


def _calls(module: fx.GraphModule, prefix: str) -> Iterator[Call]:
    """`prefix` keeps the names in a branch or a body apart from the others."""
    for node in module.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            yield _call(module, node, prefix)


def _call(module: fx.GraphModule, node: fx.Node, prefix: str) -> Call:
    def variable(of: fx.Node) -> Variable:
        return Variable(prefix + of.name)

    reads = list(map(variable, node.all_input_nodes))
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        call = Call(f"python::{getattr(node.target, '__name__', node.op)}", {}, reads, [variable(node)])
        return _with_bodies(call, module, node, prefix)
    arguments = {argument.name: argument.default_value for argument in schema.arguments}
    given = dict(zip(arguments, node.args, strict=False)) | node.kwargs
    arguments |= {name: fx.node.map_arg(value, variable) for name, value in given.items()}  # type: ignore[arg-type]
    # A call with several results gives a tuple, which further calls take apart.
    pieces = sorted((user for user in node.users if _is_a_piece(user)), key=lambda user: int(str(user.args[1])))
    call = Call(schema.name, arguments, reads, [variable(node)], schema)
    if schema.name in _ASSERTS and reads:
        message = str(arguments.get("assert_msg") or "")
        return replace(call, assertion=Assertion(reads[0], raises_if=False, message=message))
    return replace(call, results=[variable(node), *(variable(piece) for piece in pieces if piece.args[1] == 1)])


def _is_a_piece(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "getitem"


def _with_bodies(call: Call, module: fx.GraphModule, node: fx.Node, prefix: str) -> Call:
    """For `torch.cond` and its like, whose arguments are graphs."""
    inner: list[Call] = []
    carried: list[Variable] = []
    for given in node.all_input_nodes:
        body = getattr(module, str(given.target), None) if given.op == "get_attr" else None
        if isinstance(body, fx.GraphModule):
            within = f"{prefix}{given.name}/"
            inner += _calls(body, within)
            carried += [Variable(within + one.name) for one in body.graph.nodes if one.op == "placeholder"]
    return replace(call, inner=inner, carried=carried)


@dataclass(frozen=True)
class _Program:
    module: fx.GraphModule
    job: Job

    def runner(self, kept: Collection[Call], wanted: Sequence[Variable]) -> Callable[[Arrays], Sequence[object]]:
        part = self._part(kept, wanted)

        def run(inputs: Arrays) -> Sequence[object]:
            with torch.no_grad():
                results: Sequence[object] = part(*self._tensors(inputs))
            return results

        return run

    def to_onnx(self, kept: Collection[Call], wanted: Sequence[Variable]) -> ir.Model:
        specs = self.job.signature.inputs
        names = [f"build_repo_input_{number}" for number in range(len(specs))]
        axes = [{axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if size < 0} for spec in specs]
        with torch.no_grad():
            exported = torch.onnx.export(
                self._part(kept, wanted).eval(),
                self._tensors(self.job.example()),
                input_names=names,
                dynamic_shapes=axes,
                dynamo=True,
                opset_version=of_torch.OPSET,
            )
        assert exported is not None
        return of_torch.with_inputs(exported.model, names, self.job)

    def _tensors(self, inputs: Arrays) -> tuple[torch.Tensor, ...]:
        return tuple(torch.tensor(inputs[spec.name]) for spec in self.job.signature.inputs)

    def _part(self, kept: Collection[Call], wanted: Sequence[Variable]) -> fx.GraphModule:
        names = {call.results[0].name for call in kept}
        graph = fx.Graph()
        copies: dict[str, fx.Node] = {}
        for node in self.module.graph.nodes:
            if node.op == "placeholder" or node.name in names:
                copies[node.name] = graph.node_copy(node, lambda original: copies[original.name])
        graph.output(tuple(copies[variable.name] for variable in wanted))
        return fx.GraphModule(self.module, graph)
