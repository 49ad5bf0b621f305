"""What is promoted, beside its baselines, under perf_analyzer in interleaved rounds."""

import contextlib
import itertools
import random
import sys
import time
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks import running
from benchmarks.bench import Bench
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, build, once, run_build, show
from repo_builder.domain import ServingConfig
from repo_builder.inspection.loading import loading
from repo_builder.worker.parent import Worker

MODELS = {
    "minilm-16": [EXAMPLES / "minilm.py", "--length", "16"],
    "minilm-mixed": [EXAMPLES / "minilm.py"],
    "distilbert": [running.MODELS / "distilbert.py"],
    "resnet-50": [EXAMPLES / "resnet50.py"],
}
EAGER = ServingConfig(0, instances=1, threads=0)  # 0 threads leaves the runtime's default
UNTUNED = ServingConfig(8, instances=2, threads=0)
RATIOS = [
    *(("promoted", under) for under in ("eager", "untuned", "one instance", "sweep", "in process")),
    ("lossy", "untuned"),
    ("lossy", "one instance"),
    ("own figure", "promoted"),
]


def load_seconds(model, options):
    started = time.monotonic()
    with Worker(options.step_timeout) as worker:
        worker.hold(loading.load, model, options)
    return time.monotonic() - started


def _model(home, model, flags, rounds):
    """One column of the table."""
    exact, cold, _ = build(home / "exact", model, *flags)
    again = run_build(home / "exact", model, *flags)[0]
    seconds_to_load = load_seconds(model, exact.options)
    exact = build(home / "exact", model, *flags)[0]  # the same, unless a package has been installed since
    lossy = build(home / "lossy", model, *flags, "--min-cosine", "0.98")[0]
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, home / "exact", exact)
        other = Bench(stack, home / "lossy", lossy)
        *best, swept = bench.sweep()
        timers = {  # neighbours share most of the machine's drift
            "eager": partial(bench.analyse, bench.candidate("python"), EAGER),
            "one instance": partial(bench.analyse, bench.candidate("onnx"), replace(UNTUNED, instances=1)),
            "lossy": other.analyse,
            "untuned": partial(bench.analyse, bench.candidate("onnx"), UNTUNED),
            "promoted": bench.analyse,
        }
        if exact.winner.backend == "onnx":
            timers["in process"] = bench.in_process()
        timers["sweep"] = partial(bench.analyse, *best)
        timers["own figure"] = bench.own_figure
        rates = interleaved(timers, rounds)
    print(rates, file=sys.stderr)
    low, high = exact.winner.trial.interval
    promoted = rates["promoted"]
    return {
        "promoted": f"{exact.promoted}; {exact.winner.trial.config}",
        "with `--min-cosine 0.98`": f"{lossy.promoted}; {lossy.winner.trial.config}",
        "sweep's best": f"{best[0].name}; {best[1]} (of {swept})",
        "samples/s (range)": f"{geometric_mean(promoted):.0f} ({min(promoted):.0f} to {max(promoted):.0f})",
        "samples/s as the build reported": f"{exact.winner.throughput:.0f} ({low:.0f} to {high:.0f})",
        **{f"{over} over {under}": Ratio.of(rates[over], rates[under]) for over, under in RATIOS if under in rates},
        "cold build": f"{cold:.0f} s",
        "unchanged rebuild": f"{again:.1f} s",
        "loading": f"{seconds_to_load:.1f} s",
    }


def models(folder, arguments):
    columns = {}
    ratios = {}
    for name in arguments.models.split(","):
        model, *flags = MODELS[name]
        columns[name] = once(folder / f"{name}.pickle", partial(_model, folder / name, model, flags, arguments.rounds))
        show({name: columns[name]}, sys.stderr)
        for row, cell in columns[name].items():
            if isinstance(cell, Ratio):
                ratios.setdefault(row, []).append(cell)
    show({**columns, "geometric mean": {row: Ratio.mean(cells) for row, cells in ratios.items()}})


def lengths(folder, arguments):
    show({"MiniLM": once(folder / "cells.pickle", partial(_lengths, folder.with_name("serving"), arguments.rounds))})


def _lengths(builds, rounds):
    """The build for mixed lengths, sent 6 to 26 tokens equally often, over the build for 16 tokens."""
    with contextlib.ExitStack() as stack:
        homes = {name: builds / name / "exact" for name in ("minilm-mixed", "minilm-16")}
        mixed, equal = (Bench(stack, home, build(home, *MODELS[name])[0]) for name, home in homes.items())
        unpadded = mixed.requests
        padded = equal.requests

        def of_lengths(sizes):
            pairs = zip(itertools.cycle(unpadded), sizes)
            return [{name: np.resize(array, (1, size)) for name, array in one.items()} for one, size in pairs]

        timers = {
            "16 tokens": partial(equal.analyse_on, of_lengths([16] * 63)),
            "mixed": partial(mixed.analyse_on, of_lengths(random.Random(0).sample([*range(6, 27)] * 3, 63))),
            "sentences padded to 16": partial(equal.analyse_on, padded),
        }
        rates = interleaved(timers, 2 * rounds)
    ours = rates.pop("mixed")
    return {f"lengths 6 to 26 over {name}": Ratio.of(ours, theirs) for name, theirs in rates.items()}


def ensemble(folder, arguments):
    show({"sentiment": once(folder / "cells.pickle", partial(_ensemble, folder, arguments))})


def _ensemble(folder, arguments):
    chain = build(folder / "ensemble", EXAMPLES / "sentiment.py")[0]
    native = build(folder / "native", running.MODELS / "distilbert.py", "--whole", "true", "--time-budget", "1")[0]
    with contextlib.ExitStack() as stack:
        ours = Bench(stack, folder / "ensemble", chain)
        theirs = Bench(stack, folder / "native", native)
        rates = interleaved(
            {"ensemble": ours.analyse, "native": partial(theirs.analyse, theirs.candidate("python"), EAGER)},
            arguments.rounds,
        )
    return {
        "promoted": f"{chain.promoted}; {chain.winner.trial.config}",
        "samples/s": f"{geometric_mean(rates['ensemble']):.0f}",
        "over the native chain in one unbatched model": Ratio.of(rates["ensemble"], rates["native"]),
    }
