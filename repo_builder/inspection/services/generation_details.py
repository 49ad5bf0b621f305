"""The probes of what the OpenAI API needs from a model that generates text. `kinds.generation_details` judges them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.inspection.services import generation_native, generation_offer
from repo_builder.inspection.services.generation_cases import CaseMaker
from repo_builder.inspection.services.generation_native import Call
from repo_builder.inspection.services.generation_probes import Probe
from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.structure import Array, Arrays

if TYPE_CHECKING:
    import torch

_TOKENS = 6
_SHORT_CHARACTERS = 32
_LISTED = 3  # of the likeliest tokens
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["yes", "no", "maybe"]}},
    "required": ["a"],
    "additionalProperties": False,
}
_SCHEMA_TOKENS = 16  # enough for its longest value, a byte at a time


def probes(generator: TextGenerator, sample: Call) -> Iterator[Probe]:
    first = replace(sample, max_tokens=_TOKENS)
    if generator.extractor:
        for code in list(generator.facts.start_by_language)[:2]:  # so one is not the language that it would detect
            yield Probe("scalar", f"the language {code}", replace(first, parameters={"language": code}))
        return
    yield Probe("scalar", "the counts and the finish reason", replace(first, parameters={}))
    if generation_offer.takes_tools(generator):
        call = Call(b"Hi", _TOKENS, chat=True, parameters={"tools": [generation_offer.TOOL]})
        yield Probe("text", "a chat with tools", call)
    if generator.facts.kind != "decoder" or generator.looks_ahead:  # the others refuse what needs scores
        return
    yield Probe("scalar", "logprobs", replace(first, parameters={"logprobs": _LISTED}))
    # An engine may read the whole text again for each steered token, which takes minutes with a real chat.
    short = Call(sample.content.decode()[:_SHORT_CHARACTERS].encode(), _TOKENS)
    # The bias leaves two tokens to choose from, and the penalties have them take turns.
    middle = len(generator.tokenizer) // 2
    steering = {"logit_bias": {str(middle): 100, str(middle + 1): 100}, "presence_penalty": 1.5, "frequency_penalty": 2}
    yield Probe("scalar", "penalties and a bias", replace(short, parameters=steering))
    if generator.facts.end_tokens:
        call = replace(short, max_tokens=_SCHEMA_TOKENS, parameters={"json_schema": _SCHEMA})
        yield Probe("scalar", "a JSON schema", call)


@dataclass(frozen=True)
class DetailedCaseMaker:
    """Adds to the cases of those probes what they ask beside the text, and the native model's answer to that."""

    make_case: CaseMaker

    def __call__(self, probe: Probe) -> tuple[Arrays, Arrays]:
        request, answer = self.make_case(probe)
        call = probe.call
        if call.parameters is None:
            return request, answer
        generator = self.make_case.generator
        request["sampling_parameters"] = _string(json.dumps(call.parameters))
        if generator.extractor:  # audio has no tokens to count
            return request, answer
        request["return_num_input_tokens"] = request["return_finish_reason"] = np.array([True])
        if "refusal" in answer:
            return request, answer
        prompt_length = generation_native.prompt_length(generator, call)
        answer["num_input_tokens"] = np.array([prompt_length])
        if "json_schema" in call.parameters:
            answer |= _as_json(generator, call, answer["token_ids"])
        elif not generator.facts.forces_an_end and "stop_strings" not in generator.config:
            ran_out = len(answer["token_ids"]) == generator.facts.room(prompt_length, call.max_tokens)
            answer["finish_reason"] = _string("length" if ran_out else "stop")
        if "logprobs" in call.parameters:
            answer["logprobs"] = _logprobs(generator, call)[: len(answer["token_ids"])]
        return request, answer


def _as_json(generator: TextGenerator, call: Call, tokens: Array) -> Arrays:
    """Its text has no end token, and its spaces are left as they are."""
    facts = replace(generator.facts, decoding={**generator.facts.decoding, "clean_up_tokenization_spaces": False})
    echo = generation_native.text_of(generator, call, [])
    text = facts.decoded(generator.tokenizer, tokens.tolist())
    json.loads(text)  # it may have been cut short by the model's own settings, and the probe is then dropped
    return {"text_output": _string(echo + text), "json_starts": np.array([len(echo.encode())])}


def _logprobs(generator: TextGenerator, call: Call) -> Array:
    """For each step, those of the likeliest tokens. The first is the one that is written."""
    steps = []

    def record(scores: torch.Tensor) -> None:
        steps.append(scores[0].cpu().double().log_softmax(-1).topk(_LISTED).values.numpy())

    generation_native.written(generator, call, record)
    return np.array(steps)


def _string(text: str) -> Array:
    return np.array([text.encode()], object)
