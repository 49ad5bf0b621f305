"""What the stand-in backends do with an instance on a GPU, as far as that shows without one.

Triton gives no instance a GPU that it cannot find, so they are called here as its stub would call them.
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import scaling_graph

import repo_builder.runtime
from repo_builder.runtime.aoti import load_package
from repo_builder.runtime.onnx_session import CUDA, open_session

TENSORS = {"input": [{"name": "x"}], "output": [{"name": "y"}]}
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def load(monkeypatch):
    """Initialises a stand-in on the current folder, and gives its function of arrays."""
    serving = SimpleNamespace(Responder=lambda config, run, **_: run, parameter=lambda config, key: 0)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", SimpleNamespace(get_model_dir=Path.cwd))
    monkeypatch.setitem(sys.modules, "repo_builder.runtime.serving", serving)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)

    def initialised(backend, kind="GPU", **config):
        module = importlib.import_module(f"repo_builder.runtime.{backend}_backend")
        del sys.modules[module.__name__]  # it holds the fakes above
        delattr(repo_builder.runtime, f"{backend}_backend")
        model = module.TritonPythonModel()
        text = json.dumps(TENSORS | config)
        model.initialize({"model_config": text, "model_instance_kind": kind, "model_instance_device_id": "1"})
        return model._respond

    return initialised


@pytest.fixture
def sessions(monkeypatch):
    """Sessions that claim to have CUDA, and keep what they were asked for."""
    opened = []

    class OnCuda(onnxruntime.InferenceSession):
        def __init__(self, file, options, providers, **keywords):
            super().__init__(file, options, ["CPUExecutionProvider"], **keywords)
            self.asked = providers
            opened.append(self)

        def get_providers(self):
            return [CUDA, "CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "InferenceSession", OnCuda)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    scaling_graph("model.onnx", 2)
    return opened


def accelerated(name, **parameters):
    return {"execution_accelerators": {"gpu_execution_accelerator": [{"name": name, "parameters": parameters}]}}


def test_onnx_runtime_gets_the_instances_gpu_and_the_options_that_nvidias_backend_would_give(load, sessions):
    run = load(
        "onnxruntime",
        optimization=accelerated("cuda", use_tf32="0", arena_extend_strategy="kSameAsRequested"),
        parameters={"cudnn_conv_algo_search": {"string_value": "1"}, "gpu_mem_limit": {"string_value": "4096"}},
    )
    np.testing.assert_array_equal(run({"x": ROWS})["y"], 2 * ROWS)
    options = {
        "device_id": "1",
        "use_tf32": "0",
        "cudnn_conv_algo_search": "HEURISTIC",
        "gpu_mem_limit": "4096",
        "arena_extend_strategy": "kNextPowerOfTwo",  # that backend overwrites the accelerator's
        "do_copy_in_default_stream": "1",
    }
    assert sessions[0].asked == [(CUDA, options), "CPUExecutionProvider"]
    assert not sessions[0]._enable_fallback


def test_an_instance_on_the_cpu_ignores_the_gpus_accelerators(load, sessions):
    load("onnxruntime", "CPU", optimization=accelerated("tensorrt"))
    assert sessions[0].asked == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"optimization": accelerated("tensorrt")}, "has no tensorrt accelerator"),
        ({"parameters": {"cudnn_conv_algo_search": {"string_value": "7"}}}, "unsupported cudnn_conv_algo_search"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(load, sessions, config, words):
    with pytest.raises(ValueError, match=words):
        load("onnxruntime", **config)


@pytest.mark.parametrize("has_provider", [True, False])
def test_the_real_onnx_runtime_never_serves_a_gpus_instance_on_the_cpu(load, monkeypatch, has_provider):
    if not has_provider:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    scaling_graph("model.onnx", 2)
    with pytest.raises(RuntimeError, match="CUDA"):
        load("onnxruntime")


def test_with_no_server_a_session_may_settle_for_the_cpu():
    assert open_session(scaling_graph("model.onnx", 2), gpu=True).get_providers() == ["CPUExecutionProvider"]


def test_the_real_torch_never_serves_a_gpus_instance_on_the_cpu(load):
    torch.jit.script(torch.nn.Linear(3, 3)).save("model.pt")
    with pytest.raises(RuntimeError, match=r"on a GPU, which torch .* cannot use"):
        load("pytorch")


class Placed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        assert x.is_meta, "the input was not moved"
        assert self.weight.is_meta, "the weights were not moved"
        return x * self.weight


def test_torchscript_gets_its_weights_and_inputs_on_the_instances_gpu_and_its_outputs_are_copied_back(
    load, monkeypatch
):
    """The meta device stands for the GPU. It holds no values, so the copy back is what fails."""
    current, meta = [], torch.device("meta")
    loaded_on = {meta: torch.jit.script(Placed().to(meta))}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.jit, "load", lambda path, map_location: loaded_on[map_location])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "device", lambda *name: meta if name == ("cuda", 1) else None)
        run = load("pytorch", parameters={"DISABLE_CUDNN": {"string_value": "true"}})
    assert current == [meta]
    assert not torch.backends.cudnn.enabled
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        run({"x": ROWS})


@pytest.mark.parametrize(
    ("compiled_for", "device", "index"), [("cuda", "cuda:1", 1), ("cpu", "cpu", -1), ("cpu", "cuda:1", None)]
)
def test_a_package_loads_on_the_instances_device_only_if_it_was_compiled_for_that(
    monkeypatch, compiled_for, device, index
):
    def loader(path, name, single_threaded, runners, device_index):
        return SimpleNamespace(get_metadata=lambda: {"AOTI_DEVICE_KEY": compiled_for}, run=lambda _: device_index)

    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", loader)
    if index is None:
        with pytest.raises(ValueError, match="compiled for cpu, and this instance is on cuda"):
            load_package(Path("model.pt2"), torch.device(device))
    else:
        assert load_package(Path("model.pt2"), torch.device(device))([]) == index
