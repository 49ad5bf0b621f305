"""Tokenise pairs of texts as a tokenizer does, in memory that grows only with their length. This is pickled by value.

A fast tokenizer that truncates a pair also joins every piece that it cut off one text to every piece of the other. Two
texts of 20 KB so take 2 GB. Here a long pair is tokenised whole, and the tokens are dropped afterwards.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

_NO_LENGTH = 10**9  # a tokenizer that states no model_max_length has one above this
_LONG = 8  # characters for each token that is kept. In a shorter pair, the pieces are few.
_PADDING = ("padding", "pad_to_multiple_of", "padding_side", "return_attention_mask", "return_tensors")


def truncation_of(tokenizer: PreTrainedTokenizerBase, settings: Mapping[str, Any]) -> tuple[str, int] | None:
    """The strategy and the length that these arguments of the tokenizer come to. None if it cuts nothing."""
    strategy = getattr(settings.get("truncation"), "value", settings.get("truncation"))
    if strategy is None:  # a length by itself turns it on
        strategy = bool(settings.get("max_length")) and not settings.get("padding")
    length = settings.get("max_length") or tokenizer.model_max_length
    if strategy in (False, "do_not_truncate") or length >= _NO_LENGTH:
        return None
    if strategy is True:
        return "longest_first", length
    return str(strategy), length


def tokenised_pairs(
    tokenizer: PreTrainedTokenizerBase, pairs: Sequence[tuple[str, str]], settings: Mapping[str, Any]
) -> BatchEncoding:
    """What `tokenizer(pairs, **settings)` gives."""
    truncation = truncation_of(tokenizer, settings)
    longest = max((len(first) + len(second) for first, second in pairs), default=0)
    if not tokenizer.is_fast or not truncation or longest <= _LONG * truncation[1]:
        return tokenizer(list(pairs), **settings)
    strategy, length = truncation
    uncut = {name: value for name, value in settings.items() if name not in ("max_length", *_PADDING)}
    uncut |= {"truncation": False, "verbose": False}
    rows = []
    for pair in pairs:
        whole = tokenizer([pair], **uncut)
        places = _kept_places(whole.sequence_ids(0), strategy, length, tokenizer.truncation_side)
        rows.append({name: [values[place] for place in places] for name, (values,) in whole.items()})
    padding: dict[str, object] = {"padding": False}
    padding |= {name: settings[name] for name in _PADDING if name in settings}
    if getattr(padding["padding"], "value", padding["padding"]) == "max_length":
        padding["max_length"] = length
    return tokenizer.pad(rows, **padding, verbose=False)


def _kept_places(owners: Sequence[int | None], strategy: str, length: int, side: str) -> list[int]:
    """`owners` has 0 or 1 for each token of the two texts, and None for those that the tokenizer adds."""
    added, first, second = ([place for place, owner in enumerate(owners) if owner == one] for one in (None, 0, 1))
    counts = _kept_counts(len(first), len(second), length - len(added), strategy)
    kept = added
    for places, count in zip((first, second), counts, strict=True):
        if side == "left":
            kept += places[len(places) - count :]
        else:
            kept += places[:count]
    return sorted(kept)


def _kept_counts(first: int, second: int, room: int, strategy: str) -> tuple[int, int]:
    """How many of each text's tokens stay. Where both must be cut, an odd place goes to the longer, or the second."""
    if first + second <= room:
        return first, second
    if strategy == "longest_first":
        of_the_shorter = min(first, second, room // 2)
        if first > second:
            return room - of_the_shorter, of_the_shorter
        return of_the_shorter, room - of_the_shorter
    if strategy == "only_first" and second < room:
        return room - second, second
    if strategy == "only_second" and first < room:
        return first, room - first
    raise ValueError(f"the pair has {first + second} tokens, and {strategy} cannot cut it to {room}")
