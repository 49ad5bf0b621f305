"""A team's project: its file, its own config fields, and a CI job."""

import re
import shlex
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, ROOT, UNPROBED, build_cli, cli, scaling_graph, serve, write
from releases import factor_served

from repo_builder.triton import config

QUICK = ["--time-budget=0.2", UNPROBED]
X = np.ones((1, 3), np.float32)


@pytest.mark.slow
def test_the_walk_in_the_docs():
    walk, *_ = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/projects.md").read_text(), re.DOTALL)
    init, *builds, serving, deploy = (shlex.split(line)[1:] for line in walk.splitlines())
    assert cli(*init).code == 0
    assert cli(*init).code == 2
    for build in builds:
        run = cli(*build, *QUICK, "--only=onnx-legacy-fp32")
        assert (run.code, "promoted" in run.stdout) == (0, True), run.stderr
    Path(serving[1]).mkdir()
    with serve(serving[1]) as server:
        run = cli(*(word.replace("localhost:8001", server.grpc_url) for word in deploy), "--json")
        assert [entry["model"] for entry in run.json["models"]] == ["ranker"], run.stderr
        served = server.client.model("ranker").config
    assert (served.parameters["team"].string_value, served.dynamic_batching.priority_levels) == ("search", 2)
    assert not config.read(Path("model_repository/ranker")).dynamic_batching.priority_levels


def test_a_project_goes_on_after_a_failure_and_skips_the_unchanged():
    write("team/double.py", DOUBLE)
    scaling_graph("team/graph.onnx", 3)
    lines = ['a = { model = "double.py", args = { factor = 5 } }', 'b.model = "gone.py"', 'c.model = "graph.onnx"']
    write("team/build-repo.toml", "\n".join(["[models]", *lines]))
    words = ["build", "--project=team", "--json", *QUICK]
    first = cli(*words)
    assert (first.code, [bool(entry["error"]) for entry in first.json["models"]]) == (1, [False, True, False])
    assert [entry["unchanged"] for entry in cli(*words, "c", "a").json["models"]] == [True, True]
    both = cli("deploy", "team/model_repository", "--name=a", "--name=c", "--to=store", "--json").json
    assert [(entry["model"], entry["version"]) for entry in both["models"]] == [("a", 1), ("c", 1)]
    assert "models" not in cli("deploy", "team/model_repository", "--name=a", "--to=store", "--json").json


@pytest.mark.builds
def test_stated_fields_are_fixed_and_labels_and_the_cache_work():
    write("own/labels.txt", "cat\ndog\nbird\n")
    fields = """max_batch_size: 12 instance_group { count: 2 } response_cache { enable: true }
    dynamic_batching { preferred_batch_size: [2, 6] max_queue_delay_microseconds: 0 }
    output { name: "output__0" label_filename: "labels.txt" }"""
    run = build_cli(write("m.py", DOUBLE), "--config", write("own/m.pbtxt", fields), "--time-budget=2", UNPROBED)
    assert run.code == 0, run.stderr
    own = config.read(Path("model_repository/m"))
    assert (own.max_batch_size, own.instance_group[0].count, own.dynamic_batching.preferred_batch_size) == (
        12,
        2,
        [2, 6],
    )
    assert not own.dynamic_batching.max_queue_delay_microseconds
    body = b"""{"inputs": [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 5, 2]}],
        "outputs": [{"name": "output__0", "parameters": {"classification": 1}}]}"""
    with serve() as server:
        for _ in range(2):
            assert b":1:dog" in urllib.request.urlopen(f"{server.http_url}/v2/models/m/infer", body).read()
        assert server.client.statistics("m").inference_stats.cache_hit.count == 1
    for kind in ("kserve", "kubernetes"):
        assert "--cache-config=local" in cli("manifests", "--storage-uri=s3://b/m", "--kind", kind).stdout


def test_batching_is_refused_where_rows_affect_each_other():
    model = write("m.py", DOUBLE.replace("x * np.float32(factor)", "x - x.mean(0)"))
    run = build_cli(model, "--config", write("m.pbtxt", "dynamic_batching { }"))
    assert (run.code, "rows affect each other" in run.json["error"]) == (2, True)


def job(checkout, store, text, *words):
    """Build and publish in a folder that has seen nothing before."""
    built = build_cli(write(f"{checkout}/m.py", text), UNPROBED, *words, cwd=checkout)
    return built, cli("deploy", "--to", store, "--json", cwd=checkout)


@pytest.mark.builds
def test_jobs_with_no_history_publish_and_roll_back():
    store = Path("shared/models").absolute()
    assert job("first", store, DOUBLE)[1].json["version"] == 1
    again = job("second", store, DOUBLE, "--time-budget=1")[1].json
    assert (again["version"], again["unchanged"]) == (1, True)
    slow = DOUBLE.replace("lambda x: x", "lambda x: __import__('time').sleep(0.02) or x").replace("2.0", "3.0")
    refused, _ = job("third", store, slow, "--max-regression=20", "--against", store)
    assert (refused.code, "slower than release 1" in refused.json["error"]) == (1, True), refused.stderr
    assert not Path("third/model_repository/m").exists()
    assert job("third", store, slow)[1].json["version"] == 2

    shutil.rmtree("first")
    Path("fourth").mkdir()
    back = cli("rollback", "--name=m", "--to", store, "--json", cwd="fourth")
    assert back.json["version"] == 3, back.stderr
    listed = cli("history", "--name=m", "--to", store, "--json", cwd="fourth").json
    assert [(r["version"], r["restored_from"]) for r in listed["releases"]] == [(1, None), (2, None), (3, 1)]
    assert "no earlier release" in cli("rollback", "--name=m", "--to", store, cwd="fourth").stderr
    assert [path.name for path in store.iterdir()] == ["m"]
    assert not [p for p in Path("shared/.build-repo").rglob("*") if p.suffix == ".npz"]
    with serve(store) as server:
        assert factor_served(server.client) == 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [("build-repo dep", "deploy"), ("build-repo --conf", "--config"), ("build-repo build ra", "ranker"),
     ("build-repo build --env p", "prod"), ("build-repo --model m.py --server em", "embedded")],
)  # fmt: skip
def test_completion(line, expected, monkeypatch):
    write("build-repo.toml", '[models.ranker]\nmodel = "r.py"\n[env.prod.defaults]')
    assert "build-repo" in cli("completion", "zsh").stdout
    variables = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": len(line), "_ARGCOMPLETE_STDOUT_FILENAME": "out"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    cli(afresh=True)
    assert Path("out").read_text().split() == [expected]
