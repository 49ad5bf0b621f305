"""The Triton behind the front, over asynchronous gRPC. Cancelling a task cancels its request there."""

import asyncio
import contextlib
import re
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Sequence
from typing import TypeVar

import grpc
from starlette.requests import Request
from tritonclient.grpc import InferResult, aio, service_pb2
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import np_to_triton_dtype

from repo_builder.front.refusals import Refusal
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.access import Access
from repo_builder.triton.client import channel_options
from repo_builder.triton.config import raw_bytes

_T = TypeVar("_T")
_ASKING_SECONDS, _INFERRING_SECONDS = 10, 600
_RECENT_SECONDS = 1
# In the words of Triton's batcher, and of a model that generates text.
_FULL_QUEUE = re.compile("Exceeds maximum queue size|Request timeout expired|the server is busy")
_UNKNOWN_MODEL = re.compile("Request for unknown model|has no available versions|is not at ready state")


class Triton:
    """Make it within the event loop that uses it."""

    def __init__(self, address: str, access: Access) -> None:
        self._access = access
        self._configs: dict[str, ModelConfig] = {}  # of the models that were asked for since `_forgotten_at`
        self._forgotten_at = time.monotonic()
        self._metadata = list(access.headers.items())
        self._client = aio.InferenceServerClient(
            address,
            ssl=access.wants_tls,
            root_certificates=access.ca_cert or ssl.get_default_verify_paths().cafile,
            certificate_chain=access.client_cert,
            private_key=access.client_key or access.client_cert,
            channel_args=[*channel_options(address), ("grpc.max_reconnect_backoff_ms", 1000)],
        )
        self._stub = self._client._client_stub  # the client's own methods drop a stream's status

    @staticmethod
    def of(request: Request) -> "Triton":
        triton: Triton = request.app.state.triton
        return triton

    async def close(self) -> None:
        await self._client.close()

    async def is_ready(self) -> bool:
        with contextlib.suppress(Refusal), self._as_refusals():
            request = service_pb2.ServerReadyRequest()
            return bool((await self._stub.ServerReady(request, metadata=self._metadata, timeout=_ASKING_SECONDS)).ready)
        return False

    async def names(self) -> list[str]:
        """Of the models that are ready. Unlike the repository's index, the statistics have uploaded models too."""
        with self._as_refusals():
            request = service_pb2.ModelStatisticsRequest()
            reply = await self._stub.ModelStatistics(request, metadata=self._metadata, timeout=_ASKING_SECONDS)
        return sorted({entry.name for entry in reply.model_stats})

    async def config(self, name: str) -> ModelConfig:
        with self._as_refusals():
            request = service_pb2.ModelConfigRequest(name=name)
            reply = await self._stub.ModelConfig(request, metadata=self._metadata, timeout=_ASKING_SECONDS)
        self._configs[name] = reply.config
        return reply.config

    async def recent_config(self, name: str) -> ModelConfig:
        """Asking takes a millisecond, which is much beside a small model's answer."""
        if time.monotonic() - self._forgotten_at > _RECENT_SECONDS:
            self._configs.clear()
            self._forgotten_at = time.monotonic()
        return self._configs.get(name) or await self.config(name)

    async def infer(self, name: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        request = _request(name, inputs)
        for output in outputs:
            request.outputs.add(name=output)
        with self._as_refusals():
            return _arrays(await self._stub.ModelInfer(request, metadata=self._metadata, timeout=_INFERRING_SECONDS))

    async def stream(self, name: str, inputs: Arrays) -> AsyncGenerator[Arrays, None]:
        """The responses of a decoupled model. With this header, Triton ends a failed stream with the error's code."""
        metadata = [*self._metadata, ("triton_grpc_error", "true")]
        call = self._stub.ModelStreamInfer(iter([_request(name, inputs)]), metadata=metadata)
        try:
            with self._as_refusals():
                async for reply in call:
                    if reply.error_message:
                        raise self._refusal(grpc.StatusCode.UNKNOWN, reply.error_message)
                    if reply.infer_response.outputs:
                        yield _arrays(reply.infer_response)
        finally:
            call.cancel()

    @contextlib.contextmanager
    def _as_refusals(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._refusal(error.code(), error.details() or "") from None

    def _refusal(self, code: grpc.StatusCode, said: str) -> Refusal:
        message = re.sub(r"^(in ensemble '.*?', )+", "", self._access.scrub(said))
        if _UNKNOWN_MODEL.search(message) and code in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNAVAILABLE):
            return Refusal(404, f"{message}. GET /v1/models lists the models.", "model", "model_not_found")
        # A stage that raises has no code of its own, and raises ValueError for what it cannot take.
        if code == grpc.StatusCode.INVALID_ARGUMENT or message.startswith("ValueError: "):
            return Refusal(400, message.removeprefix("ValueError: "))
        if _FULL_QUEUE.search(message):
            return Refusal(429, "the model's queue is full. Try again later.", code="rate_limit_exceeded")
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED) or "is restricted" in message:
            return Refusal(502, "Triton refuses the API access. Start the API with Triton's key in --header.")
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Refusal(503, "Triton does not answer. Try again later, or check that it runs.")
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return Refusal(504, "Triton did not answer in time. Try again later.")
        return Refusal(500, f"the model failed: {message}")


def _request(name: str, inputs: Arrays) -> service_pb2.ModelInferRequest:
    request = service_pb2.ModelInferRequest(model_name=name)
    for tensor, array in inputs.items():
        request.inputs.add(name=tensor, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(raw_bytes(array))
    return request


def _arrays(response: service_pb2.ModelInferResponse) -> Arrays:
    result = InferResult(response)
    return {output.name: result.as_numpy(output.name) for output in response.outputs}


async def together(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Their results, in order. The first that fails cancels the others."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
