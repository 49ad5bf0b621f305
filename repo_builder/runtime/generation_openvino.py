"""Generation by OpenVINO GenAI: in its running batch, or else alone on the same graph."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import generation_stepwise
from .generation import EngineSetup, Request, sampling_of
from .generation_facts import Facts
from .generation_feeds import Feeds, SlowerPath, check_tokens
from .generation_paged_orders import MODEL_FILE, BatchSetup, Order, blocks_for

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .generation_openvino_import import openvino

_PIECE = 128  # tokens of a prompt that the slower path reads at once, since it gets the logits of each


def batch_setup(folder: Path, stored: Mapping[str, Any], threads: int, max_requests: int) -> BatchSetup:
    """`folder` is the version folder, and `stored` the content of its generation.json."""
    properties = {
        # By itself it would compute in bfloat16 where it can, and keep the cache in 8 bits.
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": stored["quantised_group"],
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # every instance would choose the same cores
    }
    config = stored["config"]
    return BatchSetup(
        folder / "model",
        properties,
        stored["cache_blocks"],
        max_requests,
        stored["vocabulary"],
        Facts(**stored["facts"]).end_tokens,
        config.get("repetition_penalty", 1),
        config.get("min_new_tokens", 0),
    )


class Engine:
    batches_by_itself = True

    def __init__(self, setup: EngineSetup) -> None:
        self._config = setup.stored["config"]
        self._setup = batch_setup(setup.folder.absolute(), setup.stored, setup.threads, setup.max_requests)
        self._batch = _BatchProcess(self._setup)
        self._restarting = threading.Lock()
        self._slower_path = SlowerPath(self._write_alone)

    def can_share(self, _: Sequence[Request]) -> bool:
        return False

    def run(self, requests: Sequence[Request]) -> None:
        (request,) = requests
        check_tokens(request.prompt, self._setup.vocabulary)
        if self._must_run_alone(request):
            self._slower_path.run(request)
            return
        with self._restarting:
            if self._batch.failure:
                self._batch.close()
                self._batch = _BatchProcess(self._setup)
            batch = self._batch
        sampling = sampling_of(request, self._config)
        batch.run(request, Order(request.prompt, request.max_tokens, sampling))

    def close(self) -> None:
        self._batch.close()

    def _must_run_alone(self, request: Request) -> bool:
        """The batch gives no logits. And under one seed, its draws can differ with its neighbours and its cache."""
        if request.needs_scores or request.options.seed is not None:
            return True
        return blocks_for(len(request.prompt) + request.max_tokens) > self._setup.blocks

    def _write_alone(self, request: Request) -> None:
        generation_stepwise.write(request, self._config, _Reading(self._whole_graph).scores_after)

    @cached_property
    def _whole_graph(self) -> openvino.CompiledModel:
        """It holds the weights a second time, so it waits for the first request that needs it."""
        from .generation_openvino_import import openvino

        return openvino.Core().compile_model(self._setup.folder / MODEL_FILE, "CPU", dict(self._setup.properties))


class _Reading:
    """One text in the graph as it was exported, which keeps the keys and values of what it has read."""

    def __init__(self, graph: openvino.CompiledModel) -> None:
        self._call = graph.create_infer_request()
        self._read = 0

    def scores_after(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        for start in range(self._read, len(tokens), _PIECE):
            piece = tokens[start : start + _PIECE]
            inputs = {
                "input_ids": np.array([piece], np.int64),
                "position_ids": np.arange(start, start + len(piece))[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            scores: NDArray[np.float32] = self._call.infer(inputs)["logits"][0, -1]
        self._read = len(tokens)
        return scores


class _BatchProcess:
    """The engine holds Python's lock for the whole of a step. In this process, no request could come or go then."""

    def __init__(self, setup: BatchSetup) -> None:
        self.failure: str | None = None
        self._feeds = Feeds()
        self._sending = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _start(theirs.fileno())
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._receiver = threading.Thread(target=self._receive)
        self._send(setup)
        if self._next_news() is None:
            self._release()
            raise RuntimeError(self.failure)
        self._receiver.start()

    def run(self, request: Request, order: Order) -> None:
        with self._feeds.opened() as number:
            if self.failure:
                raise RuntimeError(self.failure)
            self._send((number, order))
            try:
                self._feeds.follow(number, request)
            finally:
                self._send((number, None))

    def close(self) -> None:
        if not self._connection.closed:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._receiver.join()
            self._release()

    def _release(self) -> None:
        self._process.kill()  # it keeps nothing, and may be in a long step
        self._process.wait()
        with self._sending:
            self._connection.close()
        self._socket.close()

    def _send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # the receiver tells every request why
            self._connection.send(message)

    def _receive(self) -> None:
        while (news := self._next_news()) is not None:
            for number, tokens in news.items():
                self._feeds.put(number, tokens)
        self._feeds.fail_all(str(self.failure))

    def _next_news(self) -> dict[int, list[int]] | None:
        """None once the process has failed."""
        try:
            news: dict[int, list[int]] | str = self._connection.recv()
        except (EOFError, OSError):
            news = "its process ended. It may have run out of memory."
        if isinstance(news, str):
            self.failure = f"OpenVINO's batch failed: {news}"
            return None
        return news


def _start(descriptor: int) -> subprocess.Popen[bytes]:
    """With this process's packages. It writes no bytecode, since Triton may be watching the folder for changes."""
    above_package = Path(__file__).parents[__name__.count(".")]
    program = f"from {__package__}.generation_paged import main; main()"
    return subprocess.Popen(
        [sys.executable, "-B", "-c", program, str(descriptor)],
        cwd=above_package,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
    )
