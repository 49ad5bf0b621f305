"""A chat's messages, from the API's form to the one that chat templates take."""

import json
from typing import Annotated, Literal

from pydantic import Field

from repo_builder.front.bodies import Fields, Json
from repo_builder.front.refusals import bad_field


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: object = None  # the openai client adds it to an answer, which is then sent back


class EarlierCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # from an answer that was streamed


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Json], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: list[EarlierCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    # The openai client adds these to an answer, which is then sent back.
    annotations: object = None
    parsed: object = None

    @property
    def is_about_tools(self) -> bool:
        return self.role == "tool" or bool(self.tool_calls)


def for_the_template(message: Message, name: str) -> Json:
    """`name` is its place in the request."""
    if message.content is None and not message.tool_calls:
        raise bad_field(f"{name}.content", "is required.")
    role = "system" if message.role == "developer" else message.role
    templated: Json = {"role": role, "content": _text_of(message.content or "", f"{name}.content")}
    templated |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if message.tool_calls:
        templated["tool_calls"] = [_call_of(call, f"{name}.tool_calls") for call in message.tool_calls]
    return templated


def _text_of(content: str | list[Json], name: str) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise bad_field(name, f"has a part of the type {part.get('type')!r:.40}, and the model reads only text.")
    return "\n".join(part["text"] for part in content)


def _call_of(call: EarlierCall, name: str) -> Json:
    """The API has a call's arguments in a string, and templates take them as an object."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        raise bad_field(name, "has arguments that are not JSON.") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
