"""AOTInductor packages, for the `torch_aoti` platform of Triton's `pytorch` backend.

That platform names tensors by position, so a candidate is an ensemble whose one step is the package.
"""

import re
import subprocess
import sys
from dataclasses import replace
from typing import Any

from repo_builder.domain import Artifact, ServerInfo, Settings, Signature
from repo_builder.domain.graph import Generated, Graph, Step, TritonModel
from repo_builder.interfaces import (
    Backend,
    ConversionError,
    InProcess,
    Job,
    Limits,
    Making,
    NotApplicable,
    OnServer,
    Packaging,
    Runner,
    ToServe,
)
from repo_builder.runtime.structure import DTYPES, Arrays
from repo_builder.system import machine
from repo_builder.triton.platforms import AOTI

FILE = "model.pt2"
_SINCE = [2, 70]  # the first whose backend batches
# In a process of its own: CUDA cannot start in a fork, and the compiler starts workers.
_COMPILE = """
import sys, torch, torch._inductor
from torch.export.passes import move_to_device_pass
source, target, device = sys.argv[1:]
torch.backends.cudnn.allow_tf32 = False
program = move_to_device_pass(torch.export.load(source), device)
program.example_inputs = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), program.example_inputs)
with torch.no_grad():
    torch._inductor.aoti_compile_and_package(program, package_path=target)
"""


def _write_files(job: Job, program: Any) -> list[str]:
    import torch

    torch.export.save(program, source := job.scratch / "program.pt2")
    on_gpu = job.server.device == "gpu"
    command = [sys.executable, "-c", _COMPILE, str(source), str(job.folder / FILE), "cuda" if on_gpu else "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=job.scratch, check=False)
    print(done.stdout, done.stderr)
    if "InvalidCxxCompiler" in done.stderr:
        raise NotApplicable("AOTInductor needs a C++ compiler. Install g++")
    if done.returncode:
        causes = [line for line in done.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
        raise ConversionError(f"AOTInductor cannot compile it: {causes[-1] if causes else 'see the log'}")
    hardware = f"compute capability {job.server.compute_capability}" if on_gpu else f"a CPU like {machine.cpu_name()}"
    return [f"The package is native code. It runs only on {hardware}, with torch {torch.__version__}."]


def _describe(job: Job) -> Artifact:
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, {"device": job.server.device})


def _load(artifact: Artifact, threads: int) -> tuple[Runner, str]:
    import torch

    from repo_builder.runtime.aoti import load_package

    torch.set_num_threads(threads)
    package, device = load_package(artifact.folder / FILE), artifact.facts["device"]

    def run(inputs: Arrays) -> Arrays:
        given = [
            torch.tensor(inputs[spec.name], device="cuda" if device == "gpu" else "cpu") for spec in artifact.inputs
        ]
        return {spec.name: t.cpu().numpy() for spec, t in zip(artifact.outputs, package(given), strict=True)}

    return run, device


def _served_as(model: ToServe) -> Graph:
    artifact = model.artifact
    inputs = tuple(replace(spec, name=f"INPUT__{number}") for number, spec in enumerate(artifact.inputs))
    outputs = tuple(replace(spec, name=f"OUTPUT__{number}") for number, spec in enumerate(artifact.outputs))
    takes = {placed.name: spec.name for placed, spec in zip(inputs, artifact.inputs, strict=True)}
    gives = {placed.name: spec.name for placed, spec in zip(outputs, artifact.outputs, strict=True)}
    settings = Settings({"INTRA_OP_THREAD_COUNT": str(model.serving.threads)}, platform=AOTI)
    config = Generated(BACKEND.triton_name, model.serving, settings, device=artifact.device)
    package = TritonModel(Signature.of_part(inputs, outputs), artifact.folder, config)
    return model.as_steps(Step("package", package, takes, gives, tuned=True))


def _obstacle(server: ServerInfo) -> str | None:
    if server.kind != "embedded" and [int(part) for part in re.findall(r"\d+", server.version)[:2]] < _SINCE:
        return f"{AOTI} needs Triton 2.70 (26.06) or later, and this server is {server.version}"
    return None


def _key(job: Job) -> object:
    return job.server.device, job.server.compute_capability, machine.processor().get("flags")


BACKEND = Backend(
    name="aoti",
    triton_name="pytorch",
    takes="program",
    served_as=_served_as,
    making=Making(write_files=_write_files, describe=_describe, key=_key, instead_of="onnx", listed=False),
    in_process=InProcess(
        load=_load, stages=lambda artifact: {"exported": False} if artifact.facts["device"] == "cpu" else {}
    ),
    limits=Limits(obstacle=_obstacle, state_keeper=None, dtypes=DTYPES - {"uint16", "uint32", "uint64"}),
    on_server=OnServer(shares_threads=True),
    packaging=Packaging(portable=False),
)
