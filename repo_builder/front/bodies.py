"""Read a request's JSON, and write a response's. A field that is not understood is refused by name."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from repo_builder.front.refusals import Refusal, bad_field

Json = dict[str, Any]


class Fields(pydantic.BaseModel):
    """A JSON object. A null stands for a field that is left out, since many clients send every field."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


_F = TypeVar("_F", bound=Fields)


async def read(request: Request, kind: type[_F]) -> _F:
    try:
        given = pydantic_core.from_json(await request.body(), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal(400, "the body must be a JSON object.")
    return checked(given, kind)


def checked(given: Mapping[str, object], kind: type[_F], within: str = "") -> _F:
    """`within` is the field that holds this object, if it is not the whole body."""
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        # A value that fits none of a field's types has a fault for each. The deepest is from the type that was meant.
        fault = max(error.errors(include_url=False), key=lambda fault: len(fault["loc"]))
        name = _name_of(fault["loc"], given, within)
        if fault["type"] == "extra_forbidden":
            raise bad_field(name, "is not supported. Leave it out.") from None
        if fault["type"] == "missing":
            raise bad_field(f"{name}.{fault['loc'][-1]}".lstrip("."), "is required.") from None
        raise bad_field(name, f"is not valid: {fault['msg']}.") from None


def _name_of(location: tuple[int | str, ...], value: Any, name: str) -> str:
    """Such as messages[0].content. Pydantic's location also has the names of types, which the body does not."""
    for step in location:
        if isinstance(value, dict) and step in value:
            name, value = f"{name}.{step}", value[step]
        elif isinstance(value, list) and isinstance(step, int):
            name, value = f"{name}[{step}]", value[step]
    return name.lstrip(".")


def json_response(content: Json) -> Response:
    """Pydantic writes floats ten times as fast as the standard library."""
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), media_type="application/json")


class EventStream(StreamingResponse):
    """Server-sent events. Make it with `started`."""

    def __init__(self, first: Json, rest: AsyncGenerator[Json, None]) -> None:
        super().__init__(self._lines(first), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._rest = rest

    @classmethod
    async def started(cls, events: AsyncGenerator[Json, None]) -> "EventStream":
        """It waits for the first event, so that a request that Triton refuses gets its own status, and not a 200."""
        return cls(await anext(events), events)

    async def _lines(self, first: Json) -> AsyncGenerator[bytes, None]:
        yield _event(first)
        try:
            async for event in self._rest:
                yield _event(event)
        except Refusal as refusal:
            yield _event(refusal.as_json())
        else:
            yield b"data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        finally:
            await self._rest.aclose()


def _event(content: Json) -> bytes:
    return b"data: " + pydantic_core.to_json(content) + b"\n\n"
