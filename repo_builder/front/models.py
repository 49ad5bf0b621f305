"""GET /v1/models: those that offer an endpoint."""

from starlette.requests import Request
from starlette.responses import Response
from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.front.bodies import Json, json_response
from repo_builder.front.offers import endpoints_of
from repo_builder.front.refusals import Refusal
from repo_builder.front.upstream import Triton, together
from repo_builder.triton.config import steps_of


async def answer_all(request: Request) -> Response:
    triton = Triton.of(request)
    found = await together(_if_still_loaded(triton, name) for name in await triton.names())
    configs = [config for config in found if config]
    parts = {step for config in configs for step in steps_of(config) if step.startswith(f"{config.name}.")}
    listed = [_described(config) for config in configs if endpoints_of(config) and config.name not in parts]
    return json_response({"object": "list", "data": listed})


async def answer_one(request: Request) -> Response:
    return json_response(_described(await Triton.of(request).config(request.path_params["name"])))


async def _if_still_loaded(triton: Triton, name: str) -> ModelConfig | None:
    try:
        return await triton.config(name)
    except Refusal as refusal:
        if refusal.status == 404:
            return None
        raise


def _described(config: ModelConfig) -> Json:
    """Triton does not tell when a model was made."""
    return {"id": config.name, "object": "model", "created": 0, "owned_by": "triton", "endpoints": endpoints_of(config)}
