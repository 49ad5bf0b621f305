"""Check a config against its artifact, by the rules of Triton and of NVIDIA's backends.

The embedded server's backends are Python models, which get none of the native backends' checks. Without this, a
repository could pass there and be refused, or silently misread, by NVIDIA's image.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import deserialize_bytes_tensor

from repo_builder.domain import Artifact, Signature, TensorSpec
from repo_builder.interfaces import Backend
from repo_builder.triton.client import numpy_type
from repo_builder.triton.config import data_type

_STATELESS = Signature((), (), {}, 0, "")


def faults(
    config: Any, folder: Path, backend: Backend, artifact: Artifact, signature: Signature = _STATELESS
) -> list[str]:
    if config.ensemble_scheduling.step or backend.lay_out:  # Triton holds these to their steps; or it is not ours
        return []
    states = config.sequence_batching.state
    if any(not state.dims or not state.initial_state for state in states):
        return ["Triton's own state needs an initial value, and an axis beside the batch; give it shape [rows, 1]"]
    inputs, outputs = map(signature.on_the_wire, (artifact.inputs, artifact.outputs))
    return [
        *_general_faults(config, folder),
        *_tensor_faults("input", config.input, inputs, config.max_batch_size > 0, backend),
        *_tensor_faults("output", config.output, outputs, config.max_batch_size > 0, backend),
        *_warmup_faults(config, folder),
        *backend.on_server.faults(config, artifact),
    ]


def _general_faults(config: Any, folder: Path) -> Iterator[str]:
    if config.name != folder.name:
        yield f"the config is named {config.name}, but its folder {folder.name}"
    if config.HasField("dynamic_batching") != (config.max_batch_size > 0 and not config.HasField("sequence_batching")):
        yield "dynamic_batching must be there exactly when max_batch_size is above 0"
    if any(size > config.max_batch_size for size in config.dynamic_batching.preferred_batch_size):
        yield "a preferred batch size is above max_batch_size"
    if not config.instance_group or not all(group.kind and group.count for group in config.instance_group):
        yield "every instance group must state its kind and count, since the defaults differ by backend and machine"


def _tensor_faults(
    side: str, listed: Any, specs: Sequence[TensorSpec], batched: bool, backend: Backend
) -> Iterator[str]:
    by_name = {spec.name: spec for spec in specs}
    if sorted(tensor.name for tensor in listed) != sorted(by_name):
        yield f"the config has the {side}s {[tensor.name for tensor in listed]}, and the artifact {list(by_name)}"
        return
    for tensor in listed:
        spec, what = by_name[tensor.name], f"{side} {tensor.name}"
        stated = model_config_pb2.DataType.Name(tensor.data_type)
        if spec.dtype not in backend.limits.dtypes:
            yield f"{what} is {spec.dtype}, which the {backend.triton_name} backend cannot carry"
        elif stated != data_type(spec.dtype):
            yield f"{what} is {stated} in the config, but {spec.dtype} in the artifact"
        if not tensor.dims or not all(size > 0 or size == -1 for size in tensor.dims):
            yield f"{what} has dims {list(tensor.dims)}; each must be positive or -1, and there must be one"
        dims = list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
        if not dims and not batched:
            yield f"{what} is reshaped to a scalar, which is legal only with batching"
        shape = [-1, *dims] if batched else dims
        if len(shape) != len(spec.shape) or any(
            size not in (-1, dim) for dim, size in zip(shape, spec.shape, strict=True)
        ):
            yield f"{what} has shape {shape} in the config, but the artifact fixes it as {list(spec.shape)}"


def _warmup_faults(config: Any, folder: Path) -> Iterator[str]:
    for warmup in config.model_warmup:
        if not 1 <= warmup.batch_size <= max(1, config.max_batch_size):
            yield f"the warm-up has batch_size {warmup.batch_size}, so Triton would skip or refuse it"
        if set(warmup.inputs) != {t.name for t in config.input if not t.optional or t.name in warmup.inputs}:
            yield "the warm-up does not give exactly the model's inputs"
        for name, entry in warmup.inputs.items():
            if not entry.input_data_file:  # zero_data or random_data
                continue
            file = folder / "warmup" / entry.input_data_file
            dtype = np.dtype(numpy_type(entry.data_type))
            if min(entry.dims, default=0) < 1 or not file.is_file() or _count(file, dtype) != math.prod(entry.dims):
                yield f"the warm-up file of {name} does not hold one sample of dims {list(entry.dims)}"


def _count(file: Path, dtype: np.dtype[Any]) -> float:
    """How many elements a warm-up file holds."""
    if dtype.kind != "O":
        return file.stat().st_size / dtype.itemsize
    try:
        return len(deserialize_bytes_tensor(file.read_bytes()))
    except struct.error:
        return -1
