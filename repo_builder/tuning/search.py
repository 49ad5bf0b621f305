"""Search candidates and serving configs together, on the real server, within a time budget.

1. Every candidate is timed under the plain config, and on many cores under a second. The clear losers are dropped.
2. The rest try other splits of the cores into instances and threads. On a GPU, they raise the batch and the load.
3. The leader tries other settings for an ensemble's stages, other batch sizes and queue delays, and CUDA graphs.
4. The close calls are timed again, interleaved, until they are settled or the budget ends.
5. The native model is timed as often as the winner.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from repo_builder.backends import BACKENDS
from repo_builder.domain import Candidate, ServingConfig, Signature, is_native
from repo_builder.lab.lab import Lab
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine
from repo_builder.system.cache import Cache, key_of
from repo_builder.tuning import race, space
from repo_builder.tuning.baseline import Baseline
from repo_builder.tuning.climb import GAIN, Rung, climb
from repo_builder.tuning.race import TimedConfig
from repo_builder.tuning.trials import Trials

_WITHIN_REACH = math.log(1.3)  # a better config seldom closes a wider gap between two artifacts
_WORTH_A_SECOND_LOOK = math.log(1.6)  # a single window can be that far out on a shared machine
_WORTH_A_LARGE_BATCH = math.log(3)  # at a small one, a GPU's time goes on launching kernels, however fast they are
_ENOUGH_WINDOWS = 8
_LONG_CALL, _BANDWIDTH = 0.2, 5e9  # seconds, and the bytes of weights that a core reads in one
_SMALL_LOSS = 0.06  # unless a budget is stated, the search ends once no rival can be faster by more than this
_LONG_WINDOW = 1.5  # seconds
_FULL, _NO_ROOM = 0.7, 0.9  # of the maximum batch
_MERGES = 2  # times the leader's mean batch
_CHEAP_TRY = 3.5  # seconds to load and time a config
_MANY_CORES = 5  # from here on, one instance with all of them says little of what a candidate can do


def _is_small(arm: TimedConfig) -> bool:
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
        self._lab, self._signature, self._options = lab, signature, options
        self._plain, self.incumbent, self._cache = plain, incumbent, cache
        self.trials = Trials(lab, requests, options, plain)
        self.cut_short = False  # the budget left no time for a second config

    def run(self, candidates: Sequence[Candidate], *, stages_can_merge: bool = False) -> None:
        trials, climbs = self.trials, space.climbs(self._options, self._lab.info)
        with trials.generators:
            self._screen(candidates)
            if not trials.arms:
                return
            if climbs:
                self._try_stagings(stages_can_merge, until=0.2)  # first, or the stages would hold the model back
                self._raise_the_batch()
                self._try(self._promoted(stages_can_merge), until=0.8)
                self._try([pair for best in trials.leaders(0.0)[:1] for pair in self._baseline(best.config)], until=0.9)
            else:
                self._try_layouts(stages_can_merge)
                trials.round([] if self._is_slow else trials.contenders(), until=0.6)
                self._try_stagings(stages_can_merge, until=0.8)
            for arm in filter(
                self._batching_matters, trials.contenders()[:1] if climbs else self._to_batch_otherwise()
            ):
                self._try_batchings(arm, arm.config.max_batch_size if climbs else self._signature.batch_limit)
            able = [
                arm
                for arm in trials.leaders(_WITHIN_REACH)
                if BACKENDS[arm.candidate.backend].on_server.has_cuda_graphs
            ]
            self._try([(arm.candidate, replace(arm.config, cuda_graphs=True)) for arm in able[:2]], until=0.85)
            baseline = Baseline(trials, candidates)
            while trials.round(self._close_calls(), until=1.0):
                baseline.keep_up()
            baseline.settle()
        self._remember()

    def _screen(self, candidates: Sequence[Candidate]) -> None:
        trials, plain, server = self.trials, self._plain, self._lab.info
        spread = server.device == "cpu" and server.cpus >= _MANY_CORES
        layouts = sorted(space.layouts(plain, server, self._options.clients), key=lambda c: (-c.instances, c.threads))
        limit = trials.budget.longest_window / len(candidates)
        for candidate in sorted(candidates, key=lambda candidate: not self._lab.is_loaded(candidate, plain)):
            trials.add(candidate, candidate.within_limit(plain), limit)
            others = [config for config in layouts if spread and config != plain and self._lab.fits(candidate, config)]
            if (
                others
                and candidate.name not in trials.faults
                and not trials.find(candidate, self._fitted(candidate, others[0]))
            ):
                trials.add(candidate, self._fitted(candidate, others[0]), limit)
        for leader in trials.leaders(0.0)[:1]:
            name = leader.candidate.name
            trials.budget.share_out(self._lab.load_seconds[name], trials.window_seconds[name])
        if len(close := trials.leaders(_WORTH_A_SECOND_LOOK)) > 1 and not self._is_slow:
            trials.round(close, until=0.2)

    @property
    def _is_slow(self) -> bool:
        """Whether every window is so long that it is costly, and seldom far out. A stated budget is for using."""
        return not self._options.time_budget and min(self.trials.window_seconds.values(), default=0) > _LONG_WINDOW

    def _fitted(self, candidate: Candidate, config: ServingConfig) -> ServingConfig:
        return candidate.within_limit(self._lab.overlay.pin(config))

    def _promoted(self, stages_can_merge: bool) -> list[tuple[Candidate, ServingConfig]]:
        """What is promoted now, if it is still in the running."""
        if not (
            self.incumbent and space.could_be(self.incumbent[1], self._plain, self._lab.info.cpus, stages_can_merge)
        ):
            return []
        name, config = self.incumbent
        return [(arm.candidate, config) for arm in self.trials.leaders(_WITHIN_REACH)[:3] if arm.candidate.name == name]

    def _try_layouts(self, stages_can_merge: bool) -> None:
        trials, promoted = self.trials, self._promoted(stages_can_merge)
        layouts = [c for c in space.layouts(self._plain, self._lab.info, self._options.clients) if c != self._plain]
        leaders = trials.leaders(_WITHIN_REACH)[:3]
        if self._is_slow:  # graphs of one backend gain alike from a layout, so its fastest tries for all
            leaders = [
                a for n, a in enumerate(leaders) if all(a.candidate.backend != b.candidate.backend for b in leaders[:n])
            ]
        first = self._unlike_leaders()
        leaders = list(dict.fromkeys([*first, *leaders]))[:3]
        likeliest = [(arm.candidate, c) for c in layouts[:1] for arm in leaders if c.instances > 1 or _is_small(arm)]
        likeliest[len(first) : len(first)] = [pair for _, config in likeliest[:1] for pair in self._baseline(config)]
        # Their first other layout is where most of the gain lies, so it may take all the time that is left.
        self._note_time(self._try([*promoted, *likeliest], until=0.5, vital=len(promoted) + len(first)))
        for best in trials.contenders()[:1]:
            self._try([(best.candidate, c) for c in layouts[1:] if c.instances > 1 or _is_small(best)], until=0.6)

    def _unlike_leaders(self) -> list[TimedConfig]:
        """The leader, and rivals for which its gain from a layout says little: one that merges, and another backend."""
        near, close = self.trials.leaders(_WORTH_A_SECOND_LOOK), self.trials.contenders()
        merging = [arm for arm in near if arm.mean_batch > _MERGES * near[0].mean_batch]
        tied = [a for a in near if a in close and a.candidate.backend != near[0].candidate.backend]
        return list(dict.fromkeys([*merging[:1], *near[:1], *tied[:1]]))

    def _baseline(self, config: ServingConfig) -> list[tuple[Candidate, ServingConfig]]:
        """Speed-ups are stated over the native model, so it tries what helps the others, unless that is costly."""
        natives = [arm.candidate for arm in self.trials.arms if is_native(arm.candidate.backend)][:1]
        return [(c, config) for c in natives if self._options.time_budget or self.trials.cost(c, config) < _CHEAP_TRY]

    def _to_batch_otherwise(self) -> list[TimedConfig]:
        """The leader. Before it, a near layout whose instances share out the queue: a delay may put that ahead."""
        leaders = self.trials.contenders()[:1]
        near = [
            arm
            for best in leaders
            for arm in self.trials.arms
            if (arm.candidate.name, arm.config.stages) == (best.candidate.name, best.config.stages)
            if arm.config.instances > best.config.instances and best.score - arm.score < _WITHIN_REACH
            if arm.mean_batch < _FULL * arm.config.batch
        ]
        return [*sorted(near, key=lambda arm: -arm.score)[:1], *leaders]

    def _try_batchings(self, arm: TimedConfig, limit: int) -> None:
        variants = list(space.batchings(arm.config, limit, arm.clients, arm.windows[-1].server_seconds["compute"]))
        if not self._options.time_budget:
            # A delay is for batches with room. A larger maximum is for clients who are left out of full batches: by
            # themselves, or once they wait for company.
            size = arm.config.max_batch_size
            own = [c for c in variants if c.max_batch_size == size and arm.mean_batch < _NO_ROOM * size]
            larger = [c for c in variants if c.max_batch_size > size and c.instances * size < arm.clients]
            self._try([(arm.candidate, c) for c in own + larger * (arm.mean_batch > _FULL * size)], until=0.8)
            variants = larger * any(a.config in own and a is not arm for a in self.trials.leaders(0.0)[:1])
        self._try([(arm.candidate, config) for config in variants], until=0.8)

    def _batching_matters(self, arm: TimedConfig) -> bool:
        """A larger batch saves calls, and passes over the weights. A long call on a CPU spends little on either."""
        seconds = arm.windows[-1].server_seconds["compute"]
        if self._lab.info.device == "gpu" or self._options.time_budget or seconds < _LONG_CALL:
            return True
        return self._lab.footprint(arm.candidate, replace(arm.config, instances=1)) / _BANDWIDTH > seconds / 5

    def _note_time(self, in_time: bool) -> None:
        self.cut_short = not in_time and len({arm.candidate.name for arm in self.trials.arms}) == len(self.trials.arms)

    def _try_stagings(self, can_merge: bool, until: float) -> None:
        for best in self.trials.contenders()[:1]:
            latency, cpus = best.latency_ms(50) / 1000, self._lab.info.cpus
            variants = space.stagings(best.config, can_merge, cpus, best.clients, latency)
            self._try([(best.candidate, config) for config in variants], until)

    def _raise_the_batch(self) -> None:
        """The leader climbs. Its rivals, then more instances, try where it ended, and climb on if they gain more."""
        trials = self.trials
        first, *rivals = trials.leaders(_WORTH_A_LARGE_BATCH)[:5]
        self._climb(first.candidate, first.config, patience=2)
        if not trials.arms:
            return
        best = trials.leaders(0.0)[0]
        for rival in rivals:
            rung = self._rung(rival.candidate, best.config, best.config.batch)
            if rung and rung.score - rival.score > best.score - first.score + GAIN:
                self._climb(rival.candidate, best.config, patience=1)
        for layout in space.layouts(self._plain, self._lab.info, self._options.clients):
            for best in trials.leaders(0.0)[:1]:
                config = replace(best.config, instances=layout.instances, threads=layout.threads)
                shared = max(1, config.batch * best.config.instances // config.instances)  # the same rows in flight
                rungs = {size: self._rung(best.candidate, config, size) for size in {config.batch, shared}}
                score, size = max(((rung.score, size) for size, rung in rungs.items() if rung), default=(-math.inf, 0))
                if score - best.score > GAIN:
                    self._climb(best.candidate, self._merging_up_to(config, size), patience=1)
                elif self._lab.info.device == "gpu":
                    return

    def _merging_up_to(self, config: ServingConfig, size: int) -> ServingConfig:
        return space.merging_up_to(config, size, self._plain) if config.max_batch_size else config

    def _climb(self, candidate: Candidate, config: ServingConfig, patience: int) -> None:
        top = candidate.within_limit(replace(config, max_batch_size=self._signature.batch_limit)).max_batch_size
        climb(lambda size: self._rung(candidate, config, size), config.batch, top, patience)

    def _rung(self, candidate: Candidate, config: ServingConfig, size: int) -> Rung | None:
        config = self._fitted(candidate, self._merging_up_to(config, size))
        if config.batch > config.max_batch_size > 0:
            return None
        if not self.trials.attempt([(candidate, config)], until=0.75):
            self._note_time(False)
        if not (arm := self.trials.find(candidate, config)):
            return None
        wanted = space.clients_for(config, self._options, self._lab.info)
        return Rung(arm.score, arm.clients < wanted) if self.trials.meets_bound(arm) else None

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
        for candidate in {arm.candidate.name: arm.candidate for arm in self.trials.arms}.values():
            own = [arm for arm in self.trials.arms if arm.candidate.name == candidate.name]
            best = max(own, key=lambda arm: arm.score)
            lost = [str(a.config) for a in own if best.score - a.score > 2 * race.margin(best, a, self.trials.spread)]
            self._cache.store(self._memory_key(candidate), {"losers": sorted({*self._known_losers(candidate), *lost})})

    def measured(self, candidate: Candidate) -> Candidate:
        """The candidate with its trials, or with the fault that stopped them."""
        if fault := self.trials.faults.get(candidate.name):
            return replace(candidate.failed(fault.stage, fault.reason), log=self._lab.log)
        arms = [arm for arm in self.trials.arms if arm.candidate.name == candidate.name]
        best = self.trials.best_of(arms)
        return replace(
            candidate, trial=best.trial(self.trials.spread), trials=tuple(arm.trial(self.trials.spread) for arm in arms)
        )

    def _close_calls(self) -> list[TimedConfig]:
        """The leader and as many of its rivals as there is time for. Alone, it is timed until luck has evened out."""
        if not self.trials.arms:
            return []
        leader, *rivals = self.trials.contenders()[:4]
        rivals = [arm for arm in rivals if race.margin(leader, arm, self.trials.spread) > race.INDIFFERENCE]
        if not self._options.time_budget:
            spread, loss = self.trials.spread, _SMALL_LOSS * (1 + self._is_slow)
            rivals = [a for a in rivals if a.score + race.margin(leader, a, spread) > leader.score + loss]
        while rivals and not self.trials.budget.allows(self.trials.round_cost([leader, *rivals])):
            rivals.pop()
        undecided = any(len(arm.windows) < _ENOUGH_WINDOWS for arm in rivals)
        return [leader, *rivals] if undecided or len(leader.windows) < 3 else []

    def _try(self, tries: Iterable[tuple[Candidate, ServingConfig]], until: float, vital: int = 0) -> bool:
        limited = [(candidate, self._fitted(candidate, config)) for candidate, config in tries]
        proved = [pair for pair in limited if pair[1].max_batch_size <= self._signature.batch_limit]
        new = [(candidate, config) for candidate, config in proved if str(config) not in self._known_losers(candidate)]
        return self.trials.attempt(new, until, sum(pair in new for pair in limited[:vital]))
