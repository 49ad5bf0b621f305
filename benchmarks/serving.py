"""What is promoted, beside its baselines, under perf_analyzer in interleaved rounds."""

import contextlib
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from benchmarks import running
from benchmarks.running import EXAMPLES, build, show
from repo_builder.accuracy.rows import join
from repo_builder.domain import ServingConfig
from repo_builder.ensemble.lab import gates_of, open_lab
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, open_session
from repo_builder.source import inspection
from repo_builder.source.worker import Worker
from repo_builder.triton import perf_analyzer
from repo_builder.triton.choice import choose_launcher
from repo_builder.tuning import load, space

MODELS = {
    "minilm-16": [EXAMPLES / "minilm.py", "--length", "16"],
    "minilm-mixed": [EXAMPLES / "minilm.py"],
    "distilbert": [running.MODELS / "distilbert.py"],
    "resnet-50": [EXAMPLES / "resnet50.py"],
}
CLIENTS = 16
EAGER = ServingConfig(0, instances=1, threads=0)  # 0 threads leaves the runtime's default
UNTUNED = ServingConfig(8, instances=2, threads=0)


class Bench:
    """One build's candidates on a server of their own."""

    def __init__(self, stack, folder, result):
        self.result, self.folder, (_, self.gate) = result, folder, gates_of(result)
        self.requests = load.workload(self.gate.reference, self.gate.store)
        self.lab = stack.enter_context(open_lab(choose_launcher(result.options), folder, result))
        self.program, self.window = perf_analyzer.locate(fetch=True), max(1.0, 2.5 * CLIENTS / result.winner.throughput)

    def candidate(self, backend):
        passing = [c for c in self.result.candidates if c.passing and (c.backend, c.precision) == (backend, "fp32")]
        return max(passing, key=lambda candidate: candidate.throughput)

    def analyse(self, candidate=None, config=None, share=1.0):
        candidate = candidate or self.result.winner
        config, signature = config or candidate.trial.config, self.gate.reference.signature
        data, table = self.folder / "data.json", self.folder / "last.csv"
        perf_analyzer.write_input_data(data, self.requests, replace(signature, batch_limit=config.max_batch_size))
        with self.lab.serving(candidate, config) as model:
            words = perf_analyzer.command(self.program, model.name, model.client.address, data, CLIENTS)
            return perf_analyzer.measure(words, "", table, share * self.window, 300).throughput

    def own_figure(self):
        with self.lab.serving(self.result.winner, self.result.winner.trial.config) as model:
            return load.measure(model, self.requests, CLIENTS, 3 * self.window, 60).throughput

    def sweep(self, every_candidate):
        """Every config of the search space, briefly."""
        winner, signature, rates = self.result.winner, self.gate.reference.signature, {}
        plain = space.plain_config(signature, self.result.options, self.lab.info.cpus)
        compute = winner.trial.server_ms["compute"] / 1000
        candidates = [c for c in self.result.candidates if c.passing] if every_candidate else [winner]
        for number, candidate in enumerate(candidates):
            for layout in dict.fromkeys([plain, *space.layouts(plain, self.lab.info, CLIENTS)]):
                for config in space.batchings(layout, signature.batch_limit, CLIENTS, compute):
                    rates[number, config] = self.analyse(candidate, config, share=0.4)
                    self.lab.restart()
        number, config = max(rates, key=rates.get)
        return candidates[number], config, len(rates)

    def in_process(self):
        """A function that times the winner's graph with no server, under its best sessions, threads and batch size."""
        artifact, cpus = self.result.winner.artifact, self.lab.info.cpus
        one_shape = len({tuple(array.shape for array in request.values()) for request in self.requests}) == 1
        level, ways = 0 if artifact.optimise else NO_OPTIMISATION, []
        for threads in {1, cpus}:
            path = artifact.folder / "model.onnx"
            sessions = [open_session(path, level=level, threads=threads) for _ in range(cpus // threads)]
            for size in (1, 4, 8, 16) if one_shape else (1,):  # as on the server, only equal shapes share a batch
                batches = [join(self.requests[at : at + size]) for at in range(0, len(self.requests), size)]
                ways.append(partial(_rate, sessions, batches))
        return partial(max(ways, key=lambda way: way(self.window)), 3 * self.window)


def _rate(sessions, batches, seconds):
    def run(session):
        session.run(None, batches[0])
        rows, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            rows += sum(len(session.run(None, batch)[0]) for batch in batches)
        return rows / (time.perf_counter() - started)

    with ThreadPoolExecutor(len(sessions)) as pool:
        return sum(pool.map(run, sessions))


def interleaved(arms, rounds):
    rates = {name: [] for name in arms}
    for number in range(rounds):
        for name in list(arms)[:: -1 if number % 2 else 1]:
            rates[name].append(arms[name]())
    print(rates, file=sys.stderr)
    return rates


def ratio(rates, over, under):
    """The median of the rounds' ratios, and that with their range."""
    ratios = [a / b for a, b in zip(rates[over], rates[under], strict=True)]
    return statistics.median(ratios), f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _load_seconds(model, options):
    started = time.monotonic()
    with Worker(options.step_timeout) as worker:
        worker.call(inspection.load, model, options)
    return time.monotonic() - started


def models(folder, arguments):
    columns, means = {}, {}
    for name in arguments.models.split(","):
        home, (model, *flags) = folder / name, MODELS[name]
        exact, cold, _ = build(home / "exact", model, *flags)
        again, loading = build(home / "exact", model, *flags)[1], _load_seconds(model, exact.options)
        lossy = build(home / "lossy", model, *flags, "--min-cosine", "0.98", "--backends", "onnx")[0]
        with contextlib.ExitStack() as stack:
            bench, other = Bench(stack, home / "exact", exact), Bench(stack, home / "lossy", lossy)
            *best, swept = bench.sweep(arguments.every_candidate)
            arms = {
                "eager": partial(bench.analyse, bench.candidate("python"), EAGER),
                "untuned": partial(bench.analyse, bench.candidate("onnx"), UNTUNED),
                "one instance": partial(bench.analyse, bench.candidate("onnx"), replace(UNTUNED, instances=1)),
                "promoted": bench.analyse,
                "own figure": bench.own_figure,
                "sweep": partial(bench.analyse, *best),
                "lossy": other.analyse,
                **({"in process": bench.in_process()} if exact.winner.backend == "onnx" else {}),
            }
            rates = interleaved(arms, arguments.rounds)
        cells = columns[name] = {
            "promoted": f"{exact.promoted}; {exact.winner.trial.config}",
            "samples/s": f"{statistics.median(rates['promoted']):.0f}",
            "with `--min-cosine 0.98`": f"{lossy.promoted}; {lossy.winner.trial.config}",
            "sweep's best": f"{best[0].name}; {best[1]} (of {swept})",
        }
        pairs = [("promoted", under) for under in ("eager", "untuned", "one instance", "sweep", "in process")]
        for over, under in [*pairs, ("lossy", "untuned"), ("lossy", "one instance"), ("own figure", "promoted")]:
            if under in rates:
                median, cells[f"{over} over {under}"] = ratio(rates, over, under)
                means.setdefault(f"{over} over {under}", []).append(median)
        cells["the build's figure over promoted"] = (
            f"{exact.winner.throughput / statistics.median(rates['promoted']):.2f}"
        )
        cells.update(
            {"cold build": f"{cold:.0f} s", "unchanged rebuild": f"{again:.1f} s", "loading": f"{loading:.1f} s"}
        )
        print(name, cells, file=sys.stderr)
    show({**columns, "geometric mean": {row: f"{statistics.geometric_mean(v):.2f}" for row, v in means.items()}})


def ensemble(folder, arguments):
    chain = build(folder / "ensemble", EXAMPLES / "sentiment.py")[0]
    native = build(folder / "native", running.MODELS / "distilbert.py", "--whole", "true", "--time-budget", "1")[0]
    with contextlib.ExitStack() as stack:
        ours, theirs = Bench(stack, folder / "ensemble", chain), Bench(stack, folder / "native", native)
        rates = interleaved(
            {"ensemble": ours.analyse, "native": partial(theirs.analyse, None, EAGER)}, arguments.rounds
        )
    cells = {
        "promoted": f"{chain.promoted}; {chain.winner.trial.config}",
        "samples/s": f"{statistics.median(rates['ensemble']):.0f}",
        "over the native chain in one unbatched model": ratio(rates, "ensemble", "native")[1],
    }
    show({"sentiment": cells})
