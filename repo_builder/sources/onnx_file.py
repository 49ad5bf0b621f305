"""An ONNX file, as the model or as a --candidate."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder import interfaces, profilers
from repo_builder.accuracy.compare import compare, scale_of
from repo_builder.domain import Signature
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
from repo_builder.tables import later
from repo_builder.worker.user_code import running


def _open(given: Any) -> OnnxFunction | None:
    if isinstance(given, Path) and given.suffix.lower() == ".onnx":
        with running(f"ONNX Runtime cannot load {given.name}", "Export it again."):
            given = OnnxFunction(given)
            _ = given.session
    return given if isinstance(given, OnnxFunction) else None


def _parameters(model: OnnxFunction) -> Parameters:
    names = [tensor.name for tensor in model.session.get_inputs()]
    return Parameters(names, names, names)


def _adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    def described(tensor: Any) -> Input:
        shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in tensor.shape)
        rows = (0, *(axis for axis, size in enumerate(tensor.shape) if size and size in leading))
        return Input(tensor.name, numpy_dtype(tensor.type).replace("object", "str"), shape, row_axes=rows)

    session = loaded_model.model.session
    leading = {size for tensor in session.get_inputs() for size in tensor.shape[:1]}
    inputs, outputs = (tuple(map(described, side)) for side in (session.get_inputs(), session.get_outputs()))
    # With rank 1, a batched config would give the tensor another rank on the wire than a released one did.
    if all(len(item.shape or ()) > 1 for item in (*inputs, *outputs)) and {(i.shape or ())[0] for i in inputs} == {1}:
        free = tuple(replace(item, shape=(-1, *(item.shape or ())[1:])) for item in inputs)
        if obstacle := against_freeing(loaded_model.model, free):
            note = f"The graph fixes its batch axis at 1. That stays, since with more rows {obstacle}."
        else:
            note, inputs = "The graph fixes its batch axis at 1. That was freed, and is judged row by row.", free
        loaded_model.model.by_row, loaded_model = not obstacle, replace(loaded_model, notes=(*loaded_model.notes, note))
    return (
        loaded_model
        if "get_preprocess" in loaded_model.code.hooks
        else replace(loaded_model, io=replace(loaded_model.io, inputs=inputs))
    )


def against_freeing(model: OnnxFunction, inputs: Sequence[Input]) -> str | None:
    """A first look, on made-up rows. The gate has the last word."""
    import onnx_ir as ir

    from repo_builder.sources.one_row import freed

    model.by_row = True
    try:
        with tempfile.TemporaryDirectory() as folder:
            ir.save(freed(ir.load(model.path)), path := Path(folder, "freed.onnx"), external_data="freed.data")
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

    model = ir.load(job.file or job.network.loaded_model.model.path)
    if not job.file and job.network.loaded_model.model.by_row:
        model = later("repo_builder.sources.one_row:freed")(model)
    return replace(in_order(model, job.signature), optimise=optimise)


def in_order(model: Any, signature: Signature) -> Exported:
    """Put the graph's tensors in the signature's order: by name if they share the names, and otherwise as they are."""
    sides = ("inputs", model.graph.inputs, signature.inputs), ("outputs", model.graph.outputs, signature.outputs)
    for side, values, specs in sides:
        listed = {value.name: value for value in values if side == "outputs" or not value.is_initializer()}
        named = all(spec.name in listed for spec in specs)
        if len(listed) != len(specs) and (side == "inputs" or not named):
            raise ConversionError(f"the file has {side} {list(listed)}, and the model {[spec.name for spec in specs]}")
        values.clear()
        values.extend([listed[spec.name] for spec in specs] if named else listed.values())
    if signature.kind.in_sequences:
        _batch_first(model.graph, signature)
    return Exported(model)


def _batch_first(graph: Any, signature: Signature) -> None:
    """Have the graph take and give its states with their batch axis first."""
    import onnx_ir as ir

    nodes = {node["name"]: node for side in ("call", "result") for _, node in tensors(signature.layout[side])}
    for position, (spec, value) in enumerate(zip(signature.inputs, list(graph.inputs), strict=True)):
        if axis := nodes[spec.name].get("batch_axis"):
            graph.inputs[position] = ir.Value(name=f"{value.name}_batch_first", type=value.type)
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(spec.shape))]
            graph.insert_before(graph[0], back := ir.node("Transpose", [graph.inputs[position]], {"perm": order}))
            value.replace_all_uses_with(back.outputs[0], replace_graph_outputs=True)
    for position, (spec, value) in enumerate(zip(signature.outputs, list(graph.outputs), strict=True)):
        if axis := nodes[spec.name].get("batch_axis"):
            order = [axis, *range(axis), *range(axis + 1, len(spec.shape))]
            graph.append(forth := ir.node("Transpose", [value], {"perm": order}))
            graph.outputs[position] = forth.outputs[0]


def _profile(network: Network, inputs: Arrays, trace: Path) -> Spent:
    """get_model() may have renamed the graph's inputs, and its scalars have no axis."""
    model = network.loaded_model.model
    names = _parameters(model).names
    bind = replace(network.native, model=lambda *args, **kwargs: {**dict(zip(names, args, strict=False)), **kwargs})
    given = {name: np.asarray(value) for name, value in bind.call(inputs).items()}
    given |= {name: np.frompyfunc(str.encode, 1, 1)(array) for name, array in given.items() if array.dtype.kind in "OU"}
    given = {name: array[:1] if model.by_row else array for name, array in given.items()}
    return profilers.with_onnxruntime(model.path, given, trace, level=NO_OPTIMISATION)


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
