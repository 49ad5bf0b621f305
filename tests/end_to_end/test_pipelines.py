"""Built models, joined by the project file into one ensemble."""

import re
import shutil
from pathlib import Path

import hand_written
import numpy as np
import pytest
from helpers import ROOT, UNPROBED, UNTIMED, cli, scaling_graph, serve, write

import repo_builder
from repo_builder.backends import pipeline
from repo_builder.domain import ServingConfig
from repo_builder.triton.client import RequestError

BUILD = ["build", "--json", "--time-budget=0.2", UNPROBED, *UNTIMED]
QUERIES = np.random.default_rng(0).standard_normal((6, 3), dtype=np.float32)

# Two members have a file of this name, each beside a `settings.py` of its own.
TIMES = """
import numpy as np
import settings

def get_model():
    return lambda x: {result}, {{"inputs": ["x"], "outputs": ["y"]}}

def get_dataloader():
    return [np.random.default_rng(n).standard_normal((n, 3), dtype=np.float32) for n in (1, 2, 3)]
"""


def member(folder, result, factor):
    write(f"{folder}/settings.py", f"FACTOR = {factor}")
    write(f"{folder}/model.py", TIMES.format(result=result))


def project_in_the_docs():
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL)[1]
    write("build-repo.toml", text.replace("encode.py", "a/model.py").replace("score.py", "b/model.py"))
    np.savez("queries.npz", query=QUERIES)
    member("a", "x * settings.FACTOR", 2)
    member("b", "x.sum(axis=1) + settings.FACTOR", 5)


def built(*words, code=0):
    run = cli(*BUILD, *words)
    assert run.code == code, run.stderr
    return {entry["model"]: entry for entry in run.json["models"]}


def assert_scores(url, factor):
    with repo_builder.connect(url, "search") as search:
        np.testing.assert_allclose(search(QUERIES)["score"], (QUERIES * factor).sum(axis=1) + 5, rtol=1e-5)


def test_a_pipeline_is_built_with_its_members_and_released_as_one_unit():
    project_in_the_docs()
    results = built("search")
    assert list(results) == ["encode", "score", "search"]
    assert [one["status"] for one in results["search"]["candidates"]].count("failed") == 0
    Path("empty").mkdir()
    with serve("empty") as server:
        assert cli("deploy", "--name=search", "--url", server.grpc_url).code == 0
        assert_scores(server.grpc_url, 2)
        assert "encode" not in server.client.loaded()


@pytest.mark.slow
def test_a_member_changes_the_pipeline_only_through_its_gate():
    project_in_the_docs()
    built()
    assert [entry["unchanged"] for entry in built().values()] == [True] * 3

    member("a", "x * settings.FACTOR", 3)
    built("encode")
    with serve() as server:
        assert_scores(server.grpc_url, 2)
    assert built()["search"]["version"] == 2
    with serve() as server:
        assert_scores(server.grpc_url, 3)

    member("b", "x[:, 9]", 5)
    assert "step 2 (score) failed" in built(code=1)["search"]["error"]
    assert cli("rollback", "--name=search").code == 0
    shutil.rmtree("model_repository/encode")
    with serve() as server:
        assert_scores(server.grpc_url, 2)


@pytest.mark.builds
def test_steps_that_do_not_fit_are_exit_2_and_the_models_are_promoted():
    scaling_graph("wide.onnx", 2)
    write("count.py", "import numpy as np\ndef get_model(): return lambda x: x + 1\n"
          "def get_dataloader(): return [np.arange(6).reshape(2, 3)]")  # fmt: skip
    steps = '{ model = "wide", outputs = { y = "v" } }, { model = "count", inputs = { x = "v" } }'
    models = 'wide = { model = "wide.onnx", only = "onnx-fp32" }\ncount.model = "count.py"'
    write("build-repo.toml", f"[models]\n{models}\n[pipelines.p]\nsteps = [{steps}]")
    run = cli(*BUILD)
    assert run.code == 2
    assert re.search(
        r"step 1 \(wide\) gives it as y, float32 .* step 2 \(count\) takes it as x, int64", run.json["error"]
    )
    assert sorted(path.name for path in Path("model_repository").iterdir()) == ["count", "wide"]


TEXTS = """
import numpy as np

def get_model():
    return lambda features: features / (1 + features.sum(axis=1, keepdims=True))

def get_preprocess():
    return lambda text: np.array([[len(one), one.count(" "), one.count("a")] for one in text], np.float32)

def get_dataloader():
    return [["a cat"], ["two dogs", "and a parrot"], ["nothing"]]
"""
VERDICTS = """
import numpy as np

def get_model():
    def judge(left, right):
        gaps = np.abs(left - right).sum(axis=1)
        return [{"gap": float(gap), "words": ["far"] * int(gap > 0.1)} for gap in gaps]
    return judge

def get_dataloader():
    return [tuple(np.random.default_rng(n).random((2, n, 3), dtype=np.float32) ** (1 - n % 2)) for n in (1, 2, 3)]
"""


@pytest.mark.slow
def test_texts_pass_twice_through_a_model_with_stages_and_come_out_as_json():
    write("texts.py", TEXTS)
    write("verdicts.py", VERDICTS)
    write("pairs.csv", "question,answer\nwhat is a cat,an animal\nsame,same\nbanana,x y z\n")
    write(
        "build-repo.toml",
        """
        models = { embed.model = "texts.py", judge.model = "verdicts.py" }
        [pipelines.match]
        dataloader = "pairs.csv"
        steps = [
          { model = "judge", inputs = { left = "q", right = "a" }, outputs = { result = "verdict" } },
          { model = "embed", inputs = { text = "question" }, outputs = { output__0 = "q" } },
          { model = "embed", inputs = { text = "answer" }, outputs = { output__0 = "a" } },
        ]
        """,
    )
    built()
    with serve() as server, repo_builder.connect(server.grpc_url, "match") as match:
        verdicts = match(question=["aa", "b"], answer=["aa", "a a"])
    gap = abs(1 / 2 - 3 / 7) + 1 / 7 + 2 / 7
    assert verdicts == [{"gap": 0, "words": []}, {"gap": pytest.approx(gap, rel=1e-5), "words": ["far"]}]


@pytest.mark.slow
def test_an_unbatched_step_leaves_the_others_merging_and_samples_come_from_the_first():
    member("a", "x.sum(axis=1) * settings.FACTOR", 2)
    centre = "x - x.mean(axis=0) + settings.FACTOR"
    member("b", centre, 1)
    write("b/model.py", Path("b/model.py").read_text().replace("(n, 3)", "(n, 1)"))
    models = 'models = { total.model = "a/model.py", centre.model = "b/model.py" }'
    steps = '{ model = "total", outputs = { y = "sum" } }, { model = "centre", inputs = { x = "sum" } }'
    write("build-repo.toml", f"{models}\n[pipelines.p]\nsteps = [{steps}]")
    result = built()["p"]
    assert any("samples are those of total" in note for note in result["notes"])
    with serve() as server:
        model = server.client.model("p")
        sums = 2 * QUERIES.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(model({"x": QUERIES})["y"], sums - sums.mean() + 1, atol=1e-5)
        assert [step.config.HasField("dynamic_batching") for step in model.steps()] == [True, False]
        with pytest.raises(RequestError):
            model({"x": np.ones((100, 3), np.float32)})


@pytest.mark.slow
def test_a_member_that_loads_other_weights_each_time_cannot_judge():
    project_in_the_docs()
    write("a/settings.py", "import random\nFACTOR = random.uniform(1, 2)")
    assert "seed them or load them" in built(code=1)["search"]["error"]
    assert not Path("model_repository/search").exists()


def adopted_project(*names):
    models = "".join(f'{name} = {{ model = "old/{name}", only = "{only}" }}\n' for name, only in names)
    (first, _), (second, _) = names
    steps = f'{{ model = "{first}", outputs = {{ y = "v" }} }}, {{ model = "{second}", inputs = {{ x = "v" }} }}'
    write("build-repo.toml", f"[models]\n{models}[pipelines.p]\nsteps = [{steps}]")


@pytest.mark.slow
@pytest.mark.parametrize(("dims", "only", "rows"), [([-1, 3], "onnx-fp32", 4), ([1, 3], "original-fp32", 1)])
def test_adopted_folders_are_steps_as_they_were_promoted(dims, only, rows):
    batch = {"batch": 1} if dims[0] == 1 else {}
    hand_written.graph("net", f'backend: "onnxruntime"\n{hand_written.tensors(dims)}', version=7, **batch)
    hand_written.python("shift", "return x + 1", "max_batch_size: 4")
    adopted_project(("net", only), ("shift", "original-fp32"))
    built()
    with serve() as server:
        model = server.client.model("p")
        np.testing.assert_allclose(model({"x": QUERIES[:rows]})["y"], 2 * QUERIES[:rows] + 1, rtol=1e-6)
        with pytest.raises(RequestError):
            model({"x": QUERIES[: rows + 1]})


@pytest.mark.slow
def test_an_adopted_model_that_calls_another_is_no_step():
    hand_written.python("shift", "return x + 1")
    hand_written.ensemble("outer", "shift")
    adopted_project(("outer", "original-fp32"), ("shift", "original-fp32"))
    run = cli(*BUILD)
    assert run.code == 2
    assert "step 1 (outer) calls shift by name" in run.json["error"]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("share", "instances", "expected"), [(0.9, 2, 2), (0.1, 2, 1), (0.5, 2, 1), (0.001, 16, 1), (0.7, 16, 12)]
)
def test_a_step_gets_instances_by_its_share_of_the_work(share, instances, expected):
    config = {"instance_group": [{"count": 16}], "parameters": {"intra_op_thread_count": {}}}
    pipeline._give_its_share(config, share, ServingConfig(8, instances, threads=4))
    assert config["instance_group"][0]["count"] == expected
    assert config["parameters"] == {"intra_op_thread_count": {"string_value": "4"}}
