"""Which requests transformers' `generate` can take as one batch, and still give each the answer that it gets alone."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

from repo_builder.interfaces import TextGenerator

#: Settings that work on a batch as a whole, or go on with a row that has ended.
_NOT_BY_ROW = {"num_beams", "prompt_lookup_num_tokens", "stop_strings", "guidance_scale", "watermarking_config"}
#: Settings that would take padding for a part of the prompt. In an encoder-decoder, only the first two read it.
_READ_THE_PROMPT = (
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "repetition_penalty", "no_repeat_ngram_size"),
    *("min_length", "forced_bos_token_id", "bad_words_ids", "sequence_bias"),
)
#: Thresholds on the distance between two tokens, which padding leaves as it is. Others count from a batch's start.
_ON_DISTANCES = {"sliding_window", "relative_attention_max_distance"}
_STEPS, _TOLERANCE = 3, 1e-4


def safe_batches(writer: TextGenerator, precision: str) -> str:
    """One of "any lengths", "equal lengths" and "none"."""
    if writer.config.keys() & _NOT_BY_ROW:
        return "none"
    is_half = writer.dtype in ("float16", "bfloat16")
    if is_half and precision == "fp32":  # it must give the native tokens, and a batch's other rounding changes them
        return "none"
    if writer.extractor:
        return "equal lengths"
    reading = _READ_THE_PROMPT if writer.facts.kind == "decoder" else _READ_THE_PROMPT[:2]
    may_pad = writer.config.keys().isdisjoint(reading) and writer.thresholds.keys() <= _ON_DISTANCES | _fixed(writer)
    longest = min(24, (writer.facts.longest_prompt or 99) - _STEPS)
    tokens = (writer.prompt_of(b"The train left an hour late, and so we walked home") * longest)[:longest]
    if may_pad and _keeps_scores(writer, [tokens, tokens[2:7]]):
        return "any lengths"
    return "equal lengths" if _keeps_scores(writer, [tokens, tokens[::-1]]) else "none"


def _fixed(writer: TextGenerator) -> set[str]:
    """These kinds of rope scaling name the length that they were trained at, and scale every length alike."""
    rope = getattr(writer.model.config, "rope_parameters", None) or {}
    return {"original_max_position_embeddings"} if rope.get("rope_type") in ("default", "llama3", "yarn") else set()


def _keeps_scores(writer: TextGenerator, prompts: Sequence[Sequence[int]]) -> bool:
    """Some architectures count positions from a batch's first column, or ignore its mask."""
    try:
        together = _logits(writer, prompts)
        alone = [_logits(writer, [prompt])[0] for prompt in prompts]
    except Exception:  # as some do on a mask
        return False
    tolerance = _TOLERANCE if writer.dtype in ("float32", "float64") else 0.05
    return all((row - own).abs().max() <= tolerance * own.abs().max() for row, own in zip(together, alone, strict=True))


def _logits(writer: TextGenerator, prompts: Sequence[Sequence[int]]) -> Any:
    """By row and step. No token ends a row here."""
    import torch

    from repo_builder.runtime.generation_transformers import generate, generation_config

    plain = {"decoder_start_token_id": writer.facts.start_tokens[0]} if writer.facts.kind != "decoder" else {}
    settings = {
        "max_new_tokens": _STEPS,
        "use_cache": writer.config.get("use_cache", True),
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with mock.patch.object(writer.model, "generation_config", generation_config(plain)):
        return torch.stack(generate(writer.model, writer.facts.kind, plain, prompts, **settings).logits, 1)
