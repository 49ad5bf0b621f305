import pytest
from hypothesis import given
from hypothesis import strategies as st

from repo_builder.runtime.generation import Facts, Request

pytestmark = pytest.mark.unit


class Bytes:
    def decode(self, tokens, **_):
        return bytes(tokens).decode(errors="replace")


def pieces(text, cancelled=lambda: False, **settings):
    sent = []
    facts = Facts("decoder", None, 99, end_tokens=[0])
    request = Request({"stream": True, **settings}, facts, Bytes(), lambda *reply: sent.append(reply), cancelled)
    request.max_tokens = 999
    assert any(map(request.add, [*text.encode(), 0]))
    assert [is_last for *_, is_last in sent] == [False] * (len(sent) - 1) + [True]
    return [text for text, *_ in sent]


@given(st.text("ab é東🙂", max_size=20), st.lists(st.text("ab é東", min_size=1, max_size=3), max_size=1))
def test_a_stream_has_whole_characters_and_ends_before_its_stop(text, stops):
    assert "".join(pieces(text, stop=stops)) == (text.partition(stops[0])[0] if stops else text)


def test_a_cancelled_request_ends_at_its_next_token():
    assert pieces("abc", lambda: True) == ["a"]


def test_new_tokens_fit_in_the_context():
    facts = Facts("decoder", 100, 128)
    assert (facts.room(90, None), facts.room(10, 5), Facts("decoder", 100, 128, 50).room(10, None)) == (10, 5, 40)
    with pytest.raises(ValueError, match="limit is 100"):
        facts.room(100, 1)
