"""POST /v1/audio/transcriptions"""

import contextlib
import json
from collections.abc import AsyncGenerator, Iterator
from typing import Literal

import numpy as np
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.front import bodies, offers, rows
from repo_builder.front.bodies import Json
from repo_builder.front.refusals import Refusal, bad_field
from repo_builder.front.upstream import Triton


class Form(bodies.Fields):
    """Every value of a form is a string."""

    model: str = Field(min_length=1, max_length=256)
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, le=1, strict=False)
    stream: bool = Field(False, strict=False)


async def answer(request: Request) -> Response:
    form, audio = await _read(request)
    triton = Triton.of(request)
    config = await offers.offering(triton, form.model, offers.TRANSCRIPTIONS)
    transcribe = _by_whisper if offers.generation_of(config) else _at_once
    pieces = transcribe(triton, config, form, audio)
    with _naming_the_field():
        if form.stream:
            return await bodies.EventStream.started(_events(pieces))
        text = "".join([piece async for piece in pieces])
    if form.response_format == "text":
        return PlainTextResponse(text)
    return bodies.json_response({"text": text})


@contextlib.contextmanager
def _naming_the_field() -> Iterator[None]:
    """What the model refuses is the language, or else the file."""
    try:
        yield
    except Refusal as refusal:
        if refusal.status == 400 and not refusal.param:
            refusal.param = "language" if "language" in refusal.message else "file"
        raise


async def _read(request: Request) -> tuple[Form, bytes]:
    async with request.form(max_files=1, max_fields=32) as given:
        file = given.get("file")
        if not isinstance(file, UploadFile):
            raise bad_field("file", "is required. Send it as a file, in multipart/form-data.")
        fields = {name: value for name, value in given.items() if name != "file" and value != ""}
        return bodies.checked(fields, Form), await file.read()


async def _by_whisper(triton: Triton, config: ModelConfig, form: Form, audio: bytes) -> AsyncGenerator[str, None]:
    inputs = {"audio": np.array([audio], object), "stream": np.array([form.stream])}
    if form.temperature:
        inputs["temperature"] = np.array([form.temperature], np.float32)
    if form.language not in (None, offers.generation_of(config).get("language")):
        if "sampling_parameters" not in {tensor.name for tensor in config.input}:
            raise bad_field("language", "is new since this model was built. Build it again, or leave that out.")
        inputs["sampling_parameters"] = np.array([json.dumps({"language": form.language}).encode()], object)
    async with contextlib.aclosing(triton.stream(config.name, inputs)) as responses:
        async for outputs in responses:
            yield outputs["text_output"][0].decode()


async def _at_once(triton: Triton, config: ModelConfig, form: Form, audio: bytes) -> AsyncGenerator[str, None]:
    """By a CTC model, which has one answer."""
    for name in ("language", "temperature"):
        if getattr(form, name):
            raise bad_field(name, f"cannot be chosen for {config.name}. Leave it out.")
    ((result,),) = await rows.answered(triton, config, {"audio": [audio]}, "result")
    try:
        text = json.loads(result)["text"]
    except (ValueError, KeyError, TypeError):
        raise Refusal(400, f"the model {config.name} gives no transcript.", "model") from None
    yield text


async def _events(pieces: AsyncGenerator[str, None]) -> AsyncGenerator[Json, None]:
    text = ""
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            text += piece
            yield {"type": "transcript.text.delta", "delta": piece}
    yield {"type": "transcript.text.done", "text": text}
