"""An adopted folder keeps its files and its version numbers, through rebuilds, rollbacks and deployments."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest
from hand_written import X, adopt, graph, tensors
from helpers import UNPROBED, build_cli, cli, serve, write
from releases import triton_in_mode

from repo_builder.system import files
from repo_builder.triton.client import Client

PYTHON = f'backend: "python" max_batch_size: 8\n{tensors([3])}'
ONNX = f'backend: "onnxruntime" max_batch_size: 8\n{tensors([3])}'
MODEL = """
import subprocess
from pathlib import Path
import triton_python_backend_utils as pb

def number(file, default):
    return float(file.read_text()) if file.exists() else default

class TritonPythonModel:
    def initialize(self, args):
        home, version = Path(args["model_repository"]), args["model_version"]
        self.factor = {factor}

    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x * self.factor)]) for x in xs]
"""


def factors(client, name="m"):
    """What each version that is ready multiplies by."""
    ready = [entry.version for entry in client._statistics(name, "")]
    return {int(v): round(float(client.model(name, v)({"x": X})["y"][0, 0] / X[0, 0]), 3) for v in ready}


def served(name="m"):
    with serve() as server:
        return factors(server.client, name)


@pytest.mark.builds
def test_dotfiles_programs_and_empty_folders_stay_and_a_git_folder_does_not():
    factor = 'number(home / ".factor", 1) * number(home / "1/.conf/factor", 1) * float(subprocess.check_output(home / "seven"))'  # noqa: E501
    write("old/m/config.pbtxt", PYTHON)
    write("old/m/1/model.py", MODEL.format(factor=f'{factor} * (home / "scratch").is_dir()'))
    for name, content in {".factor": "3", "1/.conf/factor": "5", ".git/config": "a key", "manifest.json": "{}"}.items():
        write(f"old/m/{name}", content)
    write("old/m/seven", "#!/bin/sh\necho 7\n").chmod(0o755)
    Path("old/m/scratch").mkdir()
    run, _ = adopt("m", "--only=original-fp32")
    assert served() == {1: 105}
    assert not Path("model_repository/m/.git").exists()
    assert Path("model_repository/m/manifest.adopted.json").read_text() == "{}"
    assert "m/.git is left out" in " ".join(run.json["notes"])
    assert cli("deploy", "--to", "store").code == 0
    assert os.access("store/m/seven", os.X_OK)


@pytest.mark.builds
def test_a_model_that_falls_back_without_a_file_beside_its_folder_is_not_promoted():
    write("old/m/config.pbtxt", PYTHON)
    write("old/m/1/model.py", MODEL.format(factor='number(home.parent / "common/factor", 1)'))
    write("old/common/factor", "3")
    run = build_cli("old/m", UNPROBED, "--only=original-fp32")
    assert (run.code, run.candidates["original-fp32"]["stage"]) == (1, "served")


@pytest.mark.slow
def test_a_model_that_knows_its_number_keeps_it_in_every_release_and_on_a_live_server():
    write("old/m/config.pbtxt", PYTHON + 'model_warmup { batch_size: 2 inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 zero_data: true } } }')  # fmt: skip  # noqa: E501
    write("old/m/1/model.py", MODEL.format(factor='float((home / "1/factor").read_text())'))
    with triton_in_mode(Path("live").absolute(), "--model-control-mode=explicit") as (grpc, _):
        client = Client(grpc)
        for release, factor in enumerate((2, 3), 1):
            write("old/m/1/factor", str(factor))
            run, _ = adopt("m", "--only=original-fp32")
            assert (run.json["version"], run.json["served_versions"]) == (release, [1])
            done = cli("deploy", "--url", grpc)
            assert done.code == 0, done.stderr
            assert factors(client) == {1: factor}
        assert cli("rollback", "--url", grpc).code == 0
        assert factors(client) == {1: 2}
        client.close()
    assert "as version 1" in cli("rollback").stdout
    assert Path("model_repository/m/1/factor").read_text() == "2"


def test_every_served_version_answers_as_it_did_and_the_others_stay_unserved():
    for version in (1, 2, 4, 5):
        graph("m", ONNX + "version_policy { specific { versions: [2, 4] } }", version, factor=10 * version)
    run, promoted = adopt("m")
    assert "several versions" in run.candidates["onnx-fp32"]["reason"]
    assert run.candidates["original-tuned-fp32"]["status"] in ("passed", "promoted")
    assert list(promoted.version_policy.specific.versions) == [2, 4]
    assert files.hashes(Path("model_repository/m/5")) == files.hashes(Path("old/m/5"))
    with triton_in_mode(Path("model_repository").absolute()) as (grpc, _), contextlib.closing(Client(grpc)) as client:
        assert factors(client) == {2: 20, 4: 40}


@pytest.mark.builds
def test_a_converted_model_takes_the_place_of_the_served_version():
    for version in (1, 2, 3):
        graph("m", ONNX + "version_policy { specific { versions: 2 } }", version, factor=version)
    write("old/m/2/.notes", "kept")
    run, _ = adopt("m", "--only=onnx-fp32")
    assert (run.json["version"], served()) == (2, {2: 2})
    assert files.hashes(Path("old/m")).keys() <= files.hashes(Path("model_repository/m")).keys()
    assert "-version_policy" not in run.json["config_difference"]
    refused = build_cli("old/m", "--config", '{"version_policy": {"all": {}}}')
    assert (refused.code, "other versions" in refused.stderr) == (2, True)


@pytest.mark.builds
def test_batching_is_not_turned_on_where_it_would_change_an_older_versions_answers():
    write("old/m/config.pbtxt", PYTHON + "version_policy { all {} }")
    write("old/m/1/model.py", MODEL.format(factor=2).replace("x * self.factor", "x * self.factor * len(requests)"))
    write("old/m/2/model.py", MODEL.format(factor=3))
    run, promoted = adopt("m", "--only=original-fp32,original-tuned-fp32")
    assert run.candidates["original-tuned-fp32"]["reason"].startswith("version 1: ")
    assert not promoted.HasField("dynamic_batching")


@pytest.mark.slow
def test_an_ensemble_calls_two_versions_of_one_step():
    for version in (2, 3, 5):
        graph("times", ONNX + "version_policy { all {} }", version, factor=version)
    step = 'step {{ model_name: "times" model_version: {} input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'  # noqa: E501
    steps = "ensemble_scheduling {" + step.format(2, "x", "between") + step.format(-1, "between", "y") + "}"
    write("old/m/config.pbtxt", f'platform: "ensemble" max_batch_size: 8\n{tensors([3])}{steps}')
    Path("old/m/7").mkdir()
    adopt("m", "--only=original-tuned-fp32")
    with triton_in_mode(Path("live").absolute(), "--model-control-mode=explicit") as (grpc, _):
        done = cli("deploy", "--url", grpc)
        assert done.code == 0, done.stderr
        with contextlib.closing(Client(grpc)) as client:
            assert (factors(client), factors(client, "times")) == ({7: 10}, {2: 2, 3: 3, 5: 5})


@pytest.mark.builds
def test_an_output_that_the_config_reshapes_keeps_its_shape():
    write("old/m/config.pbtxt", PYTHON.rpartition("dims")[0] + "dims: 1 reshape { } } ]")
    write("old/m/1/model.py", MODEL.format(factor=2).replace("x * self.factor", "x.sum(1)"))
    adopt("m", "--only=original-fp32")
    with serve() as server:
        y = server.client.infer("m", "", {"x": X}).as_numpy("y")
    np.testing.assert_allclose(y, X.sum(1, keepdims=True), rtol=1e-6)
