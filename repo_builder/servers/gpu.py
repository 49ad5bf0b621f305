"""Find this machine's NVIDIA GPUs, and notice a model that was meant for one and runs elsewhere."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tritonclient.grpc import model_config_pb2

from repo_builder.domain import ServerInfo
from repo_builder.errors import brief

QUERY = ("nvidia-smi", "--query-gpu=index,uuid,name,compute_cap", "--format=csv,noheader")
# ONNX Runtime only logs these, and goes on with the next provider in its list.
_FALL_BACK = re.compile(
    r"Failed to create \w+ExecutionProvider|No graph will run on TensorRT|Falling back to \[?'?C[PU]\w+Provider"
)


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    compute_capability: str


def parse(text: str) -> list[Gpu]:
    """The GPUs in the output of `QUERY`, among whatever else was printed."""
    return [Gpu(*fields) for fields in re.findall(r"^(\d+), (GPU-\S+), (.+), (\d+\.\d+)\s*$", text, re.MULTILINE)]


def detect() -> list[Gpu]:
    """The GPUs to build for: those that CUDA_VISIBLE_DEVICES allows, of the first one's compute capability.

    Triton puts a model on every GPU that it sees, and a TensorRT plan loads on one kind alone.
    """
    try:
        found = parse(subprocess.run(QUERY, capture_output=True, text=True, timeout=60, check=False).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return []
    if found and (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        found = _allowed(found, allowed)
    return [gpu for gpu in found if gpu.compute_capability == found[0].compute_capability]


def _allowed(found: Sequence[Gpu], setting: str) -> list[Gpu]:
    chosen = []
    for entry in (word.strip() for word in setting.split(",")):
        if entry.startswith("MIG-"):  # a slice of a GPU, which the query does not list
            return [replace(found[0], uuid=entry)]
        gpu = next((g for g in found if entry == g.index or (entry[:4] == "GPU-" and g.uuid.startswith(entry))), None)
        if gpu is None:  # CUDA reads up to the first entry that names no device
            break
        chosen.append(gpu)
    return list(dict.fromkeys(chosen))


def visible(gpus: Sequence[Gpu]) -> str:
    """CUDA_VISIBLE_DEVICES for exactly these. By UUID, since a container may number them differently."""
    return ",".join(gpu.uuid for gpu in gpus)


def described(info: ServerInfo, gpus: Sequence[Gpu]) -> ServerInfo:
    if not gpus:
        return info
    return replace(info, device="gpu", gpu=gpus[0].name, gpus=len(gpus), compute_capability=gpus[0].compute_capability)


def fall_back(config: Any, log: str, runs_code: bool) -> str | None:
    """Why a model of a GPU build is not running where it should, from its served config and the log of its load."""
    kinds = {group.kind for group in config.instance_group}
    if not runs_code and model_config_pb2.ModelInstanceGroup.KIND_CPU in kinds:  # code chooses its own device
        return "Triton put it on the CPU, and this build is for the GPU"
    if found := _FALL_BACK.search(log):
        line = log[found.start() :].splitlines()[0]
        return f"it fell back from the accelerator that its config names: {brief(line, 200)}"
    return None
