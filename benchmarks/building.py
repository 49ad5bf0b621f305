"""How long a build takes, how its memory grows with the weights, and its time with the samples."""

import compileall
import shutil
import subprocess

from benchmarks import serving
from benchmarks.running import EXAMPLES, MODELS, build, show

GIB = 1 << 30
RELEASE = "5a611d4"


def cold(folder, _):
    """Beside the first release's build, one straight after the other."""
    code = folder / RELEASE
    columns = {}
    code.mkdir(parents=True, exist_ok=True)
    subprocess.run(["git", "archive", "--output", folder / "release.tar", RELEASE], cwd=EXAMPLES.parent, check=True)
    shutil.unpack_archive(folder / "release.tar", code)
    for tree in (code, EXAMPLES.parent):
        compileall.compile_dir(tree / "repo_builder", quiet=1)
    for name in ("minilm-mixed", "resnet-50"):
        old = build(folder / name, *serving.MODELS[name], code=code)[1]
        new = build(folder.with_name("serving") / name / "exact", *serving.MODELS[name])[1]
        columns[name] = {"cold build": f"{new:.0f} s", f"at {RELEASE}": f"{old:.0f} s", "ratio": f"{new / old:.2f}"}
    show(columns)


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
