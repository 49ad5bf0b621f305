"""A long text is cut before it is tokenised only where the tokenizer's own result stays the same."""

import functools
import random
from unittest import mock

import numpy as np
import pytest
import tokenizers
from tiny_hub import WORDS, tokenizer_for

from repo_builder.options import LimitOptions
from repo_builder.runtime.hub_pairs import tokenised_pairs
from repo_builder.runtime.request_limits import Content, PastLimit, RequestCheck, RequestLimits
from repo_builder.sources.hub import contents

pytestmark = pytest.mark.unit
SETTINGS = {"truncation": True, "max_length": 24}
KINDS = ("wordpiece", "unigram", "bpe")
#: Beside words: runs of spaces, what a normalizer drops or makes a space of, giant words, and special tokens.
ODD = (" " * 300, "\n \n", "\u200b" * 200, "\u0301" * 90, "\u3164", "\ufe70", "x" * 400, "東京", "'s", "<mask>", "1234")
PROSE = " ".join(WORDS) + " "


@functools.cache
def tokenizer_of(kind):
    tokenizer = tokenizer_for("bert", kind)
    steps = [tokenizers.normalizers.NFKC(), tokenizers.normalizers.BertNormalizer()]
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    return tokenizer


def text_of(draw, words):
    odd_share = draw.choice((0, 0.05, 0.5))
    pieces = [draw.choice(ODD if draw.random() < odd_share else WORDS) for _ in range(words)]
    return "".join(piece + draw.choice(("", " ", " ", " ")) for piece in pieces)


def checked(tokenizer, settings=SETTINGS, prompts=(), **texts):
    long_texts = contents.long_texts(tokenizer, settings, prompts=prompts)
    limits = RequestLimits(**LimitOptions().request_limits)
    check = RequestCheck(limits, dict.fromkeys(texts, Content("text")), True, long_texts)
    cut = check({name: np.array([text.encode()], object) for name, text in texts.items()})
    return [array[0].decode() for array in cut.values()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_text_gives_the_same_tokens_and_offsets(kind):
    tokenizer = tokenizer_of(kind)
    draw = random.Random(0)
    were_cut = 0
    for _ in range(100):
        prompt = draw.choice(("", "query: ", "re"))
        texts = {"text": text_of(draw, 300)}
        if draw.random() < 0.3:  # it is short, since the tokenizer takes time for the product of the two lengths
            texts["text"] = texts["text"][:2000]
            texts["text_pair"] = text_of(draw, 40)[: draw.choice((5, 30, 120))]
            if draw.random() < 0.5:
                texts = {"text": texts["text_pair"], "text_pair": texts["text"]}
        cut = checked(tokenizer, prompts=[prompt], **texts)
        got, want = (
            tokenizer(prompt + first, *rest, return_offsets_mapping=True, **SETTINGS)
            for first, *rest in (cut, texts.values())
        )
        assert dict(got) == dict(want)
        were_cut += cut != list(texts.values())
    assert were_cut > 20


def test_a_text_of_five_megabytes_is_answered_from_its_start():
    (cut,) = checked(tokenizer_of("wordpiece"), text=PROSE * (5_000_000 // len(PROSE)))
    assert len(cut) < 1000


def with_a_phrase(tokenizer):
    tokenizer.add_tokens(["new york"])


def with_a_pattern(tokenizer):
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"\(.*\)"), "")


def with_one_word(tokenizer):
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)


def cutting_on_the_left(tokenizer):
    tokenizer.truncation_side = "left"


@pytest.mark.parametrize("change", [with_a_phrase, with_a_pattern, with_one_word, cutting_on_the_left])
def test_no_text_is_cut_where_its_end_could_matter(change):
    tokenizer = tokenizer_for("bert", "unigram")
    change(tokenizer)
    assert checked(tokenizer, text=PROSE * 20) == [PROSE * 20]
    with pytest.raises(PastLimit, match="--max-text-bytes"):
        checked(tokenizer, text=PROSE * 2000)


@pytest.mark.parametrize(
    ("text", "settings", "flag"),
    [
        ("x" * 5_000_000, SETTINGS, "--max-text-bytes"),
        (" " * 5_000_000 + PROSE, SETTINGS, "--max-text-bytes"),
        ("a " + "\u200b" * 1_000_000 + PROSE, SETTINGS, "--max-text-bytes"),
        ("a b " * 250_000, {}, "--max-input-tokens"),
    ],
    ids=["one word", "spaces", "characters that vanish", "no truncation"],
)
def test_a_text_that_cannot_be_cut_is_refused_with_little_of_it_tokenised(text, settings, flag):
    tokenizer = tokenizer_of("wordpiece")
    check = RequestCheck(
        RequestLimits(**LimitOptions().request_limits),
        {"text": Content("text")},
        True,
        contents.long_texts(tokenizer, settings),
    )
    check.long_texts.tokenizer = noting = mock.Mock(wraps=tokenizer)
    with pytest.raises(PastLimit, match=flag):
        check({"text": np.array([text.encode()], object)})
    assert sum(len(call.args[0]) for call in noting.call_args_list) < 50_000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_long_pairs_get_the_tokenizers_own_tensors(kind, side):
    tokenizer = tokenizer_for("bert", kind, truncation_side=side, padding_side=side)
    draw = random.Random(1)
    for _ in range(60):
        settings = {
            "truncation": draw.choice((True, "longest_first", "only_first", "only_second")),
            "max_length": draw.choice((23, 24)),
            "padding": draw.choice((False, True, "max_length")),
            "add_special_tokens": draw.random() < 0.8,
        }
        pairs = [tuple(" ".join(draw.choices(WORDS, k=draw.choice((0, 2, 15, 60)))) for _ in "ab") for _ in range(2)]
        if draw.random() < 0.2:
            pairs[0] = (PROSE[:200], PROSE[:200])
        try:
            want = tokenizer(pairs, **settings)
        except Exception:
            with pytest.raises(Exception, match=r"cannot cut it|too short"):
                tokenised_pairs(tokenizer, pairs, settings)
        else:
            assert dict(tokenised_pairs(tokenizer, pairs, settings)) == dict(want)


def test_the_tokenizer_is_never_asked_to_truncate_a_long_pair():
    """It would join each piece that it cuts off one text to each piece of the other."""
    noting = mock.Mock(wraps=tokenizer_of("wordpiece"), truncation_side="right")
    features = tokenised_pairs(noting, [("!" * 2000, "?" * 2000)], SETTINGS)
    assert len(features["input_ids"][0]) == 24
    assert [call.kwargs["truncation"] for call in noting.call_args_list] == [False]
