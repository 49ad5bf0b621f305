"""The fields of a request for generated text. Each is understood here, or refused by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
}
#: These come only as parameters, so that the model's tensors stay the same. /generate makes one of any other key.
PARAMETERS = {"max_new_tokens": "int64", "do_sample": "bool", "top_k": "int64"}
FIELDS = TENSORS | PARAMETERS
#: Triton's own, which ask nothing of the model.
_OF_THE_PROTOCOL = ("id", "triton_enable_empty_final_response")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_flag(value: object) -> bool:
    return isinstance(value, bool)


_Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, in words and as a test
_COUNT: _Rule = ("a whole number, 1 or more", lambda value: type(value) is int and value >= 1)
_RULES: dict[str, _Rule] = {
    **{name: ("true or false", _is_flag) for name, dtype in FIELDS.items() if dtype == "bool"},
    "max_tokens": _COUNT,
    "max_new_tokens": _COUNT,
    "temperature": ("a number, 0 or more", lambda value: _is_number(value) and 0 <= value < math.inf),
    "top_p": ("a number above 0, and at most 1", lambda value: _is_number(value) and 0 < value <= 1),
    "top_k": ("a whole number, or 0 for all tokens", lambda value: type(value) is int and value >= 0),
    "seed": ("a whole number", lambda value: type(value) is int),
    "stop": ("one string or several", lambda value: isinstance(value, (str, list))),
}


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


def read(fields: Mapping[str, Any], *, model_samples: bool = False) -> RequestOptions:
    """`fields` are all but the prompt. `model_samples` is the `do_sample` of the model's generation config."""
    for name, value in fields.items():
        _check(name, value)
    lengths = {fields[name] for name in ("max_tokens", "max_new_tokens") if name in fields}
    if len(lengths) > 1:
        raise ValueError("max_tokens and max_new_tokens mean the same, and differ. Send one of them.")
    sampling = None
    if _samples(fields, model_samples):
        sampling = {name: float(fields[name]) for name in ("temperature", "top_p") if name in fields}
        if "top_k" in fields:
            sampling["top_k"] = fields["top_k"]
    stops = fields.get("stop", [])
    if isinstance(stops, str):
        stops = [stops]
    return RequestOptions(
        max_tokens=min(lengths, default=None),
        sampling=sampling,
        seed=None if sampling is None else fields.get("seed"),
        stops=[stop for stop in stops if stop],
        stream=fields.get("stream", False),
        chat=fields.get("chat", False),
        return_num_output_tokens=fields.get("return_num_output_tokens", False),
        return_token_ids=fields.get("return_token_ids", False),
    )


def _check(name: str, value: object) -> None:
    if name in _OF_THE_PROTOCOL:
        return
    if name not in _RULES:
        raise ValueError(f"the field {name[:80]} is not supported. Leave it out. The model takes {', '.join(FIELDS)}.")
    wanted, is_valid = _RULES[name]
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
