"""Render a model's folder: config.pbtxt, the warm-up files and the version folder."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from repo_builder.backends import TABLE
from repo_builder.domain import Candidate, ServingConfig, Signature, TensorSpec
from repo_builder.runtime.onnx_session import NO_OPTIMISATION
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.system import files, templating

LAYOUT_PARAMETER = "build_repo.layout"
PRECISION_PARAMETER = "build_repo.precision"
RELEASE_PARAMETER = "build_repo.release"


@dataclass(frozen=True)
class _Tensor:
    name: str
    data_type: str
    dims: tuple[int, ...]
    per_row_scalar: bool
    file: str = ""


def data_type(dtype: str) -> str:
    return "TYPE_" + str(np_to_triton_dtype(np.dtype(dtype))).replace("BYTES", "STRING")


def raw_bytes(array: Array) -> bytes:
    """A tensor as Triton reads it: row-major, with each string after its length in four bytes."""
    return bytes(serialize_byte_tensor(array).item()) if array.dtype == object and array.size else array.tobytes()


def tensor(spec: TensorSpec, batched: bool, file: str = "") -> _Tensor:
    """With batching, `dims` leaves out axis 0. It may not be empty, so one value per row is [1], reshaped to []."""
    dims = spec.shape[batched:]
    return _Tensor(spec.name, data_type(spec.dtype), dims or (1,), not dims, file)


def render(name: str, candidate: Candidate, signature: Signature, serving: ServingConfig, warmup: Arrays) -> str:
    assert candidate.artifact
    backend, batched = TABLE[candidate.backend], serving.max_batch_size > 0
    parameters = {backend.thread_parameter: str(serving.threads)} if backend.thread_parameter else {}
    # A plan with static shapes takes less than the model does.
    inputs = candidate.artifact.inputs if candidate.backend == "tensorrt" else signature.inputs
    on_gpu = candidate.artifact.device == "gpu"
    return templating.render(
        "config.pbtxt.j2",
        name=name,
        backend=backend.triton_name,
        serving=serving,
        merges=batched and (serving.stages is None or serving.stages.merge),
        kind="KIND_GPU" if on_gpu else "KIND_CPU",
        accelerators=_accelerators(candidate) if on_gpu and candidate.backend == "onnx" else {},
        inputs=[tensor(spec, batched) for spec in inputs],
        outputs=[tensor(spec, batched) for spec in candidate.artifact.outputs],
        graph_level=None if candidate.artifact.optimise else NO_OPTIMISATION,
        warmup=[
            tensor(TensorSpec(input_, array.dtype.name, array.shape), batched, f"input_{number}")
            for number, (input_, array) in enumerate(warmup.items())
        ],
        parameters=parameters if serving.stages else parameters | own_parameters(signature, candidate.precision),
    )


def _accelerators(candidate: Candidate) -> dict[str, dict[str, str]]:
    """ONNX Runtime's GPU providers, in the order that it tries them. TF32 would cost fp32 thirteen bits."""
    assert candidate.artifact
    cuda = {"cuda": {"use_tf32": "0"}} if candidate.precision == "fp32" else {}
    return {"tensorrt": {"precision_mode": "FP32"}, **cuda} if candidate.artifact.accelerator else cuda


def own_parameters(signature: Signature, precision: str) -> dict[str, str]:
    """What `connect` and `check` need to know, and no backend reads."""
    return {PRECISION_PARAMETER: precision, LAYOUT_PARAMETER: json.dumps(signature.layout, separators=(",", ":"))}


def parse(text: str) -> Any:
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def write_model(
    folder: Path, candidate: Candidate, signature: Signature, serving: ServingConfig, sample: Arrays
) -> Any:
    """Write the model that `folder` names, as version 1, and return its config as Triton will read it."""
    assert candidate.artifact
    warmup = take_rows(sample, 0, 1) if serving.max_batch_size else sample
    files.link_tree(candidate.artifact.folder, folder / "1")
    (folder / "warmup").mkdir()
    for number, array in enumerate(warmup.values()):  # a real sample: Triton's own random data is raw bytes
        (folder / "warmup" / f"input_{number}").write_bytes(raw_bytes(array))
    text = render(folder.name, candidate, signature, serving, warmup)
    (folder / "config.pbtxt").write_text(text, encoding="ascii")
    return parse(text)


def stamp_release(folder: Path) -> None:
    """Add an id of the model's files and config to that config, so a server can be asked which release it has."""
    digest = hashlib.sha256(json.dumps(files.hashes(folder)).encode()).hexdigest()[:16]
    with (folder / "config.pbtxt").open("a", encoding="ascii") as file:
        file.write(f'parameters {{ key: "{RELEASE_PARAMETER}" value {{ string_value: "{digest}" }} }}\n')


def layout_of(config: Any) -> Mapping[str, Any] | None:
    """The call structure that a build stored in a config."""
    return (
        json.loads(config.parameters[LAYOUT_PARAMETER].string_value) if LAYOUT_PARAMETER in config.parameters else None
    )
