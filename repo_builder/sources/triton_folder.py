"""A model folder that someone wrote for Triton by hand. Its answers, on a server of its own, are the reference."""

import copy
import http.client
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.interfaces import (
    AdoptedFolder,
    Exported,
    Input,
    Job,
    LoadedModel,
    NotApplicable,
    Parameters,
    Route,
    Source,
    Weights,
    When,
)
from repo_builder.options import ModelOptions
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.onnx_session import graph_file, onnx_files
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, tensors
from repo_builder.runtime.torchscript_binding import positions
from repo_builder.sources import onnx_file
from repo_builder.system import files
from repo_builder.tables import later
from repo_builder.triton import versions

_FILES = {"onnxruntime": "model.onnx", "pytorch": "model.pt"}  # the backends whose models can be converted


@dataclass
class Called:
    """The served folder as a function of its tensors, in their shapes on the wire."""

    hosted: AdoptedFolder
    inputs: list[Input]
    outputs: list[str]
    most_rows: int  # in one request; 0 for any number
    version: int
    timeout: float | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Arrays:
        given = {**{item.name: value for item, value in zip(self.inputs, args, strict=False)}, **kwargs}
        arrays = {name: np.asarray(value) for name, value in given.items()}
        arrays = {name: array.astype(object) if array.dtype.kind in "US" else array for name, array in arrays.items()}
        step = self.most_rows
        if not step or (rows := shared_rows(arrays) or 0) <= step:
            return self._infer(arrays)
        return join([self._infer(take_rows(arrays, start, start + step)) for start in range(0, rows, step)])

    def _infer(self, arrays: Arrays) -> Arrays:
        """Over HTTP, since gRPC does not survive the forks in which probes run."""
        from tritonclient import http as wire
        from tritonclient.utils import np_to_triton_dtype

        inputs = [
            wire.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]
        body, length = wire.InferenceServerClient.generate_request_body(inputs)
        connection = http.client.HTTPConnection(self.hosted.address, timeout=self.timeout)
        try:
            headers = {"Inference-Header-Content-Length": str(length)} if length else {}
            connection.request("POST", f"/v2/models/{self.hosted.name}/versions/{self.version}/infer", body, headers)
            response = connection.getresponse()
            content, length = response.read(), response.getheader("Inference-Header-Content-Length")
        finally:
            connection.close()
        if response.status != 200:
            raise ValueError(content.decode(errors="replace").removeprefix('{"error":"').removesuffix('"}'))
        result = wire.InferenceServerClient.parse_response_body(content, header_length=length and int(length))
        return {name: np.array(array) for name in self.outputs if (array := result.as_numpy(name)) is not None}


def served_versions(hosted: AdoptedFolder) -> tuple[int, ...]:
    return versions.served(hosted.config, versions.in_folder(hosted.repository / hosted.name))


def called(hosted: AdoptedFolder, version: int, timeout: float | None = None) -> Called:
    """One of its versions, with its tensors in the order of its config."""
    from tritonclient.utils import triton_to_np_dtype

    inputs = []
    for tensor in hosted.config["input"]:
        kind = tensor["data_type"].removeprefix("TYPE_")
        dtype = "str" if kind == "STRING" else np.dtype(triton_to_np_dtype(kind)).name
        inputs.append(Input(tensor["name"], dtype, hosted.wire_shape(tensor), required=not tensor.get("optional")))
    outputs = [tensor["name"] for tensor in hosted.config["output"]]
    return Called(hosted, inputs, outputs, hosted.config.get("max_batch_size", 0), version, timeout)


def model_files(hosted: AdoptedFolder) -> frozenset[Path]:
    """The files that a conversion reads, and so replaces."""
    if graph := _file(hosted, "onnxruntime"):
        return frozenset(onnx_files(graph).values())
    script = _file(hosted, "pytorch")
    return frozenset([script] if script else [])


def _refuse_to_convert(hosted: AdoptedFolder) -> None:
    """A converted model needs a config of its own."""
    if len(served_versions(hosted)) > 1:
        raise NotApplicable("the folder serves several versions, and one config must fit them all")
    if any((hosted.repository / hosted.name).glob("configs/*.pbtxt")):
        raise NotApplicable("the folder's other configs, in configs/, would not fit a converted model")


def _file(hosted: AdoptedFolder, backend: str) -> Path | None:
    """The model's own file, if it is this backend's and takes the tensors as clients send them."""
    config = hosted.config
    is_ragged = config.get("batch_input") or any(tensor.get("allow_ragged_batch") for tensor in config["input"])
    file = hosted.version_folder(hosted.name) / config.get("default_model_filename", _FILES[backend])
    is_own = config.get("backend") == backend and file.exists() and file.suffix not in (".py", ".pt2")
    return graph_file(file) if is_own and not is_ragged else None


def _reshapes(hosted: AdoptedFolder) -> bool:
    return any("reshape" in tensor for side in ("input", "output") for tensor in hosted.config[side])


def _open(given: Any) -> Called | None:
    if not isinstance(given, AdoptedFolder):
        return None
    model = called(given, given.versions[given.name])
    inputs, outputs = model.inputs, model.outputs
    if file := _file(given, "pytorch"):  # in the order in which that backend binds them
        import torch

        arguments = [
            argument.name for argument in torch.jit.load(file, map_location="cpu").forward.schema.arguments[1:]
        ]
        order = positions([item.name for item in inputs], arguments)
        inputs = [inputs[order.index(place)] for place in sorted(order)]
        outputs = [name for _, name in sorted(zip(positions(outputs), outputs, strict=True))]
    return replace(model, inputs=inputs, outputs=outputs)


def _parameters(model: Called) -> Parameters:
    names = [item.name for item in model.inputs]
    return Parameters(names, names, [item.name for item in model.inputs if item.required])


def _adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    model, notes = loaded_model.model, (*loaded_model.notes, *loaded_model.model.hosted.notes)
    hosted, shapes = model.hosted, [item.shape or (0,) for item in model.inputs]
    if not model.most_rows and {shape[0] for shape in shapes} == {1} and not _reshapes(hosted):
        free = [replace(item, shape=(-1, *shape[1:])) for item, shape in zip(model.inputs, shapes, strict=True)]
        graph = _file(hosted, "onnxruntime")
        can_free = _file(hosted, "pytorch") or (graph and not onnx_file.against_freeing(OnnxFunction(graph), free))
        if can_free and hosted.has_rows:
            model.inputs, model.most_rows = free, 1
            notes += ("The config fixes its batch axis at 1. That was freed, and is judged row by row.",)
    axes = tuple((i.name, axis) for i in model.inputs for axis, size in enumerate(i.shape or ()) if axis and size < 0)
    return replace(loaded_model, notes=notes, io=replace(loaded_model.io, inputs=tuple(model.inputs), open_axes=axes))


def _graph(job: Job) -> Exported:
    import onnx_ir as ir

    model = job.network.loaded_model.model
    _refuse_to_convert(model.hosted)
    if _file(model.hosted, "pytorch"):
        return later("repo_builder.sources.torch.to_onnx:of_scripted")(job, _script(job).content)  # type: ignore[no-any-return]
    if not (file := _file(model.hosted, "onnxruntime")):
        raise NotApplicable("only ONNX and TorchScript files can be converted")
    graph = ir.load(file)
    if model.most_rows == 1:
        graph = later("repo_builder.sources.one_row:freed")(graph)
    exported = onnx_file.in_order(graph, job.signature)
    _reshape(graph.graph, model.hosted)
    return exported


def _reshape(graph: Any, hosted: AdoptedFolder) -> None:
    """Do within the graph what the config's `reshape` has Triton do around it."""
    import onnx_ir as ir

    def reshaped(value: Any, dims: Any) -> Any:
        shape = [*[0] * bool(hosted.config.get("max_batch_size")), *map(int, dims)]
        graph.append(sizes := ir.node("Constant", [], {"value": ir.tensor(np.array(shape, np.int64))}))
        graph.append(node := ir.node("Reshape", [value, sizes.outputs[0]]))
        node.outputs[0].type = value.type
        return node.outputs[0]

    given, returned = ({t["name"]: t for t in hosted.config[side] if "reshape" in t} for side in ("input", "output"))
    for position, value in enumerate(list(graph.inputs)):
        if value.name in given:
            graph.inputs[position] = ir.Value(name=f"{value.name}_as_sent", type=value.type)
            value.replace_all_uses_with(reshaped(graph.inputs[position], given[value.name]["reshape"].get("shape", ())))
    for position, value in enumerate(list(graph.outputs)):
        if value.name in returned:
            graph.outputs[position] = reshaped(value, returned[value.name]["dims"])
    graph.sort()


def _script(job: Job) -> Exported:
    hosted = job.network.loaded_model.model.hosted
    _refuse_to_convert(hosted)
    if not (file := _file(hosted, "pytorch")):
        raise NotApplicable("only a TorchScript file can be converted to it")
    if _reshapes(hosted):
        raise NotApplicable("the config reshapes its tensors, which is followed only for an ONNX file")
    layout = copy.deepcopy(job.signature.layout)
    for _, node in tensors(layout["call"]):
        node["form"] = "torch"
    reference = replace(job.gate.reference, signature=replace(job.signature, layout=layout))
    as_torch = replace(job, file=file, gate=replace(job.gate, reference=reference))
    return later("repo_builder.sources.torch.to_torchscript:from_file")(as_torch)  # type: ignore[no-any-return]


def _kept(how: str) -> Callable[[Job], Exported]:
    return lambda job: Exported((job.network.loaded_model.model.hosted, how))


def _identity(native: Any, _: Arrays) -> object:
    hosted = native.model.hosted
    return hosted.configs, {name: files.hashes(hosted.repository / name) for name in hosted.configs}


def _weights(model: Called) -> Weights:
    return Weights(sum(files.size_of(model.hosted.version_folder(name)) for name in model.hosted.configs))


SOURCE = Source(
    name="folder",
    noun="a Triton model folder",
    open=_open,
    parameters=_parameters,
    adapt=_adapt,
    identity=_identity,
    weights=_weights,
    exports={
        "onnx": (Route("", _graph),),
        "torchscript": (Route("", _script),),
        "folder": (
            Route("", _kept("as it is")),
            Route("tuned", _kept("tuned")),
            Route(
                "instances", _kept("instances"), when=When(round=1, wanted=lambda own: not all(c.passing for c in own))
            ),
        ),
    },
)
