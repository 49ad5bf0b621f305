"""The hard models and the examples on NVIDIA's own backends, in the Triton installation that TRITON_DIR names."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, UNTIMED, build_cli, cli, import_file, serve, write
from judging import CASES, NO_GRAPH, assert_served_rightly
from neighbours import BAG
from releases import factor_served, release, steady_load
from streams import GRU, READER, READER_STATES, assert_bad_steps_fail_alone, assert_sequences_are_right

from repo_builder.servers import local
from repo_builder.triton.client import RequestError

pytestmark = pytest.mark.native
HOME = Path(os.environ.get("TRITON_DIR", "/opt/tritonserver"))
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if "def get_model" in path.read_text()]


@pytest.fixture(scope="module", autouse=True)
def _has_native_backends():
    assert not local.obstacle(HOME), "Set TRITON_DIR."
    for backend in ("onnxruntime", "pytorch"):
        assert (HOME / "backends" / backend / f"libtriton_{backend}.so").is_file()


def built_on_both(path, *words):
    """The two builds. What the embedded server promoted is in embedded/. The second build takes its exports."""
    first = build_cli(path, "--server=embedded", *words)
    assert first.code == 0, first.stderr
    shutil.copytree("model_repository", "embedded")
    second = build_cli(path, "--triton-dir", HOME, *words)
    assert (second.code, second.json["server"]) == (0, "local"), second.stderr
    return first, second


def passing(run):
    return {name for name, candidate in run.candidates.items() if candidate["status"] in ("passed", "promoted")}


def assert_the_stand_ins_were_no_kinder(first, second):
    assert {name: second.candidates.get(name, {}).get("reason") for name in passing(first) - passing(second)} == {}


@pytest.mark.parametrize("name", CASES)
def test_hard_model(name):
    case = import_file(path := ROOT / "tests/cases" / f"{name}.py")
    if case.EXPECT == "refused":
        assert "disagrees with itself" in build_cli(path, "--triton-dir", HOME).json["error"]
        return
    first, second = built_on_both(path)
    assert (second.json["max_batch_size"] > 0) == (case.EXPECT != "unbatched")
    assert any(not passed.startswith(("python", "split")) for passed in passing(second)) == (name not in NO_GRAPH)
    for repository in ("embedded", "model_repository"):
        assert_served_rightly(path, case.get_holdout(), getattr(case, "TOLERANCE", 2e-3), repository, triton_dir=HOME)
    assert_the_stand_ins_were_no_kinder(first, second)


@pytest.mark.xdist_group("large")  # one at a time, for their memory
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path):
    for package in re.findall(r"needs `pip install (\w+)`", path.read_text()):
        pytest.importorskip(package)
    words = re.findall(r"build-repo --model \S+ (--.*)", path.read_text())  # as its own docstring builds it
    first, second = built_on_both(path, *(words := " ".join(words).split()))
    with serve("embedded", triton_dir=HOME) as server:
        checked = cli("check", "--model", path, "--url", server.grpc_url, "--json", *words)
    assert checked.json["passed"], checked.stderr
    assert_the_stand_ins_were_no_kinder(first, second)


@pytest.mark.parametrize("to", [(), ("--to", "served")])
def test_deploys_between_the_backends_lose_no_request(to):
    Path("served").mkdir()
    with serve("served", triton_dir=HOME) as server:
        release(2)
        assert cli("deploy", "--url", server.grpc_url, *to).code == 0
        with steady_load(server.grpc_url) as outcomes:
            for factor, kind, code in [(3, "torchscript", 0), (5, "failing", 1), (4, "onnx", 0)]:
                release(factor, kind=kind)
                assert cli("deploy", "--url", server.grpc_url, *to).code == code
        assert factor_served(server.client) == 4
    assert outcomes.keys() <= {2, 3, 4}


@pytest.mark.parametrize("candidate", ["onnx-fp32", "onnx-legacy-fp32", "python-fp32"])
def test_interleaved_sequences(candidate):
    run = build_cli(path := write("m.py", GRU), "--state=h=h", "--only", candidate, "--triton-dir", HOME)
    assert run.json["max_batch_size"], run.stderr
    with serve(triton_dir=HOME) as server:
        assert_sequences_are_right(server.grpc_url, path)


def test_an_estimator_with_strings():
    models = ROOT / "tests/sources/models/estimators.py"
    run = build_cli(models, "--which", "forest on a table with text", "--only=onnx-fp32", "--triton-dir", HOME)
    assert run.json["promoted"], run.stderr


def promote(text, candidate, *words):
    """The model file. Its batcher waits for company, so that requests which are sent together are merged."""
    block = "sequence_batching { oldest { %s } }" if words else "dynamic_batching { %s }"
    config = write("waiting.pbtxt", block % "max_queue_delay_microseconds: 3000")
    flags = ["--only", candidate, "--config", config, "--triton-dir", HOME, *UNTIMED, *words]
    run = build_cli(path := write("m.py", text), *flags)
    assert run.json["max_batch_size"] >= 8, run.stderr
    return path


def network_of(model):
    """The step that merges."""
    batchers = ("dynamic_batching", "sequence_batching")
    (network,) = [one for one in (model, *model.steps()) if any(map(one.config.HasField, batchers))]
    return network


def assert_it_has_merged(model):
    statistics = network_of(model).statistics()
    assert statistics.execution_count < statistics.inference_count / 2


def assert_only_the_bad_fail(model, requests, wanted, name):
    """`wanted` has each request's answer, or None. `name` is of the input that is bad."""
    for got, want in zip(model.outcomes(requests), wanted, strict=True):
        if want is None:
            assert isinstance(got, RequestError)
            assert name in str(got)
        else:
            assert not isinstance(got, RequestError), got
            np.testing.assert_allclose(next(iter(got.values())).ravel(), want.ravel(), atol=1e-4)
    assert_it_has_merged(model)


@pytest.mark.parametrize("candidate", ["onnx-fp32", "torchscript-trace-fp32"])
def test_a_bad_id_fails_alone(candidate):
    native = import_file(promote(BAG, candidate)).get_model()
    ids = np.random.default_rng(0).integers(100, size=(400, 1, 6))
    wanted = [native(torch.from_numpy(row))["y"].detach().numpy() for row in ids]
    for number in range(3, 400, 8):
        ids[number, 0, 2] = (100, -1, 7_654_321)[number % 3]
        wanted[number] = None
    requests = [{"ids": row} for row in ids]
    with serve(triton_dir=HOME) as server:
        model = server.client.model("m")
        assert_only_the_bad_fail(model, requests, wanted, "ids")
        # Without its guard, the backend does fail good requests.
        unguarded = network_of(model).outcomes(requests)
        assert any(
            isinstance(got, RequestError) for got, want in zip(unguarded, wanted, strict=True) if want is not None
        )


@pytest.mark.parametrize("candidate", ["onnx-fp32", "python-fp32"])
def test_a_bad_step_fails_alone(candidate):
    path = promote(READER, candidate, *READER_STATES)
    with serve(triton_dir=HOME) as server:
        assert_bad_steps_fail_alone(model := server.client.model("m"), path)
        assert_it_has_merged(model)
