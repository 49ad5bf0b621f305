"""How long a build takes, how its memory grows with the weights, and its time with the samples."""

import compileall
import contextlib
import shutil
import subprocess
from functools import partial

from benchmarks.bench import Bench
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, MODELS, build, once, run_build, show
from repo_builder.tuning import load
from repo_builder.workspace import Workspace

GIB = 1 << 30
RELEASE = "984b261"
RETRAINED = ("minilm", "distilbert", "resnet50", "chat")


def cold(folder, arguments):
    """Beside the last release's build, a thorough one and a retrain, one straight after the other."""
    code = folder / RELEASE
    code.mkdir(parents=True, exist_ok=True)
    subprocess.run(["git", "archive", "--output", folder / "release.tar", RELEASE], cwd=EXAMPLES.parent, check=True)
    shutil.unpack_archive(folder / "release.tar", code)
    for tree in (code, EXAMPLES.parent):
        compileall.compile_dir(tree / "repo_builder", quiet=1)
    columns = {}
    for name in arguments.retrained.split(","):
        columns[name] = once(folder / f"{name}.pickle", partial(_four_builds, folder / name, name, code, arguments))
        show(columns)


def _four_builds(home, name, released_code, arguments):
    words = MODELS / "weekly.py", "--of", name, "--server", "embedded"
    old = build(home / "released", *words, code=released_code)[1]
    default, new, _ = build(home / "default", *words)
    thorough, thorough_seconds, _ = build(home / "thorough", *words, "--thorough")
    with contextlib.ExitStack() as stack:
        benches = {"default": Bench(stack, home / "default", default), "thorough": Bench(stack, home, thorough)}
        rates = interleaved({key: partial(_rate, bench) for key, bench in benches.items()}, arguments.rounds)
    again = run_build(home / "default", *words, "--nudge", "0.001")[0]
    retrained = Workspace(home / "default/models", "m").last_build()
    return {
        f"cold build at {RELEASE}": f"{old:.0f} s",
        "cold build": f"{new:.0f} s",
        f"over that of {RELEASE}": f"{new / old:.2f}",
        "with --thorough": f"{thorough_seconds:.0f} s",
        "promoted": f"{default.promoted}; {default.winner.trial.config}",
        "promoted with --thorough": f"{thorough.promoted}; {thorough.winner.trial.config}",
        "its rate over that one's": Ratio.of(rates["default"], rates["thorough"]),
        "new weights": f"{again:.0f} s" + ("" if retrained.search == default.search else ", and it searched again"),
        "over the cold build": f"{again / new:.2f}",
        f"over the cold build at {RELEASE}": f"{again / old:.2f}",
    }


def _rate(bench):
    winner = bench.result.winner
    with bench.lab.serving(winner, winner.trial.config) as model:
        return load.measure(model, bench.requests, winner.trial.clients, 2, 60).throughput


def memory(folder, _):
    flags = ["--width", "4096", "--layers", "16", "--time-budget", "10"]
    result, seconds, peak = build(folder, MODELS / "stack.py", *flags, watch_memory=True)
    weights = result.reference.weight_bytes / GIB
    cells = {"weights": f"{weights:.2f} GiB", "peak memory": f"{peak / GIB:.2f} GiB", "build": f"{seconds:.0f} s"}
    show({"stack of 16 layers": {**cells, "over the weights": f"{peak / GIB / weights:.2f}"}})


def samples(folder, _):
    """With the least time budget, so that the part that can grow is not hidden behind the part that cannot."""
    times = {}
    for number in (100, 300, 1000):
        flags = ["--samples", str(number), "--max-samples", str(number), "--time-budget", "1"]
        times[number] = build(folder / str(number), MODELS / "stack.py", *flags)[1]
    show(
        {f"{n} samples": {"build": f"{s:.0f} s", "over 100 samples": f"{s / times[100]:.2f}"} for n, s in times.items()}
    )
