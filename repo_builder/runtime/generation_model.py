"""A decoupled Triton model that hands its requests to a generation engine, in batches."""

from __future__ import annotations

import importlib
import json
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import triton_python_backend_utils as pb_utils

from .generation import HUB_FILE, Engine, EngineSetup, Request
from .generation_exchange import Reader, TritonReplies
from .generation_facts import Facts
from .loading import lasting_objects
from .request_limits import PastLimit, RequestLimits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_IN_A_BATCH = 32
_MOST_PADDING = 64  # tokens, between the shortest and the longest prompt of a batch
_QUIET, _LONGEST_WAIT = 0.004, 0.03  # seconds, for the clients of a batch that has just ended to come back
_SWEEP = 0.2  # seconds between asking that of a whole queue, or a flood of refusals would queue up itself


class Generation:
    """Triton's thread puts requests in a queue, and a thread of ours takes batches from it."""

    def __init__(self, folder: Path, args: dict[str, str]) -> None:
        stored = json.loads((folder / "generation.json").read_bytes())
        config = json.loads(args["model_config"])
        parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self._facts = Facts(**stored["facts"])
        self._limits = RequestLimits(**stored["limits"])
        self._max_requests = int(parameters.get("max_requests", _MOST_IN_A_BATCH))
        if stored["engine"] != "transformers":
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
        self._reader = Reader(self._facts, self._limits, tokenizer, extractor)
        self._waiting: list[Request] = []
        self._handed_over: list[Request] = []  # to an engine that has a queue of its own
        self._is_open = True
        self._changed = threading.Condition()  # guards those three
        self._swept_at = 0.0
        self._thread = threading.Thread(target=self._work)
        self._thread.start()

    def take(self, triton_request: pb_utils.InferenceRequest) -> None:
        """Put a request in the queue. A bad one fails here, alone."""
        replies = TritonReplies(triton_request.get_response_sender())
        if not self._has_a_place():
            most = self._limits.max_waiting_requests
            refusal = PastLimit(f"{most} requests are waiting", "max_waiting_requests", most)
            replies.refuse(f"the server is busy, so try again later: {refusal}", pb_utils.TritonError.UNAVAILABLE)
            return
        try:
            request = self._reader.read(triton_request, replies)
        except Exception as error:
            replies.fail(str(error), is_invalid=True)
            return
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()

    def _has_a_place(self) -> bool:
        """Cancelled requests give up their places once the queue is full."""
        most = self._limits.max_waiting_requests
        with self._changed:
            if self._count_waiting() >= most and time.monotonic() - self._swept_at >= _SWEEP:
                self._drop_cancelled()
                self._swept_at = time.monotonic()
            return self._count_waiting() < most

    def _count_waiting(self) -> int:
        return len(self._waiting) + sum(1 for request in self._handed_over if not request.tokens)

    def _drop_cancelled(self) -> None:
        for request in self._waiting:
            if request.replies.is_cancelled():
                request.finish()
        self._waiting = [request for request in self._waiting if not request.done]
        self._handed_over = [request for request in self._handed_over if not request.replies.is_cancelled()]

    def close(self) -> None:
        """Returns once every request has its whole answer."""
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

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
            self._changed.wait_for(lambda: self._waiting or not self._is_open)
            if wait_for_more:
                self._wait_while_requests_arrive()
            batch = self._waiting[:1]
            for request in self._waiting[1:]:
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
