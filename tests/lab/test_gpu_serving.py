"""How a candidate is served on a GPU, with stand-ins for one."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import UNPROBED, build_cli, write
from rendering import CASES, config_text
from stand_ins import on_path

from repo_builder import folders
from repo_builder.domain import Artifact, Candidate, ServerInfo, ServingConfig
from repo_builder.lab import admission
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


@pytest.mark.parametrize(("others_hold", "largest"), [(0, 2), (6, 8)])
def test_running_out_of_gpu_memory_lowers_the_largest_batch_unless_others_held_it(monkeypatch, others_hold, largest):
    lab = SimpleNamespace(info=ServerInfo("container", "", 4, "gpu"), was_crowded=bool(others_hold), memory_shortages=0)
    lab.servable = lambda candidate, serving: folders.servable_of(candidate, CASES["onnx"][1], serving)
    lab.restart = lambda: vars(lab).update(was_crowded=False)

    def check(_, candidate, serving):
        fits = serving.max_batch_size <= 2 + others_hold * (not lab.was_crowded)
        return candidate if fits else candidate.failed("served", "CUDA out of memory.")

    monkeypatch.setattr(admission.ServedChecks, "check", check)
    candidate = Candidate("onnx-fp32", "onnx", "fp32", artifact=Artifact(Path(), (), ()))
    checked = admission.ServedChecks(lab, None, None, None).first(candidate, ServingConfig(8))
    assert (checked.status, checked.within_limit(ServingConfig(8)).max_batch_size) == ("passed", largest)
    assert any("at most 2 rows" in note for note in checked.notes) == (largest == 2)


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
