"""The models that the profiler runs in the worker, and the inputs that it gives them."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from repo_builder.accuracy.gate import Gate
from repo_builder.backends import BACKENDS
from repo_builder.domain import Artifact, Candidate, Case, ServerInfo
from repo_builder.domain.measurements import NATIVE
from repo_builder.interfaces import Backend, Network, Runner
from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine
from repo_builder.worker.forks import Lost, Task, isolated

T = TypeVar("T")


@dataclass(frozen=True)
class Profiled:
    """A candidate or, with none, the native model."""

    network: Network
    candidate: Candidate | None
    gate: Gate
    server: ServerInfo
    folder: Path

    @property
    def name(self) -> str:
        return self.candidate.name if self.candidate else NATIVE

    @property
    def backend(self) -> Backend | None:
        return BACKENDS[self.candidate.backend] if self.candidate else None

    @property
    def artifact(self) -> Artifact:
        assert self.candidate and self.candidate.artifact  # noqa: PT018
        return self.candidate.artifact

    def load(self) -> tuple[Runner, str]:
        """The model as a function of arrays, and its device: the server's, unless this Python cannot use a GPU."""
        if self.backend and self.backend.in_process.load:
            return self.backend.in_process.load(self.artifact, machine.cpu_count())
        native, movable = (
            self.network.native,
            self.network.forkable and self.network.loaded_model.source.tensors == "torch",
        )
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(machine.cpu_count())
        if torch and movable and self.server.device == "gpu" and torch.cuda.is_available():
            return replace(native, model=native.model.to("cuda"), device="cuda"), "gpu"  # only this fork's copy
        return native, "cpu"

    def run(self, work: Callable[[], Iterable[T]]) -> list[T | Lost]:
        task = Task(work, self.folder / "log.txt", forks=bool(self.candidate or self.network.forkable))
        return [item for _, item in isolated([task], self.gate.options.step_timeout / 2)]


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
