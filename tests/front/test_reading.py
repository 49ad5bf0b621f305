"""What the front reads with no server: tool calls in a text, token ids, and what a config offers."""

import asyncio
import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from repo_builder.front import offers, token_ids
from repo_builder.front.refusals import Refusal
from repo_builder.front.tool_calls import WrittenCalls
from repo_builder.triton import config

pytestmark = pytest.mark.unit
FORMS = {
    "hermes": ('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    "llama": ('{"name": "', '", "parameters": ', "}"),
    "list": ('[{"name": "', '", "arguments": ', ', "id": "a1b2c3d4e"}]'),
    "bare": ("", "", ""),
}
NESTED = {"name": "get", "arguments": {"b": "}"}}


def read(form, text, size):
    reader = WrittenCalls(dict(zip(("before", "between", "after"), FORMS[form], strict=True)), ["get", "get_all"])
    content = "".join(reader.feed(text[start : start + size]) for start in range(0, len(text), size))
    rest, calls = reader.finish()
    return content + rest, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("size", [1, 4, 999])
@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            "hermes",
            'So <b>\n<tool_call>{ "name":"get_all","arguments":{}}</tool_call> Done',
            "So <b>\nDone",
            [("get_all", {})],
        ),
        (
            "hermes",
            f'<tool_call>\n{{"name": "get", "arguments": {json.dumps(NESTED)}}}\n</tool_call>',
            "",
            [("get", NESTED)],
        ),
        ("llama", '{"name": "get", "parameters": {"a": 1}}', "", [("get", {"a": 1})]),
        (
            "list",
            '[{"name": "get", "arguments": {}}, {"name": "get_all", "arguments": {}}]',
            "",
            [("get", {}), ("get_all", {})],
        ),
        ("bare", 'I get it. get_all{"a": 1}', "I get it.", [("get_all", {"a": 1})]),
        ("llama", '{"name": "Ada", "parameters": {}}', None, []),
        ("llama", '{"name": "get", "parameters": {"a": ', None, []),
        ("llama", '{"name": "get", "parameters": 3}', None, []),
    ],
)
def test_calls_are_found_however_the_text_is_cut(form, text, content, calls, size):
    assert read(form, text, size) == (text if content is None else content, calls)


@given(st.sampled_from(list(FORMS)), st.text('<tool_ca>[{"nme: g\n'), st.integers(1, 5))
def test_a_text_with_no_call_loses_nothing(form, text, size):
    assert read(form, text, size) == (text, [])


@pytest.fixture
def vocabulary(monkeypatch):
    """In the place of OpenAI's, which tiktoken would download."""
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    encoding = tiktoken.Encoding("small", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", {token_ids.VOCABULARY: encoding}.__getitem__)
    monkeypatch.setattr(token_ids, "_loading", None)
    return encoding


def test_token_ids_become_their_text_again(vocabulary):
    texts = ["ab é", "ab " * 140]
    cut_within_a_character = vocabulary.encode(texts[1] + "é")[:-1]
    assert asyncio.run(token_ids.texts_of([vocabulary.encode(texts[0]), cut_within_a_character])) == texts


@pytest.mark.parametrize("ids", [[97, 98], [99] * 200 + [97, 98] + [99] * 200, [257], [-1], [2**70]], ids=len)
def test_ids_of_another_vocabulary_are_refused(vocabulary, ids):
    with pytest.raises(Refusal, match="check_embedding_ctx_length=False"):
        asyncio.run(token_ids.texts_of([ids]))


def test_ids_are_refused_where_the_vocabulary_cannot_be_had(vocabulary, monkeypatch):
    monkeypatch.setattr(tiktoken, "get_encoding", {}.__getitem__)
    with pytest.raises(Refusal, match="cannot load"):
        asyncio.run(token_ids.texts_of([[97]]))


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "endpoints"),
    [
        (8, ["text"], {"embedding": [4]}, [offers.EMBEDDINGS]),
        (0, ["text"], {"embedding": [-1, 4]}, [offers.EMBEDDINGS]),
        (8, ["text"], {"embedding": [-1, 4]}, []),
        (8, ["text", "user"], {"embedding": [4]}, []),
        (8, ["text", "text_pair"], {"score": [1]}, [offers.RERANK]),
        (0, ["text", "text_pair"], {"score": [-1]}, [offers.RERANK]),
        (8, ["text", "text_pair"], {"score": [3]}, []),
        (8, ["text", "text_pair"], {"score": [1], "label": [1]}, []),
        (8, ["audio"], {"result": [1]}, [offers.TRANSCRIPTIONS]),
    ],
)
def test_a_models_tensors_say_what_it_offers(batch, inputs, outputs, endpoints):
    lines = [f'input {{ name: "{name}" data_type: TYPE_STRING dims: 1 }}' for name in inputs]
    lines += [f'output {{ name: "{name}" dims: {dims} }}' for name, dims in outputs.items()]
    assert offers.endpoints_of(config.parse(f"max_batch_size: {batch} " + " ".join(lines))) == endpoints
