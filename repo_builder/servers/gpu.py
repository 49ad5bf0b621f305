"""Find this machine's NVIDIA GPUs, and notice a model that was meant for one and runs elsewhere."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tritonclient.grpc import model_config_pb2

from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError, UsageError, brief

_COLUMNS = "index,uuid,name,compute_cap,driver_version,memory.total,memory.free"
QUERY = ("nvidia-smi", f"--query-gpu={_COLUMNS}", "--format=csv,noheader")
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
    driver: int | None = None  # its major version
    memory_mb: int | None = None  # a GPU that shares the host's memory states neither of these
    free_mb: int | None = None


def parse(text: str) -> list[Gpu]:
    """The GPUs in the output of `QUERY`, among whatever else was printed."""
    rows = re.findall(r"^(\d+), (GPU-\S+), (.+?), (\d+\.\d+)(?:, (.*?))?\s*$", text, re.MULTILINE)

    def numbers(rest: str) -> list[int | None]:
        return [int(found[0]) if (found := re.match(r"\d+", cell)) else None for cell in rest.split(", ")[:3]]

    return [Gpu(index, uuid, name, capability, *numbers(rest)) for index, uuid, name, capability, rest in rows]


def detect(chosen: Sequence[str] = ()) -> list[Gpu]:
    """The GPUs to build for: those `chosen`, or all that CUDA_VISIBLE_DEVICES allows of the first one's kind.

    Triton puts a model on every GPU that it sees, and a TensorRT plan loads on one compute capability alone.
    """
    try:
        found = parse(subprocess.run(QUERY, capture_output=True, text=True, timeout=60, check=False).stdout)
    except (OSError, subprocess.TimeoutExpired):
        found = []
    if found and (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        found = _allowed(found, allowed)
    found = _named(found, chosen) if chosen else found
    return [gpu for gpu in found if gpu.compute_capability == found[0].compute_capability]


def _named(found: Sequence[Gpu], chosen: Sequence[str]) -> list[Gpu]:
    for entry in (entry for entry in chosen if not (found and _allowed(found, entry))):
        listed = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in found)
        way = f"Choose from {listed}." if found else "There is none: check the driver and CUDA_VISIBLE_DEVICES."
        raise UnavailableError(f"--gpus {entry} is not a GPU that may be used here. {way}")
    named = _allowed(found, ",".join(chosen))
    if len({gpu.compute_capability for gpu in named}) > 1:
        raise UsageError("--gpus names GPUs of different compute capabilities. Choose those of one kind.")
    return named


def free_mb(chosen: Sequence[str]) -> int | None:
    """The MiB that are free now on the fullest of these GPUs."""
    return min((gpu.free_mb for gpu in detect(chosen) if gpu.free_mb is not None), default=None)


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
    info = replace(info, device="gpu", gpu=gpus[0].name, gpus=len(gpus), gpu_memory_mb=gpus[0].memory_mb)
    return replace(info, compute_capability=gpus[0].compute_capability)


def fall_back(config: Any, log: str, runs_code: bool) -> str | None:
    """Why a model of a GPU build is not running where it should, from its served config and the log of its load."""
    kinds = {group.kind for group in config.instance_group}
    if not runs_code and model_config_pb2.ModelInstanceGroup.KIND_CPU in kinds:  # code chooses its own device
        return "Triton put it on the CPU, and this build is for the GPU"
    if found := _FALL_BACK.search(log):
        line = log[found.start() :].splitlines()[0]
        return f"it fell back from the accelerator that its config names: {brief(line, 200)}"
    return None
