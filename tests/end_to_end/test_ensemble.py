"""Strings, and pre- and post-processing as an ensemble, on the real Triton."""

import json
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, ROOT, SEARCH, UNPROBED, build_cli, cli, import_file, scaling_graph, serve, write
from models import ODD, TEXT, assert_same, native_chain, text_model

import repo_builder
from repo_builder.triton import config
from repo_builder.triton.client import Client, RequestError


def configs(repository):
    return {
        path.parent.name.rpartition(".")[2]: config.parse(path.read_text()) for path in repository.glob("*/*.pbtxt")
    }


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Built with merging stages, and served after the source tree and the build folder have gone."""
    folder = tmp_path_factory.mktemp("text")
    run = build_cli(text_model(folder / "src"), SEARCH, "--output", folder / "models", cwd=folder)
    assert run.code == 0, run.stderr
    pre = next((folder / "models").glob("*.pre")) / "config.pbtxt"
    if "dynamic_batching" not in pre.read_text():  # the search's choice depends on the machine
        pre.write_text(pre.read_text() + "dynamic_batching { max_queue_delay_microseconds: 50000 }\n")
    shutil.move(folder / "src", folder / "elsewhere")
    with serve(folder / "models") as server:
        yield run, server, folder


on_one_worker = pytest.mark.xdist_group("text")


@on_one_worker
def test_the_ensemble_has_the_models_name_and_steps_named_by_content(text):
    run, _, folder = text
    found = configs(folder / "models")
    assert found.keys() == {"m", "pre", "model", "post"}
    assert [step.model_name for step in found["m"].ensemble_scheduling.step] == [
        found[role].name for role in ("pre", "model", "post")
    ]
    assert [(t.name, t.data_type, list(t.dims)) for t in found["m"].input] == [("text", 13, [1])]
    assert [t.name for t in found["m"].output] == ["label", "score"]
    assert found["m"].max_batch_size == found["model"].max_batch_size == run.json["max_batch_size"] >= 8
    assert found["model"].HasField("dynamic_batching")
    assert "torch" not in next((folder / "models").glob("*.pre/1/requirements.txt")).read_text()


@on_one_worker
@pytest.mark.parametrize("protocol", ["grpc_url", "http_url"])
def test_odd_strings_behave_as_they_do_natively(text, protocol):
    _, server, folder = text
    native, served = native_chain(folder / "elsewhere/m.py"), repo_builder.connect(getattr(server, protocol), "m")
    calls = [[item] for item in ODD] * 4 + [ODD, ["many"] * 40]
    with ThreadPoolExecutor(8) as pool:
        for call, answer in zip(calls, pool.map(served, calls), strict=True):
            assert_same(answer, native(call))


@on_one_worker
@pytest.mark.parametrize(
    ("bad", "message"),
    [(b"\xff\xfe", "text is not valid UTF-8"), (b"y" * 5000, "too long"), (b"y" * 2_000_000, "--max-text-bytes")],
    ids=["not UTF-8", "refused by the stage", "past our limit"],
)
def test_a_bad_request_fails_alone(text, bad, message):
    _, server, folder = text
    model = Client(server.grpc_url).model("m")

    def ask(item):
        try:
            return model({"text": np.array([item], dtype=object)})["label"].tolist()
        except RequestError as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, [b"fine", bad, b"fine", b"fine"] * 6))
    right = [native_chain(folder / "elsewhere/m.py")(["fine"])["label"][0].encode()]
    assert all(message in answer for answer in answers[1::4])
    assert [answer for number, answer in enumerate(answers) if number % 4 != 1] == [right] * 18


@on_one_worker
def test_plain_json_over_http(text):
    _, server, folder = text
    body = {"inputs": [{"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": ["Très bien"]}]}
    with urllib.request.urlopen(f"{server.http_url}/v2/models/m/infer", json.dumps(body).encode()) as reply:
        outputs = {output["name"]: output["data"] for output in json.load(reply)["outputs"]}
    assert_same(outputs, native_chain(folder / "elsewhere/m.py")(["Très bien"]))


@on_one_worker
def test_check_judges_the_whole_chain(text):
    _, server, folder = text
    words = ["check", "--model", folder / "elsewhere/m.py", "--url", server.grpc_url, "--json"]
    assert cli(*words).json["passed"]
    assert cli(*words, "--seed", "1").code == 1


@pytest.mark.parametrize("setting", ["leaky", pytest.param("per_token", marks=pytest.mark.slow)])
def test_stages_do_not_pad_where_that_changes_an_answer(setting):
    model = text_model()
    if setting == "per_token":
        write(model, TEXT.replace('"score": logits.max(-1)', '"score": logits'))
    run = build_cli(model, SEARCH, f"--{setting.replace('_', '-')}")
    assert run.code == 0, run.stderr
    assert any("take each request alone" in note for note in run.json["notes"])
    found = configs(Path("model_repository"))
    assert (found["pre"].HasField("dynamic_batching"), found["model"].HasField("dynamic_batching")) == (False, True)
    native, calls = native_chain(model, **{setting: True}), [["a"], ["a longer one"], ["a", "in a batch"]] * 8
    with serve() as server, ThreadPoolExecutor(8) as pool:
        for call, answer in zip(calls, pool.map(repo_builder.connect(server.grpc_url, "m"), calls), strict=True):
            assert_same(answer, native(call))


@pytest.mark.slow
def test_a_rebuild_notices_a_file_that_a_stage_reads_and_retires_the_old_step():
    model = text_model()
    assert build_cli(model, UNPROBED).json["version"] == 1
    assert build_cli(model, UNPROBED).json["version"] == 1
    old = configs(Path("model_repository"))["post"].name
    write("src/labels.json", '["x", "y", "z"]')
    assert build_cli(model, UNPROBED).json["version"] == 2
    assert len(list(Path("model_repository").iterdir())) == 4
    assert configs(Path("model_repository"))["post"].name != old


@pytest.mark.parametrize(
    ("hooks", "argument", "expected"),
    [
        pytest.param(
            "def get_postprocess(): return lambda y: [{'best': 'abc'[row.argmax()], 'top': row.max()} for row in y]",
            np.float32([[1, 5, 2], [7, 0, 0]]),
            {"best": ["b", "a"], "top": [10, 14]},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "def get_preprocess(): return lambda size: np.stack([size] * 3, 1)\n"
            "def get_dataloader(): return [np.float32([1, 2]), np.float32([3])]",
            np.float32([4, 5]),
            {"y": [[8] * 3, [10] * 3]},
            marks=pytest.mark.slow,
        ),
        (  # one request becomes any number of rows, so nothing may be batched
            "def get_preprocess(): return lambda line: np.float32([[len(w), 0, 1] for s in line for w in s.split()])\n"
            "def get_postprocess(): return lambda y: {'letters': y[:, 0].sum(keepdims=True) / 2}\n"
            "def get_dataloader(): return [['a few words'], ['more', 'of them']]",
            ["one two", "three"],
            {"letters": [11]},
        ),
    ],
)
def test_either_stage_alone_and_stages_that_change_the_rows(hooks, argument, expected):
    scaling_graph("net.onnx", 2.0)
    run = build_cli(
        write("m.py", DOUBLE.replace("lambda x: x * np.float32(factor)", "'net.onnx'") + hooks), "--backends", "onnx"
    )
    assert run.code == 0, run.stderr
    assert (run.json["max_batch_size"] > 0) == ("letters" not in expected)
    with serve() as server:
        answer = repo_builder.connect(server.grpc_url, "m")(argument)
    assert {name: np.asarray(value).tolist() for name, value in answer.items()} == expected


def test_a_plain_function_of_strings_gets_and_returns_the_samples_types():
    text = """
    import numpy as np

    def get_model():
        version = np.__version__

        def model(words, blobs, times, mode):
            assert np.__version__ == version  # the server has the very same
            assert (words.dtype.kind, type(blobs), type(blobs[0]), mode) == ("U", list, bytes, "up")
            return [str(word).upper() * int(n) for word, n in zip(words, times)], [blob[::-1] for blob in blobs]
        return model

    def get_dataloader():
        return [(np.array(["ab", "ç"]), [b"\\xff\\x00", b""], np.uint8([1, 2]), "up")]
    """
    run = build_cli(write("m.py", text))
    assert run.json["max_batch_size"] >= 8, run.stderr
    with serve() as server:
        answer = repo_builder.connect(server.grpc_url, "m")(np.array(["é"]), [b"\x00\x80\x01"], np.uint8([3]), "up")
    assert answer == (["ÉÉÉ"], [b"\x01\x80\x00"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("rows = [[2,", "rows = [[1 / 0,"), "the preprocess function rejects sample 0: src/m.py:24"),
        (("def postprocess(logits)", "def postprocess(scores, more)"), "the model returns logits"),
        (("names[best % 3]", "names[best + 3]"), "src/m.py:33: IndexError"),
    ],
)
def test_a_wrong_hook_is_a_usage_error(change, cause):
    run = build_cli(write(text_model(), TEXT.replace(*change)))
    assert run.code == 2
    assert cause in run.json["error"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "photos"])
def test_the_examples_match_their_native_chains(name):
    import torch

    run = build_cli(ROOT / f"examples/{name}.py", "--backends", "onnx")
    assert run.code == 0, run.stderr
    assert not any("torch" in file.read_text() for file in Path("model_repository").glob("*/1/requirements.txt"))
    module = import_file(run.model)
    pre, model, post = module.get_preprocess(), module.get_model(), module.get_postprocess()
    calls = [[item] for item in (*ODD, "word " * 2000)] if name == "sentiment" else [[module.synthetic_jpeg(20)]]
    with serve() as server, torch.no_grad():
        served = repo_builder.connect(server.grpc_url, name)
        for call in calls:
            want = post(model(**{key: torch.tensor(value) for key, value in pre(call).items()}).logits.numpy())
            labels, scores = served(call).values()
            assert labels == next(iter(want.values()))
            np.testing.assert_allclose(scores, list(want.values())[1], rtol=1e-3)
        if name == "photos":
            with pytest.raises(repo_builder.BuildError, match="cannot identify image"):
                served([b"not a picture"])
