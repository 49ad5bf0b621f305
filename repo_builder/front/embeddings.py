"""POST /v1/embeddings"""

import base64
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from repo_builder.front import bodies, offers, rows, token_ids
from repo_builder.front.refusals import bad_field
from repo_builder.front.upstream import Triton
from repo_builder.runtime.structure import Array


class Body(bodies.Fields):
    model: str = Field(min_length=1, max_length=256)
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    task: str | None = None
    user: str | None = None  # it changes no answer


async def answer(request: Request) -> Response:
    body = await bodies.read(request, Body)
    triton = Triton.of(request)
    config = await offers.offering(triton, body.model, offers.EMBEDDINGS)
    texts = await _texts_in(body.input)
    columns = {"text": [text.encode() for text in texts], **rows.choices_in(body, config, len(texts))}
    answers = await rows.answered_and_counted(triton, config, columns, "embedding")
    width = len(answers.rows[0])
    if body.dimensions not in (None, width):  # only a model that was trained for it can be cut short
        raise bad_field("dimensions", f"must be {width} for {body.model}. For fewer, build it with a truncate_dim.")
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, body.encoding_format)}
        for index, vector in enumerate(answers.rows)
    ]
    content: bodies.Json = {"object": "list", "model": body.model, "data": data}
    if answers.tokens is not None:
        content["usage"] = {"prompt_tokens": sum(answers.tokens), "total_tokens": sum(answers.tokens)}
    return bodies.json_response(content)


async def _texts_in(given: object) -> list[str]:
    """It is one text or a list of them, and each is a string or a list of token ids."""
    items = [given] if isinstance(given, str) or _is_ids(given) else given
    if not isinstance(items, list) or not 1 <= len(items) <= rows.MOST_ROWS:
        raise bad_field("input", f"must be a text, or a list of 1 to {rows.MOST_ROWS} texts.")
    if all(isinstance(item, str) for item in items):
        return items
    if all(map(_is_ids, items)):
        return await token_ids.texts_of(items)
    raise bad_field("input", "must hold only strings, or only lists of token ids.")


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _encoded(vector: Array, encoding_format: str) -> object:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
