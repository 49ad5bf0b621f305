"""Make an ONNX graph's inputs and outputs exactly the signature's, and write it as Triton wants it."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from repo_builder.backends.onnx import FILE, MAX_IR, MAX_OPSET
from repo_builder.domain import Signature, TensorSpec
from repo_builder.interfaces import ConversionError, Job
from repo_builder.runtime.onnx_session import graph_file
from repo_builder.runtime.structure import Array, tensors

INT64 = int(ir.DataType.INT64)  # as Cast takes it
_INT32 = int(ir.DataType.INT32)
_EXTERNAL_FROM = 400 << 20  # protobuf ends at 2 GiB, and well before that a single file doubles the memory to load


class Nodes:
    """Collects new nodes for a graph. A list of numbers or an array, as an input, becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix

    def __call__(
        self, kind: str, *inputs: ir.Value | Array | list[int], name: str | None = None, **attributes: Any
    ) -> ir.Value:
        """The output of a new node of this operator."""
        values = [self._as_value(operand) for operand in inputs]
        return self._added(ir.node(kind, values, attributes, name=name))[0]

    def like(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """The outputs of a copy of this node, on other inputs."""
        return self._added(ir.Node(node.domain, node.op_type, inputs, node.attributes, num_outputs=len(node.outputs)))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of one axis, with shape [1]."""
        return self("Gather", self("Shape", value), [axis])

    def any(self, faults: ir.Value) -> ir.Value:
        """Whether any of these booleans is true, with shape [1]."""
        flat = self("Reshape", self("Cast", faults, to=_INT32), [-1])
        never_empty = self("Concat", flat, np.zeros(1, np.int32), axis=0)
        return self("Cast", self("ReduceMax", never_empty), to=int(ir.DataType.BOOL))

    def one_unless(self, fault: ir.Value, refusal: str) -> ir.Value:
        """[1]. A graph cannot raise, so on a fault this is a Reshape that fails, and whose name says why."""
        return self("Reshape", [1], self("Add", self("Cast", fault, to=INT64), [1]), name=refusal)

    def after(self, value: ir.Value, one: ir.Value) -> ir.Value:
        """The same value, of any type or rank, once a result of `one_unless` is there."""
        return self("Reshape", value, self("Mul", self("Shape", value), one))

    def _as_value(self, operand: ir.Value | Array | list[int]) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        return self("Constant", value=ir.tensor(np.asarray(operand)))

    def _added(self, node: ir.Node) -> Sequence[ir.Value]:
        node.name = node.name or f"{self._prefix}_{len(self.nodes)}"
        for number, value in enumerate(node.outputs):
            value.name = f"{self._prefix}_{len(self.nodes)}_{number}"
        self.nodes.append(node)
        return node.outputs


def initializer(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    """A new constant of the graph."""
    tensor = ir.tensor(array, name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def computed_values(graph: ir.Graph) -> list[ir.Value]:
    """The outputs of its nodes, less those within If and Loop."""
    return [value for node in graph for value in node.outputs]


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    try:
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        return ir.from_proto(onnx.version_converter.convert_version(proto, opset))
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
            if len(graph):
                graph.insert_before(graph[0], nodes)
            else:
                graph.extend(nodes)


def _restore_ranks(graph: ir.Graph, signature: Signature) -> None:
    """A scalar is carried as shape [1], and a squeezed batch axis comes back. Optimisers drop the wrapper's own fix."""
    nodes_by_name = {node["name"]: node for _, node in tensors(signature.layout["result"])}
    for position, spec in enumerate(signature.outputs):
        node = nodes_by_name[spec.name]
        if node["rank"] == 0:
            shape = [1]
        elif node.get("squeezed") and -1 not in spec.shape[1:]:
            shape = [-1, *spec.shape[1:]]
        else:
            continue
        graph.outputs[position].shape = None
        nodes = _reshape(graph.outputs[position], shape)
        graph.extend(nodes)
        graph.outputs[position] = nodes[-1].outputs[0]


def _reshape(value: ir.Value, shape: list[int]) -> list[ir.Node]:
    constant = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, dtype=np.int64))})
    reshape = ir.node("Reshape", [value, constant.outputs[0]])
    reshape.outputs[0].type = value.type
    return [constant, reshape]


def save(job: Job, model: ir.Model) -> None:
    """Write what a source exported into the job's folder."""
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

    _separate_outputs(graph)
    names = {spec.name for spec in (*signature.inputs, *signature.outputs)}
    for number, value in enumerate(list(_values(graph))):
        if value.name in names:
            value.name = f"renamed_{number}"
    for value in computed_values(graph):  # shapes noted during export can hold the example's sizes
        value.shape = None
    for value, spec in zip(graph.inputs, signature.inputs, strict=True):
        _check_open_axes(value, spec)
        declare(value, spec, signature.batched)
    for value, spec in zip(graph.outputs, signature.outputs, strict=True):
        declare(value, spec, signature.batched)
    write(model, path)


def _separate_outputs(graph: ir.Graph) -> None:
    """One value cannot have two names. So an output that is also an input, a weight or another output is copied."""
    for position, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:position]:
            copy = ir.node("Identity", [value])
            copy.outputs[0].type = value.type
            graph.append(copy)
            graph.outputs[position] = copy.outputs[0]


def _check_open_axes(graph_input: ir.Value, spec: TensorSpec) -> None:
    for axis, (size, wanted) in enumerate(zip(graph_input.shape or (), spec.shape, strict=False)):
        if isinstance(size, int) and wanted == -1:
            raise ConversionError(f"the graph fixes axis {axis} of {spec.name}, on which the model takes other sizes")


def rewrite(path: Path, change: Callable[[ir.Model], None]) -> None:
    """Replace a graph's file, which may be a link to the cache's copy."""
    model = ir.external_data.load_to_model(ir.load(graph_file(path)))
    change(model)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    write(model, path)


def name_refusals_apart(model: ir.Model) -> None:
    """ONNX Runtime wants no two nodes of one name, and two checks may have the same words."""
    seen: Counter[str] = Counter()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.name and node.name.startswith("refused: "):
            words = node.name.rstrip()
            node.name = words + " " * seen[words]
            seen[words] += 1


def write(model: ir.Model, path: Path) -> None:
    """Write one file, or for large weights the folder that Triton documents: model.onnx/, with graph and data."""
    model.ir_version = min(model.ir_version, MAX_IR)
    name_refusals_apart(model)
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


def declare(value: ir.Value, spec: TensorSpec, batched: bool) -> None:
    value.name = spec.name
    value.type = value.type or ir.TensorType(ir.DataType.from_numpy(np.dtype(spec.dtype)))
    symbols = ["batch" if batched and axis == 0 else f"{spec.name}_{axis}" for axis in range(len(spec.shape))]
    value.shape = ir.Shape([size if size >= 0 else symbol for size, symbol in zip(spec.shape, symbols, strict=True)])
