"""The fields of a request for generated text. Each is understood here, or refused by name."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: Each optional input, with its type. It may come as a request's parameter instead.
TENSORS = {
    "max_tokens": "int32",
    "temperature": "float32",
    "top_p": "float32",
    "seed": "int64",
    "stop": "object",
    "stream": "bool",
    "chat": "bool",
    "return_num_output_tokens": "bool",
    "return_token_ids": "bool",
    # These have the names of Triton's vLLM backend, which NVIDIA's OpenAI frontend sends.
    "sampling_parameters": "object",
    "exclude_input_in_output": "bool",
    "return_num_input_tokens": "bool",
    "return_finish_reason": "bool",
    "return_logprobs": "bool",
}
#: These come only as parameters, so that the model's tensors stay the same. /generate makes one of any other key.
PARAMETERS = {"max_new_tokens": "int64", "do_sample": "bool", "top_k": "int64"}
FIELDS = TENSORS | PARAMETERS
#: Triton's own, which ask nothing of the model.
_OF_THE_PROTOCOL = ("id", "triton_enable_empty_final_response")
MOST_LOGPROBS = 20


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_flag(value: object) -> bool:
    return isinstance(value, bool)


def _is_stop(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(stop, str) for stop in value))


def _is_bias(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return all(token.isdecimal() and _is_number(bias) and -100 <= bias <= 100 for token, bias in value.items())


_Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, in words and as a test
_COUNT: _Rule = ("a whole number, 1 or more", lambda value: type(value) is int and value >= 1)
_RULES: dict[str, _Rule] = {
    **{name: ("true or false", _is_flag) for name, dtype in FIELDS.items() if dtype == "bool"},
    "max_tokens": _COUNT,
    "max_new_tokens": _COUNT,
    "temperature": ("a number, 0 or more", lambda value: _is_number(value) and 0 <= value < math.inf),
    "top_p": ("a number above 0, and at most 1", lambda value: _is_number(value) and 0 < value <= 1),
    "top_k": ("a whole number, or 0 for all tokens", lambda value: type(value) is int and value >= 0),
    "seed": ("a whole number", lambda value: type(value) is int and -(2**63) <= value < 2**63),
    "stop": ("one string or several", _is_stop),
}
_PENALTY: _Rule = ("a number from -2 to 2", lambda value: _is_number(value) and -2 <= value <= 2)
#: These come only within `sampling_parameters`, which is a JSON object. That may hold any of the others too.
_JSON_RULES: dict[str, _Rule] = {
    "logprobs": (f"from 0 to {MOST_LOGPROBS}", lambda value: type(value) is int and 0 <= value <= MOST_LOGPROBS),
    "json_schema": ("a JSON schema", lambda value: isinstance(value, dict)),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "logit_bias": ("token ids, each with a number from -100 to 100", _is_bias),
    "tools": ("a list of tools", lambda value: isinstance(value, list)),
    "echo": ("true or false", _is_flag),
    "language": ("a language's code, such as de", lambda value: isinstance(value, str)),
}
JSON_FIELDS = tuple(_JSON_RULES)
#: NVIDIA's frontend sends these with every request. With these values, they ask for nothing.
_NEUTRAL = {"n": 1, "ignore_eos": False, "min_tokens": 0}


@dataclass(frozen=True)
class RequestOptions:
    """What a request asks for, beside its prompt."""

    max_tokens: int | None = None
    #: None to decode without chance. Otherwise those of temperature, top_p and top_k that the request states.
    sampling: Mapping[str, float] | None = None
    seed: int | None = None  # only for a request that samples
    stops: Sequence[str] = ()
    stream: bool = False
    chat: bool = False
    return_num_output_tokens: bool = False
    return_token_ids: bool = False
    return_num_input_tokens: bool = False
    return_finish_reason: bool = False
    echo: bool | None = None  # whether the text starts with the prompt; None leaves that to the model
    may_be_templated: bool = False  # it is from a client that applies the chat template itself
    tools: Sequence[object] = ()
    language: str | None = None  # that Whisper is to hear; None leaves that to the model
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each that is written
    json_schema: Mapping[str, object] | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def scored_fields(self) -> list[str]:
        """Those of its fields that need the score of every token, at each step."""
        stated = [name for name in ("logprobs", "json_schema") if getattr(self, name) is not None]
        changing = [name for name in ("presence_penalty", "frequency_penalty", "logit_bias") if getattr(self, name)]
        return stated + changing


def read(fields: Mapping[str, Any], *, model_samples: bool = False) -> RequestOptions:
    """`fields` are all but the prompt. `model_samples` is the `do_sample` of the model's generation config."""
    fields = _checked(fields)
    lengths = {fields[name] for name in ("max_tokens", "max_new_tokens") if name in fields}
    if len(lengths) > 1:
        raise ValueError("max_tokens and max_new_tokens mean the same, and differ. Send one of them.")
    if fields.get("tools") and not fields.get("chat"):
        raise ValueError("tools go through the chat template. Send `chat` too.")
    sampling: dict[str, float] | None = None
    if _samples(fields, model_samples):
        sampling = {name: float(fields[name]) for name in ("temperature", "top_p") if name in fields}
        if "top_k" in fields:
            sampling["top_k"] = fields["top_k"]
    stops = fields.get("stop", [])
    if isinstance(stops, str):
        stops = [stops]
    echo = fields.get("echo")
    if "exclude_input_in_output" in fields:
        echo = not fields["exclude_input_in_output"]
    if echo and fields.get("chat"):
        raise ValueError("a chat's answer cannot start with its prompt. Leave out echo or exclude_input_in_output.")
    return RequestOptions(
        max_tokens=min(lengths, default=None),
        sampling=sampling,
        seed=None if sampling is None else fields.get("seed"),
        stops=[stop for stop in stops if stop],
        stream=fields.get("stream", False),
        chat=fields.get("chat", False),
        return_num_output_tokens=fields.get("return_num_output_tokens", False),
        return_token_ids=fields.get("return_token_ids", False),
        return_num_input_tokens=fields.get("return_num_input_tokens", False),
        return_finish_reason=fields.get("return_finish_reason", False),
        echo=echo,
        may_be_templated="exclude_input_in_output" in fields,
        tools=fields.get("tools", ()),
        language=fields.get("language"),
        logprobs=fields.get("logprobs", 0 if fields.get("return_logprobs") else None),
        json_schema=fields.get("json_schema"),
        presence_penalty=fields.get("presence_penalty", 0),
        frequency_penalty=fields.get("frequency_penalty", 0),
        logit_bias={int(token): bias for token, bias in fields.get("logit_bias", {}).items()},
    )


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The request's own fields, together with those within its `sampling_parameters`."""
    fields = {name: value for name, value in given.items() if name not in _OF_THE_PROTOCOL}
    within = _json_object("sampling_parameters", fields.pop("sampling_parameters", "{}"))
    for name, value in fields.items():
        if name in _JSON_RULES:
            raise ValueError(f"{name} is no field of its own. Send it within sampling_parameters.")
        _check(name, value, _RULES)
    if "structured_outputs" in within:
        within["json_schema"] = _schema_in(within.pop("structured_outputs"))
    for name, value in within.items():
        if name in fields:
            raise ValueError(f"{name} is both a field and within sampling_parameters. Send one of them.")
        if name not in _NEUTRAL or value != _NEUTRAL[name]:
            _check(name, value, _RULES | _JSON_RULES)
            fields[name] = value
    return fields


def _json_object(name: str, text: Any) -> dict[str, Any]:
    """Without its nulls."""
    try:
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} must be a string that holds a JSON object.")
    return {key: value for key, value in parsed.items() if value is not None}


def _schema_in(structured_outputs: object) -> object:
    """NVIDIA's frontend asks for a function's arguments in this way, with the schema as a string within a string."""
    stated = _json_object("structured_outputs", structured_outputs)
    if "json" not in stated:
        raise ValueError("structured_outputs is supported only with a JSON schema. Send that as its `json`.")
    if isinstance(stated["json"], str):
        return _json_object("structured_outputs", stated["json"])
    return stated["json"]


def _check(name: str, value: object, rules: Mapping[str, _Rule]) -> None:
    if name not in rules:
        raise ValueError(f"the field {name[:80]} is not supported. Leave it out. The model takes {', '.join(rules)}.")
    wanted, is_valid = rules[name]
    if not is_valid(value):
        raise ValueError(f"{name} must be {wanted}, and is {value!r:.80}.")


def _samples(fields: Mapping[str, Any], model_samples: bool) -> bool:
    """Only a request that asks for chance gets it, so that a plain one has one answer, whatever the config says."""
    if fields.get("do_sample") and fields.get("temperature") == 0:
        raise ValueError("do_sample needs a temperature above 0. Leave out one of them.")
    if "do_sample" in fields:
        return bool(fields["do_sample"])
    if "temperature" in fields:
        return bool(fields["temperature"] > 0)
    has_filter = fields.get("top_p", 1) < 1 or fields.get("top_k", 0) > 0
    return bool(has_filter or (model_samples and "seed" in fields))
