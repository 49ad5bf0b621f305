"""Find this machine's NVIDIA GPUs, and notice a model that was meant for one and runs elsewhere."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonclient.grpc import model_config_pb2

from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError, UsageError, brief

_COLUMNS = "index,uuid,name,compute_cap,driver_version,memory.total,memory.free"
QUERY = ("nvidia-smi", f"--query-gpu={_COLUMNS}", "--format=csv,noheader")
_ROW = re.compile(r"^(\d+), (GPU-\S+), (.+?), (\d+\.\d+)(?:, (.*?))?\s*$", re.MULTILINE)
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
    gpus = []
    for index, uuid, name, capability, rest in _ROW.findall(text):
        numbers = [_leading_number(cell) for cell in rest.split(", ")[:3]]
        gpus.append(Gpu(index, uuid, name, capability, *numbers))
    return gpus


def _leading_number(cell: str) -> int | None:
    digits = re.match(r"\d+", cell)
    return int(digits[0]) if digits else None


def detect(chosen: Sequence[str] = ()) -> list[Gpu]:
    """The GPUs to build for: those `chosen`, or all that CUDA_VISIBLE_DEVICES allows of the first one's kind.

    Triton puts a model on every GPU that it sees, and a TensorRT plan loads on one compute capability alone.
    """
    try:
        gpus = parse(subprocess.run(QUERY, capture_output=True, text=True, timeout=60, check=False).stdout)
    except (OSError, subprocess.TimeoutExpired):
        gpus = []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = _allowed(gpus, os.environ["CUDA_VISIBLE_DEVICES"])
    if chosen:
        gpus = _named(gpus, chosen)
    return [gpu for gpu in gpus if gpu.compute_capability == gpus[0].compute_capability]


def _named(gpus: Sequence[Gpu], chosen: Sequence[str]) -> list[Gpu]:
    """Those that --gpus names."""
    advice = "There is none: check the driver and CUDA_VISIBLE_DEVICES."
    if gpus:
        listed = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
        advice = f"Choose from {listed}."
    for entry in chosen:
        if not _allowed(gpus, entry):
            raise UnavailableError(f"--gpus {entry} is not a GPU that may be used here. {advice}")
    named = _allowed(gpus, ",".join(chosen))
    if len({gpu.compute_capability for gpu in named}) > 1:
        raise UsageError("--gpus names GPUs of different compute capabilities. Choose those of one kind.")
    return named


def free_mb(chosen: Sequence[str]) -> int | None:
    """The MiB that are free now on the fullest of these GPUs."""
    return min((gpu.free_mb for gpu in detect(chosen) if gpu.free_mb is not None), default=None)


def _allowed(gpus: Sequence[Gpu], setting: str) -> list[Gpu]:
    """Those that CUDA would use with this value of CUDA_VISIBLE_DEVICES, in its order."""
    allowed = []
    for entry in map(str.strip, setting.split(",")):
        if gpus and entry.startswith("MIG-"):  # a slice of a GPU, which the query does not list
            return [replace(gpus[0], uuid=entry)]
        matches = [gpu for gpu in gpus if _is_named(gpu, entry)]
        if not matches:  # CUDA reads up to the first entry that names no device
            break
        allowed.append(matches[0])
    return list(dict.fromkeys(allowed))


def _is_named(gpu: Gpu, entry: str) -> bool:
    """By its index, or by the start of its UUID."""
    return entry == gpu.index or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))


def visible(gpus: Sequence[Gpu]) -> str:
    """CUDA_VISIBLE_DEVICES for exactly these. By UUID, since a container may number them differently."""
    return ",".join(gpu.uuid for gpu in gpus)


def described(info: ServerInfo, gpus: Sequence[Gpu]) -> ServerInfo:
    if not gpus:
        return info
    return replace(
        info,
        device="gpu",
        gpu=gpus[0].name,
        gpus=len(gpus),
        gpu_memory_mb=gpus[0].memory_mb,
        compute_capability=gpus[0].compute_capability,
    )


def fall_back(config: model_config_pb2.ModelConfig, log: str, runs_code: bool) -> str | None:
    """Why a model of a GPU build is not running where it should, from its served config and the log of its load."""
    kinds = {group.kind for group in config.instance_group}
    if not runs_code and model_config_pb2.ModelInstanceGroup.KIND_CPU in kinds:  # code chooses its own device
        return "Triton put it on the CPU, and this build is for the GPU"
    if warning := _FALL_BACK.search(log):
        line = log[warning.start() :].splitlines()[0]
        return f"it fell back from the accelerator that its config names: {brief(line, 200)}"
    return None
