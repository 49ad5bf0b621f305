"""In the place of NVIDIA's `tritonserver` package, which needs the library in their image.

It has what their OpenAI frontend uses, and sends each request to the real Triton at TRITON_GRPC_URL. Tensors and the
flag that ends a request are passed on as that Triton gives them, since the frontend reads their raw bytes.
"""

import ctypes
import enum
import os
from types import SimpleNamespace

import numpy as np
from tritonclient import grpc
from tritonclient.grpc import aio, service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

URL = os.environ["TRITON_GRPC_URL"]
DataType = SimpleNamespace(UINT32="UINT32", INT32="INT32")
ModelControlMode = enum.Enum("ModelControlMode", ["NONE", "EXPLICIT"])


class TritonError(Exception):
    pass


class Tensor:
    def __init__(self, output, content):
        self._buffer = ctypes.create_string_buffer(content, len(content))
        self.data_ptr, self.size = ctypes.addressof(self._buffer), len(content)
        self.data_type, self.shape = output.datatype, list(output.shape)


class InferenceResponse:
    def __init__(self, response):
        given = zip(response.outputs, response.raw_output_contents, strict=True)
        self.outputs = {output.name: Tensor(output, content) for output, content in given}
        self.final = response.parameters["triton_final_response"].bool_param


_api = SimpleNamespace(_response=SimpleNamespace(InferenceResponse=InferenceResponse))


class Model:
    version = -1

    def __init__(self, name, config):
        self.name, self._config = name, config

    def config(self):
        return {"backend": "", "platform": "", **self._config}

    def create_request(self, inputs):
        request = service_pb2.ModelInferRequest(model_name=self.name)
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        for name, value in inputs.items():
            array = np.array(value, object) if isinstance(value, list) else value
            request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            is_text = array.dtype == object
            request.raw_input_contents.append(serialize_byte_tensor(array).item() if is_text else array.tobytes())
        return request

    async def async_infer(self, request):
        async with aio.InferenceServerClient(URL) as client:
            async for reply in client._client_stub.ModelStreamInfer(iter([request])):
                if reply.error_message:
                    raise TritonError(reply.error_message)
                yield InferenceResponse(reply.infer_response)


class Server:
    def __init__(self, **options):
        self.options = SimpleNamespace(**options)
        self._client = grpc.InferenceServerClient(URL)

    def start(self, wait_until_ready):
        return self

    def stop(self):
        self._client.close()

    def ready(self):
        return self._client.is_server_ready()

    def models(self, exclude_not_ready):
        return {(entry.name, entry.version): None for entry in self._client.get_inference_statistics().model_stats}

    def model(self, name):
        return Model(name, self._client.get_model_config(name, as_json=True)["config"])
