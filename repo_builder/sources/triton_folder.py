"""A model folder that someone wrote for Triton by hand. Its answers, on a server of its own, are the reference."""

from __future__ import annotations

import contextlib
import copy
import http.client
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.domain import Candidate
from repo_builder.domain.graph import Fields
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
    Title,
    Weights,
    When,
)
from repo_builder.options import ModelOptions
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.onnx_session import graph_file, onnx_files
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, tensors
from repo_builder.runtime.torchscript_binding import positions
from repo_builder.runtime.values import to_strings
from repo_builder.sources import made_up, made_up_requests, onnx_file, tensorflow_folder
from repo_builder.system import files
from repo_builder.triton import versions

if TYPE_CHECKING:
    import onnx_ir as ir

_FILES = {"onnxruntime": "model.onnx", "pytorch": "model.pt"}  # the backends whose models can be converted
_HEADER_LENGTH = "Inference-Header-Content-Length"  # of a body's JSON, after which its tensors follow


@dataclass
class Called:
    """The served folder as a function of its tensors, in their shapes on the wire."""

    folder: AdoptedFolder
    inputs: list[Input]
    outputs: list[str]
    most_rows: int  # in one request; 0 for any number
    version: int
    timeout: float | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> Arrays:
        names = [spec.name for spec in self.inputs]
        given = dict(zip(names, args, strict=False)) | kwargs
        arrays = self.on_the_wire(given)
        if not self.most_rows:
            return self._infer(arrays)
        rows = shared_rows(arrays) or 0
        if rows <= self.most_rows:
            return self._infer(arrays)
        starts = range(0, rows, self.most_rows)
        return join([self._infer(take_rows(arrays, start, start + self.most_rows)) for start in starts])

    def on_the_wire(self, request: Mapping[str, object]) -> Arrays:
        from tritonclient.utils import triton_to_np_dtype

        arrays = {name: np.asarray(value) for name, value in request.items()}
        for name, array in arrays.items():
            if array.dtype.kind in "OUS":
                arrays[name] = to_strings(array, name)
            elif name in _in_bf16(self.folder):
                arrays[name] = array.astype(triton_to_np_dtype("BF16"))
        return arrays

    def _infer(self, arrays: Arrays) -> Arrays:
        """Over HTTP, since gRPC does not survive the forks in which probes run."""
        from tritonclient import http as wire
        from tritonclient.utils import np_to_triton_dtype

        inputs = [
            wire.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        content, header_length = self._post(*wire.InferenceServerClient.generate_request_body(inputs))
        result = wire.InferenceServerClient.parse_response_body(content, header_length=header_length)
        outputs = {name: result.as_numpy(name) for name in self.outputs}
        return {name: np.array(array) for name, array in outputs.items() if array is not None}

    def _post(self, body: bytes, header_length: int | None) -> tuple[bytes, int | None]:
        """The response's body, and the length of the JSON in that."""
        headers = {_HEADER_LENGTH: str(header_length)} if header_length else {}
        connection = http.client.HTTPConnection(self.folder.address, timeout=self.timeout)
        with contextlib.closing(connection):
            connection.request("POST", f"/v2/models/{self.folder.name}/versions/{self.version}/infer", body, headers)
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise ValueError(content.decode(errors="replace").removeprefix('{"error":"').removesuffix('"}'))
        length = response.getheader(_HEADER_LENGTH)
        return content, int(length) if length else None


def _in_bf16(folder: AdoptedFolder) -> set[str]:
    """NumPy lacks that type, so these tensors are float32 everywhere but on the wire."""
    listed = (*folder.config["input"], *folder.config["output"])
    return {tensor["name"] for tensor in listed if tensor["data_type"] == "TYPE_BF16"}


def served_versions(folder: AdoptedFolder) -> tuple[int, ...]:
    return versions.served(folder.config, versions.in_folder(folder.repository / folder.name))


def called(folder: AdoptedFolder, version: int, timeout: float | None = None) -> Called:
    """One of its versions, with its tensors in the order of its config."""
    from tritonclient.utils import triton_to_np_dtype

    inputs = []
    for tensor in folder.config["input"]:
        kind = tensor["data_type"].removeprefix("TYPE_").replace("BF16", "FP32")
        dtype = "str" if kind == "STRING" else np.dtype(triton_to_np_dtype(kind)).name
        inputs.append(Input(tensor["name"], dtype, folder.wire_shape(tensor), required=not tensor.get("optional")))
    outputs = [tensor["name"] for tensor in folder.config["output"]]
    return Called(folder, inputs, outputs, folder.config.get("max_batch_size", 0), version, timeout)


def model_files(folder: AdoptedFolder) -> frozenset[Path]:
    """The files that a conversion reads, and so replaces."""
    if graph := _file(folder, "onnxruntime"):
        return frozenset(onnx_files(graph).values())
    if script := _file(folder, "pytorch"):
        return frozenset([script])
    if _is_tensorflow(folder):
        return tensorflow_folder.model_files(folder.version_folder(folder.name))
    return frozenset()


def _refuse_to_convert(folder: AdoptedFolder) -> None:
    """A converted model needs a config of its own."""
    if len(served_versions(folder)) > 1:
        raise NotApplicable("the folder serves several versions, and one config must fit them all")
    if any((folder.repository / folder.name).glob("configs/*.pbtxt")):
        raise NotApplicable("the folder's other configs, in configs/, would not fit a converted model")
    if _in_bf16(folder):
        raise NotApplicable("clients send or get bf16, and a converted model would have fp32 there")


def _file(folder: AdoptedFolder, backend: str) -> Path | None:
    """The model's own file, if it is this backend's and takes the tensors as clients send them."""
    config = folder.config
    file = folder.version_folder(folder.name) / config.get("default_model_filename", _FILES[backend])
    if _is_ragged(config) or config.get("backend") != backend or not file.exists() or file.suffix in (".py", ".pt2"):
        return None
    return graph_file(file)


def _is_ragged(config: Fields) -> bool:
    return bool(config.get("batch_input")) or any(tensor.get("allow_ragged_batch") for tensor in config["input"])


def _is_tensorflow(folder: AdoptedFolder) -> bool:
    return tensorflow_folder.is_moved(folder.version_folder(folder.name))


def _reshapes(folder: AdoptedFolder) -> bool:
    return any("reshape" in tensor for side in ("input", "output") for tensor in folder.config[side])


def _open(given: object) -> Called | None:
    if not isinstance(given, AdoptedFolder):
        return None
    model = called(given, given.versions[given.name])
    if script := _file(given, "pytorch"):
        return _in_binding_order(model, script)
    return model


def _in_binding_order(model: Called, script: Path) -> Called:
    """With its tensors in the order in which NVIDIA's PyTorch backend hands them to this file, and takes them back."""
    import torch

    _self, *arguments = torch.jit.load(script, map_location="cpu").forward.schema.arguments
    places = positions([spec.name for spec in model.inputs], [argument.name for argument in arguments])
    inputs = [model.inputs[places.index(place)] for place in sorted(places)]
    outputs = [name for _, name in sorted(zip(positions(model.outputs), model.outputs, strict=True))]
    return replace(model, inputs=inputs, outputs=outputs)


def _parameters(model: Called) -> Parameters:
    names = [spec.name for spec in model.inputs]
    return Parameters(names, names, [spec.name for spec in model.inputs if spec.required])


def _adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    model: Called = loaded_model.model
    notes = (*loaded_model.notes, *model.folder.notes)
    if _is_tensorflow(model.folder):
        notes += (f"{model.folder.name} {tensorflow_folder.NOTE}",)
    if _is_for_one_row(model) and _can_free_batch(model):
        model.inputs = onnx_file.with_free_batch(model.inputs)
        model.most_rows = 1
        notes += ("The config fixes its batch axis at 1. That was freed, and is judged row by row.",)
    open_axes = [
        (spec.name, axis) for spec in model.inputs for axis, size in enumerate(spec.shape or ()) if axis and size < 0
    ]
    io = replace(loaded_model.io, inputs=tuple(model.inputs), open_axes=tuple(open_axes))
    # Huge integers are for conversions, which may narrow them. Other folders run the same code whatever wins.
    judging = replace(loaded_model.judging, takes_huge_counts=bool(model_files(model.folder)))
    return _with_samples(replace(loaded_model, notes=notes, io=io, judging=judging), options)


def _with_samples(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    """The folder's own come before a file of the user's, which is for the model that calls it."""
    model: Called = loaded_model.model
    folder = model.folder
    if folder.samples and folder.made_up:
        return made_up.with_these(loaded_model, folder.samples)
    if folder.samples:
        titles = (Title(f"request {number} to {folder.name}") for number in itertools.count())
        return loaded_model.with_loader(list(zip(titles, folder.samples, itertools.repeat(None))))
    if loaded_model.samples.has_loader or options.dataloader:
        return loaded_model
    requests = made_up_requests_for(model)
    return made_up.with_these(loaded_model, requests) if requests else loaded_model


def made_up_requests_for(model: Called) -> list[Arrays]:
    """As on the wire. They are requests that it answers, if any such can be made up."""
    requests = made_up_requests.answered_by(lambda request: model(**request), model.inputs)
    return [model.on_the_wire(request) for request in requests]


def _is_for_one_row(model: Called) -> bool:
    """Whether its config does not batch, and gives every input a first axis of 1."""
    first_axes = {(spec.shape or ())[:1] for spec in model.inputs}
    return not model.most_rows and first_axes == {(1,)}


def _can_free_batch(model: Called) -> bool:
    if _reshapes(model.folder) or not model.folder.has_rows:
        return False
    if graph := _file(model.folder, "onnxruntime"):
        return not onnx_file.against_freeing(OnnxFunction(graph), onnx_file.with_free_batch(model.inputs))
    return bool(_file(model.folder, "pytorch"))


def _graph(job: Job) -> Exported:
    import onnx_ir as ir

    from repo_builder.sources.one_row import freed

    model: Called = job.network.loaded_model.model
    _refuse_to_convert(model.folder)
    if _file(model.folder, "pytorch"):
        from repo_builder.sources.torch.to_onnx import legacy

        return legacy(job, script=True, wrapper=_script(job).content)
    if file := _file(model.folder, "onnxruntime"):
        onnx_model = ir.load(file)
    elif _is_tensorflow(model.folder) and not _is_ragged(model.folder.config):
        version_folder = model.folder.version_folder(model.folder.name)
        onnx_model = tensorflow_folder.to_onnx(version_folder, model.folder.config, job.scratch)
    else:
        raise NotApplicable("only ONNX, TorchScript and TensorFlow files can be converted")
    if model.most_rows == 1:
        onnx_model = freed(onnx_model)
    exported = onnx_file.in_order(onnx_model, job.signature)
    _reshape(onnx_model.graph, model.folder)
    return exported


def _reshape(graph: ir.Graph, folder: AdoptedFolder) -> None:
    """Do within the graph what the config's `reshape` has Triton do around it."""
    import onnx_ir as ir

    def reshaped(value: ir.Value, dims: Iterable[int | str]) -> ir.Value:
        shape = list(map(int, dims))
        if folder.config.get("max_batch_size"):
            shape.insert(0, 0)  # to Reshape, 0 keeps the axis as it is
        sizes = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, np.int64))})
        reshape = ir.node("Reshape", [value, sizes.outputs[0]])
        reshape.outputs[0].type = value.type
        graph.extend([sizes, reshape])
        return reshape.outputs[0]

    inputs = {tensor["name"]: tensor for tensor in folder.config["input"] if "reshape" in tensor}
    for position, value in enumerate(list(graph.inputs)):
        if value.name in inputs:
            as_sent = ir.Value(name=f"{value.name}_as_sent", type=value.type)
            graph.inputs[position] = as_sent
            value.replace_all_uses_with(reshaped(as_sent, inputs[value.name]["reshape"].get("shape", ())))
    outputs = {tensor["name"]: tensor for tensor in folder.config["output"] if "reshape" in tensor}
    for position, value in enumerate(list(graph.outputs)):
        if value.name in outputs:
            graph.outputs[position] = reshaped(value, outputs[value.name]["dims"])
    graph.sort()


def _script(job: Job) -> Exported:
    folder = job.network.loaded_model.model.folder
    _refuse_to_convert(folder)
    file = _file(folder, "pytorch")
    if not file:
        raise NotApplicable("only a TorchScript file can be converted to it")
    if _reshapes(folder):
        raise NotApplicable("the config reshapes its tensors, which is followed only for an ONNX file")
    from repo_builder.sources.torch.to_torchscript import from_file

    layout = copy.deepcopy(job.signature.layout)
    for _, node in tensors(layout["call"]):
        node["form"] = "torch"
    reference = replace(job.gate.reference, signature=replace(job.signature, layout=layout))
    as_torch = replace(job, file=file, gate=replace(job.gate, reference=reference))
    return from_file(as_torch)


def _kept(how: str) -> Callable[[Job], Exported]:
    """The folder itself, with how to configure it."""
    return lambda job: Exported((job.network.loaded_model.model.folder, how))


def _any_failed(candidates: Sequence[Candidate]) -> bool:
    return not all(candidate.passing for candidate in candidates)


def _calls_others(candidates: Sequence[Candidate]) -> bool:
    return any(candidate.artifact.facts.get("waits") for candidate in candidates if candidate.artifact)


def _identity(native: NativeModel, _: Arrays) -> object:
    folder = native.model.folder
    return folder.configs, {name: files.hashes(folder.repository / name) for name in folder.configs}


def _weights(model: Called) -> Weights:
    return Weights(sum(files.size_of(model.folder.version_folder(name)) for name in model.folder.configs))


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
            Route("instances", _kept("instances"), when=When(round=1, wanted=_any_failed)),
            Route("waiting", _kept("waiting"), when=When(round=1, wanted=_calls_others)),
        ),
    },
)
