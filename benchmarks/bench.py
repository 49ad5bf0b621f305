"""The ways to time one build's candidates: perf_analyzer, the build's own load generator, and no server at all."""

import itertools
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
        whole = stack.enter_context(leftovers.unpacked(result, list(result.candidates)))
        result = replace(result, candidates=tuple(whole))
        self.result, self.folder, (_, self.gate) = result, folder, gates_of(result)
        self.requests, self._written = kinds.workload(self.gate), set()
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
        config, signature = config or candidate.trial.config, self.gate.reference.signature
        data, table = self.folder / f"data-{config.max_batch_size > 0}.json", self.folder / "last.csv"
        if data not in self._written:
            self._written.add(data)
            perf_analyzer.write_input_data(data, self.requests, replace(signature, batch_limit=config.max_batch_size))
        with self.lab.serving(candidate, config) as model:
            words = perf_analyzer.command(self.program, model.name, model.client.address, data, CLIENTS)
            return perf_analyzer.measure(words, "", table, window or self.window, 300).throughput

    def analyse_on(self, requests):
        self.requests, self._written = requests, set()
        return self.analyse()

    def own_figure(self):
        with self.lab.serving(self.result.winner, self.result.winner.trial.config) as model:
            return load.measure(model, self.requests, CLIENTS, 3 * self.window, 60).throughput

    def sweep(self):
        """The winner, its best config in the whole search space, and how many there are."""
        signature, rates = self.gate.reference.signature, {}
        plain = space.plain_config(signature, self.result.options, self.lab.info)
        candidates = {self.result.winner.name: self.result.winner}
        layouts = dict.fromkeys([plain, *space.layouts(plain, self.lab.info, CLIENTS)])
        for (name, candidate), layout in itertools.product(candidates.items(), layouts):
            compute = candidate.trial.server_ms["compute"] / 1000
            configs = list(space.batchings(layout, signature.batch_limit, CLIENTS, compute))
            self.lab.prepare((candidate, config) for config in configs)
            for config in configs:
                rates[name, config] = self.analyse(candidate, config, max(0.4, CLIENTS / candidate.throughput))
                print(f"{name}; {config}: {rates[name, config]:.1f}", file=sys.stderr)
            self.lab.restart()
        name, config = fastest(rates, lambda key: self.analyse(candidates[key[0]], key[1], self.window / 2), 2)
        self.lab.restart()
        return candidates[name], config, len(rates)

    def in_process(self):
        """A function that times the winner's graph with no server, under its best sessions, threads and batch size."""
        artifact, cpus = self.result.winner.artifact, self.lab.info.cpus
        one_shape = len({tuple(array.shape for array in request.values()) for request in self.requests}) == 1
        is_ragged = ragged.is_ragged(artifact)
        merge = ragged.with_lanes(artifact) if is_ragged else join
        level, ways = 0 if artifact.optimise else NO_OPTIMISATION, []
        for threads in {1, cpus}:
            path = (ragged.network_of(artifact) if is_ragged else artifact).folder / "model.onnx"
            sessions = [open_session(path, level=level, threads=threads) for _ in range(cpus // threads)]
            for size in (1, 4, 8, 16) if one_shape or is_ragged else (1,):  # what the server could merge
                batches = [merge(self.requests[at : at + size]) for at in range(0, len(self.requests), size)]
                ways.append(partial(_rate, sessions, batches))
        return partial(fastest({way: way(1.0) for way in ways}, lambda way: way(1.0), 2), 3 * self.window)


def _rate(sessions, batches, seconds):
    def run(session):
        session.run(None, batches[0])
        rows, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            rows += sum(len(session.run(None, batch)[0]) for batch in batches)
        return rows / (time.perf_counter() - started)

    with ThreadPoolExecutor(len(sessions)) as pool:
        return sum(pool.map(run, sessions))
