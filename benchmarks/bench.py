"""The ways to time one build's candidates: perf_analyzer, the build's own load generator, and no server at all."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import psutil

from benchmarks.rounds import fastest
from repo_builder import kinds
from repo_builder.accuracy.gate import gates_of
from repo_builder.backends.onnx import ragged
from repo_builder.commands import leftovers
from repo_builder.lab.lab import Lab
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, open_session
from repo_builder.runtime.rows import join
from repo_builder.servers import perf_analyzer
from repo_builder.servers.choice import choose_launcher
from repo_builder.tuning import load, space

CLIENTS = 16


class Bench:
    """One build's candidates on a server of their own."""

    def __init__(self, stack, folder, result):
        candidates = stack.enter_context(leftovers.unpacked(result, list(result.candidates)))
        result = replace(result, candidates=tuple(candidates))
        self.result = result
        self.folder = folder
        _, self.gate = gates_of(result)
        self.requests = kinds.workload(self.gate)
        self._written = set()  # the data files that hold these requests
        self.lab = stack.enter_context(Lab(choose_launcher(result.options), folder, result))
        self.lab.memory = psutil.virtual_memory().available // 3
        self.program = perf_analyzer.locate(fetch=True)
        # perf_analyzer counts the answers in three such windows, so short ones would miss the last batches.
        self.window = max(1.0, 5 * CLIENTS / result.winner.throughput)

    def candidate(self, backend):
        passing = [c for c in self.result.candidates if c.passing and (c.backend, c.precision) == (backend, "fp32")]
        # As an exporter makes it: neither ragged nor fused.
        passing = [c for c in passing if c.artifact and c.artifact.is_base]
        return max(passing, key=lambda candidate: candidate.throughput)

    def analyse(self, candidate=None, config=None, window=None):
        candidate = candidate or self.result.winner
        config = config or candidate.trial.config
        signature = self.gate.reference.signature
        data = self.folder / f"data-{config.max_batch_size > 0}.json"
        table = self.folder / "last.csv"
        if data not in self._written:
            self._written.add(data)
            perf_analyzer.write_input_data(data, self.requests, replace(signature, batch_limit=config.max_batch_size))
        with self.lab.serving(candidate, config) as model:
            words = perf_analyzer.command(self.program, model.name, model.client.address, data, CLIENTS)
            return perf_analyzer.measure(words, "", table, window or self.window, 300).throughput

    def analyse_on(self, requests):
        self.requests = requests
        self._written.clear()
        return self.analyse()

    def own_figure(self):
        with self.lab.serving(self.result.winner, self.result.winner.trial.config) as model:
            return load.measure(model, self.requests, CLIENTS, 3 * self.window, 60).throughput

    def sweep(self):
        """The winner, its best config in the whole search space, and how many there are."""
        winner = self.result.winner
        signature = self.gate.reference.signature
        plain = space.plain_config(signature, self.result.options, self.lab.info)
        compute_seconds = winner.trial.server_ms["compute"] / 1000
        rates = {}
        for layout in dict.fromkeys([plain, *space.layouts(plain, self.lab.info, CLIENTS)]):
            configs = list(space.batchings(layout, signature.batch_limit, CLIENTS, compute_seconds))
            self.lab.prepare((winner, config) for config in configs)
            for config in configs:
                rates[config] = self.analyse(winner, config, max(0.4, CLIENTS / winner.throughput))
                print(f"{winner.name}; {config}: {rates[config]:.1f}", file=sys.stderr)
            self.lab.restart()
        best = fastest(rates, lambda config: self.analyse(winner, config, self.window / 2), 2)
        self.lab.restart()
        return winner, best, len(rates)

    def in_process(self):
        """A function that times the winner's graph with no server, under its best sessions, threads and batch size."""
        artifact = self.result.winner.artifact
        cpus = self.lab.info.cpus
        level = 0 if artifact.optimise else NO_OPTIMISATION
        graph = artifact
        merge = join
        sizes = (1, 4, 8, 16)
        if ragged.is_ragged(artifact):
            graph = ragged.network_of(artifact)
            merge = ragged.with_lanes(artifact)
        elif len({tuple(array.shape for array in request.values()) for request in self.requests}) > 1:
            sizes = (1,)  # the server could not merge them either
        timers = []
        for threads in {1, cpus}:
            path = graph.folder / "model.onnx"
            sessions = [open_session(path, level=level, threads=threads) for _ in range(cpus // threads)]
            for size in sizes:
                batches = [merge(self.requests[at : at + size]) for at in range(0, len(self.requests), size)]
                timers.append(partial(_rate, sessions, batches))
        best = fastest({timer: timer(1.0) for timer in timers}, lambda timer: timer(1.0), 2)
        return partial(best, 3 * self.window)


def _rate(sessions, batches, seconds):
    def run(session):
        session.run(None, batches[0])
        rows = 0
        started = time.perf_counter()
        while time.perf_counter() - started < seconds:
            rows += sum(len(session.run(None, batch)[0]) for batch in batches)
        return rows / (time.perf_counter() - started)

    with ThreadPoolExecutor(len(sessions)) as pool:
        return sum(pool.map(run, sessions))
