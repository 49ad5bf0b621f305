"""One thread-safe client for Triton's gRPC and HTTP endpoints, on top of tritonclient."""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import queue
import re
import ssl
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from urllib.parse import SplitResult, urlsplit

from google.protobuf import json_format
from google.protobuf.message import Message
from tritonclient import grpc as triton_grpc
from tritonclient.grpc import service_pb2
from tritonclient.grpc.model_config_pb2 import TYPE_BF16, DataType, ModelConfig, ModelInput, ModelOutput
from tritonclient.grpc.service_pb2 import ModelStatistics
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from repo_builder.domain import Turn
from repo_builder.errors import BuildError, UnavailableError, UsageError, both_ends, brief, refusal_in
from repo_builder.runtime.structure import Arrays
from repo_builder.triton import platforms, streams
from repo_builder.triton.access import Access
from repo_builder.triton.config import layout_of, required_by

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from tritonclient import http as triton_http

    # tritonclient has each of these twice, with the same methods.
    _Connection: TypeAlias = triton_grpc.InferenceServerClient | triton_http.InferenceServerClient
    _Input: TypeAlias = triton_grpc.InferInput | triton_http.InferInput
    _Result: TypeAlias = triton_grpc.InferResult | triton_http.InferResult
    #: A request's inputs, and the arguments that give its place in a sequence.
    _Request: TypeAlias = tuple[list[_Input], dict[str, int]]

_M = TypeVar("_M", bound=Message)
#: A request's place in a sequence, as Triton's parameters give it. Empty for a request by itself.
Place: TypeAlias = dict[str, int | str]

#: An ensemble cannot reshape its tensors, so this lists those with one value per row.
COLUMNS_PARAMETER = "build_repo.one_per_row"

UPLOAD_LIMIT = (2 << 30) - (1 << 20)  # of a gRPC message, and of the JSON that Triton will parse
# How PyTorch, ONNX Runtime, TensorRT and CUDA's libraries each say it.
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|failed to allocate memory|_ALLOC_FAILED", re.IGNORECASE)


class RequestError(BuildError):
    """The server was reached, and refused or failed a request."""

    def __init__(self, message: str, *, whole: str = "", is_refusal: bool = False) -> None:
        """`whole` is all that the server said, where `message` has only a part."""
        super().__init__(message)
        #: Triton said no. Otherwise, as after a timeout, the model may have run the request all the same.
        self.is_refusal = is_refusal
        self.out_of_memory = says_out_of_memory(whole or message)


class TooLargeError(RequestError):
    """An upload is over the limit of the protocol, the server or a proxy."""


def says_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def keeps_state(config: ModelConfig) -> bool:
    """Whether requests come in sequences. An ensemble leaves those to its steps, so there our layout tells."""
    return config.HasField("sequence_batching") or "sequence_rows" in (layout_of(config) or ())


def numpy_type(data_type: int) -> DTypeLike:
    """As a `Model` takes and gives it."""
    name = DataType.Name(data_type).removeprefix("TYPE_").replace("STRING", "BYTES").replace("BF16", "FP32")
    dtype: DTypeLike = triton_to_np_dtype(name)
    return dtype


def seconds_by_phase(before: ModelStatistics, after: ModelStatistics) -> dict[str, float]:
    """The mean time that a request spent in each phase, between two readings of a model's statistics."""
    fields = {"queue": "queue", "input": "compute_input", "compute": "compute_infer", "output": "compute_output"}
    seconds = {}
    for phase, field in fields.items():
        old = getattr(before.inference_stats, field)
        new = getattr(after.inference_stats, field)
        seconds[phase] = (new.ns - old.ns) / max(1, new.count - old.count) / 1e9
    return seconds


@dataclass
class Failures:
    """How many of a client's requests the server has refused or failed, whoever caught the errors."""

    total: int = 0
    out_of_memory: int = 0


def _parsed_address(url: str, is_http: bool) -> SplitResult:
    if re.search("[@?]", url):  # addresses are logged, so this one is not even repeated
        raise UsageError("a Triton address cannot hold a password or a query. Send credentials with --header.")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if is_http else f"//{url.removeprefix('grpc://')}")
        if parts.hostname and parts.port != 0 and (is_http or (parts.port and not parts.path)):
            return parts
    raise UsageError(f"{url!r} is not a Triton address. Write HOST:PORT for gRPC, or http://HOST:PORT.")


class Client:
    """`url` is a gRPC address, or HTTP if it starts with http:// or https://."""

    def __init__(self, url: str, timeout: float = 600.0, access: Access | None = None) -> None:
        self.url = url
        self.timeout = timeout
        self.http = url.lower().startswith(("http://", "https://"))
        self.failures = Failures()
        self._access = access or Access()
        parts = _parsed_address(url, self.http)
        if parts.scheme == "http" and self._access.wants_tls:
            raise UsageError(f"{url} is not encrypted, so the TLS flags cannot apply. Write https:// instead.")
        self.address = parts.netloc + parts.path.rstrip("/")
        self._tls = parts.scheme == "https" or self._access.wants_tls
        self._local = threading.local()
        self._grpc = None if self.http else self._grpc_client()

    def with_timeout(self, seconds: float) -> Client:
        """On the same gRPC connection, and with the same count of failures."""
        other = copy.copy(self)
        other.timeout = seconds
        return other

    def _grpc_client(self) -> _Connection:
        access = self._access
        authorities: Path | str | None = access.ca_cert
        if self._tls and not authorities:
            authorities = ssl.get_default_verify_paths().cafile
        return triton_grpc.InferenceServerClient(
            self.address,
            ssl=self._tls,
            root_certificates=authorities,
            certificate_chain=access.client_cert,
            private_key=access.client_key or access.client_cert,
            channel_args=channel_options(self.address),
        )

    def _tls_context(self, **_: object) -> ssl.SSLContext:
        from gevent.ssl import SSLContext  # type: ignore[import-untyped]

        return self._access.context(SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    @property
    def _api(self) -> ModuleType:
        """Its HTTP module imports gevent, which a gRPC client has no use for."""
        return importlib.import_module("tritonclient.http" if self.http else "tritonclient.grpc")

    @property
    def _client(self) -> _Connection:
        if self.http and not hasattr(self._local, "client"):  # an HTTP client belongs to the thread that made it
            self._local.client = self._api.InferenceServerClient(
                self.address,
                ssl=self._tls,
                ssl_context_factory=self._tls_context if self._tls else None,
                concurrency=32,
                connection_timeout=10,
                network_timeout=self.timeout,
            )
        return self._grpc or self._local.client

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (InferenceServerException, OSError, ValueError, HTTPException) as error:
            explained = self._explained(error)
            if isinstance(explained, RequestError):
                self.failures.total += 1
                if explained.out_of_memory:
                    self.failures.out_of_memory += 1
            if self._access.headers:  # -v prints a chained error as it is, secrets included
                raise explained from None
            raise explained from error

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, InferenceServerException):  # no HTTP connection, or a reply that is not Triton's
            return self._unreachable(self._access.scrub(str(error)))
        status = str(error.status()).removeprefix("StatusCode.")
        whole = error.message()
        if self.http and error.debug_details():  # a proxy's page, in place of Triton's JSON
            whole = f"HTTP {status}: {error.debug_details()}"
        message = refusal_in(error.message()) or both_ends(self._access.scrub(whole), 600)
        if status in ("401", "403", "UNAUTHENTICATED", "PERMISSION_DENIED") or "is restricted" in message:
            return UnavailableError(f"{self.url} refused access ({brief(message, 150)}). Send its key with --header.")
        if status in ("413", "RESOURCE_EXHAUSTED") or "--http-max-input-size" in message:
            return TooLargeError(message)
        if status in ("502", "504") or (status == "UNAVAILABLE" and not self._is_live()):
            return self._unreachable(message)
        is_from_a_proxy = "RST_STREAM" in whole or (self.http and bool(error.debug_details()))
        is_refusal = status in ("400", "500", "INVALID_ARGUMENT", "INTERNAL") and not is_from_a_proxy
        return RequestError(message, whole=whole, is_refusal=is_refusal)

    def _is_live(self) -> bool:
        try:
            return bool(self._client.is_server_live(client_timeout=5, **self._headers))
        except InferenceServerException:
            return False

    def _unreachable(self, cause: str) -> UnavailableError:
        protocol = "HTTP" if self.http else "gRPC"
        if self._tls:
            cause, how = brief(cause, 220), "with TLS and these certificates"
        else:
            cause, how = brief(cause, 100), "without TLS"
        return UnavailableError(
            f"no Triton answers at {self.url} ({cause}). "
            f"Check that it runs, and that this is its {protocol} port, {how}."
        )

    @property
    def _headers(self) -> dict[str, dict[str, str]]:
        """As an argument for tritonclient. It is a copy, since that adds to them."""
        if not self._access.headers:
            return {}
        return {"headers": dict(self._access.headers)}

    def _call(self, method: str, *args: object, timeout: float = 30.0, **kwargs: object) -> Any:
        kwargs.update(self._headers)
        if not self.http:
            kwargs["client_timeout"] = timeout
        with self._errors():
            return getattr(self._client, method)(*args, **kwargs)

    def _message(self, reply: Any, kind: type[_M]) -> _M:
        """HTTP's JSON as the protobuf message that gRPC gives."""
        message: _M = json_format.ParseDict(reply, kind(), ignore_unknown_fields=True) if self.http else reply
        return message

    def server_version(self) -> str:
        return str(self._message(self._call("get_server_metadata"), service_pb2.ServerMetadataResponse).version)

    def states(self) -> dict[str, str | None]:
        """For each model in the server's repositories: None if a version is ready, else why none is."""
        reply = self._call("get_model_repository_index")
        if self.http:
            reply = {"models": reply}
        entries = self._message(reply, service_pb2.RepositoryIndexResponse).models
        ready = {entry.name for entry in entries if entry.state == "READY"}
        return {entry.name: None if entry.name in ready else entry.reason or "not loaded" for entry in entries}

    def load(self, name: str, config: ModelConfig | None = None) -> None:
        """From the server's repository; with `config`, under that in place of its own."""
        self._call("load_model", name, config=config and self._as_json(config), timeout=self.timeout)

    def upload(self, name: str, config: ModelConfig, files: Mapping[str, Path | bytes]) -> None:
        """Load a model from these files, by their paths within its folder. The server keeps them until it stops."""
        size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
        if self.http:  # it carries them as base64
            size = size * 4 // 3
        if size > UPLOAD_LIMIT:
            raise TooLargeError(f"one request holds at most {UPLOAD_LIMIT / 2**30:.2g} GiB")
        content = {
            f"file:{path}": file if isinstance(file, bytes) else file.read_bytes() for path, file in files.items()
        }
        try:
            self._call("load_model", name, config=self._as_json(config), files=content, timeout=self.timeout)
        except UnavailableError as error:
            if self.http and re.search("Broken pipe|reset by peer|EOF occurred", str(error)) and self.server_version():
                raise TooLargeError("the connection was closed during the upload") from None  # as proxies refuse it
            raise

    def _as_json(self, config: ModelConfig) -> str:
        if config.platform == platforms.AOTI and self.server_version() == platforms.EMBEDDED_VERSION:
            config = platforms.for_embedded(config)
        return json_format.MessageToJson(config, preserving_proto_field_name=True, indent=None)

    def unload(self, name: str) -> None:
        self._call("unload_model", name)

    def model(self, name: str, version: str = "") -> Model:
        reply = self._call("get_model_config", name, version)
        if self.http:
            return Model(self, name, version, self._message(reply, ModelConfig))
        return Model(self, name, version, reply.config)

    def statistics(self, name: str, version: str = "") -> ModelStatistics:
        """Of the given version, or of the highest."""
        return max(self._statistics(name, version), key=lambda entry: int(entry.version))

    def loaded(self) -> dict[str, int]:
        """The highest version of each model that is ready. Unlike `states`, this includes uploaded models."""
        entries = sorted(self._statistics("", ""), key=lambda entry: int(entry.version))
        return {entry.name: int(entry.version) for entry in entries}

    def request_counts(self) -> dict[str, int]:
        """How many requests each model that is ready has answered or failed."""
        counts: dict[str, int] = {}
        for entry in self._statistics("", ""):
            requests = entry.inference_stats.success.count + entry.inference_stats.fail.count
            counts[entry.name] = counts.get(entry.name, 0) + requests
        return counts

    def _statistics(self, name: str, version: str) -> list[ModelStatistics]:
        reply = self._call("get_inference_statistics", name, version)
        return list(self._message(reply, service_pb2.ModelStatisticsResponse).model_stats)

    def _inputs(self, arrays: Arrays) -> list[_Input]:
        inputs = []
        for name, array in arrays.items():
            tensor = self._api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        return inputs

    def infer(self, name: str, version: str, arrays: Arrays) -> _Result:
        return self._call("infer", name, self._inputs(arrays), version, timeout=self.timeout)

    def response(self, name: str, version: str, arrays: Arrays, place: Place) -> Arrays:
        """Every tensor that the model sends back, in its shape on the wire."""
        result = self._call("infer", name, self._inputs(arrays), version, timeout=self.timeout, **place)
        if self.http:
            names = [output["name"] for output in result.get_response().get("outputs", ())]
        else:
            names = [output.name for output in result.get_response().outputs]
        return {name: result.as_numpy(name) for name in names}

    def responses(self, name: str, version: str, arrays: Arrays, place: Place) -> Generator[Arrays, None, None]:
        """The same from a decoupled model, over gRPC. Closing it cancels the request."""
        request = service_pb2.ModelInferRequest(model_name=name, model_version=version)
        for tensor in self._inputs(arrays):
            request.inputs.append(tensor._get_tensor())
            request.raw_input_contents.append(tensor._get_content())
        for key, value in place.items():
            field = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(value)]
            setattr(request.parameters[key], field, value)
        with self._errors():
            yield from streams.answers_to(request, self._client, self._headers.get("headers", {}), self.timeout)

    def infer_together(
        self, name: str, version: str, requests: Sequence[Arrays], turns: Sequence[Turn] = ()
    ) -> list[_Result]:
        """Send all the requests before waiting for any."""
        with self._errors():
            results = self._send_together(name, version, requests, turns)
            for result in results:
                if isinstance(result, Exception):
                    raise result
            return results

    def infer_each(
        self, name: str, version: str, requests: Sequence[Arrays], turns: Sequence[Turn] = ()
    ) -> list[_Result | RequestError]:
        """As `infer_together`, but a request that the server refuses has its error in the place of a result."""
        with self._errors():
            results = self._send_together(name, version, requests, turns)
        outcomes: list[_Result | RequestError] = []
        for result in results:
            try:
                with self._errors():
                    if isinstance(result, Exception):
                        raise result
                outcomes.append(result)
            except RequestError as error:
                outcomes.append(error)
        return outcomes

    def _send_together(
        self, name: str, version: str, requests: Sequence[Arrays], turns: Sequence[Turn]
    ) -> list[_Result | Exception]:
        places = [{"sequence_id": t.sequence, "sequence_start": t.start, "sequence_end": t.end} for t in turns]
        prepared = list(zip(map(self._inputs, requests), places or [{}] * len(requests), strict=True))
        send = self._http_together if self.http else self._grpc_together
        return send(name, version, prepared)

    def stream(self, name: str, version: str, arrays: Arrays) -> Iterator[Arrays]:
        headers = self._headers.get("headers", {})
        with self._errors():
            if self.http:
                yield from streams.over_http(self._client, name, version, arrays, headers)
            else:
                yield from streams.over_grpc(self._client, name, version, self._inputs(arrays), headers, self.timeout)

    def _http_together(self, name: str, version: str, prepared: Sequence[_Request]) -> list[_Result | Exception]:
        """Not by `async_infer`: it sleeps 10 ms after each request, so a fast model would never see two at once."""
        from gevent.pool import Group  # type: ignore[import-untyped]

        client = self._client

        def send(request: _Request) -> _Result | Exception:
            inputs, place = request
            try:
                return client.infer(name, inputs, version, **place, **self._headers)
            except Exception as error:  # gevent would print it
                return error

        return list(Group().map(send, prepared))

    def _grpc_together(self, name: str, version: str, prepared: Sequence[_Request]) -> list[_Result | Exception]:
        boxes: list[queue.SimpleQueue[_Result | Exception]] = [queue.SimpleQueue() for _ in prepared]
        for (inputs, place), box in zip(prepared, boxes, strict=True):
            self._client.async_infer(
                name,
                inputs,
                lambda result, error, box=box: box.put(error or result),
                version,
                client_timeout=self.timeout,
                **place,
                **self._headers,
            )
        return [box.get() for box in boxes]

    def close(self) -> None:
        if client := self._grpc or getattr(self._local, "client", None):
            client.close()


_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits the back-off of a server that has gone
]


def channel_options(address: str) -> list[tuple[str, int]]:
    """gRPC would ask the proxy in `https_proxy` even for this machine, which that cannot reach."""
    host = urlsplit(f"//{address}").hostname or ""
    if host in ("localhost", "::1", "0.0.0.0") or re.fullmatch(r"127(\.\d+){3}", host):
        return [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)]
    return list(_CHANNEL_OPTIONS)


@dataclass(frozen=True)
class Model:
    """A served model, as a function of arrays in the signature's form.

    On the wire, a tensor with one value per row is [rows, 1]. Here it is [rows], as the model has it. NumPy lacks
    bf16, so here that is float32.
    """

    client: Client
    name: str
    version: str
    config: ModelConfig
    batcher: str | None = None  # for an ensemble, which counts each request as one execution: the step that batches

    def to_wire(self, inputs: Arrays) -> Arrays:
        sent = dict(inputs)
        for tensor in self.config.input:
            if tensor.name in sent and sent[tensor.name].ndim == 1 and self.is_column(tensor):
                sent[tensor.name] = sent[tensor.name][:, None]
            if tensor.name in sent and tensor.data_type == TYPE_BF16:
                sent[tensor.name] = sent[tensor.name].astype(triton_to_np_dtype("BF16"))
        return sent

    def _from_wire(self, result: _Result) -> Arrays:
        outputs = {}
        for tensor in self.config.output:
            array = result.as_numpy(tensor.name)
            if array is None:
                continue
            if array.ndim == 2 and self.is_column(tensor):
                array = array[:, 0]
            if tensor.data_type == TYPE_BF16:
                array = array.astype("float32")
            outputs[tensor.name] = array
        return outputs

    def is_column(self, tensor: ModelInput | ModelOutput) -> bool:
        if COLUMNS_PARAMETER in self.config.parameters:
            return tensor.name in json.loads(self.config.parameters[COLUMNS_PARAMETER].string_value)
        return bool(self.config.max_batch_size and tensor.HasField("reshape") and not tensor.reshape.shape)

    @property
    def keeps_state(self) -> bool:
        return keeps_state(self.config)

    def in_sequences(self, requests: Sequence[Arrays], turns: Sequence[Turn]) -> list[Arrays]:
        results = self.client.infer_together(self.name, self.version, list(map(self.to_wire, requests)), turns)
        return [self._from_wire(result) for result in results]

    def outcomes(self, requests: Sequence[Arrays], turns: Sequence[Turn] = ()) -> list[Arrays | RequestError]:
        """Send them all at once: each request's answer, or why it was refused."""
        results = self.client.infer_each(self.name, self.version, list(map(self.to_wire, requests)), turns)
        return [result if isinstance(result, RequestError) else self._from_wire(result) for result in results]

    def __call__(self, inputs: Arrays) -> Arrays:
        """To a model that keeps state, this is a sequence of one request."""
        if self.keeps_state:
            sent = {tensor.name: inputs[tensor.name] for tensor in self.config.input if tensor.name in inputs}
            return self.in_sequences([sent], [Turn(Turn.new_sequence(), start=True, end=True)])[0]
        return self._from_wire(self.client.infer(self.name, self.version, self.to_wire(inputs)))

    def together(self, requests: Sequence[Arrays]) -> list[Arrays]:
        results = self.client.infer_together(self.name, self.version, [self.to_wire(inputs) for inputs in requests])
        return [self._from_wire(result) for result in results]

    def stream(self, inputs: Arrays) -> Generator[Arrays, None, None]:
        """From a decoupled model, one request's responses as they come. Closing this cancels the request."""
        yield from self.client.stream(self.name, self.version, inputs)

    def generate(self, requests: Sequence[Arrays]) -> list[list[Arrays] | Exception]:
        """From a decoupled model, all at once: each request's responses, or why it failed."""

        def one(inputs: Arrays) -> list[Arrays] | Exception:
            try:
                return list(self.client.stream(self.name, self.version, inputs))
            except RequestError as error:
                return error

        if len(requests) < 2:
            return list(map(one, requests))
        pool = ThreadPoolExecutor(min(64, len(requests)))
        try:
            return list(pool.map(one, requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def steps(self) -> list[Model]:
        """An ensemble's, with those of any ensemble among them. Not those that are releases of their own."""
        names = [step.model_name for step in self.config.ensemble_scheduling.step]
        steps = [self.client.model(name) for name in names if name not in required_by(self.config)]
        return [inner for step in steps for inner in (step, *step.steps())]

    def is_ragged(self) -> bool:
        return any(tensor.allow_ragged_batch for one in (self, *self.steps()) for tensor in one.config.input)

    def statistics(self) -> ModelStatistics:
        if self.batcher:
            return self.client.statistics(self.batcher)
        return self.client.statistics(self.name, self.version)
