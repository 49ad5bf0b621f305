"""Guard a TorchScript file."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from repo_builder.backends.guards import of_torch
from repo_builder.backends.guards.torch_graph import Assertion, Call, TorchGraph, Variable
from repo_builder.backends.torchscript import FILE
from repo_builder.domain import Artifact, Guard
from repo_builder.interfaces import Job
from repo_builder.runtime.structure import Arrays

_ASSERTS = ("aten::_assert_async", "aten::_assert_scalar")


def guard(job: Job, artifact: Artifact) -> Guard:
    """On a CPU torch raises, which a request that runs alone may do. On a GPU it asserts, and CUDA stops for good."""
    if not job.signature.batched and job.server.device != "gpu":
        return Guard()
    module = torch.jit.load(artifact.folder / FILE, map_location="cpu")
    if hasattr(module, "training"):  # so it is not frozen yet, and its weights are not yet constants
        module = torch.jit.freeze(module.eval(), optimize_numerics=False)
    graph = module.inlined_graph
    graph.eraseInput(0)  # the module itself
    inputs = dict(zip(map(_variable, graph.inputs()), (spec.name for spec in job.signature.inputs), strict=True))
    script = _Script(graph, list(_calls(graph)), job)
    return of_torch.guard(job, TorchGraph(inputs, script.calls, script.runner, script.to_onnx))


def _variable(value: torch.Value) -> Variable:
    return Variable(str(value.unique()))


def _argument(value: torch.Value) -> object:
    node = value.node()
    if node.kind() == "prim::ListConstruct":
        return [_argument(item) for item in node.inputs()]
    if node.kind() == "prim::Constant" and not isinstance(value.type(), torch.TensorType):
        with contextlib.suppress(RuntimeError):
            return value.toIValue()
    return _variable(value)


def _calls(block: torch.Graph | torch.Block) -> Iterator[Call]:
    for node in block.nodes():
        blocks = list(node.blocks())
        schema = None if node.schema() == "(no schema)" else torch._C.parse_schema(node.schema())
        names = [argument.name for argument in schema.arguments] if schema else []
        yield Call(
            node.kind(),
            dict(zip(names, map(_argument, node.inputs()), strict=False)),
            reads=[*map(_variable, node.inputs()), *(_variable(out) for one in blocks for out in one.outputs())],
            results=list(map(_variable, node.outputs())),
            schema=schema,
            inner=[call for one in blocks for call in _calls(one)],
            carried=[_variable(value) for one in blocks for value in list(one.inputs())[1:]],
            assertion=_assertion(node),
        )


def _assertion(node: torch.Node) -> Assertion | None:
    if node.kind() in _ASSERTS:
        condition, *message = node.inputs()
        return Assertion(_variable(condition), raises_if=False, message=_words(message))
    if node.kind() != "prim::If":
        return None
    for block, is_taken_if in zip(node.blocks(), (True, False), strict=True):
        for inner in block.nodes():
            if inner.kind() == "prim::RaiseException":
                return Assertion(_variable(node.inputsAt(0)), is_taken_if, _words(list(inner.inputs())))
    return None


def _words(values: Sequence[torch.Value]) -> str:
    """Of an error, unless they are put together as it runs."""
    message = _argument(values[0]) if values else None
    return message.removeprefix("AssertionError: ") if isinstance(message, str) else ""


@dataclass(frozen=True)
class _Script:
    graph: Any
    calls: Sequence[Call]  # one for each of the graph's nodes
    job: Job

    def runner(self, kept: Collection[Call], wanted: Sequence[Variable]) -> Callable[[Arrays], Sequence[object]]:
        function = self._function(kept, wanted)

        def run(inputs: Arrays) -> Sequence[object]:
            with torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                results: Sequence[object] = function(*self._tensors(inputs))
            return results

        return run

    def to_onnx(self, kept: Collection[Call], wanted: Sequence[Variable]) -> ir.Model:
        specs = self.job.signature.inputs
        names = [f"build_repo_input_{number}" for number in range(len(specs))]
        axes = {
            name: {axis: f"{name}_{axis}" for axis, size in enumerate(spec.shape) if size < 0}
            for name, spec in zip(names, specs, strict=True)
        }
        path = self.job.scratch / "checks.onnx"
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self._function(kept, wanted),
                self._tensors(self.job.example()),
                str(path),
                input_names=names,
                dynamic_axes=axes,
                dynamo=False,
                opset_version=of_torch.OPSET,
            )
        return of_torch.with_inputs(ir.load(path), names, self.job)

    def _tensors(self, inputs: Arrays) -> tuple[torch.Tensor, ...]:
        return tuple(torch.tensor(inputs[spec.name]) for spec in self.job.signature.inputs)

    def _function(self, kept: Collection[Call], wanted: Sequence[Variable]) -> Any:
        """A copy of the graph with only these calls, which gives these variables."""
        copy = self.graph.copy()
        values = dict(zip(map(_variable, self.graph.inputs()), copy.inputs(), strict=True))
        nodes = list(zip(self.calls, copy.nodes(), strict=True))
        for call, node in nodes:
            values.update(zip(call.results, node.outputs(), strict=True))
        copy.eraseOutput(0)
        for variable in wanted:
            copy.registerOutput(values[variable])
        for call, node in reversed(nodes):
            if call not in kept:
                node.destroy()
        results = copy.create("prim::TupleConstruct", list(copy.outputs()), 1)
        results.output().setType(torch.TupleType([value.type() for value in copy.outputs()]))
        copy.appendNode(results)
        for _ in wanted:
            copy.eraseOutput(0)
        copy.registerOutput(results.output())
        return torch._C._create_function_from_graph("checks", copy)
