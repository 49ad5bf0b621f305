"""What chats and completions share: their fields for sampling, and several answers that are written at once."""

import asyncio
import contextlib
import itertools
import json
import re
import time
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from repo_builder.front.bodies import Fields, Json
from repo_builder.front.refusals import Refusal, check_repeats
from repo_builder.front.upstream import Triton
from repo_builder.runtime.structure import Arrays

MOST_CHOICES = 128  # of a request, for all its prompts
_PASSED_ON = {"temperature", "top_p", "top_k", "stop", "presence_penalty", "frequency_penalty", "logit_bias"}
_DETAILS = ("return_num_input_tokens", "return_num_output_tokens", "return_finish_reason")


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against those who watch the network, which changes no answer


class SamplingFields(Fields):
    """The model checks the values of those that it gets."""

    model: str = Field(min_length=1, max_length=256)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # it changes no answer

    def requests_for(self, prompts: Sequence[str], parameters: Json) -> list[Arrays]:
        """`n` for each prompt. `parameters` are the endpoint's own, of which None is left out."""
        parameters = self.model_dump(include=_PASSED_ON) | parameters | {"stream": self.stream}
        parameters |= dict.fromkeys(_DETAILS, True)
        if self.n > 1 and self.temperature is None:  # without chance, they would all be the same
            parameters["do_sample"] = True
        check_repeats("n", sum(len(prompt.encode()) for prompt in prompts), self.n)
        check_repeats("n", len(json.dumps(parameters)), len(prompts) * self.n)
        requests = []
        for prompt, number in itertools.product(prompts, range(self.n)):
            if self.seed is not None:  # a seed at the top of its range wraps around
                parameters["seed"] = (self.seed + number + 2**63) % 2**64 - 2**63
            strings = {"text_input": prompt, "sampling_parameters": json.dumps(parameters)}
            requests.append({name: np.array([text.encode()], object) for name, text in strings.items()})
        return requests


@dataclass(frozen=True)
class Piece:
    """Of one answer. Without a stream, it is the whole."""

    index: int  # of the answer
    text: str
    logprobs: list[Json] | None
    finish_reason: str | None


@dataclass
class Writing:
    """The answers to one request of the API. `names` has the API's name for each field of the model's that differs."""

    triton: Triton
    body: SamplingFields
    requests: Sequence[Arrays]
    names: Mapping[str, str]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))
    _prompt_tokens: dict[int, int] = field(default_factory=dict)  # by prompt, which counts once whatever `n` is
    _new_tokens: int = 0

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Of all the answers, as they come. Closing this cancels them."""
        arrived: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        tasks = [asyncio.ensure_future(self._write(index, arrived)) for index in range(len(self.requests))]
        try:
            unfinished = len(tasks)
            while unfinished:
                piece = await arrived.get()
                if isinstance(piece, Exception):
                    raise piece
                if piece.finish_reason:
                    unfinished -= 1
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    async def whole_answers(self) -> list[Piece]:
        return sorted([piece async for piece in self.pieces()], key=lambda piece: piece.index)

    async def _write(self, index: int, arrived: asyncio.Queue[Piece | Exception]) -> None:
        try:
            async with contextlib.aclosing(self.triton.stream(self.body.model, self.requests[index])) as responses:
                last = None
                async for outputs in responses:
                    piece = self._piece_of(index, outputs)
                    if piece.finish_reason:  # it waits for the stream's end, or Triton would count it as cancelled
                        last = piece
                    else:
                        arrived.put_nowait(piece)
            arrived.put_nowait(last or Refusal(503, "Triton ended the answer early. Try again later."))
        except Refusal as refusal:
            arrived.put_nowait(self._in_the_apis_words(refusal))
        except Exception as error:
            arrived.put_nowait(error)

    def _piece_of(self, index: int, outputs: Arrays) -> Piece:
        self._prompt_tokens[index // self.body.n] = int(outputs["num_input_tokens"][0])
        self._new_tokens += int(outputs["num_output_tokens"][0])
        logprobs = json.loads(outputs["logprobs"][0]) if "logprobs" in outputs else None
        finish_reason = outputs["finish_reason"][0].decode() if "finish_reason" in outputs else None
        return Piece(index, outputs["text_output"][0].decode(), logprobs, finish_reason)

    def _in_the_apis_words(self, refusal: Refusal) -> Refusal:
        if refusal.status != 400:
            return refusal
        if "context limit" in refusal.message:
            return Refusal(400, refusal.message, self.names["text_input"], "context_length_exceeded")
        names = {name: name for name in (*_PASSED_ON, "max_tokens", "logprobs", "tools")} | dict(self.names)
        named = re.compile(rf"\b({'|'.join(names)})\b")
        first = named.search(refusal.message)
        message = named.sub(lambda found: names[found[0]], refusal.message)
        return Refusal(400, message, names[first[0]] if first else self.names["text_input"])

    def envelope(self, kind: str, choices: list[Json], *, has_usage: bool = False) -> Json:
        """A response, or an event of a stream. `kind` is the API's name for it."""
        prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
        content: Json = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created}
        content |= {"model": self.body.model, "choices": choices}
        if has_usage:
            prompt_tokens = sum(self._prompt_tokens.values())
            content["usage"] = {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": self._new_tokens,
                "total_tokens": prompt_tokens + self._new_tokens,
            }
        return content
