"""POST /v1/chat/completions"""

import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from repo_builder.front import bodies, offers
from repo_builder.front.bodies import Fields, Json
from repo_builder.front.generating import Piece, SamplingFields, Writing
from repo_builder.front.messages import Message, for_the_template
from repo_builder.front.refusals import bad_field
from repo_builder.front.tool_calls import Reader
from repo_builder.front.tools import Choice, ToolUse, use_of
from repo_builder.front.upstream import Triton
from repo_builder.runtime.generation_fields import MOST_LOGPROBS

_CHUNK = "chat.completion.chunk"


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    content: Json = Field(alias="schema")
    strict: bool = False  # a schema is always enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class Body(SamplingFields):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Json] = Field([], max_length=128, fail_fast=True)
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    # These change no answer.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = Field([], max_length=1)
    metadata: Json | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


async def answer(request: Request) -> Response:
    body = await bodies.read(request, Body)
    triton = Triton.of(request)
    chat = offers.generation_of(await offers.offering(triton, body.model, offers.CHAT))["chat"]
    use = use_of(body.tools, body.tool_choice, chat)
    names = {"text_input": "messages", "json_schema": "tools" if use.schema else "response_format"}
    if body.max_completion_tokens:
        names["max_tokens"] = "max_completion_tokens"
    requests = body.requests_for([_prompt_of(body, chat)], _parameters(body, use, chat))
    writing = Writing(triton, body, requests, names)
    if body.stream:
        return await bodies.EventStream.started(_events(writing, body, use))
    choices = [_whole_choice(piece, use.new_reader(), body) for piece in await writing.whole_answers()]
    return bodies.json_response(writing.envelope("chat.completion", choices, has_usage=True))


def _prompt_of(body: Body, chat: Mapping[str, Any]) -> str:
    if not chat["takes_tools"] and any(message.is_about_tools for message in body.messages):
        raise bad_field("messages", "has tool calls or their results, and this model's chat template has no tools.")
    numbered = enumerate(body.messages)
    templated = [for_the_template(message, f"messages[{number}]") for number, message in numbered]
    return json.dumps(templated, ensure_ascii=False).encode(errors="replace").decode()


def _parameters(body: Body, use: ToolUse, chat: Mapping[str, Any]) -> Json:
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise bad_field("max_tokens", "and max_completion_tokens mean the same, and differ. Send one of them.")
    if body.top_logprobs and not body.logprobs:
        raise bad_field("top_logprobs", "needs logprobs to be true.")
    schema = _schema_of(body.response_format)
    if schema is not None and use.shown and not use.schema:
        raise bad_field(
            "response_format", "would keep the model from calling a tool. Set tool_choice, or leave one out."
        )
    return {
        "chat": True,
        "max_tokens": body.max_completion_tokens or body.max_tokens or chat["max_tokens"],
        "logprobs": body.top_logprobs if body.logprobs else None,
        "json_schema": use.schema or schema,
        "tools": use.shown or None,
    }


def _schema_of(response_format: ResponseFormat) -> Json | None:
    if (response_format.type == "json_schema") != (response_format.json_schema is not None):
        raise bad_field("response_format", "must have json_schema exactly if that is its type.")
    if response_format.json_schema:
        return response_format.json_schema.content
    return {"type": "object"} if response_format.type == "json_object" else None


def _choice(piece: Piece, reader: Reader, body: Body) -> tuple[Json, Json]:
    """What a piece adds to its message, and the rest of its choice."""
    message: Json = {"content": reader.feed(piece.text)}
    finish_reason = piece.finish_reason
    if finish_reason:
        rest, calls = reader.finish()
        message["content"] += rest
        if calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [call.as_json() for call in calls[: None if body.parallel_tool_calls else 1]]
        if calls and finish_reason == "stop":
            finish_reason = "tool_calls"
    logprobs = None if piece.logprobs is None else {"content": piece.logprobs}
    return message, {"index": piece.index, "logprobs": logprobs, "finish_reason": finish_reason}


def _whole_choice(piece: Piece, reader: Reader, body: Body) -> Json:
    message, choice = _choice(piece, reader, body)
    return {"message": {"role": "assistant", **message, "refusal": None}, **choice}


async def _events(writing: Writing, body: Body, use: ToolUse) -> AsyncGenerator[Json, None]:
    readers: dict[int, Reader] = {}  # by answer
    async with contextlib.aclosing(writing.pieces()) as pieces:
        async for piece in pieces:
            if piece.index not in readers:
                readers[piece.index] = use.new_reader()
                opening = {"index": piece.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
                yield writing.envelope(_CHUNK, [opening])
            delta, choice = _choice(piece, readers[piece.index], body)
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            # Some clients stop reading at a finish reason, so that comes in an event of its own.
            if delta["content"] or "tool_calls" in delta or piece.logprobs:
                yield writing.envelope(_CHUNK, [{"delta": delta, **choice, "finish_reason": None}])
            if piece.finish_reason:
                yield writing.envelope(_CHUNK, [{"delta": {}, **choice, "logprobs": None}])
    if body.stream_options.include_usage:
        yield writing.envelope(_CHUNK, [], has_usage=True)
