"""A decoupled Triton model that hands its requests to a generation engine, in batches."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import generation_fields, numpy2_fix
from .generation import Request
from .generation_facts import Facts
from .loading import lasting_objects

numpy2_fix.apply(pb_utils)
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_MOST_IN_A_BATCH = 32
_QUIET, _LONGEST_WAIT = 0.004, 0.03  # seconds, for the clients of a batch that has just ended to come back
_POLL = 0.05  # asking whether a request is cancelled takes a call to the server's process


class Generation:
    def __init__(self, folder: Path, args: dict[str, str]) -> None:
        stored, config = json.loads((folder / "generation.json").read_bytes()), json.loads(args["model_config"])
        parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        self._facts, self._most = Facts(**stored["facts"]), int(parameters.get("max_requests", _MOST_IN_A_BATCH))
        if stored["engine"] != "transformers":
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # libraries would import it for nothing
        with lasting_objects():
            import transformers

            settings = {"trust_remote_code": stored["trust_code"]}
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer", **settings)
            hears = self._facts.kind == "speech"
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder / "tokenizer") if hears else None
            gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
            engine = importlib.import_module(f"{__package__}.generation_{stored['engine']}").Engine
            self._engine = engine(folder, stored, self._facts, self._tokenizer, parameters, gpu)
        self._waiting: list[Request] = []
        self._changed, self._open = threading.Condition(), True
        self._thread = threading.Thread(target=self._work)
        self._thread.start()

    def take(self, given: Any) -> None:
        """A bad request fails here, alone."""
        replies = _Replies(given.get_response_sender())
        try:
            fields = _fields(given)
            content = fields.pop(self._facts.takes)
            replies.asked = generation_fields.read(fields, model_samples=self._facts.samples)
            request = Request(content, replies.asked, self._facts, self._tokenizer, replies)
            request.prepare(self._extractor)
        except Exception as error:
            replies.fail(str(error), is_invalid=True)
            return
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()

    def close(self) -> None:
        """Once every request has its whole answer."""
        with self._changed:
            self._open = False
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        crowded, running = False, list[threading.Thread]()
        while batch := self._next_batch(crowded):
            crowded = len(batch) > 1 or bool(self._waiting)
            if self._engine.batches_by_itself:
                running = [thread for thread in running if thread.is_alive()]
                running.append(threading.Thread(target=self._run, args=(batch,)))
                running[-1].start()
            else:
                self._run(batch)
            del batch  # a sender keeps its model loaded
        for thread in running:
            thread.join()

    def _next_batch(self, crowded: bool) -> list[Request]:
        """The oldest request, and those that can go with it. A lone client waits for nobody."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._open)
            deadline = time.monotonic() + _LONGEST_WAIT * (crowded and not self._engine.batches_by_itself)
            while len(self._waiting) < self._most and time.monotonic() < deadline and self._changed.wait(_QUIET):
                pass
            batch = self._waiting[:1]
            for request in self._waiting[1:]:
                if len(batch) < self._most and self._can_share([*batch, request]):
                    batch.append(request)
            self._waiting = [request for request in self._waiting if request not in batch]
            return batch

    def _can_share(self, requests: Sequence[Request]) -> bool:
        """A much longer prompt would hold up the others, and a batch runs as far as its longest row."""
        lengths, facts = [len(request.prompt) for request in requests], self._facts
        furthest = max(lengths) + max(request.max_tokens for request in requests)
        overflows = facts.kind == "decoder" and facts.limit and furthest > facts.limit
        return not overflows and max(lengths) - min(lengths) <= 64 and bool(self._engine.can_share(requests))

    def _run(self, batch: Sequence[Request]) -> None:
        try:
            for request in batch:
                if request.replies.is_cancelled():
                    request.finish()
            if requests := [request for request in batch if not request.done]:
                self._engine.run(requests)
            for request in requests:
                request.finish()
        except Exception as error:
            for request in [request for request in batch if not request.done]:
                if len(batch) > 1 and not request.tokens:  # it may be another's fault
                    self._run([request])
                else:
                    request.fail(f"{type(error).__name__}: {error}")


def _fields(request: Any) -> dict[str, Any]:
    """All that it holds, as tensors or as parameters."""
    fields: dict[str, Any] = json.loads(request.parameters() or "{}")
    for tensor in request.inputs():
        name = tensor.name()
        if name in fields:
            raise ValueError(f"{name} is both an input and a parameter. Send one of them.")
        fields[name] = _value(name, tensor.as_numpy().ravel())
    return fields


def _value(name: str, array: Any) -> Any:
    try:
        if name == "stop":
            return [item.decode() for item in array]
        if name == "text_input":
            return array[0].decode()
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8. Send it in that encoding.") from None
    if array.dtype == np.float32:  # the 0.7 that the client wrote, and not 0.699999988
        return float(str(array[0]))
    return array.tolist()[0]


class _Replies:
    def __init__(self, sender: Any) -> None:
        self.asked = generation_fields.Asked()
        self._sender, self._polled = sender, time.monotonic()

    def is_cancelled(self) -> bool:
        if time.monotonic() - self._polled < _POLL:
            return False
        self._polled = time.monotonic()
        return bool(self._sender.is_cancelled())

    def send(self, text: str, tokens: Sequence[int], count: int, is_last: bool) -> None:
        outputs = {"text_output": np.array([text.encode(errors="replace")], object)}
        if self.asked.return_num_output_tokens:
            outputs["num_output_tokens"] = np.array([count], np.uint32)
        if self.asked.return_token_ids and tokens:
            outputs["token_ids"] = np.array(tokens, np.int32)
        response = pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
        with contextlib.suppress(pb_utils.TritonModelException):  # a client that has gone must not fail its batch
            self._sender.send(response, flags=_FINAL if is_last else 0)

    def fail(self, message: str, *, is_invalid: bool) -> None:
        code = pb_utils.TritonError.INVALID_ARG if is_invalid else pb_utils.TritonError.INTERNAL
        with contextlib.suppress(pb_utils.TritonModelException):
            self._sender.send(pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, code)), flags=_FINAL)
