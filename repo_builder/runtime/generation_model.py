"""A decoupled Triton model that hands its requests to a generation engine, in batches."""

from __future__ import annotations

import importlib
import json
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import triton_python_backend_utils as pb_utils

from .generation import HUB_FILE, Engine, EngineSetup, Request
from .generation_exchange import Reader, TritonReplies
from .generation_facts import Facts
from .generation_recordings import Recordings
from .loading import lasting_objects
from .request_limits import PastLimit, RequestLimits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_PADDING = 64  # tokens, between the shortest and the longest prompt of a batch
_QUIET, _LONGEST_WAIT = 0.004, 0.03  # seconds, for the clients of a batch that has just ended to come back
_SWEEP = 0.2  # seconds between asking a full queue which of its requests are cancelled
_ON_TORCH = ("transformers", "continuous")  # of the engines


@runtime_checkable
class _Closable(Protocol):
    """An engine with a process or a thread of its own."""

    def close(self) -> None: ...


class Generation:
    """Triton's thread only gives each request a place. A second thread reads them, and a third takes batches.

    So a request that finds no place is refused at once, however many prompts are still to be tokenised.
    """

    def __init__(self, folder: Path, args: dict[str, str]) -> None:
        stored = json.loads((folder / "generation.json").read_bytes())
        config = json.loads(args["model_config"])
        parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self._facts = Facts(**stored["facts"])
        self._limits = RequestLimits(**stored["limits"])
        if stored["engine"] not in _ON_TORCH:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # libraries would import it for nothing
        with lasting_objects():
            import transformers

            tokenizer = _load_tokenizer(folder, stored["trust_code"])
            extractor = None
            if self._facts.kind == "speech":
                extractor = transformers.AutoFeatureExtractor.from_pretrained(folder / "tokenizer")
            module = importlib.import_module(f"{__package__}.generation_{stored['engine']}")
            setup = EngineSetup(folder, stored, self._facts, tokenizer, parameters, gpu)
            self._engine: Engine = module.Engine(setup)
            if extractor:
                self._engine = Recordings(self._engine, extractor)
        self._reader = Reader(self._facts, self._limits, tokenizer, extractor)
        self._max_requests = setup.max_requests
        self._unread: deque[tuple[pb_utils.InferenceRequest, TritonReplies]] = deque()
        self._waiting: list[Request] = []
        self._handed_over: list[Request] = []  # to an engine that has a queue of its own
        self._is_taking = True
        self._is_reading = True
        lock = threading.RLock()  # guards those five
        self._taken = threading.Condition(lock)
        self._changed = threading.Condition(lock)
        self._taken_at = 0.0
        self._threads = [threading.Thread(target=self._read_all), threading.Thread(target=self._work)]
        for thread in self._threads:
            thread.start()

    def take(self, triton_request: pb_utils.InferenceRequest) -> None:
        replies = TritonReplies(triton_request.get_response_sender())
        with self._taken:
            if not self._is_full():
                self._unread.append((triton_request, replies))
                self._taken_at = time.monotonic()
                self._taken.notify()
                return
        most = self._limits.max_waiting_requests
        refusal = PastLimit(f"{most} requests are waiting", "max_waiting_requests", most)
        replies.refuse(f"the server is busy, so try again later: {refusal}", pb_utils.TritonError.UNAVAILABLE)

    def close(self) -> None:
        """Returns once every request has its whole answer."""
        with self._taken:
            self._is_taking = False
            self._taken.notify()
        for thread in self._threads:
            thread.join()
        if isinstance(self._engine, _Closable):
            self._engine.close()

    def _is_full(self) -> bool:
        return len(self._unread) + self._count_waiting() >= self._limits.max_waiting_requests

    def _count_waiting(self) -> int:
        return len(self._waiting) + sum(1 for request in self._handed_over if not request.tokens)

    def _read_all(self) -> None:
        while self._is_taking or self._unread:
            with self._taken:
                self._taken.wait_for(lambda: self._unread or not self._is_taking, _SWEEP)
            if self._unread:
                self._let_a_burst_in()
                self._read_one()
            else:
                self._drop_cancelled()
        with self._changed:
            self._is_reading = False
            self._changed.notify()

    def _let_a_burst_in(self) -> None:
        """While the engine has enough to do, reading on would only keep Triton's thread from Python's lock."""
        is_busy = self._count_waiting() >= self._max_requests
        deadline = time.monotonic() + _LONGEST_WAIT
        while is_busy and time.monotonic() < min(deadline, self._taken_at + _QUIET):
            time.sleep(_QUIET)

    def _read_one(self) -> None:
        """A bad request fails here, alone."""
        triton_request, replies = self._unread[0]
        read = []
        try:
            read.append(self._reader.read(triton_request, replies))
        except Exception as error:
            replies.fail(str(error), is_invalid=True)
        with self._changed:
            self._unread.popleft()
            self._waiting += read
            self._changed.notify()

    def _drop_cancelled(self) -> None:
        """Cancelled requests give up their places once the queue is full. Asking them takes long, so holds no lock."""
        with self._changed:
            asked = [*self._waiting, *self._handed_over] if self._is_full() else []
        cancelled = {request for request in asked if request.replies.is_cancelled()}
        with self._changed:
            dropped = cancelled.intersection(self._waiting)
            self._waiting = [request for request in self._waiting if request not in cancelled]
            self._handed_over = [request for request in self._handed_over if request not in cancelled]
        for request in dropped:
            request.finish()

    def _work(self) -> None:
        is_crowded = False
        threads: list[threading.Thread] = []
        while batch := self._next_batch(wait_for_more=is_crowded):
            if self._engine.batches_by_itself:
                threads = [thread for thread in threads if thread.is_alive()]
                threads.append(threading.Thread(target=self._run_handed_over, args=(batch,)))
                threads[-1].start()
            else:
                is_crowded = len(batch) > 1 or bool(self._waiting)  # a lone client waits for nobody
                self._run(batch)
            del batch  # a request's sender keeps its model loaded
        for thread in threads:
            thread.join()

    def _next_batch(self, *, wait_for_more: bool) -> list[Request]:
        """The oldest request, and those that can go with it. Empty once the model is closed and none is left."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._is_reading)
            if wait_for_more:
                self._wait_while_requests_arrive()
            self._changed.wait_for(lambda: self._waiting or not self._is_reading)  # all may have been cancelled
            batch = self._waiting[:1]
            others = [] if self._engine.batches_by_itself else self._waiting[1:]
            for request in others:
                if len(batch) < self._max_requests and self._can_share([*batch, request]):
                    batch.append(request)
            self._waiting = [request for request in self._waiting if request not in batch]
            if self._engine.batches_by_itself:
                self._handed_over += batch
            return batch

    def _wait_while_requests_arrive(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while len(self._waiting) < self._max_requests and time.monotonic() < deadline:
            if not self._changed.wait(_QUIET):
                return

    def _can_share(self, requests: Sequence[Request]) -> bool:
        lengths = [len(request.prompt) for request in requests]
        if max(lengths) - min(lengths) > _MOST_PADDING:  # the long prompt would hold up the others
            return False
        # Every row is padded to the longest prompt, and runs as far as the longest answer.
        furthest = max(lengths) + max(request.max_tokens for request in requests)
        if self._facts.kind == "decoder" and self._facts.limit and furthest > self._facts.limit:
            return False
        return self._engine.can_share(requests)

    def _run_handed_over(self, batch: Sequence[Request]) -> None:
        try:
            self._run(batch)
        finally:
            with self._changed:
                self._handed_over = [request for request in self._handed_over if request not in batch]

    def _run(self, batch: Sequence[Request]) -> None:
        failure = self._try(batch)
        if failure is None:
            return
        for request in batch:
            if request.done:
                continue
            if len(batch) > 1 and not request.tokens:  # it may be another's fault, or a batch too large for a GPU
                self._run([request])
            else:
                request.fail(failure)

    def _try(self, batch: Sequence[Request]) -> str | None:
        """Returns only an error's words. The error itself would keep the batch's tensors alive during a retry."""
        try:
            for request in batch:
                if request.replies.is_cancelled():
                    request.finish()
            wanted = [request for request in batch if not request.done]
            if wanted:
                self._engine.run(wanted)
            for request in wanted:
                request.finish()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


def _load_tokenizer(folder: Path, trust_code: bool) -> PreTrainedTokenizerBase:
    """An engine that fetches its model runs on its image's own transformers, which may not read what ours saves."""
    from transformers import AutoTokenizer

    if (folder / HUB_FILE).is_file():
        hub = json.loads((folder / HUB_FILE).read_bytes())
        return AutoTokenizer.from_pretrained(hub["model"], revision=hub["revision"], trust_remote_code=trust_code)
    return AutoTokenizer.from_pretrained(folder / "tokenizer", trust_remote_code=trust_code)
