"""Search candidates and serving configs together, on the real server, within a time budget.

1. Every candidate is timed under the plain config, and the clear losers are dropped.
2. The rest try other splits of the cores into instances and threads.
3. The leader tries other settings for an ensemble's stages, and other batch sizes and queue delays.
4. What is left of the budget goes to the close calls, interleaved.
"""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from repo_builder.domain import Candidate, ServingConfig, Signature
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine
from repo_builder.system.cache import Cache, key_of
from repo_builder.tuning import load, race, space
from repo_builder.tuning.budget import Budget
from repo_builder.tuning.race import Arm

log = logging.getLogger(__name__)
_WITHIN_REACH = math.log(1.3)  # a better config seldom closes a wider gap between two artifacts
_WORTH_A_SECOND_LOOK = math.log(1.6)  # a single window can be that far out on a shared machine
_ENOUGH_WINDOWS = 8


def _is_small(arm: Arm) -> bool:
    """Whether a call is so short that leaving cores idle could be faster than sharing it out."""
    return arm.windows[-1].server_seconds["compute"] < 0.003


class Search:
    def __init__(
        self,
        lab: Lab,
        signature: Signature,
        requests: Sequence[Arrays],
        options: BuildOptions,
        plain: ServingConfig,
        incumbent: tuple[str, ServingConfig] | None,
        cache: Cache,
    ) -> None:
        self._lab, self._signature, self._requests, self._options = lab, signature, requests, options
        self._plain, self.incumbent, self._cache = plain, incumbent, cache
        self.arms: list[Arm] = []
        self.faults: dict[str, ServingFault] = {}  # candidates that could not even be measured
        self.cut_short = False  # the budget left no time for a second config
        self._budget = Budget(options.time_budget)
        self._window_seconds: dict[str, float] = {}

    def run(self, candidates: Sequence[Candidate], *, stages_can_merge: bool = False) -> None:
        self._screen(candidates)
        if not self.arms:
            return
        self._try_layouts(stages_can_merge)
        self._round(self._contenders(), until=0.6)
        for best in self._contenders()[:1]:
            latency, cpus = best.latency_ms(50) / 1000, self._lab.info.cpus
            variants = space.stagings(best.config, stages_can_merge, cpus, best.clients, latency)
            self._try([(best.candidate, config) for config in variants], until=0.8)
        for best in self._contenders()[:1]:
            compute = best.windows[-1].server_seconds["compute"]
            variants = space.batchings(best.config, self._signature.batch_limit, best.clients, compute)
            self._try([(best.candidate, config) for config in variants], until=0.8)
        while self._round(self._close_calls(), until=1.0):
            pass
        self._remember()

    def _screen(self, candidates: Sequence[Candidate]) -> None:
        plain = self._plain
        for candidate in sorted(candidates, key=lambda candidate: not self._lab.is_loaded(candidate, plain)):
            self._add(candidate, candidate.within_limit(plain), self._budget.longest_window / len(candidates))
        for leader in self._near_leader(0.0)[:1]:
            name = leader.candidate.name
            self._budget.share_out(self._lab.load_seconds[name], self._window_seconds[name])
        if len(close := self._near_leader(_WORTH_A_SECOND_LOOK)) > 1:
            self._round(close, until=0.2)

    def _try_layouts(self, stages_can_merge: bool) -> None:
        server, incumbent, leaders = self._lab.info, self.incumbent, self._near_leader(_WITHIN_REACH)[:3]
        layouts = [c for c in space.layouts(self._plain, server, self._options.clients) if c != self._plain]
        likeliest = [(arm.candidate, c) for c in layouts[:1] for arm in leaders if c.instances > 1 or _is_small(arm)]
        promoted = []
        if incumbent and space.could_be(incumbent[1], self._plain, server.cpus, stages_can_merge):
            promoted = [(arm.candidate, incumbent[1]) for arm in leaders if arm.candidate.name == incumbent[0]]
        # The leader's first other layout is where most of the gain lies, so it may take all the time that is left.
        in_time = self._try([*promoted, *likeliest], until=0.5, vital=len(promoted) + 1)
        self.cut_short = not in_time and len({arm.candidate.name for arm in self.arms}) == len(self.arms)
        for best in self._contenders()[:1]:
            self._try([(best.candidate, c) for c in layouts[1:] if c.instances > 1 or _is_small(best)], until=0.6)

    def _memory_key(self, candidate: Candidate) -> str:
        assert candidate.artifact
        return key_of("trials", candidate.artifact.key, self._lab.info, machine.cpu_name(), self._options.clients)

    def _known_losers(self, candidate: Candidate) -> list[str]:
        known = None if self._options.max_latency_ms else self._cache.fetch(self._memory_key(candidate))
        return list(known["losers"]) if known else []

    def _remember(self) -> None:
        """Rates from another day cannot be compared with today's. What lost clearly, side by side, can be left out."""
        if self._options.max_latency_ms is not None:
            return
        for candidate in {arm.candidate.name: arm.candidate for arm in self.arms}.values():
            own = [arm for arm in self.arms if arm.candidate.name == candidate.name]
            best = max(own, key=lambda arm: arm.score)
            lost = [str(a.config) for a in own if best.score - a.score > 2 * race.margin(best, a, self.spread)]
            self._cache.store(self._memory_key(candidate), {"losers": sorted({*self._known_losers(candidate), *lost})})

    @property
    def spread(self) -> float:
        return race.spread_of(self.arms)

    def measured(self, candidate: Candidate) -> Candidate:
        """The candidate with its trials, or with the fault that stopped them."""
        if fault := self.faults.get(candidate.name):
            return replace(candidate.failed(fault.stage, fault.reason), log=self._lab.log)
        arms = [arm for arm in self.arms if arm.candidate.name == candidate.name]
        best = max(arms, key=lambda arm: (True, arm.score) if self.meets_bound(arm) else (False, -arm.latency_ms(99)))
        return replace(candidate, trial=best.trial(self.spread), trials=tuple(arm.trial(self.spread) for arm in arms))

    def meets_bound(self, arm: Arm) -> bool:
        return self._options.max_latency_ms is None or arm.latency_ms(99) <= self._options.max_latency_ms

    def _eligible(self) -> list[Arm]:
        """The arms within the latency bound; until there is one, the closest."""
        return [arm for arm in self.arms if self.meets_bound(arm)] or sorted(
            self.arms, key=lambda arm: arm.latency_ms(99)
        )[:1]

    def _contenders(self) -> list[Arm]:
        return race.contenders(self._eligible(), self.spread)

    def _near_leader(self, gap: float) -> list[Arm]:
        ranked = sorted(self._eligible(), key=lambda arm: -arm.score)
        return [arm for arm in ranked if ranked[0].score - arm.score <= gap]

    def _close_calls(self) -> list[Arm]:
        """The leader and as many of its rivals as there is time for. Alone, it is timed until luck has evened out."""
        if not self.arms:
            return []
        leader, *rivals = self._contenders()[:4]
        rivals = [arm for arm in rivals if race.margin(leader, arm, self.spread) > race.INDIFFERENCE]
        while rivals and not self._budget.allows(self._round_cost([leader, *rivals])):
            rivals.pop()
        undecided = any(len(arm.windows) < _ENOUGH_WINDOWS for arm in rivals)
        return [leader, *rivals] if undecided or len(leader.windows) < 3 else []

    def _cost(self, candidate: Candidate, config: ServingConfig) -> float:
        loading = 0.0 if self._lab.is_loaded(candidate, config) else self._lab.load_seconds[candidate.name]
        return loading + self._window_seconds[candidate.name]

    def _round_cost(self, arms: Sequence[Arm]) -> float:
        return sum(self._cost(arm.candidate, arm.config) for arm in arms)

    def _try(self, tries: Iterable[tuple[Candidate, ServingConfig]], until: float, vital: int = 0) -> bool:
        """Time those that fit in this share of the budget, or for the first `vital` in all of it. True if all did."""
        chosen: list[tuple[Candidate, ServingConfig]] = []
        in_time = True
        for number, (candidate, asked) in enumerate(tries):
            config = candidate.within_limit(asked)
            seen = [*chosen, *((arm.candidate, arm.config) for arm in self.arms)]
            known = (candidate, config) in seen or str(config) in self._known_losers(candidate)
            if known or config.max_batch_size > self._signature.batch_limit or not self._lab.fits(candidate, config):
                continue
            cost = sum(itertools.starmap(self._cost, [*chosen, (candidate, config)]))
            if self._budget.allows(cost, 1.0 if number < vital else until):
                chosen.append((candidate, config))
            else:
                in_time = False
        if chosen:
            self._lab.prepare([*chosen, *((arm.candidate, arm.config) for arm in self._contenders()[:4])])
        for candidate, config in chosen:
            if self._lab.is_loaded(candidate, config) or self._budget.allows(self._cost(candidate, config)):
                self._add(candidate, config, self._budget.longest_window)
        return in_time

    def _add(self, candidate: Candidate, config: ServingConfig, limit: float) -> None:
        arm = Arm(candidate, config, self._options.clients)
        self.arms.append(arm)
        self._time(arm, limit)

    def _round(self, arms: Sequence[Arm], until: float) -> bool:
        """Time each arm once more, if all fit in the time left. The order turns, so drift favours none."""
        if not arms or not self._budget.allows(self._round_cost(arms), until):
            return False
        for arm in arms if len(arms[0].windows) % 2 else reversed(arms):
            self._time(arm, self._budget.longest_window)
        return True

    def _time(self, arm: Arm, limit: float) -> None:
        bound, window = self._options.max_latency_ms, self._budget.window
        try:
            with self._lab.serving(arm.candidate, arm.config) as model:
                # A fast model's first, short window is its warm-up. A slow one's untimed first requests do that job.
                for seconds in (window,) if arm.windows else (window / 3, window):
                    started = time.monotonic()
                    timed = load.measure(model, self._requests, arm.clients, seconds, limit)
                    self._window_seconds[arm.candidate.name] = time.monotonic() - started
                    if self._window_seconds[arm.candidate.name] >= window:
                        break
                arm.windows.append(timed)
                # Under a latency bound, the load is part of the answer: find one that this arm can carry.
                while bound and not self.meets_bound(arm) and arm.clients > 1 and not self._options.concurrency:
                    arm.clients = max(1, min(arm.clients - 1, int(0.9 * arm.clients * bound / arm.latency_ms(99))))
                    arm.windows = [load.measure(model, self._requests, arm.clients, window, limit)]
            log.debug("%s, %s: %.1f samples/s", arm.candidate.name, arm.config, arm.windows[-1].throughput)
        except ServingFault as fault:
            log.debug("%s, %s: %s", arm.candidate.name, arm.config, fault)
            if arm.config == arm.candidate.within_limit(self._plain):
                self.faults[arm.candidate.name] = fault
            self.arms = [other for other in self.arms if other is not arm and other.candidate.name not in self.faults]
