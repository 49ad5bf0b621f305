"""The lengths at which a model that generates text works differently, or not at all."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

#: The names that configs have for the length of a context, with those for one side first.
_DECODERS = ("max_target_positions", "max_decoder_position_embeddings")
_ENCODERS = ("max_encoder_position_embeddings",)
_EITHER = ("max_position_embeddings", "n_positions", "max_seq_len")
_THRESHOLD = re.compile(
    r"(window|window_size|chunk_size|chunk_length|block_size|local_radius|max_distance|floor_scale|expert_capacity"
    r"|original_max_position_embeddings)$"
)
_NO_LIMIT = 1e8  # a tokenizer without one states a huge number


def context_limit(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, of_encoder: bool = False
) -> int | None:
    """The most tokens that the decoder takes, or the encoder. None if neither config nor tokenizer has a limit."""
    if model.config.is_encoder_decoder:
        part = model.get_encoder() if of_encoder else model.get_decoder()
        config = getattr(part, "config", model.config)
    else:
        part = model
        config = model.config.get_text_config()
    names_for_side = _ENCODERS if of_encoder else _DECODERS
    for name in (*names_for_side, *_EITHER):
        size = getattr(config, name, None)
        if size and size > 0:
            return int(size) - _reserved(part, size)
    if tokenizer.model_max_length < _NO_LIMIT:
        return int(tokenizer.model_max_length)
    return None


def _reserved(part: PreTrainedModel, size: int) -> int:
    """The rows of the position table that no token gets. One like RoBERTa's starts after its row for padding."""
    for name, table in part.named_modules():
        is_whole_table = "position" in name and getattr(table, "num_embeddings", None) == size
        if is_whole_table and table.padding_idx is not None:
            return int(table.padding_idx) + 1
    return 0


def thresholds(model: PreTrainedModel, limit: int | None) -> dict[str, int]:
    """By name, each window, block or scaling in its config that starts within a context of this size."""
    return {name: size for name, size in _sizes(model.config.to_dict()) if size > 1 and (not limit or size < limit)}


def _sizes(config: Mapping[str, object]) -> Iterator[tuple[str, int]]:
    for name, value in config.items():
        if isinstance(value, Mapping) and name not in ("vision_config", "audio_config"):
            yield from _sizes(value)
        elif _THRESHOLD.search(str(name)):
            sizes = value if isinstance(value, list) else [value]  # a list has one for each layer
            yield from ((name, size) for size in sizes if type(size) is int)
