from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repo_builder.options import LimitOptions
from repo_builder.runtime import generation_fields
from repo_builder.runtime.generation import Request
from repo_builder.runtime.generation_facts import Facts
from repo_builder.runtime.generation_limits import check_long_prompt
from repo_builder.runtime.request_limits import RequestLimits

pytestmark = pytest.mark.unit


class Bytes:
    """Its token 0 is special."""

    clean_up_tokenization_spaces = False

    def decode(self, tokens, **_):
        return bytes(filter(None, tokens)).decode(errors="replace")

    def convert_ids_to_tokens(self, token):
        return chr(token)


class Replies:
    def __init__(self, cancelled=False):
        self.pieces, self.ended, self.error, self.is_cancelled = [], False, None, lambda: cancelled

    def send(self, piece):
        assert not self.ended
        self.pieces.append(piece.text)
        self.finish_reason = piece.finish_reason
        self.ended = bool(piece.finish_reason)

    def fail(self, message, **_):
        self.error = message


def replies_to(tokens, facts=None, cancelled=False, **fields):
    replies, asked = Replies(cancelled), generation_fields.read({"stream": True, **fields})
    request = Request("", asked, facts or Facts("decoder", end_tokens=[0]), Bytes(), replies, max_tokens=999)
    request.add_all([*tokens, 0])
    assert replies.ended != bool(replies.error)
    return replies


@given(st.text("ab é東🙂", max_size=20), st.lists(st.text("ab é東", min_size=1, max_size=3), max_size=1))
def test_a_stream_has_whole_characters_and_ends_before_its_stop(text, stops):
    assert "".join(replies_to(text.encode(), stop=stops).pieces) == (text.partition(stops[0])[0] if stops else text)


@given(st.text("ab", max_size=30), st.lists(st.text("ab", min_size=1, max_size=8), min_size=1, max_size=4))
def test_the_first_stop_to_be_completed_ends_the_text(text, stops):
    starts = (text[:length] for length in range(len(text) + 1))
    written = next((start for start in starts if any(stop in start for stop in stops)), text)
    end = min((written.index(stop) for stop in stops if stop in written), default=len(text))
    assert "".join(replies_to(text.encode(), stop=stops).pieces) == text[:end]


def test_a_model_with_no_context_limit_has_ours():
    facts = Facts("decoder", max_length=10**6, max_input_tokens=50, max_output_tokens=40)
    assert (facts.room(50, 40), facts.room(50, None)) == (40, 40)
    with pytest.raises(ValueError, match=r"max_tokens is 41, and the limit is 40.*--max-output-tokens"):
        facts.room(1, 41)
    with pytest.raises(ValueError, match=r"51 tokens, and the limit is 50.*--max-input-tokens"):
        facts.room(51, 1)
    assert replace(facts, limit=100).room(70, 10**9) == 30


def test_a_prompt_far_past_the_context_is_refused_from_its_start():
    read = []

    def tokenizer(text, **_):
        read.append(len(text))
        return {"input_ids": text.split()}

    limits = RequestLimits(**LimitOptions().request_limits)
    with pytest.raises(ValueError, match="context limit is 100"):
        check_long_prompt(limits, Facts("decoder", 100), tokenizer, "word " * 200_000)
    assert sum(read) < 10_000
    check_long_prompt(limits, Facts("decoder", 100), tokenizer, " " * 900_000 + "word " * 99)
    check_long_prompt(limits, Facts("decoder", 100, encoding={"truncation": True}), tokenizer, "word " * 200_000)


def test_a_cancelled_request_ends_at_its_next_token():
    assert replies_to(b"abc", cancelled=True).pieces == ["a"]


def test_an_end_token_that_is_not_special_is_in_the_text():
    assert "".join(replies_to(b"ab.cd", Facts("decoder", end_tokens=[0, ord(".")])).pieces) == "ab."


def test_two_timestamps_in_a_row_fail_the_request():
    facts = Facts("speech", end_tokens=[0], first_timestamp=ord("x"))
    assert "".join(replies_to(b"axbyc", facts).pieces) == "axbyc"
    assert "several passes" in replies_to(b"axyb", facts).error


def test_new_tokens_fit_in_the_context():
    facts, bounded = Facts("decoder", 100), Facts("decoder", 100, max_length=50)
    assert (facts.room(90, None), facts.room(10, 5), bounded.room(10, None), bounded.room(60, 7)) == (10, 5, 40, 7)
    with pytest.raises(ValueError, match="limit is 100"):
        facts.room(100, 1)
    with pytest.raises(ValueError, match="max_length is 50"):
        bounded.room(50, None)


def test_each_side_of_an_encoder_decoder_has_its_own_limit():
    facts = Facts("encoder-decoder", 20, encoder_limit=500, start_tokens=[0])
    assert facts.room(500, 99) == 19
    with pytest.raises(ValueError, match="limit is 500"):
        facts.room(501, 1)


@pytest.mark.parametrize(
    ("fields", "if_greedy", "if_it_samples"),
    [
        ({}, None, None),
        ({"top_p": 1.0, "top_k": 0}, None, None),
        ({"temperature": 0, "top_p": 0.5}, None, None),
        ({"do_sample": False, "temperature": 0.7}, None, None),
        ({"seed": 3}, None, {}),
        ({"do_sample": True}, {}, {}),
        ({"top_p": 0.5}, {"top_p": 0.5}, {"top_p": 0.5}),
        ({"top_k": 4}, {"top_k": 4}, {"top_k": 4}),
        ({"temperature": 2, "top_k": 0}, {"temperature": 2, "top_k": 0}, {"temperature": 2, "top_k": 0}),
    ],
)
def test_a_request_samples_only_if_it_asks_to(fields, if_greedy, if_it_samples):
    assert generation_fields.read(fields).sampling == if_greedy
    assert generation_fields.read(fields, model_samples=True).sampling == if_it_samples


@pytest.mark.parametrize(
    "fields",
    [
        *({"max_tokens": value} for value in (0, 2.5, "3", True)),
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "0")),
        *({"top_p": 0}, {"top_k": 1.5}, {"seed": "1"}, {"stop": 5}, {"stream": "false"}, {"do_sample": 1}),
        *({"n": 1}, {"best_of": 2}, {"max_tokens": 3, "max_new_tokens": 4}, {"do_sample": True, "temperature": 0}),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=rf"\b{next(iter(fields))}\b"):
        generation_fields.read(fields)
