"""POST /v1/completions"""

import collections
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from repo_builder.front import bodies, offers
from repo_builder.front.bodies import Json
from repo_builder.front.generating import MOST_CHOICES, Piece, SamplingFields, Writing
from repo_builder.front.refusals import bad_field
from repo_builder.front.upstream import Triton

_KIND = "text_completion"
_USUAL_TOKENS = 16  # the API's own default


class Body(SamplingFields):
    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    best_of: int | None = None


async def answer(request: Request) -> Response:
    body = await bodies.read(request, Body)
    prompts = _prompts_of(body)
    triton = Triton.of(request)
    await offers.offering(triton, body.model, offers.COMPLETIONS)
    parameters = {"max_tokens": body.max_tokens or _USUAL_TOKENS, "echo": body.echo, "logprobs": body.logprobs}
    writing = Writing(triton, body, body.requests_for(prompts, parameters), {"text_input": "prompt"})
    if body.stream:
        return await bodies.EventStream.started(_events(writing))
    choices = [_choice(piece, 0) for piece in await writing.whole_answers()]
    return bodies.json_response(writing.envelope(_KIND, choices, has_usage=True))


def _prompts_of(body: Body) -> list[str]:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if not isinstance(prompts, list) or not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise bad_field("prompt", "must be a text, or a list of texts. Token ids are not supported.")
    if len(prompts) * body.n > MOST_CHOICES:
        raise bad_field("prompt", f"has {len(prompts)} texts, and a request may have {MOST_CHOICES} answers in all.")
    if body.best_of not in (None, 1, body.n):
        raise bad_field("best_of", "is not supported. Ask for `n` answers with logprobs, and choose among them.")
    if body.echo and body.logprobs is not None:
        raise bad_field("echo", "does not go with logprobs, since the model gives none for a prompt. Leave one out.")
    return prompts


async def _events(writing: Writing) -> AsyncGenerator[Json, None]:
    offsets: collections.Counter[int] = collections.Counter()  # the characters so far, by answer
    async with contextlib.aclosing(writing.pieces()) as pieces:
        async for piece in pieces:
            yield writing.envelope(_KIND, [_choice(piece, offsets[piece.index])])
            offsets[piece.index] += sum(len(step["token"]) for step in piece.logprobs or ())
    if writing.body.stream_options.include_usage:
        yield writing.envelope(_KIND, [], has_usage=True)


def _choice(piece: Piece, offset: int) -> Json:
    logprobs = None if piece.logprobs is None else _as_columns(piece.logprobs, offset)
    return {"index": piece.index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}


def _as_columns(steps: list[Json], offset: int) -> Json:
    """This endpoint has a list for each fact. Its likeliest tokens always include the one that was written."""
    columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for step in steps:
        columns["tokens"].append(step["token"])
        columns["token_logprobs"].append(step["logprob"])
        columns["top_logprobs"].append({one["token"]: one["logprob"] for one in (*step["top_logprobs"], step)})
        columns["text_offset"].append(offset)
        offset += len(step["token"])
    return columns
