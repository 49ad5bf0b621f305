"""Which endpoints a model offers. A task fixes its tensors, so the config on the server says it, whoever wrote that."""

from collections.abc import Mapping
from typing import Any

from tritonclient.grpc.model_config_pb2 import TYPE_STRING, ModelConfig

from repo_builder.front.refusals import Refusal
from repo_builder.front.upstream import Triton
from repo_builder.triton.config import layout_of

EMBEDDINGS, RERANK, TRANSCRIPTIONS = "/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
#: The further inputs of a sentence-transformers model, which a request may send as fields of these names.
CHOICES = ("prompt_name", "task")
_NEEDS = {
    EMBEDDINGS: "takes the string `text` and gives `embedding`",
    RERANK: "takes the strings `text` and `text_pair`, and gives one `score`",
    TRANSCRIPTIONS: "transcribes `audio`",
    COMPLETIONS: "build-repo has built to generate text",
    CHAT: "generates text, and has a chat template",
}


def generation_of(config: ModelConfig) -> Mapping[str, Any]:
    """What the build has noted of a model that generates text. Empty for any other."""
    generation: Mapping[str, Any] = (layout_of(config) or {}).get("generation", {})
    return generation


def endpoints_of(config: ModelConfig) -> list[str]:
    generation = generation_of(config)
    if generation.get("takes") == "audio":
        return [TRANSCRIPTIONS]
    if "chat" in generation:
        return [CHAT, COMPLETIONS] if generation["chat"] else [COMPLETIONS]
    if config.model_transaction_policy.decoupled or config.HasField("sequence_batching"):
        return []
    sizes = {tensor.name: list(tensor.dims) for tensor in config.output}
    if _takes(config, "text") and "embedding" in sizes and len(_of_a_row(config, sizes["embedding"])) == 1:
        return [EMBEDDINGS]
    is_one_score = "score" in sizes and _of_a_row(config, sizes["score"]) in ([], [1])
    if _takes(config, "text", "text_pair") and is_one_score and "label" not in sizes:
        return [RERANK]
    if _takes(config, "audio") and "result" in sizes:
        return [TRANSCRIPTIONS]
    return []


def _takes(config: ModelConfig, *names: str) -> bool:
    """Whether it takes these strings, and needs nothing else."""
    strings = {tensor.name for tensor in config.input if tensor.data_type == TYPE_STRING}
    required = {tensor.name for tensor in config.input if not tensor.optional}
    return set(names) <= strings and required <= {*names, *CHOICES}


def _of_a_row(config: ModelConfig, dims: list[int]) -> list[int]:
    """A model that Triton does not batch may have an axis of its own for the rows."""
    if not config.max_batch_size and (len(dims) > 1 or dims == [-1]):
        return dims[1:]
    return dims


async def offering(triton: Triton, name: str, endpoint: str) -> ModelConfig:
    """The config of the model that a request names."""
    config = await triton.recent_config(name)
    endpoints = endpoints_of(config)
    if endpoint in endpoints:
        return config
    if endpoints:
        advice = f"Call it at {' or '.join(endpoints)}."
    elif generation_of(config):
        advice = "It was built before models reported their usage. Build it again."
    else:
        advice = f"That needs a model that {_NEEDS[endpoint]}."
    raise Refusal(400, f"the model {name} does not offer {endpoint}. {advice}", "model")
