"""The paths of the API."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from repo_builder.front import chat, completions, embeddings, models, offers, rerank, transcriptions
from repo_builder.front.bodies import json_response
from repo_builder.front.gatekeeper import LIVE, READY, Gatekeeper
from repo_builder.front.refusals import Refusal
from repo_builder.front.settings import FrontSettings
from repo_builder.front.upstream import Triton


def make_app(triton: Triton, settings: FrontSettings) -> Starlette:
    routes = [
        Route(offers.EMBEDDINGS, embeddings.answer, methods=["POST"]),
        Route(offers.CHAT, chat.answer, methods=["POST"]),
        Route(offers.COMPLETIONS, completions.answer, methods=["POST"]),
        Route(offers.TRANSCRIPTIONS, transcriptions.answer, methods=["POST"]),
        Route(offers.RERANK, rerank.answer, methods=["POST"]),
        Route("/v2/rerank", rerank.answer, methods=["POST"]),
        Route("/v1/models", models.answer_all),
        Route("/v1/models/{name:path}", models.answer_one),
        Route(LIVE, _live),
        Route(READY, _ready),
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(Gatekeeper, settings=settings)],
        exception_handlers={HTTPException: _in_the_apis_form},
    )
    app.state.triton = triton
    return app


async def _live(_: Request) -> Response:
    return json_response({"live": True})


async def _ready(request: Request) -> Response:
    if not await Triton.of(request).is_ready():
        raise Refusal(503, "Triton is not ready.")
    return json_response({"ready": True})


async def _in_the_apis_form(request: Request, error: Exception) -> Response:
    """Starlette raises these for an unknown path, a wrong method and a malformed form."""
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"{request.method} {path:.100}: {error.detail.rstrip('.')}."
    if error.status_code == 404 and not path.startswith("/v1/"):
        message += " The base URL of an OpenAI client must end in /v1."
    return Refusal(error.status_code, message).response(path)
