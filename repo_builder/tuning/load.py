"""Keep a served model under a steady load, and time it."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from repo_builder.errors import brief
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model, RequestError, channel_options, seconds_by_phase
from repo_builder.triton.config import raw_bytes


@dataclass(frozen=True)
class Window:
    """One timed stretch of load."""

    throughput: float
    latencies: list[float]  # seconds
    rows: int  # these three are from the server's statistics
    executions: int
    server_seconds: dict[str, float] = field(default_factory=dict)  # per request


def measure(model: Model, requests: Sequence[Arrays], clients: int, seconds: float, limit: float) -> Window:
    """Keep `clients` requests in flight for `seconds`, or until each has been timed once, but not past `limit`."""
    messages = [_serialise(model, inputs) for inputs in requests]
    before, started = model.statistics(), time.perf_counter()
    drive = _Drive(itertools.cycle(messages), clients, seconds, limit)
    pool = ThreadPoolExecutor(1)  # a thread of its own: the caller's may already run an event loop, as in Jupyter
    try:
        pool.submit(asyncio.run, drive.run(model)).result()
    except grpc.RpcError as error:
        raise RequestError(f"it failed under load: {brief(str(error.details()))}") from error
    finally:
        drive.stopped = True
        pool.shutdown(wait=False)
    elapsed, after = time.perf_counter() - started, model.statistics()

    timed = [cycles[1:] for cycles in drive.cycles]  # the first includes the ramp-up
    if all(timed):
        # Each client's own rate. Counting answers in a fixed time would be off by up to a batch.
        throughput = sum(len(cycles) / sum(cycles) for cycles in timed)
    else:
        throughput, timed = len(drive.all_latencies) / elapsed, [drive.all_latencies]

    return Window(
        throughput,
        [latency for cycles in timed for latency in cycles],
        after.inference_count - before.inference_count,
        after.execution_count - before.execution_count,
        seconds_by_phase(before, after),
    )


def _serialise(model: Model, inputs: Arrays) -> bytes:
    """Requests are built once and answers never parsed, so that the load generator is not what gets measured."""
    request = service_pb2.ModelInferRequest(model_name=model.name, model_version=model.version)
    for name, array in model.to_wire(inputs).items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(raw_bytes(array))
    return bytes(request.SerializeToString())


class _Drive:
    def __init__(self, messages: Iterator[bytes], clients: int, seconds: float, limit: float) -> None:
        self._messages, self._seconds, self._limit = messages, seconds, limit
        self.cycles: list[list[float]] = [[] for _ in range(clients)]  # those that ended under full load
        self.all_latencies: list[float] = []
        self.stopped = False

    async def run(self, model: Model) -> None:
        async with grpc.aio.insecure_channel(model.client.address, channel_options(model.client.address)) as channel:
            await asyncio.wait_for(channel.channel_ready(), 30)
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            started = time.perf_counter()
            await asyncio.gather(
                *(self._client(infer, cycles, started, model.client.timeout) for cycles in self.cycles)
            )

    async def _client(self, infer: Any, cycles: list[float], started: float, timeout: float) -> None:
        sent = time.perf_counter()
        while not self.stopped:
            await infer(next(self._messages), timeout=timeout)
            now = time.perf_counter()
            self.all_latencies.append(now - sent)
            if not self.stopped:
                cycles.append(now - sent)
                if now - started >= self._seconds:
                    self.stopped = now - started >= self._limit or all(len(other) > 1 for other in self.cycles)
            sent = now
