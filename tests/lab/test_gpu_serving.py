"""How a candidate is served on a GPU, with stand-ins for one."""

from dataclasses import replace
from pathlib import Path

from repo_builder.domain import Artifact, Candidate, ServerInfo, ServingConfig
from repo_builder.lab import admission
from repo_builder.lab.folders import ModelFolder
from repo_builder.triton import config
from repo_builder.workspace import Workspace


def test_a_gpu_config_states_its_kind_and_turns_tf32_off(linear):
    result = Workspace(Path(linear.json["repository"]), "linear").last_build()
    onnx = next(candidate for candidate in result.candidates if candidate.name == "onnx-fp32")
    moved = replace(onnx, artifact=replace(onnx.artifact, device="gpu", accelerator="tensorrt"))
    parsed = config.parse(ModelFolder(moved, result.reference.signature, ServingConfig(8, 2), {}).config_text("m", {}))
    assert [(group.kind, group.count) for group in parsed.instance_group] == [(1, 2)]  # KIND_GPU
    accelerators = parsed.optimization.execution_accelerators.gpu_execution_accelerator
    assert [(a.name, dict(a.parameters)) for a in accelerators] == [
        ("tensorrt", {"precision_mode": "FP32"}),
        ("cuda", {"use_tf32": "0"}),
    ]


def test_running_out_of_gpu_memory_lowers_the_largest_batch(monkeypatch):
    """With a stand-in for the GPU, whose memory holds two rows."""

    def check(_, candidate, serving):
        return candidate if serving.max_batch_size <= 2 else candidate.failed("served", "CUDA out of memory.")

    monkeypatch.setattr(admission.Admission, "check", check)
    lab = type("Lab", (), {"info": ServerInfo("container", "", 4, "gpu")})
    candidate = Candidate("onnx-fp32", "onnx", "fp32", artifact=Artifact(Path(), (), ()))
    checked = admission.Admission(lab, None, None, None).first(candidate, ServingConfig(8))
    assert (checked.status, checked.within_limit(ServingConfig(16)).max_batch_size) == ("passed", 2)
    assert "at most 2 rows" in checked.notes[0]
