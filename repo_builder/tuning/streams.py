"""Keep a model that generates text under a steady load, and time its tokens."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import grpc
from tritonclient.grpc import service_pb2

from repo_builder.errors import brief
from repo_builder.triton.client import RequestError, channel_options


def failure_under_load(message: str) -> RequestError:
    return RequestError(f"it failed under load: {brief(message)}", whole=message)


@dataclass
class Streams:
    """Each client sends requests for `seconds`, and the time runs until the last has ended.

    Each sends at least one, and a second if `limit` has not passed: only that one finds others running.
    """

    address: str
    timeout: float
    messages: Iterator[bytes]  # without end
    clients: int
    seconds: float
    limit: float
    tokens: int = 0
    elapsed: float = 0.0
    first: list[float] = field(default_factory=list)  # each request's seconds to its first token
    between: list[float] = field(default_factory=list)  # and from one token to the next, on average

    def __call__(self) -> None:
        try:
            asyncio.run(self._run())
        except grpc.RpcError as error:
            raise failure_under_load(str(error.details())) from error

    async def _run(self) -> None:
        async with grpc.aio.insecure_channel(self.address, channel_options(self.address)) as channel:
            await asyncio.wait_for(channel.channel_ready(), 30)
            parse = service_pb2.ModelStreamInferResponse.FromString
            call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer", None, parse)
            started = time.perf_counter()

            async def client() -> None:
                await self._request(call, next(self.messages))
                if time.perf_counter() - started < self.limit:
                    await self._request(call, next(self.messages))
                while time.perf_counter() - started < self.seconds:
                    await self._request(call, next(self.messages))

            await asyncio.gather(*(client() for _ in range(self.clients)))
            self.elapsed = time.perf_counter() - started

    async def _request(self, call: grpc.aio.StreamStreamMultiCallable, message: bytes) -> None:
        sent = time.perf_counter()
        arrivals: list[tuple[float, int]] = []  # when each response came, and its tokens
        async for reply in call(iter([message]), timeout=self.timeout):
            if reply.error_message:
                raise failure_under_load(reply.error_message)
            outputs = zip(reply.infer_response.outputs, reply.infer_response.raw_output_contents, strict=True)
            counts = (
                int.from_bytes(content, "little") for output, content in outputs if output.name == "num_output_tokens"
            )
            arrivals.append((time.perf_counter(), sum(counts)))
        self.tokens += max(1, sum(count for _, count in arrivals))  # to end at once takes a token too
        self.first.append(arrivals[0][0] - sent)
        if later := sum(count for _, count in arrivals[1:]):
            self.between.append((arrivals[-1][0] - arrivals[0][0]) / later)
