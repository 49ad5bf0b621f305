"""A bad request among good ones fails alone, whatever serves the model."""

import os
import re
import shutil
from pathlib import Path

import fil_stand_in
import pytest
from helpers import UNTIMED, build_cli, cli, serve, write
from neighbours import BAG, MODELS, assert_bad_requests_fail_alone, build_and_send_bad_requests, built

import repo_builder
from repo_builder.commands import archive
from repo_builder.triton import config

ONNX = MODELS["onnx"]


@pytest.mark.parametrize(
    "which",
    [
        "onnx",
        *(
            pytest.param(which, marks=pytest.mark.slow)
            for which in ("estimator", "unmerged", "torchscript", "aoti", "verdict", "alone", "staged", "split")
        ),
    ],
)
def test_a_bad_request_fails_alone(which):
    build_and_send_bad_requests(which)


@pytest.mark.slow
def test_the_step_that_makes_fils_features_is_its_guard(home):
    fil_stand_in.install(home)
    build_and_send_bad_requests("fil", home)


def without_its_guard(name):
    """The network of the promoted model, as a model of this name in a repository of its own."""
    (network,) = Path("model_repository").glob("m.*.network")
    folder = shutil.copytree(network, Path("unguarded", name))
    parsed = config.read(folder)
    parsed.name = name
    parsed.dynamic_batching.max_queue_delay_microseconds = 20_000
    (folder / config.FILE).unlink()
    (folder / config.FILE).write_text(config.unparse(parsed))
    return folder


@pytest.mark.slow
def test_the_gate_fails_a_model_whose_guard_is_gone_and_adoption_gives_it_one():
    built(ONNX)
    folder = without_its_guard("m")
    with serve("unguarded") as server:
        run = cli("check", "--model=m.py", "--url", server.grpc_url)
    assert run.code == 1
    assert "fails when it is merged with a bad request" in run.stdout + run.stderr

    run = build_cli(folder, "--output=adopted", "--only=original-fp32,onnx-fp32", *UNTIMED)
    assert run.code == 0, run.stderr
    assert {candidate["status"] for candidate in run.candidates.values()} == {"passed", "promoted"}
    assert build_cli(folder, "--output=adopted", "--only=onnx-fp32", *UNTIMED).code == 0
    with serve("adopted") as server:
        assert assert_bad_requests_fail_alone(server.client.model("m"), ONNX)


@pytest.mark.slow
def test_a_guarded_model_gets_every_command():
    built(ONNX)
    assert cli("pack", "--output-path=m.zip").code == 0
    assert "--load-model=m" in cli("manifests", "--kind=kubernetes", "--storage-uri=s3://b/r").stdout
    assert cli("compare", "--concurrency=2", "--interval=0.3", "--json").json["error"] is None
    request = ONNX.request(0, is_bad=False)
    Path("empty").mkdir()
    with serve("empty") as server:
        url = ("--url", server.grpc_url)
        assert cli("deploy", *url).code == 0
        assert cli("check", "--model=m.py", *url, "--json").json["passed"]
        with repo_builder.connect(server.grpc_url, "m") as model:
            first = model(**request)["y"]
        assert build_cli("m.py", "--only=onnx-fp32", *UNTIMED, "--seed=1").code == 0
        assert cli("deploy", *url).code == 0
        assert server.client.model("m")(request)["y"].tolist() != first.tolist()
        assert cli("rollback", *url).code == 0
        assert server.client.model("m")(request)["y"].tolist() == first.tolist()
        assert assert_bad_requests_fail_alone(server.client.model("m"), ONNX)

    pack_without_guards(Path("m.zip"), Path("old.zip"))
    for package in ("m", "old"):
        run = cli(f"--package={package}.zip", f"--output={package}", "--only=onnx-fp32", "--time-budget=0.2", *UNTIMED)
        assert run.code == 0, run.stderr
        with serve(package) as server:
            assert assert_bad_requests_fail_alone(server.client.model("m"), ONNX)


def pack_without_guards(source, target):
    """As 0.1.0 would have written it."""
    Path("opened").mkdir()
    with archive.opened(source) as package:
        names = [name for name in package.names if not re.search("/(guard|network)/", name)]
        package.extract(names, Path("opened"))
    for candidate in package.index["result"]["candidates"]:
        if candidate["artifact"]:
            del candidate["artifact"]["guard"]
    archive.write(target, package.index, {name: Path("opened", name) for name in names})


@pytest.mark.slow
def test_a_pipeline_keeps_its_members_guards():
    write("bag.py", BAG)
    write("half.py", "import numpy as np\ndef get_model(): return lambda y: {'z': y / 2}\n"
          "def get_dataloader(): return [np.float32([[1, 2, 3], [4, 5, n]]) for n in range(3)]")  # fmt: skip
    models = 'bag = { model = "bag.py", only = "onnx-fp32" }\nhalf.model = "half.py"'
    write("build-repo.toml", f'[models]\n{models}\n[pipelines.m]\nsteps = [{{ model = "bag" }}, {{ model = "half" }}]')
    run = cli("build", "--time-budget=0.2", *UNTIMED)
    assert run.code == 0, run.stderr
    with serve() as server:
        assert assert_bad_requests_fail_alone(server.client.model("m"), ONNX)


@pytest.mark.native
@pytest.mark.parametrize("which", ["estimator", "unmerged", "verdict", "alone", "staged", "split"])
def test_a_bad_request_fails_alone_on_nvidias_backends(which):
    """`test_native.py` has the plain guards."""
    build_and_send_bad_requests(which, Path(os.environ.get("TRITON_DIR", "/opt/tritonserver")))
