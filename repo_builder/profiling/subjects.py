"""The models that the profiler runs in the worker, and the inputs that it gives them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from repo_builder.accuracy.gate import Gate
from repo_builder.backends import onnx, torchscript
from repo_builder.domain import Artifact, Case
from repo_builder.domain.measurements import NATIVE
from repo_builder.errors import describe
from repo_builder.interfaces import Runner
from repo_builder.runtime.onnx_session import graph_file, run_session
from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine
from repo_builder.worker import forks
from repo_builder.worker.host import Host

T = TypeVar("T")
_CUDA = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Subject:
    name: str = NATIVE
    backend: str = NATIVE
    artifact: Artifact | None = None
    device: str = "cpu"


def batches(gate: Gate, sizes: Sequence[int]) -> dict[int, Arrays]:
    """An input of each batch size, from the samples of median shape. A model that is not batched gets one sample."""
    reference, batched = gate.reference, gate.reference.signature.batched

    def row_shapes(case: Case) -> list[tuple[int, ...]]:
        return [shape[batched:] for shape in case.shapes]

    samples = sorted(reference.samples, key=lambda case: sum(int(np.prod(shape)) for shape in row_shapes(case)))
    median = samples[len(samples) // 2]
    if not batched:
        return {1: gate.store.inputs(median)}
    alike = [case for case in samples if row_shapes(case) == row_shapes(median)][: max(sizes)]
    rows = join([gate.store.inputs(case) for case in alike])
    return {size: {name: array[np.arange(size) % len(array)] for name, array in rows.items()} for size in sizes}


def load(host: Host, subject: Subject) -> tuple[Runner, str]:
    """The model as a function of arrays, and its device: the subject's, unless this Python cannot use a GPU."""
    artifact = subject.artifact
    if artifact and subject.backend == "onnx":
        session, device = onnx_session(artifact.folder / onnx.FILE, artifact.optimise, subject.device)
        return partial(run_session, session, [output.name for output in session.get_outputs()]), device
    if not (artifact or sys.modules.get("torch")):
        return host.native, "cpu"
    import torch

    torch.set_num_threads(machine.cpu_count())
    movable = artifact or (host.forkable and isinstance(host.native.model, torch.nn.Module))
    if not (subject.device == "gpu" and movable and torch.cuda.is_available()):
        return _torchscript(artifact, "cpu") if artifact else host.native, "cpu"
    if artifact:
        return _torchscript(artifact, "cuda"), "gpu"
    return replace(host.native, model=host.native.model.to("cuda"), device="cuda"), "gpu"  # only this fork's copy


def onnx_session(path: Path, optimise: bool, device: str, trace: Path | None = None) -> tuple[Any, str]:
    """A session on all the cores that we may use, and the device that it really got."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.cpu_count()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if trace:
        options.enable_profiling, options.profile_file_prefix = True, str(trace.with_suffix(""))
    providers = [*([_CUDA] if device == "gpu" else []), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(str(graph_file(path)), options, providers=providers)
    return session, "gpu" if _CUDA in session.get_providers() else "cpu"


def _torchscript(artifact: Artifact, device: str) -> Runner:
    import torch

    module = torch.jit.load(artifact.folder / torchscript.FILE, map_location=device)

    def run(inputs: Arrays) -> Arrays:
        with torch.inference_mode():  # on copies, as the native model gets: some models write to their inputs
            result = module(*[torch.tensor(inputs[spec.name], device=device) for spec in artifact.inputs])
        return {spec.name: tensor.cpu().numpy() for spec, tensor in zip(artifact.outputs, result, strict=True)}

    return run


def isolated(
    host: Host, subject: Subject, work: Callable[[], Iterable[T]], log: Path, timeout: float
) -> list[T | forks.Lost]:
    """What `work` yields in a fork of the worker. If it stops short, the last item says why."""

    def guarded() -> Iterator[T | forks.Lost | None]:
        try:
            yield from work()
        except Exception as error:
            yield forks.Lost(f"raised {describe(error, 200)}")
        yield None

    if not (subject.artifact or host.forkable):
        return [item for item in guarded() if item is not None]
    items: list[T | forks.Lost] = []
    fork = forks.Fork(guarded, log)
    try:
        while not fork.connection.closed and (item := fork.receive(timeout)) is not None:
            items.append(item)
            host.report()
    finally:
        fork.end()
    return items
