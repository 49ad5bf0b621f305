"""Make an ONNX graph's inputs and outputs exactly the signature's, and write it as Triton wants it."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from repo_builder.backends.onnx import FILE, MAX_IR, MAX_OPSET
from repo_builder.domain import Artifact, Range, Signature, TensorSpec
from repo_builder.interfaces import ConversionError, Job
from repo_builder.runtime.onnx_session import graph_file
from repo_builder.runtime.structure import Array, tensors

_EXTERNAL_FROM = 400 << 20  # protobuf ends at 2 GiB, and well before that a single file doubles the memory to load


class Nodes:
    """Collects new nodes for a graph. A list of numbers or an array, as an input, becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self.nodes, self._prefix = list[ir.Node](), prefix

    def __call__(
        self, kind: str, *inputs: ir.Value | Array | list[int], name: str | None = None, **attributes: Any
    ) -> ir.Value:
        given = [v if isinstance(v, ir.Value) else self("Constant", value=ir.tensor(np.asarray(v))) for v in inputs]
        return self._added(ir.node(kind, given, attributes, name=name))[0]

    def like(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        return self._added(ir.Node(node.domain, node.op_type, inputs, node.attributes, num_outputs=len(node.outputs)))

    def one_unless(self, fault: ir.Value, refusal: str) -> ir.Value:
        """[1]. A graph cannot raise, so on a fault this is a Reshape that fails, and whose name says why."""
        return self("Reshape", [1], self("Add", self("Cast", fault, to=int(ir.DataType.INT64)), [1]), name=refusal)

    def _added(self, node: ir.Node) -> Sequence[ir.Value]:
        node.name = node.name or f"{self._prefix}_{len(self.nodes)}"
        for number, value in enumerate(node.outputs):
            value.name = f"{self._prefix}_{len(self.nodes)}_{number}"
        self.nodes.append(node)
        return node.outputs


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    try:
        return ir.from_proto(
            onnx.version_converter.convert_version(ir.to_proto(ir.external_data.load_to_model(model)), opset)
        )
    except Exception as error:
        raise ConversionError(
            f"the graph has opset {model.opset_imports['']} and cannot be converted; export it with opset {opset}"
        ) from error


def _carry_scalars(graph: ir.Graph) -> None:
    """Triton has no tensor of rank 0, so such an input comes as shape [1]."""
    for position, value in enumerate(list(graph.inputs)):
        if value.shape is not None and value.shape.rank() == 0:
            carried = ir.Value(name=f"{value.name}_1d", type=value.type, shape=ir.Shape([1]))
            nodes = _reshape(carried, [])
            value.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
            graph.inputs[position] = carried
            graph.insert_before(graph[0], nodes) if len(graph) else graph.extend(nodes)


def _restore_ranks(graph: ir.Graph, signature: Signature) -> None:
    """A scalar is carried as shape [1], and a squeezed batch axis comes back. Optimisers drop the wrapper's own fix."""
    nodes_by_name = {node["name"]: node for _, node in tensors(signature.layout["result"])}
    for position, spec in enumerate(signature.outputs):
        node = nodes_by_name[spec.name]
        if node["rank"] == 0 or (node.get("squeezed") and -1 not in spec.shape[1:]):
            graph.outputs[position].shape = None
            nodes = _reshape(graph.outputs[position], [-1, *spec.shape[1:]] if node["rank"] else [1])
            graph.extend(nodes)
            graph.outputs[position] = nodes[-1].outputs[0]


def _reshape(value: ir.Value, shape: list[int]) -> list[ir.Node]:
    constant = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, dtype=np.int64))})
    reshape = ir.node("Reshape", [value, constant.outputs[0]])
    reshape.outputs[0].type = value.type
    return [constant, reshape]


def save(job: Job, model: ir.Model) -> None:
    if model.opset_imports.get("", 0) > MAX_OPSET:
        model = with_opset(model, MAX_OPSET)
    _carry_scalars(model.graph)
    if len(model.graph.outputs) == len(job.signature.outputs):
        _restore_ranks(model.graph, job.signature)
    save_as(model, job.signature, job.folder / FILE)


def save_as(model: ir.Model, signature: Signature, path: Path) -> None:
    """Name and shape the graph's tensors as the signature does, and write it. They are in the signature's order."""
    graph = model.graph
    if (len(graph.inputs), len(graph.outputs)) != (len(signature.inputs), len(signature.outputs)):
        raise ConversionError(f"the exported graph has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs")

    declared = [value.shape for value in graph.inputs]
    for position, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:position]:  # one value cannot have two names
            copy = ir.node("Identity", [value])
            copy.outputs[0].type = value.type
            graph.append(copy)
            graph.outputs[position] = copy.outputs[0]
    names = {spec.name for spec in (*signature.inputs, *signature.outputs)}
    for number, value in enumerate(list(_values(graph))):
        if value.name in names:
            value.name = f"renamed_{number}"
    for node in graph:  # shapes noted during export can hold the example's sizes
        for value in node.outputs:
            value.shape = None
    for value, spec, shape in zip(graph.inputs, signature.inputs, declared, strict=True):
        for axis, size in enumerate(shape or ()):
            if isinstance(size, int) and spec.shape[axis : axis + 1] == (-1,):
                what = f"axis {axis} of {spec.name}"
                raise ConversionError(f"the graph fixes {what}, on which the model takes other sizes")
        _declare(value, spec, signature.batched)
    for value, spec in zip(graph.outputs, signature.outputs, strict=True):
        _declare(value, spec, signature.batched)
    write(model, path)


def confine(artifact: Artifact, ranges: Sequence[Range]) -> None:
    path = artifact.folder / FILE
    model = ir.external_data.load_to_model(ir.load(graph_file(path)))
    inputs, add = {value.name: value for value in model.graph.inputs}, Nodes("range")
    for name in dict.fromkeys(limit.name for limit in ranges):
        checked = value = inputs[name]
        uses = list(value.uses())
        for limit in (limit for limit in ranges if limit.name == name):
            size = add("Gather", add("Shape", value), [limit.axis])
            outside = add("Or", add("Less", size, [limit.low]), add("Greater", size, [limit.high]))
            checked = add("Expand", checked, add.one_unless(outside, limit.refusal))
        checked.type, checked.shape = value.type, value.shape
        for node, position in uses:
            node.replace_input_with(position, checked)
    model.graph.insert_before(model.graph[0], add.nodes)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    write(model, path)


def write(model: ir.Model, path: Path) -> None:
    """Write one file, or for large weights the folder that Triton documents: model.onnx/, with graph and data."""
    model.ir_version = min(model.ir_version, MAX_IR)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()  # stack traces, with paths of this machine
        node.doc_string = None
    weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    if sum(tensor.nbytes for tensor in weights if tensor is not None) < _EXTERNAL_FROM:
        ir.save(ir.external_data.load_to_model(model), path)
    else:
        path.mkdir()
        ir.save(model, path / FILE, external_data="weights.data")


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    for inner in (graph, *graph.subgraphs()):
        yield from inner.inputs
        yield from inner.initializers.values()
        for node in inner:
            yield from node.outputs


def _declare(value: ir.Value, spec: TensorSpec, batched: bool) -> None:
    value.name = spec.name
    value.type = value.type or ir.TensorType(ir.DataType.from_numpy(np.dtype(spec.dtype)))
    symbols = ["batch" if batched and axis == 0 else f"{spec.name}_{axis}" for axis in range(len(spec.shape))]
    value.shape = ir.Shape([size if size >= 0 else symbol for size, symbol in zip(spec.shape, symbols, strict=True)])
