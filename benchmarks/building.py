"""How a build's memory grows with the weights, and its time with the samples."""

from benchmarks.running import MODELS, build, show

GIB = 1 << 30


def memory(folder, _):
    flags = ["--width", "4096", "--layers", "16", "--time-budget", "10"]
    result, seconds, peak = build(folder, MODELS / "stack.py", *flags, watch_memory=True)
    weights = result.reference.weight_bytes / GIB
    cells = {"weights": f"{weights:.2f} GiB", "peak memory": f"{peak / GIB:.2f} GiB", "build": f"{seconds:.0f} s"}
    show({"stack of 16 layers": {**cells, "4 times the weights plus 2 GiB": f"{4 * weights + 2:.2f} GiB"}})


def samples(folder, _):
    """With the least time budget, so that the part that can grow is not hidden behind the part that cannot."""
    times = {}
    for number in (100, 300, 1000):
        flags = ["--samples", str(number), "--max-samples", str(number), "--time-budget", "1"]
        times[number] = build(folder / str(number), MODELS / "stack.py", *flags)[1]
    show(
        {f"{n} samples": {"build": f"{s:.0f} s", "over 100 samples": f"{s / times[100]:.2f}"} for n, s in times.items()}
    )
