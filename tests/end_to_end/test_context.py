"""Post-processing that sees the request, and results and inputs that travel as JSON."""

import numpy as np
import pytest
from helpers import UNPROBED, build_cli, cli, import_file, inspect, serve, write

import repo_builder
from repo_builder.errors import UsageError

FINDER = """
import numpy as np

def get_model():
    return lambda values, **_: {"scores": np.sin(values), "unused": values}

def get_dataloader():
    return [{"text": ["a b"], "seen": [[3, 7]]}, {"text": ["no", "one two three"], "seen": [[4], []]}]

def get_preprocess():
    def split(text, seen):
        values = np.float32([[len(t), sum(s), len(s)] for t, s in zip(text, seen)])
        return {"values": values, "words": [t.split() for t in text], "size": [(len(t), 2) for t in text]}
    return split

def get_postprocess():
    def found(scores, text, words, size):
        rows = zip(scores, text, words, size)
        return [[{"word": w, "at": t.find(w), "scores": s[s > 0] * n} for w in own] for s, t, own, (n, _) in rows]
    return found
"""


def test_a_postprocess_function_gets_the_request_and_gives_ragged_rows():
    run = build_cli(path := write("m.py", FINDER))
    assert run.code == 0, run.stderr
    assert run.json["max_batch_size"] >= 8
    request, file = {"text": ["x yy", "", "zzz"], "seen": [[1, 2, 3, 4], [], [9]]}, import_file(path)
    made = file.get_preprocess()(**request)
    want = file.get_postprocess()(np.sin(made["values"]), request["text"], made["words"], made["size"])
    assert cli("pack", "--output-path", "m.zip").code == 0
    assert cli("--package=m.zip", "--trust-code", "--output=other", "--time-budget=0.2").code == 0
    with serve("other") as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert [tensor.name for tensor in server.client.model("m").config.output] == ["result"]
        assert served(**request) == [[{**w, "scores": pytest.approx(w["scores"])} for w in row] for row in want]
        write("m.py", FINDER.replace("> 0] * n", "> 0] * n * 1.001"))
        checked = cli("check", "--model=m.py", "--url", server.grpc_url, UNPROBED)
        assert "result[0][0]['scores'][0] is" in checked.stderr


CHAIN = """
import numpy as np
def get_model(): return {model}
def get_dataloader(): return [np.float32([[1], [2]]), np.float32([[3]])]
def get_preprocess(): return lambda x: {{"a": x + 1, "b": x + 10}}
def get_postprocess(): return {post}
"""


@pytest.mark.parametrize(
    ("model", "post", "first", "kept"),
    [
        ("lambda a: a * 2", "lambda x, b: x + b", 4 + 11, True),  # by position, whatever it is called
        ("lambda **given: given['a'] * given['b']", "lambda y: y", 22, False),
        ("lambda a, b: {'b': a * b}", "lambda b, x: b + x", 22 + 1, False),  # the network's output wins
        ("lambda a, **given: {'b': a * given.get('b', 3)}", "lambda b, x: b + x", 6 + 1, True),
        ("lambda a, **rest: {'y': a + len(rest)}", "lambda y, a, b: y * a + b", 4 + 11, True),
        ("lambda a: {'y': a}", "lambda out, b: out['y'] + b", 2 + 11, True),
    ],
)
def test_binding_follows_names_and_a_note_names_what_the_model_does_not_get(model, post, first, kept):
    reference, store = inspect(CHAIN.format(model=model, post=post))
    assert store.answer(reference.samples[0])["output__0"][0] == first
    assert any(note.startswith("The model does not get `b` from") for note in reference.notes) == kept


def test_a_model_that_fails_without_a_key_is_told_where_the_key_went():
    with pytest.raises(UsageError, match=r"KeyError: 'b'.* does not get `b` .* rename the postprocess parameter"):
        inspect(CHAIN.format(model="lambda **given: given['a'] * given['b']", post="lambda b: b"))


def test_a_parameter_that_names_nothing_is_refused():
    with pytest.raises(UsageError, match="takes c, but the model returns y, and before it come x, a, b"):
        inspect(CHAIN.format(model="lambda a, b: {'y': a}", post="lambda y, c: y"))


@pytest.mark.parametrize(
    ("result", "first", "batched"),
    [
        ("{'hits': [[1.5] * int(v % 5) for v in x[:, 0]], 'x': x[:, 0]}", b'{"hits": [1.5], "x": 1.0}', True),
        ("{'all': [int(v) for v in x[:, 0] if v < 3]}", b'{"all": [1, 2]}', False),
    ],
)
def test_a_functions_ragged_result_is_json(result, first, batched):
    text = f"import numpy as np\nget_model = lambda: lambda x: {result}\n"
    samples = "get_dataloader = lambda: [np.float32([[1], [2]]), np.float32([[3]])]"
    reference, store = inspect(text + samples)
    assert (store.answer(reference.samples[0])["result"][0], reference.signature.batched) == (first, batched)
