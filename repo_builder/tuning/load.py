"""Keep a served model under a steady load, and time it."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import grpc
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from repo_builder.domain import Turn
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model, channel_options, says_out_of_memory, seconds_by_phase
from repo_builder.triton.config import raw_bytes
from repo_builder.tuning import prompts
from repo_builder.tuning.streams import Streams, failure_under_load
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
        self._most = min(_MOST_GENERATORS, cpus // 4)
        self._timeout = timeout
        self._workers: list[Worker] = []

    def needed_for(self, clients: int) -> list[Worker]:
        """None, where this process is enough."""
        number = min(self._most, clients // _CLIENTS_EACH)
        if number < 2:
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


@dataclass(frozen=True)
class _Timings:
    cycles: list[list[float]]  # by client, the latencies that ended under full load
    all_latencies: list[float]


def measure(
    model: Model, requests: Sequence[Arrays], clients: int, seconds: float, limit: float, workers: Sequence[Worker] = ()
) -> Window:
    """Keep `clients` requests in flight for `seconds`, or until each has been timed once, but not past `limit`."""
    if model.config.model_transaction_policy.decoupled:
        varied = (_serialise(model, inputs) for inputs in prompts.never_repeated(requests))
        return _measure_streams(Streams(model.client.address, model.client.timeout, varied, clients, seconds, limit))
    messages = [_serialise(model, inputs) for inputs in requests]
    load = _Load(model.client.address, model.client.timeout, messages, clients, seconds, limit, model.keeps_state)
    before = model.statistics()
    started = time.perf_counter()
    timings = _drive(load, workers)
    elapsed = time.perf_counter() - started
    after = model.statistics()

    # A client's first answer includes the ramp-up.
    by_client = [cycles[1:] for timing in timings for cycles in timing.cycles]
    if all(by_client):
        # By Little's law. Counting answers in a fixed time would be off by up to a batch. Adding up each client's own
        # rate would be far too high, where a slow model gave one of them its only timed answer in a small batch.
        latencies = [latency for cycles in by_client for latency in cycles]
        throughput = clients / statistics.fmean(latencies)
    else:
        latencies = [latency for timing in timings for latency in timing.all_latencies]
        throughput = len(latencies) / elapsed
    rows = after.inference_count - before.inference_count
    executions = after.execution_count - before.execution_count
    return Window(throughput, latencies, rows, executions, seconds_by_phase(before, after))


def _drive(load: _Load, workers: Sequence[Worker]) -> list[_Timings]:
    """Send the load from this process, or share it out among the workers."""
    parts = len(workers) or 1
    drives = []
    for part in range(parts):
        messages = load.messages[part::parts] or load.messages
        drives.append(_Drive(replace(load, messages=messages, clients=(load.clients + part) // parts)))
    pool = ThreadPoolExecutor(parts)  # threads of its own: the caller's may already run an event loop, as in Jupyter
    try:
        if not workers:
            return [pool.submit(drives[0]).result()]
        futures = [pool.submit(worker.call, drive) for worker, drive in zip(workers, drives, strict=True)]
        return [future.result() for future in futures]
    finally:
        drives[0].stopped = True
        pool.shutdown(wait=False)


def _measure_streams(load: Streams) -> Window:
    pool = ThreadPoolExecutor(1)
    try:
        pool.submit(load).result()
    finally:
        load.seconds = load.limit = 0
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


def _may_be_a_refusal(error: grpc.aio.AioRpcError) -> bool:
    by_the_model = error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.INVALID_ARGUMENT)
    return by_the_model and not says_out_of_memory(str(error.details()))


def _place(turn: Turn) -> bytes:
    """Protobuf merges two messages that are sent end to end."""
    request = service_pb2.ModelInferRequest()
    request.parameters["sequence_id"].int64_param = turn.sequence
    request.parameters["sequence_start"].bool_param = turn.start
    request.parameters["sequence_end"].bool_param = turn.end
    return bytes(request.SerializeToString())


class _Drive:
    def __init__(self, load: _Load) -> None:
        self._load = load
        self._sent = 0
        self._timings = _Timings([[] for _ in range(load.clients)], [])
        self.stopped = False

    def __call__(self) -> _Timings:
        try:
            asyncio.run(self._run())
        except grpc.RpcError as error:
            raise failure_under_load(str(error.details())) from error
        return self._timings

    async def _run(self) -> None:
        async with grpc.aio.insecure_channel(self._load.address, channel_options(self._load.address)) as channel:
            await asyncio.wait_for(channel.channel_ready(), 30)
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            started = time.perf_counter()
            await asyncio.gather(*(self._client(infer, cycles, started) for cycles in self._timings.cycles))

    async def _client(self, infer: grpc.aio.UnaryUnaryMultiCallable, cycles: list[float], started: float) -> None:
        load = self._load
        sent = time.perf_counter()
        first = middle = last = b""  # a request's place in this client's sequence
        if load.in_sequences:
            sequence = Turn.new_sequence()
            first = _place(Turn(sequence, start=True, end=False))
            middle = _place(Turn(sequence, start=False, end=False))
            last = _place(Turn(sequence, start=False, end=True))
        place = first
        while not self.stopped:
            message = load.messages[self._sent % len(load.messages)]
            self._sent += 1
            try:
                await infer(message + place, timeout=load.timeout)
            except grpc.aio.AioRpcError as error:
                if place == first or not _may_be_a_refusal(error):
                    raise
                place = first  # a model may take only so many steps in a sequence
                sent = time.perf_counter()
                continue
            place = middle
            now = time.perf_counter()
            self._timings.all_latencies.append(now - sent)
            if not self.stopped:
                cycles.append(now - sent)
                if self._has_run_enough(now - started):
                    self.stopped = True
            sent = now
        if load.in_sequences:
            with contextlib.suppress(grpc.aio.AioRpcError):  # it ends the sequence all the same
                await infer(load.messages[0] + last, timeout=load.timeout)

    def _has_run_enough(self, seconds: float) -> bool:
        if seconds < self._load.seconds:
            return False
        return seconds >= self._load.limit or all(len(cycles) > 1 for cycles in self._timings.cycles)
