"""How a candidate is served on a GPU, with stand-ins for one."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hand_made import X, build_result, candidate, checks_on, python_files
from helpers import UNPROBED, build_cli, write
from rendering import CASES, config_text
from stand_ins import on_path

from repo_builder.backends import ctranslate2
from repo_builder.backends import python as python_backend
from repo_builder.domain import ServingConfig
from repo_builder.folders import rendering
from repo_builder.interfaces import OnServer
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.servers.embedded import Embedded
from repo_builder.triton import config
from repo_builder.workspace import Workspace

# Like a GPU, it takes as long for any batch, and holds on to the memory of its largest: 10 MiB a row.
SLEEPER = """
import os, pathlib, time
import numpy as np

def get_model():
    folder = pathlib.Path.cwd()
    def model(x):
        if "triton" in pathlib.Path("/proc/self/comm").read_text():
            file = folder / f"held-{os.getpid()}"
            if not file.exists() or file.stat().st_size < len(x):
                file.write_text("x" * len(x))
            time.sleep(0.05)
        return x + 1
    return model

def get_dataloader():
    return [np.full((1, 3), n, np.float32) for n in (1, 2)]
"""
NVIDIA_SMI = """
import pathlib, sys
files = pathlib.Path(sys.argv[1]).glob("held-*")
held = sum(file.stat().st_size for file in files if pathlib.Path("/proc", file.name[5:], "exe").exists())
for number in range(2):
    print(f"{number}, GPU-{number}{number}, NVIDIA L4, 8.9, 580.1, 23000 MiB, {23000 - 10 * held * number} MiB")
"""


def test_a_gpu_config_states_its_kind_and_turns_tf32_off(linear):
    result = Workspace(Path(linear.json["repository"]), "linear").last_build()
    onnx = next(candidate for candidate in result.candidates if candidate.name == "onnx-fp32")
    moved = replace(onnx, artifact=replace(onnx.artifact, device="gpu", accelerator="tensorrt"))
    parsed = config.parse(config_text(moved, result.reference.signature, ServingConfig(8, 2)))
    assert [(group.kind, group.count) for group in parsed.instance_group] == [(1, 2)]  # KIND_GPU
    accelerators = parsed.optimization.execution_accelerators.gpu_execution_accelerator
    assert [(a.name, dict(a.parameters)) for a in accelerators] == [
        ("tensorrt", {"precision_mode": "FP32"}),
        ("cuda", {"use_tf32": "0"}),
    ]


@pytest.mark.parametrize(("case", "warmups"), [("onnx", [(1, 5)]), ("onnx-gpu", [(1, 5), (8, 9)])])
def test_a_gpu_also_warms_up_at_the_largest_batch_and_the_longest_sample(case, warmups):
    *_, sample = CASES[case]
    parsed = config.parse(config_text(*CASES[case], sample | {"x": np.ones((2, 9, 3), "f4")}))
    assert [(warmup.batch_size, warmup.inputs["x"].dims[0]) for warmup in parsed.model_warmup] == warmups


@pytest.fixture
def lab(monkeypatch):
    """The real Triton, which the lab takes for one with a GPU. Its models are written for the CPU that it has."""
    model_text = rendering.model_text
    monkeypatch.setattr(
        rendering,
        "model_text",
        lambda name, signature, made, *more: model_text(name, signature, replace(made, device="cpu"), *more),
    )
    launcher, result = Embedded(), build_result()
    launcher.info = replace(launcher.info, device="gpu")
    with Lab(launcher, Path("lab").absolute(), result) as lab:
        lab.samples["model"].pop()  # the longest, so that only the gate sends large batches
        lab.checks = checks_on(lab, result)
        yield lab


def python(name, *lines):
    """`state` is a folder for what the lines keep about their server, whose process is `server`."""
    start = f"state, server = pathlib.Path({str(Path.cwd())!r}), os.getppid()"
    return candidate(f"python-{name}", python_files(name, start, *lines, "return 2 * x"))


# As ONNX Runtime says it: after the node, the file, the line and a C++ signature.
NO_MEMORY = "Non-zero status code returned while running Conv node. " + "onnxruntime::BFCArena::Extend(size_t) " * 20
NO_MEMORY += "Failed to allocate memory for requested buffer of size 1"


def test_a_batch_is_halved_when_only_the_end_of_a_long_error_says_that_memory_ran_out(lab):
    checked = lab.checks.first(python("big", f"assert len(x) <= 4, {NO_MEMORY!r}"), ServingConfig(8))
    assert (checked.status, checked.max_batch) == ("passed", 4), checked.reason
    assert any("at most 4 rows" in note for note in checked.notes)


def test_a_model_that_never_has_the_memory_says_so_and_another_error_halves_nothing(lab):
    never = lab.checks.first(python("never", f"assert False, {NO_MEMORY!r}"), ServingConfig(2))
    assert (never.status, never.max_batch) == ("failed", 1)
    assert never.reason.startswith("the GPU ran out of memory")
    wrong = lab.checks.first(python("wrong", "assert len(x) <= 4, 'no such index'"), ServingConfig(8))
    assert (wrong.status, wrong.max_batch, "memory" in wrong.reason) == ("failed", None, False)


def test_a_model_keeps_its_batch_if_others_had_the_memory(lab):
    hog = python("hog", "(state / f'held-{server}').touch()")
    needy = python("needy", f"assert len(x) <= 4 or not (state / f'held-{{server}}').exists(), {NO_MEMORY!r}")
    with lab.serving(hog, ServingConfig(8)):
        pass
    checked = lab.checks.first(needy, ServingConfig(8))
    assert (checked.status, checked.max_batch) == ("passed", None), checked.reason


def test_a_fault_that_spoils_cuda_for_the_whole_server_is_not_blamed_on_the_next_candidate(lab):
    """After a device-side assert Triton stays ready, and every later CUDA call in its process fails."""
    sound = "assert not (state / f'spoilt-{server}').exists(), 'CUDA error: device-side assert triggered'"
    spoiler = python("spoiler", "if len(x) == 2: (state / f'spoilt-{server}').touch()", sound)
    bystander = python("bystander", sound)
    with lab.serving(bystander, ServingConfig(8)):  # so that the server has a reason to stay
        pass
    assert "device-side assert" in lab.checks.first(spoiler, ServingConfig(8)).reason
    checked = lab.checks.first(bystander, ServingConfig(8))
    assert checked.passing, checked.reason


def test_nothing_is_loaded_side_by_side_and_a_sound_server_is_kept(lab):
    trials = [(python(name), ServingConfig(8)) for name in ("one", "other")]
    lab.prepare(trials)
    lab.prepare(trials, early=True)
    assert not any(lab.is_loaded(*trial) for trial in trials)
    for trial in trials:
        with lab.serving(*trial) as model:
            model({"x": X})
    assert all(lab.is_loaded(*trial) for trial in trials)


def test_an_engine_that_fills_the_gpu_has_a_server_to_itself(lab, monkeypatch):
    greedy = replace(python_backend.BACKEND, on_server=OnServer(fills_the_gpu=True))
    monkeypatch.setattr(ctranslate2, "BACKEND", greedy)
    modest = python("modest")
    engine = replace(modest, name="ctranslate2-fp32", backend="ctranslate2")
    for served, threads in [(modest, 1), (engine, 1), (engine, 2), (modest, 1)]:
        with lab.serving(served, ServingConfig(8, threads=threads)) as model:
            assert list(lab.server.client.loaded()) == [model.name]
            if served is engine:
                with pytest.raises(ServingFault, match="whole GPU"):
                    lab.load_beside(lab.repository / model.name)


def test_a_build_for_a_gpu_raises_the_batch_until_its_memory_budget_is_spent(home, monkeypatch):
    on_path(monkeypatch, "nvidia-smi", f'exec {sys.executable} -S {write("smi.py", NVIDIA_SMI)} "{Path.cwd()}"')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    flags = ["--triton-dir", home, "--gpus", "1", "--max-gpu-memory-mb", "340", "--time-budget", "15", UNPROBED]
    run = build_cli(write("m.py", SLEEPER), *flags)
    assert run.code == 0, run.stderr
    assert re.search("up to 1024 rows", run.json["batching"])
    record = json.loads(Path("model_repository/m/manifest.json").read_text())
    rows = record["serving"]["max_batch_size"] * record["serving"]["instances"]
    assert (record["server"]["gpus"], record["server"]["gpu_memory_mb"]) == (1, 23000)
    assert 16 <= rows <= 34
    assert 160 <= record["trial"]["gpu_memory_mb"] <= 340
    assert any("MiB of each GPU" in note for note in run.json["notes"])
