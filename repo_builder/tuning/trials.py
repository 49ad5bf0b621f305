"""The arms of a search, and the timing of them within its budget."""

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


class Trials:
    def __init__(self, lab: Lab, requests: Sequence[Arrays], options: BuildOptions, plain: ServingConfig) -> None:
        self._lab = lab
        self._requests = requests
        self._options = options
        self._plain = plain
        self.arms: list[TimedConfig] = []
        self.faults: dict[str, ServingFault] = {}  # candidates that could not even be measured
        self.budget = Budget(options.time_budget, climbs=space.climbs(options, lab.info))
        self.window_seconds: dict[str, float] = {}  # by candidate, the last time
        self.generators = load.Generators(lab.info.cpus, options.step_timeout)

    @property
    def spread(self) -> float:
        return race.spread_of(self.arms)

    def find(self, candidate: Candidate, config: ServingConfig) -> TimedConfig | None:
        return next((arm for arm in self.arms if (arm.candidate.name, arm.config) == (candidate.name, config)), None)

    def meets_bound(self, arm: TimedConfig) -> bool:
        return self._options.max_latency_ms is None or arm.latency_ms(99) <= self._options.max_latency_ms

    def best_of(self, arms: Sequence[TimedConfig]) -> TimedConfig:
        """The fastest within the latency bound, or else the closest to it."""
        if within := [arm for arm in arms if self.meets_bound(arm)]:
            return max(within, key=lambda arm: arm.score)
        return min(arms, key=lambda arm: arm.latency_ms(99))

    def is_loaded(self, arm: TimedConfig) -> bool:
        return self._lab.is_loaded(arm.candidate, arm.config)

    def _eligible(self) -> list[TimedConfig]:
        """The arms within the latency bound; until there is one, the closest."""
        within = [arm for arm in self.arms if self.meets_bound(arm)]
        return within or sorted(self.arms, key=lambda arm: arm.latency_ms(99))[:1]

    def contenders(self) -> list[TimedConfig]:
        return race.contenders(self._eligible(), self.spread)

    def leader(self) -> TimedConfig | None:
        """None once every candidate has failed."""
        return max(self._eligible(), key=lambda arm: arm.score, default=None)

    def leaders(self, gap: float) -> list[TimedConfig]:
        """The best arm of each candidate that is within this gap of the fastest, fastest first."""
        ranked = sorted(self._eligible(), key=lambda arm: -arm.score)
        best: dict[str, TimedConfig] = {}
        for arm in ranked:
            if ranked[0].score - arm.score <= gap:
                best.setdefault(arm.candidate.name, arm)
        return list(best.values())

    def cost(self, candidate: Candidate, config: ServingConfig) -> float:
        """The seconds that it would take to time this config now."""
        seconds = self.window_seconds[candidate.name]
        if not self._lab.is_loaded(candidate, config):
            seconds += self._lab.load_seconds[candidate.name]
        return seconds

    def round_cost(self, arms: Sequence[TimedConfig]) -> float:
        return sum(self.cost(arm.candidate, arm.config) for arm in arms)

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
            self._lab.prepare([*chosen, *((arm.candidate, arm.config) for arm in self.contenders()[:4])])
        for candidate, config in chosen:
            if self._lab.is_loaded(candidate, config) or self.budget.allows(self.cost(candidate, config)):
                self.add(candidate, config, self.budget.longest_window)
        return in_time

    def add(self, candidate: Candidate, config: ServingConfig, limit: float) -> None:
        arm = TimedConfig(candidate, config, space.clients_for(config, self._options, self._lab.info))
        self.arms.append(arm)
        self._time(arm, limit)

    def round(self, arms: Sequence[TimedConfig], until: float) -> bool:
        """Time each arm once more, if all fit in the time left. The order turns, so drift favours none."""
        if not arms or not self.budget.allows(self.round_cost(arms), until):
            return False
        if len(arms[0].windows) % 2 == 0:
            arms = arms[::-1]
        for arm in arms:
            self._time(arm, self.budget.longest_window)
        return True

    def time_on_top(self, arm: TimedConfig) -> None:
        """One more window, which serves the figures and not the choice, so the search keeps its own time."""
        started = time.monotonic()
        self._time(arm, self.budget.longest_window)
        self.budget.give_back(time.monotonic() - started)

    def _time(self, arm: TimedConfig, limit: float) -> None:
        try:
            self._time_once(arm, limit)
            arm.gpu_memory_mb = self._lab.gpu_mb(arm.candidate, arm.config)
            log.debug("%s, %s: %.1f samples/s", arm.candidate.name, arm.config, arm.windows[-1].throughput)
        except ServingFault as fault:
            log.debug("%s, %s: %s", arm.candidate.name, arm.config, fault)
            if fault.out_of_memory and self._lab.was_crowded:
                self._lab.restart()  # the others may have had the memory
                self._time(arm, limit)
                return
            if arm.config == arm.candidate.within_limit(self._plain):
                self.faults[arm.candidate.name] = fault
            self.arms = [other for other in self.arms if other is not arm and other.candidate.name not in self.faults]

    def _time_once(self, arm: TimedConfig, limit: float) -> None:
        window = self.budget.window
        name = arm.candidate.name
        with self._lab.serving(arm.candidate, arm.config) as model:

            def measure(clients: int, seconds: float) -> load.Window:
                return load.measure(model, self._requests, clients, seconds, limit, self.generators.needed_for(clients))

            # A fast model's first, short window is its warm-up. A slow one's untimed first requests do that job.
            lengths = (window,) if arm.windows else (window / 3, window)
            for seconds in lengths:
                started = time.monotonic()
                measured = measure(arm.clients, seconds)
                self.window_seconds[name] = time.monotonic() - started
                if self.window_seconds[name] >= window:
                    break
            arm.windows.append(measured)
            if not self._options.concurrency:
                self._shed_load(arm, partial(measure, seconds=window))

    def _shed_load(self, arm: TimedConfig, measure: Callable[[int], load.Window]) -> None:
        """Under a latency bound, the load is part of the answer: find the most that this arm can carry."""
        bound = self._options.max_latency_ms
        too_many = 0  # the fewest clients that missed the bound
        while bound and not self.meets_bound(arm) and arm.clients > 1:
            too_many = arm.clients
            in_proportion = int(0.9 * arm.clients * bound / arm.latency_ms(99))
            arm.clients = max(1, min(arm.clients - 1, in_proportion))
            arm.windows = [measure(arm.clients)]
        while too_many > max(arm.clients + 1, 1.05 * arm.clients) and self.meets_bound(arm):
            if not self.budget.allows(self.window_seconds[arm.candidate.name], 0.8):
                break
            middle = TimedConfig(arm.candidate, arm.config, (arm.clients + too_many) // 2)
            middle.windows = [measure(middle.clients)]
            if self.meets_bound(middle) and middle.score > arm.score:
                arm.clients = middle.clients
                arm.windows = middle.windows
            else:
                too_many = middle.clients
