"""What a request's schema, penalties and biases do to the native call's scores.

It is written apart from runtime/generation_steering.py, which is what these answers judge.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.generation_schema import matcher_of

if TYPE_CHECKING:
    import torch
    from llguidance import LLMatcher


def steering_of(
    generator: TextGenerator, parameters: Mapping[str, Any]
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """For one call. At each step, it takes all the tokens so far and changes the scores in place."""
    matcher = None
    if "json_schema" in parameters:
        matcher = matcher_of(parameters["json_schema"], generator.tokenizer)
    is_penalised = "presence_penalty" in parameters or "frequency_penalty" in parameters
    prompt_length = None

    def steer(tokens: torch.Tensor, scores: torch.Tensor) -> None:
        nonlocal prompt_length
        prompt_length = prompt_length or len(tokens)
        new_tokens = tokens[prompt_length:]
        for token, bias in parameters.get("logit_bias", {}).items():
            scores[int(token)] += bias
        if is_penalised:
            counts = new_tokens.bincount(minlength=len(scores))
            scores -= parameters.get("frequency_penalty", 0) * counts
            scores[counts > 0] -= parameters.get("presence_penalty", 0)
        if matcher:
            matcher.consume_tokens(new_tokens[-1:].tolist())
            _keep_within(matcher, scores, generator.facts.end_tokens[0])

    return steer


def _keep_within(matcher: LLMatcher, scores: torch.Tensor, end_token: int) -> None:
    import torch

    kept = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias and token < len(scores)]
    steered = torch.full_like(scores, -math.inf)
    if matcher.is_stopped():
        steered[end_token] = 0
    else:
        steered[kept] = scores[kept]
    scores.copy_(steered)
