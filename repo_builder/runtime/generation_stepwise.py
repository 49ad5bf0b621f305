"""The slower path, for a request that an engine's batch cannot honour: alone, with each token chosen here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .generation import Request, Sampling, sampling_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Scores = NDArray[np.float32]

#: How an engine that has no such path starts its refusal. The gate knows it by these words.
NO_SCORES = "the model's engine gives no scores of its tokens"


def write(request: Request, config: Mapping[str, Any], scores_after: Callable[[Sequence[int]], Scores]) -> None:
    """`scores_after` gets all the tokens so far, and gives the model's logits for the next one."""
    sampling = sampling_of(request, config)
    seed = request.options.seed
    chance = np.random.default_rng(None if seed is None else seed % 2**64)
    while not request.done:
        scores = _under_config(scores_after([*request.prompt, *request.tokens]), request, config)
        if request.needs_scores:
            try:
                scores = request.steered(scores)
            except ValueError as error:
                request.fail(str(error), is_invalid=True)
                return
        if sampling:
            request.add(int(chance.choice(len(scores), p=chances(scores, sampling))))
        else:
            request.add(int(scores.argmax()))


def _under_config(logits: Scores, request: Request, config: Mapping[str, Any]) -> Scores:
    """With the model's own penalty and bans. A model with other settings than these never gets here."""
    scores = logits.copy()
    if penalty := config.get("repetition_penalty"):
        seen = np.unique([*request.prompt, *request.tokens])
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    ends = request.facts.end_tokens
    banned = [token for (token,) in config.get("bad_words_ids", ()) if token not in ends]
    banned += config.get("suppress_tokens", ())
    if len(request.tokens) < config.get("min_new_tokens", 0):
        banned += ends
    scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf
    if "forced_eos_token_id" in config and len(request.tokens) == request.max_tokens - 1:
        scores[:] = -np.inf
        scores[config["forced_eos_token_id"]] = 0
    return scores


def chances(scores: Scores, sampling: Sampling) -> NDArray[np.float64]:
    """Of each token, after the temperature, top_k and top_p, in transformers' order."""
    weights: NDArray[np.float64] = np.exp((scores.astype(np.float64) - scores.max()) / sampling.temperature)
    if 0 < sampling.top_k < len(scores):
        weights[scores < np.partition(scores, -sampling.top_k)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        left = np.flatnonzero(weights)
        ranked = left[np.argsort(-scores[left])]
        before_each = np.cumsum(weights[ranked]) - weights[ranked]
        weights[ranked[before_each >= sampling.top_p * weights.sum()]] = 0
    weights /= weights.sum()
    return weights
