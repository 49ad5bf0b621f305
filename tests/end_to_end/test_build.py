"""Whole builds, on the real Triton."""

import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DOUBLE, ROOT, SEARCH, UNPROBED, build_cli, cli, import_file, scaling_graph, serve, write

import repo_builder
from repo_builder.lab.repository import Repository
from repo_builder.release import history
from repo_builder.system import files
from repo_builder.triton import config
from repo_builder.workspace import Workspace

SLOW_DOUBLE = (
    DOUBLE.replace("x * np.float32(factor)", "(time.sleep(0.01), x * np.float32(factor))[1]") + "import time\n"
)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def served_answer(*args, name="m", repository="model_repository"):
    with serve(repository) as server, repo_builder.connect(server.grpc_url, name) as served:
        return served(*args)


def test_every_route_passes_on_an_ordinary_model(linear):
    assert linear.code == 0, linear.stderr
    passing = {name for name, c in linear.candidates.items() if c["status"] in ("passed", "promoted")}
    assert passing >= {"onnx-fp32", "onnx-legacy-fp32", "torchscript-fp32", "torchscript-trace-fp32", "python-fp32"}
    assert linear.candidates["tensorrt-fp32"]["status"] == "skipped"
    assert "GPU" in linear.candidates["tensorrt-fp32"]["reason"]


def test_json_is_alone_on_stdout_and_complete(linear):
    result = linear.json
    assert "chatter from the model file" in linear.stderr
    assert (result["schema_version"], result["model"], result["version"], result["error"]) == (1, "linear", 1, None)
    assert result["server"] == "embedded"
    winner = linear.candidates[result["promoted"]]
    assert (winner["status"], winner["precision"], winner["reason"]) == ("promoted", "fp32", None)
    assert winner["max_abs_error"] < 1e-5
    assert winner["throughput"] > 0 < winner["p99_ms"]


def test_the_repository_holds_one_plain_model(linear):
    repository = Path(linear.json["repository"])
    assert [path.name for path in repository.iterdir()] == ["linear"]
    assert (repository.parent / ".build-repo" / repository.name / "linear" / "releases" / "1").is_dir()
    parsed = config.parse((repository / "linear" / "config.pbtxt").read_text())
    assert parsed.max_batch_size == linear.json["max_batch_size"] >= 8
    assert parsed.HasField("dynamic_batching")
    assert [(t.name, list(t.dims)) for t in parsed.input] == [("x", [4]), ("gate", [1])]
    assert [(t.name, list(t.dims)) for t in parsed.output] == [("logits", [3]), ("best", [1])]
    first_row = import_file(linear.model).get_dataloader()[0][0][0]
    assert (repository / "linear" / "warmup" / "input_0").read_bytes() != first_row.numpy().tobytes()


@pytest.mark.parametrize("protocol", ["grpc_url", "http_url"])
def test_connect_is_called_like_the_native_model_from_many_threads(linear, linear_server, protocol):
    native = import_file(linear.model).get_model()
    served = repo_builder.connect(getattr(linear_server, protocol), "linear")
    calls = [(torch.randn(n, 4), torch.rand(n)) for n in (1, 2, 3, 40) * 8]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda call: served(call[0], gate=call[1]), calls))
    for call, answer in zip(calls, answers, strict=True):
        torch.testing.assert_close(answer, native(*call))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((np.zeros((1, 4), "f4"),), "gate is missing"),
        ((np.zeros((1, 4)), np.zeros(1, "f4")), "x is float64, but the model takes float32"),
        ((np.zeros(4, "f4"), np.zeros(1, "f4")), "x has rank 1"),
        ((1, 2, 3), "takes 2 positional arguments"),
    ],
)
def test_connect_explains_a_wrong_call(linear, linear_server, args, cause):
    with pytest.raises(repo_builder.UsageError, match=cause):
        repo_builder.connect(linear_server.grpc_url, "linear")(*args)


def test_connect_explains_a_wrong_address_or_name(linear, linear_server):
    with pytest.raises(repo_builder.UsageError, match="Its models: linear"):
        repo_builder.connect(linear_server.grpc_url, "other")
    with pytest.raises(repo_builder.UnavailableError, match="its gRPC port"):
        repo_builder.connect(linear_server.http_url.removeprefix("http://"), "linear")


@pytest.mark.builds
def test_the_fastest_candidate_wins_if_it_is_right():
    run = build_cli(write("m.py", SLOW_DOUBLE), SEARCH, "--candidate", scaling_graph("fast.onnx", 2.0))
    assert run.json["promoted"] == "onnx-file-fast"


def serve_another_graph(monkeypatch, name, write_graph):
    """Whenever this candidate is laid out for the server, its graph gives way to what `write_graph` puts there."""

    def tampering(write):
        def tampered(self, candidate, *arguments):
            layout = write(self, candidate, *arguments)
            if candidate.name == name:
                (graph,) = layout.tuned[0].glob("*/model.onnx")
                graph.unlink()
                write_graph(graph)
            return layout

        return tampered

    for method in ("write_trial", "write_final"):
        monkeypatch.setattr(Repository, method, tampering(getattr(Repository, method)))


def test_the_fastest_candidate_is_not_promoted_if_it_answers_wrongly_when_served(monkeypatch):
    """The same build as above, but what the server loads is 1% off. Only the served check can notice."""
    serve_another_graph(monkeypatch, "onnx-file-fast", lambda path: scaling_graph(path, 2.02, names=("x", "output__0")))
    result = repo_builder.build(write("m.py", SLOW_DOUBLE), candidate=scaling_graph("fast.onnx", 2.0), time_budget=1)
    wrong = next(candidate for candidate in result.candidates if candidate.name == "onnx-file-fast")
    assert (result.promoted, wrong.status, wrong.stage) == ("python-fp32", "failed", "served")
    assert "off by" in wrong.reason
    np.testing.assert_array_equal(served_answer(X), X * 2)


@pytest.mark.slow
def test_a_file_that_the_server_cannot_load_is_blamed_alone_among_those_loaded_with_it(monkeypatch):
    serve_another_graph(monkeypatch, "onnx-file-torn", lambda path: path.write_bytes(b"torn"))
    files = [scaling_graph(name, 2.0) for name in ("torn.onnx", "whole.onnx")]
    result = repo_builder.build(write("m.py", SLOW_DOUBLE), candidate=files, time_budget=1)
    assert {c.name: c.stage for c in result.candidates if c.status == "failed"} == {"onnx-file-torn": "served"}
    assert result.promoted == "onnx-file-whole"


@pytest.mark.builds
def test_a_failure_is_saved_with_a_command_that_reproduces_it():
    run = build_cli(write("m.py", DOUBLE), "--candidate", scaling_graph("off.onnx", 2.002))
    wrong = run.candidates["onnx-file-off"]
    assert (wrong["status"], wrong["stage"]) == ("failed", "exported")
    assert wrong["worst_sample"].startswith("sample ")
    assert wrong["reproduce"] in Path(wrong["log"]).read_text()
    again = cli(*shlex.split(wrong["reproduce"])[1:], "--json")
    assert (again.code, again.json["reason"]) == (1, wrong["reason"])
    assert np.load(again.json["input"])["arr_0"].shape == (1, 3)


@pytest.mark.builds
@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--rtol", "0.01"], "promoted"),
        (["--atol", "0.01"], "promoted"),
        (["--atol", "1e-5"], "failed"),
        (["--rtol", "0.01", "--max-l2", "1e-4"], "failed"),
    ],
)
def test_stated_tolerances_decide(flags, status):
    run = build_cli(
        write("m.py", DOUBLE), "--candidate", scaling_graph("a.onnx", 2.002), "--only", "onnx-file-a", *flags
    )
    assert run.candidates["onnx-file-a"]["status"] == status


def test_rebuilds_make_new_versions_and_a_failed_one_changes_nothing():
    model = write("m.py", DOUBLE)
    assert build_cli(model, UNPROBED).json["version"] == 1
    assert build_cli(model, UNPROBED, "--factor", "3").json["version"] == 2
    before = files.hashes(Path("model_repository"))
    assert not any(path.startswith("m/1/") for path in before)

    write("m.py", DOUBLE + "def get_verify_function():\n    return lambda served, expected: False\n")
    run = build_cli(model, UNPROBED)
    assert (run.code, run.json["promoted"], run.json["version"]) == (1, None, None)
    assert "verify function" in run.candidates["python-fp32"]["reason"]
    assert files.hashes(Path("model_repository")) == before
    np.testing.assert_array_equal(served_answer(X), X * 3)


@pytest.mark.builds
def test_a_random_model_needs_a_verify_function_which_gets_one_dict_per_sample():
    noisy = DOUBLE.replace("x * np.float32(factor)", "x + np.random.rand(*x.shape).astype('f4')")
    refused = build_cli(write("m.py", noisy))
    assert refused.code == 1
    assert "draws random numbers from NumPy" in refused.json["error"]
    assert not Path("model_repository").exists()

    verify = """
def get_verify_function():
    def verify(served, expected):
        assert [y["output__0"].shape for y in served] == [(1, 3), (2, 3), (3, 3)]
        return all(abs(a["output__0"] - b["output__0"]).max() < 1 for a, b in zip(served, expected))
    return verify
"""
    accepted = build_cli(write("m.py", noisy + verify))
    assert (accepted.code, accepted.json["max_batch_size"]) == (0, 0)


def test_folders_that_we_did_not_write_are_never_lost():
    write("model_repository/other/config.pbtxt", "another team's")
    write("model_repository/m/7/model.py", "hand-written")
    refused = build_cli(write("m.py", DOUBLE), UNPROBED)
    assert refused.code == 2
    assert "--force" in refused.json["error"]
    assert build_cli("m.py", UNPROBED, "--force").json["version"] == 8
    assert Path("model_repository/other/config.pbtxt").read_text() == "another team's"
    assert [path.read_text() for path in Path(".build-repo").glob("*/m/replaced/*/7/model.py")] == ["hand-written"]


@pytest.mark.builds
def test_two_builds_at_once_make_two_whole_releases():
    model = write("m.py", DOUBLE)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda factor: build_cli(model, UNPROBED, "--factor", factor), (3, 5)))
    factors = {run.json["version"]: factor for run, factor in zip(runs, (3, 5), strict=True)}
    assert sorted(factors) == [1, 2]
    workspace = Workspace(Path("model_repository"), "m")
    releases = [*history.releases(workspace), history.promoted(workspace)]
    assert [(release.manifest.version, release.damage()) for release in releases] == [(1, None), (2, None), (2, None)]
    np.testing.assert_array_equal(served_answer(X), X * factors[2])


@pytest.mark.slow
def test_a_route_that_crashes_or_hangs_costs_one_candidate():
    text = """
    import os, time, torch

    class Model(torch.nn.Module):
        def forward(self, x):
            if not torch.jit.is_scripting():
                self.misbehave()
            return x + 1

        @torch.jit.unused
        def misbehave(self) -> None:
            if torch.onnx.is_in_onnx_export():
                os.abort()
            if torch.jit.is_tracing():
                time.sleep(1000)

    def get_model(): return Model()
    def get_dataloader(): return [torch.randn(2, 3)]
    """
    only = "onnx-legacy-fp32,torchscript-trace-fp32,torchscript-fp32"
    run = build_cli(write("m.py", text), "--only", only, "--step-timeout", "25")
    assert run.json["promoted"] == "torchscript-fp32"
    crashed, hung = run.candidates["onnx-legacy-fp32"], run.candidates["torchscript-trace-fp32"]
    assert "SIGABRT" in crashed["reason"]
    assert "misbehave" in Path(crashed["log"]).read_text()
    assert "--step-timeout" in hung["reason"]
    assert "--only=torchscript-trace-fp32" in hung["reproduce"]


def test_an_onnx_file_is_a_source_and_is_held_to_what_triton_loads():
    scaling_graph("net.onnx", 4.0, names=("input.1", "out:0"), opset=23)
    run = build_cli(write("m.py", DOUBLE.replace("lambda x: x * np.float32(factor)", "'net.onnx'")))
    assert run.candidates["onnx-fp32"]["status"] in ("passed", "promoted")
    assert run.candidates["python-fp32"]["status"] in ("passed", "promoted")
    assert run.candidates["torchscript-fp32"]["status"] == "skipped"
    np.testing.assert_array_equal(served_answer(X)["out:0"], X * 4)


@pytest.mark.slow
def test_a_torchscript_file_is_a_source_and_a_candidate():
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
    torch.jit.script(module).save("net.pt")  # in training mode
    model = write("m.py", DOUBLE.replace("lambda x: x * np.float32(factor)", "'net.pt'"))
    run = build_cli(model, "--candidate", "net.pt")
    passing = {name for name, c in run.candidates.items() if c["status"] in ("passed", "promoted")}
    assert passing >= {"onnx-fp32", "torchscript-fp32", "torchscript-file-net", "python-fp32"}
    torch.testing.assert_close(served_answer(torch.from_numpy(X)), module.eval()(torch.from_numpy(X)))


@pytest.mark.builds
def test_a_closure_in_memory_with_samples_from_an_endless_generator():
    weights = np.random.default_rng().standard_normal((3, 2)).astype(np.float32)

    def samples():
        while True:
            yield np.random.default_rng().standard_normal((2, 3)).astype(np.float32)

    result = repo_builder.build(
        lambda x: x @ weights, samples(), name="m", batch_sizes=[1, 4], max_samples=5, time_budget=0.2
    )
    assert (result.version, len(result.reference.samples)) == (1, 5)
    np.testing.assert_allclose(served_answer(X), X @ weights, rtol=1e-5, atol=1e-6)


@pytest.mark.builds
def test_unseeded_weights_are_captured_and_served_without_the_source_tree():
    write("src/parts.py", "import torch\nSHIFT = torch.randn(2)\ndef shift(y): return y + SHIFT\n")
    text = """
    import torch, parts

    class Model(torch.nn.Linear):
        def forward(self, x): return parts.shift(super().forward(x))

    def get_model():
        model = Model(3, 2)
        torch.save(model(torch.ones(1, 3)).detach(), "answer.pt")
        return model

    def get_dataloader(): return [torch.randn(2, 3) for _ in range(3)]
    """
    run = build_cli(write("src/m.py", text), UNPROBED, "--backends", "python")
    assert run.json["promoted"] == "python-fp32"
    assert re.search(r"^torch==[\d.]+$", Path("model_repository/m/1/requirements.txt").read_text(), re.MULTILINE)
    assert "requirements.txt" in run.stderr
    subprocess.run(["rm", "-r", "src", ".build-repo"], check=True)
    torch.testing.assert_close(served_answer(torch.ones(1, 3)), torch.load("answer.pt"))


@pytest.mark.builds
def test_a_model_that_cannot_be_pickled_is_served_from_its_source():
    text = DOUBLE.replace(
        "lambda x: x * np.float32(factor)", "lambda x: x * np.float32(factor + len(DB.execute('select 1').fetchone()))"
    )
    run = build_cli(
        write("m.py", text + "import sqlite3\nDB = sqlite3.connect(':memory:', check_same_thread=False)\n"),
        UNPROBED,
        "--factor",
        "4",
    )
    assert run.json["promoted"] == "python-source-fp32"
    np.testing.assert_array_equal(served_answer(X), X * 5)


def test_the_numpy_example_builds_and_the_terminal_shows_the_verdict():
    run = cli("--model", ROOT / "examples/numpy_function.py", "--time-budget", "1", afresh=True)
    assert run.code == 0, run.stderr
    assert re.search(r"python-fp32 +promoted +0 +[\d,.]+ +[\d.]+ +1\.00x", run.stdout)
    assert run.stdout.endswith("Next: build-repo serve model_repository\n")
    assert "\x1b" not in run.stdout + run.stderr


@pytest.mark.builds
def test_a_model_that_does_not_survive_a_fork_is_converted_and_no_route_disturbs_the_next():
    text = """
    import os, torch

    LOADED_IN = os.getpid()

    class Model(torch.nn.Module):
        def forward(self, x, *, gain=2.0):
            if not torch.jit.is_scripting():
                self.refuse_a_fork()
            if (x == -7777).any():
                return x
            return x * gain

        @torch.jit.unused
        def refuse_a_fork(self) -> None:
            assert os.getpid() == LOADED_IN

    def get_model(): return Model()
    def get_dataloader(): return [torch.randn(2, 3)]
    """
    run = build_cli(write("m.py", text), "--only", "torchscript-fp32,torchscript-trace-fp32")
    assert run.json["promoted"] == "torchscript-fp32", run.stderr
    assert "at m.py:10 (`if (x == -7777).any():`)" in run.candidates["torchscript-trace-fp32"]["reason"]
