"""POST /v1/rerank, as Cohere's and Jina's clients send it. Cohere's newer client sends the same to /v2/rerank."""

import uuid
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from repo_builder.front import bodies, offers, rows
from repo_builder.front.refusals import bad_field, check_repeats
from repo_builder.front.upstream import Triton


class Document(bodies.Fields):
    text: str


class Body(bodies.Fields):
    model: str = Field(min_length=1, max_length=256)
    query: str
    documents: list[str | Document] = Field(max_length=rows.MOST_ROWS, fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True  # Jina's default. A client of Cohere's loses nothing by it.
    rank_fields: list[Literal["text"]] = Field([], max_length=1)
    max_tokens_per_doc: int | None = None
    prompt_name: str | None = None
    task: str | None = None


async def answer(request: Request) -> Response:
    body = await bodies.read(request, Body)
    triton = Triton.of(request)
    config = await offers.offering(triton, body.model, offers.RERANK)
    documents = [one if isinstance(one, str) else one.text for one in body.documents]
    check_repeats("query", len(body.query.encode()), len(documents))
    columns = {"text": [body.query.encode()] * len(documents), "text_pair": [text.encode() for text in documents]}
    columns |= rows.choices_in(body, config, len(documents))
    answers = await rows.answered_and_counted(triton, config, columns, "score")
    if body.max_tokens_per_doc is not None:
        _refuse_a_cut(body.max_tokens_per_doc, documents, answers)

    scores = [float(row[0]) for row in answers.rows]
    results: list[bodies.Json] = []
    for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n]:
        results.append({"index": index, "relevance_score": scores[index]})
        if body.return_documents:
            results[-1]["document"] = {"text": documents[index]}
    content: bodies.Json = {"id": str(uuid.uuid4()), "model": body.model, "results": results}
    if answers.tokens is not None:
        content["usage"] = {"total_tokens": sum(answers.tokens)}  # Jina's
        content["meta"] = {"tokens": {"input_tokens": sum(answers.tokens)}}  # Cohere's
    return bodies.json_response(content)


def _refuse_a_cut(most: int, documents: list[str], answers: rows.Answers) -> None:
    """The model cuts a text where its library does. So the field can be honoured only where it would cut nothing."""
    for index, text in enumerate(documents):
        has_few_bytes = len(text.encode()) <= most  # a token has a byte or more
        if not has_few_bytes and (answers.tokens is None or answers.tokens[index] > most):
            raise bad_field("max_tokens_per_doc", f"would cut document {index}, which the model cannot. Leave it out.")
