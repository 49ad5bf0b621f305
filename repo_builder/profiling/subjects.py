"""The models that the profiler runs in the worker, and the inputs that it gives them."""

import math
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
from repo_builder.options import BuildOptions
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
    options: BuildOptions

    @property
    def name(self) -> str:
        if self.candidate is None:
            return NATIVE
        return self.candidate.name

    @property
    def backend(self) -> Backend | None:
        if self.candidate is None:
            return None
        return BACKENDS[self.candidate.backend]

    @property
    def artifact(self) -> Artifact:
        assert self.candidate
        assert self.candidate.artifact
        return self.candidate.artifact

    def load(self) -> tuple[Runner, str]:
        """The model as a function of arrays, and its device: the server's, unless this Python cannot use a GPU."""
        if self.backend and self.backend.in_process.load:
            return self.backend.in_process.load(self.artifact, machine.cpu_count())
        native = self.network.native
        torch = sys.modules.get("torch")
        if not torch:
            return native, "cpu"
        torch.set_num_threads(machine.cpu_count())
        is_movable = self.network.forkable and self.network.loaded_model.source.tensors == "torch"
        if is_movable and self.server.device == "gpu" and torch.cuda.is_available():
            return replace(native, model=native.model.to("cuda"), device="cuda"), "gpu"  # only this fork's copy
        return native, "cpu"

    def run(self, work: Callable[[], Iterable[T]]) -> list[T | Lost]:
        task = Task(work, self.folder / "log.txt", forks=bool(self.candidate or self.network.forkable))
        return [item for _, item in isolated([task], self.options.step_timeout / 2)]


def batches(gate: Gate, sizes: Sequence[int]) -> dict[int, Arrays]:
    """An input of each batch size, from the samples of median shape. A model that is not batched gets one sample."""
    batched = gate.reference.signature.batched
    first_row_axis = 1 if batched else 0

    def row_shapes(case: Case) -> list[tuple[int, ...]]:
        return [shape[first_row_axis:] for shape in case.shapes]

    samples = sorted(gate.reference.samples, key=lambda case: sum(math.prod(shape) for shape in row_shapes(case)))
    median = samples[len(samples) // 2]
    if not batched:
        return {1: gate.store.inputs(median)}
    alike = [case for case in samples if row_shapes(case) == row_shapes(median)][: max(sizes)]
    rows = join([gate.store.inputs(case) for case in alike])
    return {size: {name: array[np.arange(size) % len(array)] for name, array in rows.items()} for size in sizes}
