"""Check a config against its artifact, by the rules of Triton and of NVIDIA's backends.

The embedded server's backends are Python models, which get none of the native backends' checks. Without this, a
repository could pass there and be refused, or silently misread, by NVIDIA's image.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInput, ModelOutput, ModelWarmup
from tritonclient.utils import deserialize_bytes_tensor

from repo_builder.backends import guards
from repo_builder.domain import Artifact, Signature, TensorSpec
from repo_builder.interfaces import Backend
from repo_builder.triton.client import numpy_type
from repo_builder.triton.config import data_type

_STATELESS = Signature((), (), {}, 0, "")


def faults(
    config: ModelConfig, folder: Path, backend: Backend, artifact: Artifact, signature: Signature = _STATELESS
) -> list[str]:
    """For a candidate that is one model, under a config of ours."""
    if not artifact.merges and config.HasField("dynamic_batching"):
        return ["your config has dynamic_batching, and here a bad request would fail those that are merged with it"]
    artifact = guards.network_of(artifact)
    states = config.sequence_batching.state
    if any(not state.dims or not state.initial_state for state in states):
        return ["Triton's own state needs an initial value, and an axis beside the batch; give it shape [rows, 1]"]
    inputs = signature.on_the_wire(artifact.inputs)
    outputs = signature.on_the_wire(artifact.outputs)
    return [
        *_general_faults(config, folder, artifact.merges),
        *_tensor_faults("input", config.input, inputs, config.max_batch_size > 0, backend),
        *_tensor_faults("output", config.output, outputs, config.max_batch_size > 0, backend),
        *_warmup_faults(config, folder),
        *backend.on_server.faults(config, artifact),
    ]


def _general_faults(config: ModelConfig, folder: Path, merges: bool) -> Iterator[str]:
    if config.name != folder.name:
        yield f"the config is named {config.name}, but its folder {folder.name}"
    should_merge = merges and config.max_batch_size > 0 and not config.HasField("sequence_batching")
    if config.HasField("dynamic_batching") != should_merge:
        yield "dynamic_batching must be there exactly when max_batch_size is above 0"
    if any(size > config.max_batch_size for size in config.dynamic_batching.preferred_batch_size):
        yield "a preferred batch size is above max_batch_size"
    if not config.instance_group or not all(group.kind and group.count for group in config.instance_group):
        yield "every instance group must state its kind and count, since the defaults differ by backend and machine"


def _tensor_faults(
    side: str, listed: Sequence[ModelInput | ModelOutput], specs: Sequence[TensorSpec], batched: bool, backend: Backend
) -> Iterator[str]:
    by_name = {spec.name: spec for spec in specs}
    if sorted(tensor.name for tensor in listed) != sorted(by_name):
        yield f"the config has the {side}s {[tensor.name for tensor in listed]}, and the artifact {list(by_name)}"
        return
    for tensor in listed:
        spec = by_name[tensor.name]
        for fault in (*_type_faults(tensor, spec, backend), *_shape_faults(tensor, spec, batched)):
            yield f"{side} {tensor.name} {fault}"


def _type_faults(tensor: ModelInput | ModelOutput, spec: TensorSpec, backend: Backend) -> Iterator[str]:
    stated = DataType.Name(tensor.data_type)
    if spec.dtype not in backend.limits.dtypes:
        yield f"is {spec.dtype}, which the {backend.triton_name} backend cannot carry"
    elif stated != data_type(spec.dtype):
        yield f"is {stated} in the config, but {spec.dtype} in the artifact"


def _shape_faults(tensor: ModelInput | ModelOutput, spec: TensorSpec, batched: bool) -> Iterator[str]:
    if not tensor.dims or not all(size > 0 or size == -1 for size in tensor.dims):
        yield f"has dims {list(tensor.dims)}; each must be positive or -1, and there must be one"
    shape = list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
    if batched:
        shape.insert(0, -1)
    if not shape:
        yield "is reshaped to a scalar, which is legal only with batching"
    sizes_fit = all(fixed in (-1, size) for size, fixed in zip(shape, spec.shape, strict=False))
    if len(shape) != len(spec.shape) or not sizes_fit:
        yield f"has shape {shape} in the config, but the artifact fixes it as {list(spec.shape)}"


def _warmup_faults(config: ModelConfig, folder: Path) -> Iterator[str]:
    for warmup in config.model_warmup:
        if not 1 <= warmup.batch_size <= max(1, config.max_batch_size):
            yield f"the warm-up has batch_size {warmup.batch_size}, so Triton would skip or refuse it"
        expected = {tensor.name for tensor in config.input if not tensor.optional or tensor.name in warmup.inputs}
        if set(warmup.inputs) != expected:
            yield "the warm-up does not give exactly the model's inputs"
        for name, entry in warmup.inputs.items():
            if entry.input_data_file and not _holds_one_sample(folder / "warmup" / entry.input_data_file, entry):
                yield f"the warm-up file of {name} does not hold one sample of dims {list(entry.dims)}"


def _holds_one_sample(file: Path, entry: ModelWarmup.Input) -> bool:
    if min(entry.dims, default=0) < 1 or not file.is_file():
        return False
    dtype = np.dtype(numpy_type(entry.data_type))
    if dtype.kind != "O":
        return bool(file.stat().st_size == math.prod(entry.dims) * dtype.itemsize)
    try:
        return bool(len(deserialize_bytes_tensor(file.read_bytes())) == math.prod(entry.dims))
    except struct.error:
        return False
