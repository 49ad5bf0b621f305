"""--profile-ops: the costliest operators, at the largest batch size."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from repo_builder import profilers
from repo_builder.domain.measurements import TRACES, OperatorProfile, Spent, rank_operators
from repo_builder.profiling.subjects import Profiled, batches
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost


def run(subject: Profiled) -> list[OperatorProfile | Lost]:
    native_trace, candidate_trace = TRACES
    trace = subject.folder / (candidate_trace if subject.candidate else native_trace)

    def work() -> Iterator[OperatorProfile | Lost]:
        ((size, inputs),) = batches(subject.gate, [subject.options.max_batch]).items()
        spent = _profile(subject, inputs, trace)
        if spent and spent.entries:
            yield rank_operators(subject.name, size, spent, trace)
        else:
            yield Lost("found no torch or ONNX operators in it")

    return subject.run(work)


def _profile(subject: Profiled, inputs: Arrays, trace: Path) -> Spent | None:
    """With the profiler of its backend or source, or else with torch's."""
    backend = subject.backend
    if backend and backend.in_process.profile:
        return backend.in_process.profile(subject.artifact, inputs, subject.server, trace)
    if not backend and (profile := subject.network.loaded_model.source.profile):
        return profile(subject.network, inputs, trace)
    runner, device = subject.load()
    if not sys.modules.get("torch"):
        return None
    return profilers.with_torch(partial(runner, inputs), trace, gpu=device == "gpu")
