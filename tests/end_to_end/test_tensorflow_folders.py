"""Folders for the TensorFlow backend, which NVIDIA has dropped."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_folders
from hand_written import X, adopt
from helpers import UNPROBED, UNTIMED, build_cli, serve
from tensorflow_folders import WEIGHTS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tensorflow_folders")]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    subprocess.run([sys.executable, "-B", tensorflow_folders.__file__], cwd=folder, check=True, capture_output=True)
    return folder / "old"


@pytest.fixture(autouse=True)
def old(written):
    shutil.copytree(written, "old")


def answer(name, version, inputs):
    with serve() as server:
        return server.client.model(name, version)(inputs)


def test_a_saved_model_with_no_config_keeps_the_tensors_that_its_backend_gave_it():
    _, promoted = adopt("saved", "--only=onnx-fp32", *UNTIMED)
    assert promoted.backend == "onnxruntime"
    dims = {tensor.name: list(tensor.dims) for tensor in (*promoted.input, *promoted.output)}
    assert dims == {"scale": [1], "x": [3], "best": [1], "y": [2]}
    assert [file.name for file in Path("model_repository/saved/2").iterdir()] == ["model.onnx"]
    scale = np.array([[2], [3]], np.float32)
    outputs = answer("saved", "2", {"x": X, "scale": scale})
    np.testing.assert_allclose(outputs["y"], np.tanh(X @ WEIGHTS) * scale, atol=1e-5)
    np.testing.assert_allclose(outputs["best"], outputs["y"].max(1, keepdims=True))


def test_a_saved_model_that_holds_an_optimizer_builds_as_a_file_too():
    run = build_cli("old/saved/2/model.savedmodel", "--name=m", "--only=onnx-fp32", UNPROBED, *UNTIMED)
    assert run.json["promoted"] == "onnx-fp32", run.stderr


def test_a_graphdef_becomes_onnx():
    _, promoted = adopt("frozen", "--only=onnx-fp32", *UNTIMED)
    assert promoted.backend == "onnxruntime"
    np.testing.assert_allclose(answer("frozen", "1", {"in/x": X})["y"], np.tanh(X @ WEIGHTS), atol=1e-5)


def test_what_onnx_lacks_stays_in_tensorflow_on_the_python_backend():
    run, promoted = adopt("words", "--only=onnx-fp32,original-fp32", *UNTIMED)
    assert "EncodeBase64" in run.candidates["onnx-fp32"]["reason"]
    assert (promoted.backend, promoted.max_batch_size) == ("python", 0)
    assert not any("keeps one instance" in note for note in run.json["notes"])
    assert "tensorflow" in Path("model_repository/words/2/requirements.txt").read_text()
    assert answer("words", "2", {"word": np.array([b"abc", b"xyz"], object)})["code"].tolist() == [b"YWJj", b"eHl6"]
