"""The responses of a decoupled model, one by one. Closing either iterator cancels its request.

tritonclient has one gRPC stream for each client, and nothing for /generate_stream. So these use its connections.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote

import grpc
import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput, InferResult, service_pb2
from tritonclient.utils import InferenceServerException

from repo_builder.runtime.generation_fields import TENSORS
from repo_builder.runtime.structure import Arrays

if TYPE_CHECKING:
    from tritonclient import http

_INPUTS = {"text_input", "audio", *TENSORS}  # any other field is a parameter: one flag, or one whole number
_NUMBER_OUTPUTS = ("token_ids", "num_output_tokens", "num_input_tokens")
_STRING_OUTPUTS = ("text_output", "finish_reason", "logprobs")


def over_grpc(
    client: InferenceServerClient,
    name: str,
    version: str,
    inputs: list[InferInput],
    headers: Mapping[str, str],
    timeout: float,
) -> Iterator[Arrays]:
    request = service_pb2.ModelInferRequest(model_name=name, model_version=version)
    for tensor in inputs:
        if tensor.name() in _INPUTS:
            request.inputs.append(tensor._get_tensor())
            request.raw_input_contents.append(tensor._get_content())
        elif tensor.datatype() == "BOOL":
            request.parameters[tensor.name()].bool_param = any(tensor._get_content())
        else:
            request.parameters[tensor.name()].int64_param = int.from_bytes(tensor._get_content(), "little", signed=True)
    yield from answers_to(request, client, headers, timeout)


def answers_to(
    request: service_pb2.ModelInferRequest, client: InferenceServerClient, headers: Mapping[str, str], timeout: float
) -> Iterator[Arrays]:
    """The tensors of each response that has any."""
    metadata = [(key.lower(), value) for key, value in headers.items()]
    call = client._client_stub.ModelStreamInfer(iter([request]), metadata=metadata, timeout=timeout)
    try:
        for reply in call:
            if reply.error_message:
                next(call, None)  # let it end: Triton 24.10 may never free a request that is cancelled as it ends
                raise InferenceServerException(reply.error_message)
            result = InferResult(reply.infer_response)
            if outputs := {output.name: result.as_numpy(output.name) for output in reply.infer_response.outputs}:
                yield outputs
    except grpc.RpcError as error:
        raise InferenceServerException(error.details(), str(error.code())) from error
    finally:
        call.cancel()


def over_http(
    client: http.InferenceServerClient, name: str, version: str, arrays: Arrays, headers: Mapping[str, str]
) -> Iterator[Arrays]:
    path = f"v2/models/{quote(name)}"
    if version:
        path += f"/versions/{version}"
    response = client._post(f"{path}/generate_stream", _json_body(arrays), dict(headers) or None, None)
    try:
        if response.status_code != 200:
            raise InferenceServerException(response.read().decode(errors="replace"), str(response.status_code))
        while line := response.readline(b"\n"):
            if line.startswith(b"data:"):
                yield _outputs_of(line.removeprefix(b"data:"))
    finally:
        response.release()


def _json_body(arrays: Arrays) -> bytes:
    body = {}
    for key, array in arrays.items():
        values = [_as_json_value(key, item) for item in array.tolist()]
        body[key] = values if key in _INPUTS else values[0]
    return json.dumps(body).encode()


def _as_json_value(key: str, item: object) -> object:
    if not isinstance(item, bytes):
        return item
    if key == "audio":
        return base64.b64encode(item).decode()
    return item.decode()


def _outputs_of(data: bytes) -> Arrays:
    event = json.loads(data)
    if "error" in event:  # it can follow the 200
        raise InferenceServerException(event["error"])
    numbers = {key: np.atleast_1d(event[key]) for key in _NUMBER_OUTPUTS if key in event}
    strings = {key: np.array([event[key].encode()], object) for key in _STRING_OUTPUTS if key in event}
    return {"text_output": np.array([b""], object), **strings, **numbers}
