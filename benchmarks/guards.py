"""What a guard costs: one ONNX graph, with its guard's steps and as a model by itself."""

import contextlib
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from benchmarks import serving
from benchmarks.bench import Bench
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import MODELS, build, once, show
from repo_builder.domain import Guard

# A ragged candidate is left out, since it cannot be served without its guard.
GUARDED = {
    "minilm-16": [*serving.MODELS["minilm-16"], "--only=onnx-fp32"],
    "distilbert": [*serving.MODELS["distilbert"], "--only=onnx-legacy-fp32"],  # the gate fails its other graph
    "random forest": [MODELS / "forest.py", "--only=onnx-fp32,onnx-unmerged-fp32"],
}
_FLAGS = ["--skip-probes=scale,outlier,negate,zero,offset,mixed,mask", "--time-budget=8"]
_UNTIMED = ["--warmup-runs=0", "--timed-runs=1"]


def _column(home, model, flags, arguments):
    server = ["--triton-dir", arguments.triton_dir] if arguments.triton_dir else ["--server=embedded"]
    result = build(home / "build", model, *flags, *_FLAGS, *_UNTIMED, *server)[0]
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, home, result)
        guarded = bench.candidate("onnx")
        assert guarded.artifact.guard.reads, "it has no guard to measure"
        unguarded = replace(guarded, name="unguarded", artifact=replace(guarded.artifact, guard=Guard()))
        timers = {"guarded": partial(bench.analyse, guarded)}
        configs = {guarded.trial.config}
        for candidate in bench.result.candidates:
            if candidate.passing and not candidate.artifact.merges:
                timers["unmerged"] = partial(bench.analyse, candidate)
                configs.add(candidate.trial.config)
        baselines = {str(config): partial(bench.analyse, unguarded, config) for config in configs}
        rates = interleaved(timers | baselines, arguments.rounds)
    baseline = max((rates[name] for name in baselines), key=geometric_mean)
    return {
        "promoted": f"{result.promoted}; {result.winner.trial.config}",
        "unguarded, samples/s": f"{geometric_mean(baseline):.0f}",
        **{f"{name} over unguarded": Ratio.of(rates[name], baseline) for name in timers},
    }


def models(folder, arguments):
    """On NVIDIA's backends if there is a --triton-dir."""
    columns = {}
    for name, (model, *flags) in GUARDED.items():
        home = folder / ("native" if arguments.triton_dir else "embedded") / name.replace(" ", "-")
        columns[name] = once(home / "cells.pickle", partial(_column, home, model, flags, arguments))
    show(columns)
