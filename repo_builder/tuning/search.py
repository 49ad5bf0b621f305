"""Search candidates and serving configs together, on the real server, within a time budget.

1. Every candidate is timed under the plain config, and the clear losers are dropped.
2. The rest try other splits of the cores into instances and threads.
3. The leader tries other batch sizes and queue delays.
4. What is left of the budget goes to the close calls, interleaved.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from repo_builder.domain import Candidate, ServingConfig, Signature
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.lab import Lab, ServingFault
from repo_builder.tuning import load, race
from repo_builder.tuning.race import Arm

log = logging.getLogger(__name__)
_WITHIN_REACH = math.log(1.3)  # a better config seldom closes a wider gap between two artifacts
_ENOUGH_WINDOWS = 8


def plain_config(signature: Signature, options: BuildOptions, cpus: int) -> ServingConfig:
    return ServingConfig(options.max_batch if signature.batched else 0, instances=1, threads=cpus)


def layouts(plain: ServingConfig, cpus: int, clients: int) -> Iterator[ServingConfig]:
    """Other ways to share out the cores, likeliest first."""
    most = min(cpus, clients)
    for instances in dict.fromkeys([most, *(n for n in (2, 4, 8, 16) if n < most)]):
        yield replace(plain, instances=instances, threads=cpus // instances)
    for threads in dict.fromkeys([1, max(1, cpus // 2)]):  # a small model loses more to threading than it gains
        yield replace(plain, threads=threads)


def batchings(config: ServingConfig, batch_limit: int, clients: int, compute_seconds: float) -> Iterator[ServingConfig]:
    """Other ways to form batches. The maximum may only rise."""
    if config.max_batch_size and clients > 1:
        delay = int(float(f"{min(20_000, max(100, compute_seconds * 1e6 / 4)):.1g}"))
        for size in dict.fromkeys([config.max_batch_size, max(config.max_batch_size, min(batch_limit, clients))]):
            for wait in (0, delay):
                yield replace(config, max_batch_size=size, queue_delay_us=wait)


class Search:
    def __init__(self, lab: Lab, signature: Signature, requests: Sequence[Arrays], options: BuildOptions) -> None:
        self._lab, self._signature, self._requests, self._options = lab, signature, requests, options
        self.arms: list[Arm] = []
        self.faults: dict[str, ServingFault] = {}  # candidates that could not even be measured
        self._started = time.monotonic()
        self._window = min(2.0, max(0.1, options.time_budget / 50))
        self._window_seconds: dict[str, float] = {}

    def run(self, candidates: Sequence[Candidate], incumbent: tuple[str, ServingConfig] | None) -> None:
        options, cpus = self._options, self._lab.info.cpus
        plain = plain_config(self._signature, options, cpus)
        for candidate in sorted(candidates, key=lambda candidate: not self._lab.is_loaded(candidate, plain)):
            self._add(candidate, plain, limit=options.time_budget / len(candidates))
        self._round(self._near_leader(2 * _WITHIN_REACH), until=0.3)
        leaders = self._near_leader(_WITHIN_REACH)[:3]

        tries = [(arm.candidate, config) for config in layouts(plain, cpus, options.clients) for arm in leaders[:2]]
        tries[2:] = [
            (candidate, config)
            for candidate, config in tries[2:]
            if config.instances > 1 or candidate is leaders[0].candidate
        ]
        tries += [(arm.candidate, incumbent[1]) for arm in leaders if incumbent and arm.candidate.name == incumbent[0]]
        self._try(tries, until=0.55)
        self._round(self._contenders(), until=0.6)

        for best in self._contenders()[:1]:
            compute = best.windows[-1].server_seconds["compute"]
            variants = batchings(best.config, self._signature.batch_limit, best.clients, compute)
            self._try([(best.candidate, config) for config in variants], until=0.8)
        while self._round(self._close_calls(), until=1.0):
            pass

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
        if not self.arms:
            return []
        leader, *rivals = self._contenders()[:4]
        rivals = [arm for arm in rivals if race.margin(leader, arm, self.spread) > race.INDIFFERENCE]
        undecided = any(len(arm.windows) < _ENOUGH_WINDOWS for arm in rivals)
        return [leader, *rivals] if undecided or len(leader.windows) < 3 else []

    def _out_of_time(self, share: float, needed: float) -> bool:
        return time.monotonic() - self._started + needed > share * self._options.time_budget

    def _cost(self, candidate: Candidate, config: ServingConfig) -> float:
        loading = 0.0 if self._lab.is_loaded(candidate, config) else self._lab.load_seconds.get(candidate.name, 0.0)
        return loading + self._window_seconds.get(candidate.name, self._window)

    def _try(self, tries: Iterable[tuple[Candidate, ServingConfig]], until: float) -> None:
        for candidate, config in tries:
            known = any((arm.candidate.name, arm.config) == (candidate.name, config) for arm in self.arms)
            allowed = config.max_batch_size <= self._signature.batch_limit and self._lab.fits(candidate, config)
            if not known and allowed and not self._out_of_time(until, self._cost(candidate, config)):
                self._add(candidate, config, limit=self._options.time_budget / 4)

    def _add(self, candidate: Candidate, config: ServingConfig, limit: float) -> None:
        arm = Arm(candidate, config, self._options.clients)
        self.arms.append(arm)
        self._time(arm, limit, warm=True)

    def _round(self, arms: Sequence[Arm], until: float) -> bool:
        """Time each arm once more, if all fit in the time left. The order turns, so drift favours none."""
        if not arms or self._out_of_time(until, sum(self._cost(arm.candidate, arm.config) for arm in arms)):
            return False
        for arm in arms if len(arms[0].windows) % 2 else reversed(arms):
            self._time(arm, self._options.time_budget / 4)
        return True

    def _time(self, arm: Arm, limit: float, *, warm: bool = False) -> None:
        bound = self._options.max_latency_ms
        try:
            with self._lab.serving(arm.candidate, arm.config) as model:
                started = time.monotonic()
                arm.windows.append(load.measure(model, self._requests, arm.clients, self._window, limit))
                self._window_seconds[arm.candidate.name] = time.monotonic() - started
                if warm and not self._out_of_time(0.5, 0) and time.monotonic() - started < 1.5 * self._window:
                    # A fast model's first window is its warm-up. A slow one's untimed first requests do that job.
                    arm.windows = [load.measure(model, self._requests, arm.clients, self._window, limit)]
                # Under a latency bound, the load is part of the answer: find one that this arm can carry.
                while bound and not self.meets_bound(arm) and arm.clients > 1 and not self._options.concurrency:
                    arm.clients = max(1, min(arm.clients - 1, int(0.9 * arm.clients * bound / arm.latency_ms(99))))
                    arm.windows = [load.measure(model, self._requests, arm.clients, self._window, limit)]
            log.debug("%s, %s: %.1f samples/s", arm.candidate.name, arm.config, arm.windows[-1].throughput)
        except ServingFault as fault:
            log.debug("%s, %s: %s", arm.candidate.name, arm.config, fault)
            if arm.config == plain_config(self._signature, self._options, self._lab.info.cpus):
                self.faults[arm.candidate.name] = fault
            self.arms = [other for other in self.arms if other is not arm and other.candidate.name not in self.faults]
