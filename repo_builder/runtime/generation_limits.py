"""The limits on a request for generated text, which are the same for every engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .generation_facts import Facts, audio_file
from .hub_texts import has_more_tokens
from .request_limits import Content, PastLimit, RequestLimits, check_audio, check_stops

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, WhisperFeatureExtractor

_QUICK_TO_TOKENISE = 32_768  # characters
_COUNTING = {"add_special_tokens": False, "verbose": False}


def check_sizes(limits: RequestLimits, fields: Mapping[str, Any], extractor: WhisperFeatureExtractor | None) -> None:
    """`fields` are the request's, with its strings still as bytes. Raises ValueError to refuse it."""
    check_stops(limits, fields.get("stop", ()))
    for name in ("text_input", "sampling_parameters"):
        if name in fields:
            size = len(fields[name])
            limits.check("max_text_bytes", size, f"{name} has {size} bytes")
    if "audio" in fields and extractor:
        size = len(fields["audio"])
        limits.check("max_request_bytes", size, f"audio has {size} bytes")
        check_audio(limits, Content("audio", is_chunked=True), "audio", audio_file(fields["audio"]))


def check_long_prompt(limits: RequestLimits, facts: Facts, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    """Refuse a prompt that is far too long without tokenising all of it. One near the limit is counted later."""
    if len(text) <= _QUICK_TO_TOKENISE or facts.encoding.get("truncation") or facts.encoding.get("max_length"):
        return
    most = facts.longest_prompt or limits.max_input_tokens
    # Counting in blocks adds a few tokens for each. The margin is far above that.
    if not has_more_tokens(tokenizer, text, most + most // 8 + 1024, _COUNTING):
        return
    if not facts.longest_prompt:
        raise PastLimit(f"the prompt has over {most} tokens", "max_input_tokens", most)
    limit = facts.encoder_limit or facts.limit
    raise ValueError(f"the prompt has over {most} tokens, and the model's context limit is {limit}. Shorten it.")
