"""AOTInductor packages, for the `torch_aoti` platform of Triton's `pytorch` backend.

That platform names tensors by position, so a candidate is an ensemble whose one step is the package.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.backends.torchscript import tf32_caveat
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
from repo_builder.tables import later
from repo_builder.triton.platforms import AOTI

if TYPE_CHECKING:
    from torch.export import ExportedProgram

FILE = "model.pt2"
_SINCE = [2, 70]  # the first whose backend batches
_COMPILER = Path(__file__).with_name("aoti_compiler.py")
_DEVICES = {"cpu": "cpu", "gpu": "cuda"}  # as torch names them
_CUDNN_OPERATOR = re.compile(r"aten\.(conv(_transpose)?\dd|_?convolution|lstm|gru|rnn_tanh|rnn_relu)\.")


def _write_files(job: Job, program: ExportedProgram) -> list[str]:
    import torch

    source = job.scratch / "program.pt2"
    torch.export.save(program, source)
    arguments = [str(source), str(job.folder / FILE), _DEVICES[job.server.device], job.precision]
    arguments.append(json.dumps(_inputs_to_check(job)))
    command = [sys.executable, "-c", _COMPILER.read_text(encoding="utf-8"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=job.scratch, check=False)
    print(done.stdout, done.stderr)
    if "InvalidCxxCompiler" in done.stderr:
        raise NotApplicable("AOTInductor needs a C++ compiler. Install g++")
    if done.returncode:
        raise ConversionError(f"AOTInductor cannot compile it: {_last_error(done.stderr)}")
    hardware = f"a CPU like {machine.cpu_name()}"
    if job.server.device == "gpu":
        hardware = f"compute capability {job.server.compute_capability}"
    return [f"The package is native code. It runs only on {hardware}, with torch {torch.__version__}."]


def _inputs_to_check(job: Job) -> list[tuple[str, list[int]]]:
    """Each input's name, and the axes on which a case that needs its answer is empty."""
    needed = [case for case in job.gate.reference.cases if not case.may_refuse]
    inputs = []
    for position, spec in enumerate(job.signature.inputs):
        axes = {axis for case in needed for axis, size in enumerate(case.shapes[position]) if not size}
        inputs.append((spec.name, sorted(axes)))
    return inputs


def _last_error(printed: str) -> str:
    errors = (line for line in reversed(printed.splitlines()) if "Error" in line and not line.startswith(" "))
    return next(errors, "see the log")


def _describe(job: Job) -> Artifact:
    facts: dict[str, object] = {"device": job.server.device}
    if job.server.device == "gpu":
        facts["tf32"] = _calls_cudnn(job.scratch / "program.pt2")
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _calls_cudnn(program: Path) -> bool:
    """Those calls follow the server's setting, which allows TF32, whatever it was when the package was compiled."""
    with zipfile.ZipFile(program) as archive:
        graphs = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    return any(_CUDNN_OPERATOR.search(graph.decode(errors="replace")) for graph in graphs)


def _load(artifact: Artifact, threads: int) -> tuple[Runner, str]:
    import torch

    from repo_builder.runtime.aoti import load_package

    torch.set_num_threads(threads)
    package = load_package(artifact.folder / FILE)
    device = artifact.facts["device"]

    def run(inputs: Arrays) -> Arrays:
        results = package([torch.tensor(inputs[spec.name], device=_DEVICES[device]) for spec in artifact.inputs])
        return {spec.name: tensor.cpu().numpy() for spec, tensor in zip(artifact.outputs, results, strict=True)}

    return run, device


def _stages(artifact: Artifact) -> dict[str, bool]:
    """A conversion keeps away from CUDA, so a package for a GPU first runs on the server."""
    if artifact.facts["device"] == "gpu":
        return {}
    return {"exported": False}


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
    version = [int(part) for part in re.findall(r"\d+", server.version)[:2]]
    if server.kind != "embedded" and version < _SINCE:
        return f"{AOTI} needs Triton 2.70 (26.06) or later, and this server is {server.version}"
    return None


def _key(job: Job) -> object:
    return job.server.device, job.server.compute_capability, machine.processor().get("flags")


BACKEND = Backend(
    name="aoti",
    triton_name="pytorch",
    takes="program",
    served_as=_served_as,
    making=Making(
        write_files=_write_files,
        describe=_describe,
        key=_key,
        guard=later("repo_builder.backends.guards.of_program:guard"),
        instead_of="onnx",
        listed=False,
    ),
    in_process=InProcess(load=_load, stages=_stages),
    limits=Limits(obstacle=_obstacle, state_keeper=None, dtypes=DTYPES - {"uint16", "uint32", "uint64"}),
    on_server=OnServer(caveat=tf32_caveat, shares_threads=True),
    packaging=Packaging(portable=False),
)
