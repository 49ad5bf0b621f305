"""--profile-ops: the costliest operators, at the largest batch size."""

import sys
from collections.abc import Iterator
from functools import partial

from repo_builder import profilers
from repo_builder.domain.measurements import TRACES, OperatorProfile, Spent, rank_operators
from repo_builder.profiling.subjects import Profiled, batches
from repo_builder.worker.forks import Lost


def run(subject: Profiled) -> list[OperatorProfile | Lost]:
    backend, trace = subject.backend, subject.folder / TRACES[bool(subject.candidate)]

    def work() -> Iterator[OperatorProfile | Lost]:
        ((size, inputs),) = batches(subject.gate, [subject.gate.options.max_batch]).items()
        if backend and backend.in_process.profile:
            spent = backend.in_process.profile(subject.artifact, inputs, subject.server, trace)
        elif not backend and (profile := subject.network.loaded_model.source.profile):
            spent = profile(subject.network, inputs, trace)
        else:
            runner, device = subject.load()
            call, has_torch = partial(runner, inputs), sys.modules.get("torch")
            spent = profilers.with_torch(call, trace, gpu=device == "gpu") if has_torch else Spent("", 0, [])
        lack = Lost("found no torch or ONNX operators in it")
        yield rank_operators(subject.name, size, spent, trace) if spent.entries else lack

    return subject.run(work)
