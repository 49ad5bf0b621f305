"""The load on a model that generates text, and how a tie under it is decided."""

import itertools
import json

import numpy as np
import pytest

from repo_builder.domain import Candidate, ServingConfig
from repo_builder.kinds import generation
from repo_builder.tuning import prompts, race
from repo_builder.tuning.load import Window

pytestmark = pytest.mark.unit
SYSTEM = "You answer in one short line. "
QUESTIONS = ["Why is the sky blue, and why is the sunset red?", "Name a river that runs through three countries."]


def load_of(texts, number=40, **fields):
    samples = [{"text_input": np.array([text.encode()], object), **fields} for text in texts]
    requests = [request for sample in samples for request in generation.KIND.requests(sample)]
    return list(itertools.islice(prompts.never_repeated(requests), number))


def texts_in(load):
    return [request["text_input"][0].decode() for request in load]


def test_prompts_keep_their_shared_start_and_their_length_and_share_no_more():
    samples = [SYSTEM + question for question in QUESTIONS]
    load = load_of(samples)
    texts = texts_in(load)
    assert all(text.startswith(SYSTEM) for text in texts)
    assert len({text[: len(SYSTEM) + 3] for text in texts}) > 30
    assert {text[-30:] for text in texts} == {question[-30:] for question in QUESTIONS}
    assert all(len(samples[0]) - 12 < len(text) <= len(samples[0]) for text in texts)
    assert len({int(request["max_tokens"][0]) for request in load}) == 4


def test_a_chat_changes_in_its_first_message_that_no_other_has():
    def chat(question):
        turns = [("system", SYSTEM), ("user", question), ("assistant", None), ("user", "Go on")]
        return json.dumps([{"role": role, "content": content} for role, content in turns])

    sent = [json.loads(text) for text in texts_in(load_of(map(chat, QUESTIONS), chat=np.array([True])))]
    different = [len({chat[number]["content"] for chat in sent}) for number in range(4)]
    assert (different[0], different[1] > 30, different[2:]) == (1, True, [1, 1])


@pytest.mark.parametrize("texts", [[""], ["東京"], ["a", "a", "a b"]])
def test_short_and_repeated_samples_are_varied_too(texts):
    assert len(set(texts_in(load_of(texts)))) > 30


def timed(name, rate, wait):
    windows = [Window(rate, [wait], 1, 1, between_tokens=[0.01])] * 3
    return race.TimedConfig(Candidate(name, name, "fp32"), ServingConfig(0), 8, windows)


def test_where_throughput_ties_the_shorter_wait_for_the_first_token_wins():
    def winner(*configs):
        return race.choose(configs, 0.05, ("late", ServingConfig(0)))[0].candidate.name

    assert winner(timed("late", 100, 2.0), timed("early", 97, 0.5)) == "early"
    assert winner(timed("late", 100, 2.0), timed("early", 70, 0.5)) == "late"
    assert winner(timed("late", 100, 0.51), timed("early", 100, 0.5)) == "late"  # it is promoted now
