"""An ONNX file, as the model or as a --candidate."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repo_builder import interfaces, profilers
from repo_builder.accuracy.compare import compare, scale_of
from repo_builder.domain import Signature, TensorSpec
from repo_builder.domain.measurements import Spent
from repo_builder.errors import describe
from repo_builder.interfaces import (
    ConversionError,
    Exported,
    Input,
    Job,
    LoadedModel,
    Network,
    Parameters,
    Route,
    Source,
    Weights,
    When,
)
from repo_builder.options import ModelOptions
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, numpy_dtype, onnx_files, open_session
from repo_builder.runtime.structure import Arrays, tensors
from repo_builder.sources import made_up
from repo_builder.sources.function import AS_IT_IS
from repo_builder.worker.user_code import running

if TYPE_CHECKING:
    import onnx_ir as ir
    from onnxruntime import NodeArg


def _open(given: object) -> OnnxFunction | None:
    if isinstance(given, Path) and given.suffix.lower() == ".onnx":
        with running(f"ONNX Runtime cannot load {given.name}", "Export it again."):
            given = OnnxFunction(given)
            _ = given.session  # opened now, so that a bad file is reported as one
    return given if isinstance(given, OnnxFunction) else None


def _parameters(model: OnnxFunction) -> Parameters:
    names = [tensor.name for tensor in model.session.get_inputs()]
    return Parameters(names, names, names)


def _adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    model: OnnxFunction = loaded_model.model
    batch_sizes = {size for tensor in model.session.get_inputs() for size in tensor.shape[:1]}
    inputs = [_described(tensor, batch_sizes) for tensor in model.session.get_inputs()]
    outputs = [_described(tensor, batch_sizes) for tensor in model.session.get_outputs()]
    if _is_for_one_row(inputs, outputs):
        free = with_free_batch(inputs)
        obstacle = against_freeing(model, free)
        model.by_row = not obstacle
        if obstacle:
            note = f"The graph fixes its batch axis at 1. That stays, since with more rows {obstacle}."
        else:
            note = "The graph fixes its batch axis at 1. That was freed, and is judged row by row."
            inputs = free
        loaded_model = replace(loaded_model, notes=(*loaded_model.notes, note))
    if "get_preprocess" in loaded_model.code.hooks:
        return loaded_model
    return loaded_model.with_inputs(inputs)


def _described(tensor: NodeArg, batch_sizes: set[int | str | None]) -> Input:
    """`batch_sizes` are the sizes, or their names, that the graph's inputs have on their first axes."""
    shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in tensor.shape)
    row_axes = (0, *(axis for axis, size in enumerate(tensor.shape) if size and size in batch_sizes))
    return Input(tensor.name, numpy_dtype(tensor.type).replace("object", "str"), shape, row_axes=row_axes)


def _is_for_one_row(inputs: Sequence[Input], outputs: Sequence[Input]) -> bool:
    # With rank 1, a batched config would give the tensor another rank on the wire than a released one did.
    if any(len(spec.shape or ()) < 2 for spec in (*inputs, *outputs)):
        return False
    return {(spec.shape or ())[0] for spec in inputs} == {1}


def with_free_batch(inputs: Sequence[Input]) -> list[Input]:
    return [replace(spec, shape=(-1, *(spec.shape or ())[1:])) for spec in inputs]


def against_freeing(model: OnnxFunction, inputs: Sequence[Input]) -> str | None:
    """Why its batch axis must stay at 1, if a first look on made-up rows shows a reason. The gate has the last word."""
    import onnx_ir as ir

    from repo_builder.sources.one_row import freed

    model.by_row = True
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "freed.onnx")
            ir.save(freed(ir.load(model.path)), path, external_data="freed.data")
            session = open_session(path, level=NO_OPTIMISATION, log_severity_level=4)
            for sample in made_up.make(inputs)[:2]:
                for (name, want), got in zip(model(**sample).items(), session.run(None, sample), strict=True):
                    if compare(name, got, want, 1e-3 * scale_of(want)).fault:
                        return f"{name} is not as it is for each row alone"
    except Exception as error:
        return f"it fails: {describe(error, 120)}"
    return None


def _export(job: Job, *, optimise: bool = True) -> Exported:
    import onnx_ir as ir

    from repo_builder.sources.one_row import freed

    if job.file:
        model = ir.load(job.file)
    else:
        function: OnnxFunction = job.network.loaded_model.model
        model = ir.load(function.path)
        if function.by_row:
            model = freed(model)
    return replace(in_order(model, job.signature), optimise=optimise)


def in_order(model: ir.Model, signature: Signature) -> Exported:
    """Put the graph's tensors in the signature's order: by name if they share the names, and otherwise as they are."""
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs if not value.is_initializer()}
    if len(inputs) != len(signature.inputs):
        raise _mismatch("inputs", inputs, signature.inputs)
    _reorder(graph.inputs, inputs, signature.inputs)
    outputs = {value.name: value for value in graph.outputs}
    # The file may have further outputs, if their names tell which they are.
    if len(outputs) != len(signature.outputs) and not all(spec.name in outputs for spec in signature.outputs):
        raise _mismatch("outputs", outputs, signature.outputs)
    _reorder(graph.outputs, outputs, signature.outputs)
    if signature.kind.in_sequences:
        _batch_first(graph, signature)
    return Exported(model)


def _mismatch(side: str, by_name: Mapping[str | None, ir.Value], specs: Sequence[TensorSpec]) -> ConversionError:
    return ConversionError(f"the file has {side} {list(by_name)}, and the model {[spec.name for spec in specs]}")


def _reorder(
    values: MutableSequence[ir.Value], by_name: Mapping[str | None, ir.Value], specs: Sequence[TensorSpec]
) -> None:
    values.clear()
    if all(spec.name in by_name for spec in specs):
        values.extend([by_name[spec.name] for spec in specs])
    else:
        values.extend(by_name.values())


def _batch_first(graph: ir.Graph, signature: Signature) -> None:
    """Have the graph take and give its states with their batch axis first."""
    import onnx_ir as ir

    nodes = {node["name"]: node for side in ("call", "result") for _, node in tensors(signature.layout[side])}
    for position, (spec, value) in enumerate(zip(signature.inputs, list(graph.inputs), strict=True)):
        if axis := nodes[spec.name].get("batch_axis"):
            graph.inputs[position] = ir.Value(name=f"{value.name}_batch_first", type=value.type)
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(spec.shape))]
            to_its_place = ir.node("Transpose", [graph.inputs[position]], {"perm": order})
            graph.insert_before(graph[0], to_its_place)
            value.replace_all_uses_with(to_its_place.outputs[0], replace_graph_outputs=True)
    for position, (spec, value) in enumerate(zip(signature.outputs, list(graph.outputs), strict=True)):
        if axis := nodes[spec.name].get("batch_axis"):
            order = [axis, *range(axis), *range(axis + 1, len(spec.shape))]
            to_the_front = ir.node("Transpose", [value], {"perm": order})
            graph.append(to_the_front)
            graph.outputs[position] = to_the_front.outputs[0]


def _profile(network: Network, inputs: Arrays, trace: Path) -> Spent:
    """get_model() may have renamed the graph's inputs, and its scalars have no axis."""
    model: OnnxFunction = network.loaded_model.model
    names = _parameters(model).names

    def by_name(*args: object, **kwargs: object) -> dict[str, object]:
        return dict(zip(names, args, strict=False)) | kwargs

    feed = {}
    for name, value in replace(network.native, model=by_name).call(inputs).items():
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            array = np.frompyfunc(str.encode, 1, 1)(array)
        if model.by_row:
            array = array[:1]
        feed[name] = array
    return profilers.with_onnxruntime(model.path, feed, trace, level=NO_OPTIMISATION)


_UNOPTIMISED = Route(
    "unoptimised", partial(_export, optimise=False), when=When(round=1, wanted=interfaces.default_is_wrong)
)
SOURCE = Source(
    name="onnx",
    noun="an ONNX file",
    open=_open,
    suffixes=(".onnx",),
    adapt=_adapt,
    parameters=_parameters,
    exports={"onnx": (Route("", _export), _UNOPTIMISED), "callable": (AS_IT_IS,)},
    weights=lambda model: Weights(sum(file.stat().st_size for file in onnx_files(model.path).values())),
    from_file={"onnx": _export},
    profile=_profile,
)
