"""Which requests transformers' `generate` can take as one batch, and still give each the answer that it gets alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING
from unittest import mock

from repo_builder.backends import generation_exactness
from repo_builder.interfaces import TextGenerator

if TYPE_CHECKING:
    import torch

#: Settings that work on a batch as a whole, or go on with a row that has ended.
_NOT_BY_ROW = {"num_beams", "prompt_lookup_num_tokens", "stop_strings", "guidance_scale", "watermarking_config"}
#: Settings that would take padding for a part of the prompt: in any model, and in a decoder-only one.
_READ_ANY_PROMPT = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}
_READ_A_DECODERS_PROMPT = {
    *("repetition_penalty", "no_repeat_ngram_size", "min_length"),
    *("forced_bos_token_id", "bad_words_ids", "sequence_bias"),
}
#: Thresholds on the distance between two tokens, which padding leaves as it is. Others count from a batch's start.
_ON_DISTANCES = {"sliding_window", "relative_attention_max_distance"}
_STEPS = 3  # that are compared
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 0.05  # of the largest logit


def safe_batches(generator: TextGenerator, precision: str, device: str) -> str:
    """One of "any lengths", "equal lengths" and "none"."""
    if generator.config.keys() & _NOT_BY_ROW or generation_exactness.must_round_natively(generator, precision, device):
        return "none"
    if generator.extractor:
        return "equal lengths"
    length = min(24, (generator.facts.longest_prompt or 99) - _STEPS)
    sentence = generator.prompt_of(b"The train left an hour late, and so we walked home")
    tokens = (sentence * length)[:length]
    if _settings_allow_padding(generator) and _keeps_scores(generator, [tokens, tokens[2:7]]):
        return "any lengths"
    if _keeps_scores(generator, [tokens, tokens[::-1]]):
        return "equal lengths"
    return "none"


def _settings_allow_padding(generator: TextGenerator) -> bool:
    settings = generator.config.keys()
    if settings & _READ_ANY_PROMPT:
        return False
    if generator.facts.kind == "decoder" and settings & _READ_A_DECODERS_PROMPT:
        return False
    harmless = set(_ON_DISTANCES)
    rope = getattr(generator.model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("default", "llama3", "yarn"):
        # These name the length that they were trained at, but scale every length alike.
        harmless.add("original_max_position_embeddings")
    return generator.thresholds.keys() <= harmless


def _keeps_scores(generator: TextGenerator, prompts: Sequence[Sequence[int]]) -> bool:
    """Some architectures count positions from a batch's first column, or ignore its mask."""
    try:
        together = _logits(generator, prompts)
        alone = [_logits(generator, [prompt])[0] for prompt in prompts]
    except Exception:  # some raise when they are given a mask
        return False
    tolerance = _TOLERANCE_IN_16_BITS if generation_exactness.is_16_bit(generator) else _TOLERANCE
    pairs = zip(together, alone, strict=True)
    return all((batched - single).abs().max() <= tolerance * single.abs().max() for batched, single in pairs)


def _logits(generator: TextGenerator, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
    """By row and step, under a bare generation config, in which no token ends a row."""
    import torch

    from repo_builder.runtime.generation_transformers import generate, generation_config

    bare = {}
    if generator.facts.kind != "decoder":
        bare["decoder_start_token_id"] = generator.facts.start_tokens[0]
    settings = {
        "max_new_tokens": _STEPS,
        "use_cache": generator.config.get("use_cache", True),
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with mock.patch.object(generator.model, "generation_config", generation_config(bare)):
        result = generate(generator.model, generator.facts.kind, bare, prompts, **settings)
    return torch.stack(result.logits, 1)
