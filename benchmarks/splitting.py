"""Models that no exporter takes whole: the split candidates, beside the tuned Python one."""

import contextlib
import sys
from functools import partial
from statistics import geometric_mean

from benchmarks.bench import Bench
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, MODELS, build, once, show

DYNAMIC = {
    "early exit": MODELS / "exits.py",
    "layer skipping": MODELS / "skips.py",
    "two networks": EXAMPLES / "search.py",
}
ROW = "split over Python"


def _model(home, model, rounds):
    result, seconds, _ = build(home / "all", model)
    python = build(home / "python", model, "--backends", "python")[0]  # alone, it has the whole search to itself
    with contextlib.ExitStack() as stack:
        ours = Bench(stack, home / "all", result)
        theirs = Bench(stack, home / "python", python)
        split = ours.candidate("split")
        rates = interleaved({"split": partial(ours.analyse, split), "python": theirs.analyse}, rounds)
    untuned = {c.name: c.trials[0].throughput for c in result.candidates if c.trials}
    return {
        "candidates that pass": ", ".join(untuned),
        "split": f"{split.name}; {split.trial.config}",
        "Python": python.winner.trial.config,
        "samples/s": f"{geometric_mean(rates['split']):.0f}",
        ROW: Ratio.of(rates["split"], rates["python"]),
        "BLS over in process, both untuned": f"{untuned.get('split-bls-fp32', 0) / untuned['split-fp32']:.2f}",
        "cold build": f"{seconds:.0f} s",
    }


def models(folder, arguments):
    columns = {}
    for name, model in DYNAMIC.items():
        home = folder / model.stem
        columns[name] = once(home / "cells.pickle", partial(_model, home, model, arguments.rounds))
        show({name: columns[name]}, sys.stderr)
    show({**columns, "geometric mean": {ROW: Ratio.mean([cells[ROW] for cells in columns.values()])}})
