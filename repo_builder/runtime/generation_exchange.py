"""Between Triton and a `Request`: reading what a client sent, and sending its responses."""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import generation_fields, generation_limits, numpy2_fix
from .generation import Piece, Request
from .generation_facts import Facts
from .request_limits import RequestLimits, check_stops

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from transformers import PreTrainedTokenizerBase, WhisperFeatureExtractor

numpy2_fix.apply(pb_utils)
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_POLL = 0.05  # asking whether a request is cancelled takes a call to the server's process


@dataclass(frozen=True)
class Reader:
    """Makes a `Request` of what a client sent to one model."""

    facts: Facts
    limits: RequestLimits
    tokenizer: PreTrainedTokenizerBase
    extractor: WhisperFeatureExtractor | None

    def read(self, triton_request: pb_utils.InferenceRequest, replies: TritonReplies) -> Request:
        """Sizes are checked first, so that nothing too large is decoded or tokenised."""
        fields = _fields(triton_request)
        generation_limits.check_sizes(self.limits, fields, self.extractor)
        fields = {name: _decoded(name, value) for name, value in fields.items()}
        content = fields.pop(self.facts.takes)
        replies.options = generation_fields.read(fields, model_samples=self.facts.samples)
        check_stops(self.limits, [stop.encode(errors="replace") for stop in replies.options.stops])  # those in JSON too
        if not self.extractor and not replies.options.chat:
            generation_limits.check_long_prompt(self.limits, self.facts, self.tokenizer, content)
        request = Request(content, replies.options, self.facts, self.tokenizer, replies)
        request.prepare(self.extractor)
        return request


def _fields(request: pb_utils.InferenceRequest) -> dict[str, Any]:
    """All that it holds, as tensors or as parameters. The prompt and the stops are bytes, either way."""
    fields: dict[str, Any] = json.loads(request.parameters() or "{}")
    if "stop" in fields:
        if not isinstance(fields["stop"], str):
            raise ValueError(f"stop must be one string or several, and is {fields['stop']!r:.80}.")
        fields["stop"] = [fields["stop"].encode()]
    for tensor in request.inputs():
        name = tensor.name()
        if name in fields:
            raise ValueError(f"{name} is both an input and a parameter. Send one of them.")
        fields[name] = _value_of(tensor)
    return fields


def _decoded(name: str, value: Any) -> object:
    try:
        if name == "stop":
            return [item.decode() for item in value]
        if name in ("text_input", "sampling_parameters") and isinstance(value, bytes):
            return value.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8. Send it in that encoding.") from None
    return value


def _value_of(tensor: pb_utils.Tensor) -> object:
    array = tensor.as_numpy().ravel()
    if tensor.name() == "stop":
        return array
    if array.dtype == np.float32:  # the 0.7 that the client wrote, and not 0.699999988
        return float(str(array[0]))
    return array.tolist()[0]


def _outputs(piece: Piece, options: generation_fields.RequestOptions) -> dict[str, NDArray[Any]]:
    """The text, and what else the request has asked for."""
    outputs = {"text_output": _string(piece.text)}
    if options.return_num_output_tokens:
        outputs["num_output_tokens"] = np.array([len(piece.tokens)], np.uint32)
    if options.return_token_ids and piece.tokens:
        outputs["token_ids"] = np.array(piece.tokens, np.int32)
    if options.return_num_input_tokens and piece.prompt_tokens is not None:
        outputs["num_input_tokens"] = np.array([piece.prompt_tokens], np.uint32)
    if options.return_finish_reason and piece.finish_reason:
        outputs["finish_reason"] = _string(piece.finish_reason)
    if options.logprobs is not None:
        outputs["logprobs"] = _string(json.dumps(piece.logprobs))
    return outputs


def _string(text: str) -> NDArray[Any]:
    return np.array([text.encode(errors="replace")], object)


class TritonReplies:
    """Sends a request's responses. A client that has gone must not fail its batch, so errors in sending are dropped."""

    def __init__(self, sender: pb_utils.InferenceResponseSender) -> None:
        self.options = generation_fields.RequestOptions()
        self._sender = sender
        self._polled_at = time.monotonic()
        self._was_cancelled = False

    def is_cancelled(self) -> bool:
        if not self._was_cancelled and time.monotonic() - self._polled_at >= _POLL:
            self._polled_at = time.monotonic()
            self._was_cancelled = bool(self._sender.is_cancelled())
        return self._was_cancelled

    def send(self, piece: Piece) -> None:
        outputs = _outputs(piece, self.options)
        response = pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
        with contextlib.suppress(pb_utils.TritonModelException):
            self._sender.send(response, flags=_FINAL if piece.finish_reason else 0)

    def fail(self, message: str, *, is_invalid: bool) -> None:
        code = pb_utils.TritonError.INVALID_ARG if is_invalid else pb_utils.TritonError.INTERNAL
        self.refuse(message, code)

    def refuse(self, message: str, code: object) -> None:
        with contextlib.suppress(pb_utils.TritonModelException):
            self._sender.send(pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, code)), flags=_FINAL)
