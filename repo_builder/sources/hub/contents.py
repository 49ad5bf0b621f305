"""What the limits on requests must know of a task: how it resizes an image, and where it may cut a text."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from repo_builder.runtime.hub_pairs import truncation_of
from repo_builder.runtime.hub_texts import LongTexts
from repo_builder.runtime.request_limits import Content
from repo_builder.sources.hub.service import replaced_methods

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedTokenizerBase

_CONVNEXT_SQUEEZES_FROM = 384  # from this size on, its processor makes a square of any image
_LEVIT_CROP = 224 / 256

# The steps of a tokenizer that read a word alike, whatever follows the next space.
_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Prepend"}
_NORMALIZERS |= {"Strip", "StripAccents"}
_PRE_TOKENIZERS = {"BertPreTokenizer", "ByteLevel", "Digits", "Metaspace", "Punctuation", "Whitespace"}
_PRE_TOKENIZERS |= {"WhitespaceSplit"}
_WORDS_OF_GPT_4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
#: For a step that replaces or splits by a pattern. Qwen's is Llama 3's, but for single digits.
_PATTERNS = {" {2,}", r"\s+", r"\s{2,}|[\n\r\t]", _WORDS_OF_GPT_4, _WORDS_OF_GPT_4.replace("{1,3}", "")}
_ENCODING_METHODS = {"__call__", "_encode_plus", "_batch_encode_plus", "set_truncation_and_padding"}
_SPANS_WORDS = re.compile("[^\\s\u2581][\\s\u2581]")


def of_timm(data_config: Mapping[str, Any]) -> Content:
    if data_config.get("crop_mode") == "squash":
        return Content("image")
    return Content("image", math.floor(max(data_config["input_size"][1:]) / data_config["crop_pct"]))


def of_images(processor: BaseImageProcessor) -> Content:
    if data_config := getattr(processor, "data_config", None):
        return of_timm(data_config)
    if getattr(processor, "do_resize", None) is False:
        return Content("image", keeps_size=True)
    size = getattr(processor, "size", None) or {}
    name = type(processor).__name__
    edge = size.get("shortest_edge")
    if name.startswith("ConvNext") and edge and edge >= _CONVNEXT_SQUEEZES_FROM:
        return Content("image")
    kept_share = getattr(processor, "crop_pct", None)  # of the resized image, by the crop that follows
    if name.startswith("PoolFormer") and kept_share and size.get("height") == size.get("width"):
        edge = edge or size.get("height")
    if name.startswith("Levit"):
        kept_share = _LEVIT_CROP
    if not edge:  # it has a fixed size, or a largest one
        return Content("image")
    return Content("image", int(edge / (kept_share or 1)), size.get("longest_edge"))


def long_texts(
    tokenizer: PreTrainedTokenizerBase,
    settings: Mapping[str, Any],
    capacity: int | None = None,
    cut: Mapping[str, Any] | None = None,
    prompts: Sequence[str] = (),
) -> LongTexts:
    """For a stage that tokenises with `settings`, and again with `cut` if that gives more than `capacity` tokens."""
    truncation = truncation_of(tokenizer, settings)
    kept = truncation[1] if truncation else capacity
    if cut:
        truncation = truncation_of(tokenizer, {**settings, **cut})
    elif capacity and kept and kept > capacity:  # the stage refuses such a text, and says how many tokens it has
        truncation = None
    can_cut = truncation is not None and truncation[0] == "longest_first" and _reads_word_by_word(tokenizer)
    splitting = {name: value for name, value in settings.items() if name == "split_special_tokens"}
    return LongTexts(tokenizer, kept, can_cut, splitting, prompts)


def _reads_word_by_word(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it keeps a text's first tokens, and those of a word depend on nothing after the next space."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(tokenizer, PreTrainedTokenizerFast) or tokenizer.truncation_side != "right":
        return False
    if _ENCODING_METHODS & set(replaced_methods(tokenizer, PreTrainedTokenizerFast)):
        return False
    backend = tokenizer.backend_tokenizer
    if any(_SPANS_WORDS.search(token) for token in tokenizer.get_added_vocab()):
        return False
    try:
        normalizers = list(_steps(backend.normalizer))
        pre_tokenizers = list(_steps(backend.pre_tokenizer))
    except Exception:  # it raises that very class for a step that is written in Python
        return False
    are_normalizers_known = all(step["type"] in _NORMALIZERS or _has_known_pattern(step) for step in normalizers)
    are_splits_known = all(step["type"] in _PRE_TOKENIZERS or _has_known_pattern(step) for step in pre_tokenizers)
    return are_normalizers_known and are_splits_known and bool(pre_tokenizers)


def _steps(component: Any) -> Iterator[Mapping[str, Any]]:
    """A normalizer or a pre-tokenizer as tokenizer.json has it, with each sequence taken apart."""
    waiting = []
    if component is not None:
        waiting.append(json.loads(component.__getstate__()))
    while waiting:
        step = waiting.pop()
        if step["type"] == "Sequence":
            waiting += step.get("normalizers") or step.get("pretokenizers") or []
        else:
            yield step


def _has_known_pattern(step: Mapping[str, Any]) -> bool:
    pattern = step.get("pattern", {})
    if "String" in pattern:
        return bool(pattern["String"] == " " or not re.search("[\\s\u2581]", pattern["String"]))
    return pattern.get("Regex") in _PATTERNS
