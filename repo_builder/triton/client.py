"""One thread-safe client for Triton's gRPC and HTTP endpoints, on top of tritonclient."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from google.protobuf import json_format
from tritonclient import grpc as triton_grpc
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from repo_builder.errors import BuildError, UnavailableError, UsageError, brief
from repo_builder.runtime.structure import Arrays


class RequestError(BuildError):
    """The server was reached, and refused or failed a request."""


def numpy_type(data_type: int) -> Any:
    name = model_config_pb2.DataType.Name(data_type).removeprefix("TYPE_")
    return triton_to_np_dtype("BYTES" if name == "STRING" else name)


class Client:
    """`url` is a gRPC address, or HTTP if it starts with http:// or https://."""

    def __init__(self, url: str, timeout: float = 600.0) -> None:
        self.url, self.timeout = url, timeout
        self.http = url.lower().startswith(("http://", "https://"))
        try:
            parts = urlsplit(url if self.http else f"//{url.removeprefix('grpc://')}")
            usable = bool(parts.hostname and (self.http or (parts.port and not parts.path)))
        except ValueError:
            usable = False
        if not usable:
            raise UsageError(f"{url!r} is not a Triton address. Write HOST:PORT for gRPC, or http://HOST:PORT.")
        self.address, self._tls = parts.netloc + parts.path.rstrip("/"), parts.scheme == "https"
        self._local = threading.local()
        self._grpc = (
            None if self.http else triton_grpc.InferenceServerClient(self.address, channel_args=CHANNEL_OPTIONS)
        )

    @property
    def _api(self) -> Any:
        if not self.http:
            return triton_grpc
        from tritonclient import http  # it imports gevent, which a gRPC client has no use for

        return http

    @property
    def _client(self) -> Any:
        if self.http and not hasattr(self._local, "client"):  # an HTTP client belongs to the thread that made it
            self._local.client = self._api.InferenceServerClient(
                self.address, ssl=self._tls, concurrency=32, connection_timeout=10, network_timeout=self.timeout
            )
        return self._grpc or self._local.client

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            if error.status() == "StatusCode.UNAVAILABLE" and not self._is_live():
                raise self._unreachable(error.message()) from error
            raise RequestError(brief(error.message(), 600)) from error
        except (OSError, ValueError) as error:  # from the HTTP client: no connection, or a reply that is not Triton's
            raise self._unreachable(str(error)) from error

    def _is_live(self) -> bool:
        try:
            return bool(self._client.is_server_live(client_timeout=5))
        except InferenceServerException:
            return False

    def _unreachable(self, cause: str) -> UnavailableError:
        protocol = "HTTP" if self.http else "gRPC"
        return UnavailableError(
            f"no Triton answers at {self.url} ({brief(cause, 100)}). "
            f"Check that it runs, and that this is its {protocol} port."
        )

    def _call(self, method: str, *args: Any, timeout: float = 30.0, **kwargs: Any) -> Any:
        with self._errors():
            return getattr(self._client, method)(*args, **kwargs, **({} if self.http else {"client_timeout": timeout}))

    def _message(self, reply: Any, kind: Any) -> Any:
        """HTTP's JSON as the protobuf message that gRPC gives."""
        return json_format.ParseDict(reply, kind(), ignore_unknown_fields=True) if self.http else reply

    def server_version(self) -> str:
        return str(self._message(self._call("get_server_metadata"), service_pb2.ServerMetadataResponse).version)

    def states(self) -> dict[str, str | None]:
        """For each model in the server's repositories: None if a version is ready, else why none is."""
        reply = self._call("get_model_repository_index")
        entries = self._message({"models": reply} if self.http else reply, service_pb2.RepositoryIndexResponse).models
        ready = {entry.name for entry in entries if entry.state == "READY"}
        return {entry.name: None if entry.name in ready else entry.reason or "not loaded" for entry in entries}

    def load(self, name: str) -> None:
        self._call("load_model", name, timeout=self.timeout)

    def unload(self, name: str) -> None:
        self._call("unload_model", name)

    def model(self, name: str, version: str = "") -> Model:
        reply = self._call("get_model_config", name, version)
        return Model(
            self, name, version, self._message(reply, model_config_pb2.ModelConfig) if self.http else reply.config
        )

    def statistics(self, name: str, version: str = "") -> Any:
        """The `ModelStatistics` of the given version, or of the highest."""
        reply = self._message(
            self._call("get_inference_statistics", name, version), service_pb2.ModelStatisticsResponse
        )
        return max(reply.model_stats, key=lambda entry: int(entry.version))

    def _inputs(self, arrays: Arrays) -> list[Any]:
        inputs = [self._api.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            tensor.set_data_from_numpy(array)
        return inputs

    def infer(self, name: str, version: str, arrays: Arrays) -> Any:
        return self._call("infer", name, self._inputs(arrays), version, timeout=self.timeout)

    def infer_together(self, name: str, version: str, requests: Sequence[Arrays]) -> list[Any]:
        """Send all the requests before waiting for any."""
        prepared = [self._inputs(arrays) for arrays in requests]
        with self._errors():
            if self.http:
                return [sent.get_result() for sent in [self._client.async_infer(name, i, version) for i in prepared]]
            boxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in prepared]
            for inputs, box in zip(prepared, boxes, strict=True):
                self._client.async_infer(
                    name,
                    inputs,
                    lambda result, error, box=box: box.put(error or result),
                    version,
                    client_timeout=self.timeout,
                )
            results = [box.get() for box in boxes]
            if error := next((result for result in results if isinstance(result, Exception)), None):
                raise error
            return results

    def close(self) -> None:
        if client := self._grpc or getattr(self._local, "client", None):
            client.close()


CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits the back-off of a server that has gone
]


@dataclass(frozen=True)
class Model:
    """A served model, as a function of arrays in the signature's form.

    On the wire, a tensor with one value per row is [rows, 1]. Here it is [rows], as the model has it.
    """

    client: Client
    name: str
    version: str
    config: Any

    def to_wire(self, inputs: Arrays) -> Arrays:
        columns = {tensor.name for tensor in self.config.input if self.is_column(tensor)}
        return {
            name: array[:, None] if name in columns and array.ndim == 1 else array for name, array in inputs.items()
        }

    def _from_wire(self, result: Any) -> Arrays:
        outputs = {}
        for tensor in self.config.output:
            array = result.as_numpy(tensor.name)
            if array is not None:
                outputs[tensor.name] = array[:, 0] if self.is_column(tensor) and array.ndim == 2 else array
        return outputs

    def is_column(self, tensor: Any) -> bool:
        return bool(self.config.max_batch_size and tensor.HasField("reshape") and not tensor.reshape.shape)

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._from_wire(self.client.infer(self.name, self.version, self.to_wire(inputs)))

    def together(self, requests: Sequence[Arrays]) -> list[Arrays]:
        results = self.client.infer_together(self.name, self.version, [self.to_wire(inputs) for inputs in requests])
        return [self._from_wire(result) for result in results]

    def statistics(self) -> Any:
        return self.client.statistics(self.name, self.version)
