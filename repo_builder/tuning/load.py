"""Keep a served model under a steady load, and time it."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from repo_builder.domain import Turn
from repo_builder.errors import brief
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model, RequestError, channel_options, seconds_by_phase
from repo_builder.triton.config import raw_bytes
from repo_builder.tuning.streams import Streams
from repo_builder.worker.parent import Worker

_MOST_GENERATORS, _CLIENTS_EACH = 8, 32


@dataclass(frozen=True)
class Window:
    """One timed stretch of load."""

    throughput: float
    latencies: list[float]  # seconds
    rows: int  # these three are from the server's statistics
    executions: int
    server_seconds: dict[str, float] = field(default_factory=dict)  # per request
    between_tokens: list[float] = field(default_factory=list)  # for generated text, whose latencies are to the first


class Generators(contextlib.ExitStack):
    """Processes that share a large load. One Python process sends fewer requests a second than a GPU answers."""

    def __init__(self, cpus: int, timeout: float) -> None:
        super().__init__()
        self._most, self._timeout, self._workers = min(_MOST_GENERATORS, cpus // 4), timeout, list[Worker]()

    def needed_for(self, clients: int) -> list[Worker]:
        """None, where this process is enough."""
        if (number := min(self._most, clients // _CLIENTS_EACH)) < 2:
            return []
        new = [self.enter_context(Worker(self._timeout)) for _ in range(number - len(self._workers))]
        for worker in new:  # so that they all start a window together
            worker.call(_Load, "", 0, [], 0, 0, 0)
        self._workers += new
        return self._workers[:number]


@dataclass(frozen=True)
class _Load:
    address: str
    timeout: float
    messages: list[bytes]
    clients: int
    seconds: float
    limit: float
    in_sequences: bool = False  # each client then sends one


def measure(
    model: Model, requests: Sequence[Arrays], clients: int, seconds: float, limit: float, workers: Sequence[Worker] = ()
) -> Window:
    """Keep `clients` requests in flight for `seconds`, or until each has been timed once, but not past `limit`."""
    messages, parts = [_serialise(model, inputs) for inputs in requests], len(workers) or 1
    if model.config.model_transaction_policy.decoupled:
        return _measure_streams(Streams(model.client.address, model.client.timeout, messages, clients, seconds))
    whole = _Load(model.client.address, model.client.timeout, messages, clients, seconds, limit, model.keeps_state)
    loads = [
        replace(whole, messages=messages[n::parts] or messages, clients=(clients + n) // parts) for n in range(parts)
    ]
    drives = [_Drive(load) for load in loads]
    before, started = model.statistics(), time.perf_counter()
    pool = ThreadPoolExecutor(parts)  # threads of its own: the caller's may already run an event loop, as in Jupyter
    try:
        work = [partial(w.call, d) for w, d in zip(workers, drives, strict=True)] if workers else drives
        results = [future.result() for future in [pool.submit(one) for one in work]]
    finally:
        drives[0].stopped = True
        pool.shutdown(wait=False)
    elapsed, after = time.perf_counter() - started, model.statistics()

    timed = [cycles[1:] for clients_cycles, _ in results for cycles in clients_cycles]  # the first includes the ramp-up
    if all(timed):
        # Each client's own rate. Counting answers in a fixed time would be off by up to a batch.
        throughput = sum(len(cycles) / sum(cycles) for cycles in timed)
    else:
        timed = [latencies for _, latencies in results]
        throughput = sum(map(len, timed)) / elapsed

    return Window(
        throughput,
        [latency for cycles in timed for latency in cycles],
        after.inference_count - before.inference_count,
        after.execution_count - before.execution_count,
        seconds_by_phase(before, after),
    )


def _measure_streams(load: Streams) -> Window:
    pool = ThreadPoolExecutor(1)
    try:
        pool.submit(load).result()
    finally:
        load.seconds = 0
        pool.shutdown(wait=False)
    calls = len(load.first)  # Triton sees only how long a request takes to hand over
    return Window(load.tokens / load.elapsed, load.first, calls, calls, {"compute": load.elapsed / calls}, load.between)


def _serialise(model: Model, inputs: Arrays) -> bytes:
    """Requests are built once and answers never parsed, so that the load generator is not what gets measured."""
    request = service_pb2.ModelInferRequest(model_name=model.name, model_version=model.version)
    for name, array in model.to_wire(inputs).items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(raw_bytes(array))
    return bytes(request.SerializeToString())


def _place(turn: Turn) -> bytes:
    """Protobuf merges two messages that are sent end to end."""
    request = service_pb2.ModelInferRequest()
    request.parameters["sequence_id"].int64_param = turn.sequence
    request.parameters["sequence_start"].bool_param, request.parameters["sequence_end"].bool_param = (
        turn.start,
        turn.end,
    )
    return bytes(request.SerializeToString())


class _Drive:
    def __init__(self, load: _Load) -> None:
        self._load, self._sent = load, 0
        self.cycles: list[list[float]] = [[] for _ in range(load.clients)]  # those that ended under full load
        self.all_latencies: list[float] = []
        self.stopped = False

    def __call__(self) -> tuple[list[list[float]], list[float]]:
        try:
            asyncio.run(self._run())
        except grpc.RpcError as error:
            raise RequestError(f"it failed under load: {brief(str(error.details()))}") from error
        return self.cycles, self.all_latencies

    async def _run(self) -> None:
        async with grpc.aio.insecure_channel(self._load.address, channel_options(self._load.address)) as channel:
            await asyncio.wait_for(channel.channel_ready(), 30)
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            started = time.perf_counter()
            await asyncio.gather(*(self._client(infer, cycles, started) for cycles in self.cycles))

    async def _client(self, infer: Any, cycles: list[float], started: float) -> None:
        sent, load = time.perf_counter(), self._load
        own, ends = Turn.new_sequence(), ((True, False), (False, False), (False, True))
        place, middle, last = (_place(Turn(own, *flags)) * load.in_sequences for flags in ends)
        while not self.stopped:
            self._sent += 1
            await infer(load.messages[(self._sent - 1) % len(load.messages)] + place, timeout=load.timeout)
            place = middle
            now = time.perf_counter()
            self.all_latencies.append(now - sent)
            if not self.stopped:
                cycles.append(now - sent)
                if now - started >= load.seconds:
                    self.stopped = now - started >= load.limit or all(len(other) > 1 for other in self.cycles)
            sent = now
        if last and place == middle:
            await infer(load.messages[0] + last, timeout=load.timeout)
