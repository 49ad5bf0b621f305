"""A config's `model_warmup`, and the same as ordinary requests.

A warm-up that fails can crash Triton itself, with any backend. A request that fails cannot. So wherever we load a model
that has yet to answer on that server, we leave its warm-up out and send it as requests.
"""

import copy
import math
from collections.abc import Callable

import numpy as np
from tritonclient.grpc.model_config_pb2 import TYPE_BF16, ModelConfig, ModelWarmup
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from repo_builder.runtime.structure import Array
from repo_builder.triton.client import Model, RequestError, numpy_type


def left_out(config: ModelConfig) -> ModelConfig:
    config = copy.deepcopy(config)
    config.ClearField("model_warmup")
    return config


def send(model: Model, config: ModelConfig, read: Callable[[str], bytes]) -> None:
    """`read` gives a file by its path within the model's folder. Each instance should get a request."""
    instances = sum(group.count for group in config.instance_group) or 1
    for warmup in config.model_warmup:
        if not warmup.batch_size:  # Triton skips it
            continue
        rows = warmup.batch_size if config.max_batch_size else None
        inputs = {name: _array(tensor, read, rows) for name, tensor in warmup.inputs.items()}
        try:
            for _ in range(warmup.count or 1):
                model.together([inputs] * instances)
        except RequestError as error:
            raise RequestError(f"it fails its warm-up: {error}") from error


def _array(tensor: ModelWarmup.Input, read: Callable[[str], bytes], rows: int | None) -> Array:
    """Zeros stand in for `random_data` too: they warm a model up as well, and are a valid index."""
    dtype = np.dtype(numpy_type(tensor.data_type))
    if tensor.data_type == TYPE_BF16:  # as its file has it
        dtype = np.dtype(triton_to_np_dtype("BF16"))
    values: Array
    if not tensor.input_data_file:
        values = np.full(tensor.dims, b"" if dtype.kind == "O" else 0, dtype)
    elif dtype.kind == "O":
        values = deserialize_bytes_tensor(read(f"warmup/{tensor.input_data_file}"))
    else:  # Triton takes the start of a file that is too long
        values = np.frombuffer(read(f"warmup/{tensor.input_data_file}"), dtype, math.prod(tensor.dims))
    if rows is None:
        return values.reshape(tensor.dims)
    return np.repeat(values.reshape(1, *tensor.dims), rows, 0)
