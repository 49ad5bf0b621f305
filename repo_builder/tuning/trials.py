"""The configs of a search, and the timing of them within its budget."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from repo_builder.domain import Candidate, ServingConfig
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.tuning import load, race, space
from repo_builder.tuning.budget import Budget
from repo_builder.tuning.race import TimedConfig

log = logging.getLogger(__name__)
_SECOND_REQUEST = 3.0  # seconds, within which a client's first must end for it to send another


class Trials:
    def __init__(self, lab: Lab, requests: Sequence[Arrays], options: BuildOptions, plain: ServingConfig) -> None:
        self._lab = lab
        self._requests = requests
        self._options = options
        self._plain = plain
        self.configs: list[TimedConfig] = []
        self.faults: dict[str, ServingFault] = {}  # candidates that could not even be measured
        self.budget = Budget(options.time_budget, climbs=space.climbs(options, lab.info))
        self.window_seconds: dict[str, float] = {}  # by candidate, the last time
        self.generators = load.Generators(lab.info.cpus, options.step_timeout)

    @property
    def spread(self) -> float:
        return race.spread_of(self.configs)

    def find(self, candidate: Candidate, config: ServingConfig) -> TimedConfig | None:
        return next(
            (timed for timed in self.configs if (timed.candidate.name, timed.config) == (candidate.name, config)), None
        )

    def meets_bound(self, timed: TimedConfig) -> bool:
        return self._options.max_latency_ms is None or timed.latency_ms(99) <= self._options.max_latency_ms

    def best_of(self, configs: Sequence[TimedConfig]) -> TimedConfig:
        """The fastest within the latency bound, or else the closest to it."""
        if within := [timed for timed in configs if self.meets_bound(timed)]:
            return max(within, key=lambda timed: timed.score)
        return min(configs, key=lambda timed: timed.latency_ms(99))

    def is_loaded(self, timed: TimedConfig) -> bool:
        return self._lab.is_loaded(timed.candidate, timed.config)

    def _eligible(self) -> list[TimedConfig]:
        """The configs within the latency bound; until there is one, the closest."""
        within = [timed for timed in self.configs if self.meets_bound(timed)]
        return within or sorted(self.configs, key=lambda timed: timed.latency_ms(99))[:1]

    def contenders(self) -> list[TimedConfig]:
        return race.contenders(self._eligible(), self.spread)

    def leader(self) -> TimedConfig | None:
        """None once every candidate has failed."""
        return max(self._eligible(), key=lambda timed: timed.score, default=None)

    def leaders(self, gap: float) -> list[TimedConfig]:
        """The best config of each candidate that is within this gap of the fastest, fastest first."""
        ranked = sorted(self._eligible(), key=lambda timed: -timed.score)
        best: dict[str, TimedConfig] = {}
        for timed in ranked:
            if ranked[0].score - timed.score <= gap:
                best.setdefault(timed.candidate.name, timed)
        return list(best.values())

    def cost(self, candidate: Candidate, config: ServingConfig) -> float:
        """The seconds that it would take to time this config now."""
        seconds = self.window_seconds[candidate.name]
        if not self._lab.is_loaded(candidate, config):
            seconds += self._lab.load_seconds[candidate.name]
        return seconds

    def round_cost(self, configs: Sequence[TimedConfig]) -> float:
        return sum(self.cost(timed.candidate, timed.config) for timed in configs)

    def attempt(self, tries: Iterable[tuple[Candidate, ServingConfig]], until: float, vital: int = 0) -> bool:
        """Time those that fit in this share of the budget, or for the first `vital` in all of it. True if all did."""
        chosen: list[tuple[Candidate, ServingConfig]] = []
        in_time = True
        for number, (candidate, config) in enumerate(tries):
            known = (candidate, config) in chosen or self.find(candidate, config) or candidate.name in self.faults
            if known or not self._lab.fits(candidate, config):
                continue
            cost = sum(itertools.starmap(self.cost, [*chosen, (candidate, config)]))
            if self.budget.allows(cost, 1.0 if number < vital else until):
                chosen.append((candidate, config))
            else:
                in_time = False
        if chosen:
            self._lab.prepare([*chosen, *((timed.candidate, timed.config) for timed in self.contenders()[:4])])
        for candidate, config in chosen:
            if self._lab.is_loaded(candidate, config) or self.budget.allows(self.cost(candidate, config)):
                self.add(candidate, config, self.budget.longest_window)
        return in_time

    def add(self, candidate: Candidate, config: ServingConfig, limit: float) -> None:
        timed = TimedConfig(candidate, config, space.clients_for(config, self._options, self._lab.info))
        self.configs.append(timed)
        self._time(timed, limit)

    def round(self, configs: Sequence[TimedConfig], until: float) -> bool:
        """Time each config once more, if all fit in the time left. The order turns, so drift favours none."""
        if not configs or not self.budget.allows(self.round_cost(configs), until):
            return False
        if len(configs[0].windows) % 2 == 0:
            configs = configs[::-1]
        for timed in configs:
            self._time(timed, self.budget.longest_window)
        return True

    def time_on_top(self, timed: TimedConfig) -> None:
        """One more window, which serves the figures and not the choice, so the search keeps its own time."""
        started = time.monotonic()
        self._time(timed, self.budget.longest_window)
        self.budget.give_back(time.monotonic() - started)

    def under_other_loads(self, timed: TimedConfig) -> list[TimedConfig]:
        """One window each with fewer clients and with more. They serve the report, and not the choice."""
        loads = {1, max(1, timed.clients // 2), min(2 * timed.clients, self._options.max_waiting_requests)}
        others = [TimedConfig(timed.candidate, timed.config, clients) for clients in sorted(loads - {timed.clients})]
        try:
            with self._lab.serving(timed.candidate, timed.config) as model:
                for other in others:
                    seconds = self.budget.window / 2
                    other.windows = [load.measure(model, self._requests, other.clients, seconds, _SECOND_REQUEST)]
        except ServingFault as fault:
            log.debug("%s, under another load: %s", timed.candidate.name, fault)
        return [other for other in others if other.windows]

    def _time(self, timed: TimedConfig, limit: float) -> None:
        try:
            self._time_once(timed, limit)
            timed.gpu_memory_mb = self._lab.gpu_mb(timed.candidate, timed.config)
            log.debug("%s, %s: %.1f samples/s", timed.candidate.name, timed.config, timed.windows[-1].throughput)
        except ServingFault as fault:
            log.debug("%s, %s: %s", timed.candidate.name, timed.config, fault)
            if fault.out_of_memory and self._lab.was_crowded:
                self._lab.restart()  # the others may have had the memory
                self._time(timed, limit)
                return
            if timed.config == timed.candidate.within_limit(self._plain):
                self.faults[timed.candidate.name] = fault
            self.configs = [
                other for other in self.configs if other is not timed and other.candidate.name not in self.faults
            ]

    def _time_once(self, timed: TimedConfig, limit: float) -> None:
        window = self.budget.window
        name = timed.candidate.name
        with self._lab.serving(timed.candidate, timed.config) as model:

            def measure(clients: int, seconds: float) -> load.Window:
                return load.measure(model, self._requests, clients, seconds, limit, self.generators.needed_for(clients))

            # A fast model's first, short window is its warm-up. A slow one's untimed first requests do that job.
            lengths = (window,) if timed.windows else (window / 3, window)
            for seconds in lengths:
                started = time.monotonic()
                measured = measure(timed.clients, seconds)
                self.window_seconds[name] = time.monotonic() - started
                if self.window_seconds[name] >= window:
                    break
            timed.windows.append(measured)
            if not self._options.concurrency:
                self._shed_load(timed, partial(measure, seconds=window))

    def _shed_load(self, timed: TimedConfig, measure: Callable[[int], load.Window]) -> None:
        """Under a latency bound, the load is part of the answer: find the most that this config can carry."""
        bound = self._options.max_latency_ms
        too_many = 0  # the fewest clients that missed the bound
        while bound and not self.meets_bound(timed) and timed.clients > 1:
            too_many = timed.clients
            in_proportion = int(0.9 * timed.clients * bound / timed.latency_ms(99))
            timed.clients = max(1, min(timed.clients - 1, in_proportion))
            timed.windows = [measure(timed.clients)]
        while too_many > max(timed.clients + 1, 1.05 * timed.clients) and self.meets_bound(timed):
            if not self.budget.allows(self.window_seconds[timed.candidate.name], 0.8):
                break
            middle = TimedConfig(timed.candidate, timed.config, (timed.clients + too_many) // 2)
            middle.windows = [measure(middle.clients)]
            if self.meets_bound(middle) and middle.score > timed.score:
                timed.clients = middle.clients
                timed.windows = middle.windows
            else:
                too_many = middle.clients
