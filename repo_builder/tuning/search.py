"""Search candidates and serving configs together, on the real server, within a time budget.

1. Every candidate is timed under the plain config, and on many cores under a second. The clear losers are dropped.
2. The rest try other splits of the cores into instances and threads. On a GPU, they raise the batch and the load.
3. The leader tries other settings for an ensemble's stages, other batch sizes and queue delays, and CUDA graphs.
4. The close calls are timed again, interleaved, until they are settled or the budget ends.
5. The native model is timed as often as the winner.
6. For generated text, the winner is timed under other loads.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from repo_builder.backends import BACKENDS
from repo_builder.domain import Candidate, ServingConfig, Signature, is_native
from repo_builder.lab.lab import Lab
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.system import files
from repo_builder.system.cache import Cache
from repo_builder.tuning import race, space
from repo_builder.tuning.baseline import Baseline
from repo_builder.tuning.climb import GAIN, Rung, climb
from repo_builder.tuning.losers import KnownLosers
from repo_builder.tuning.race import TimedConfig
from repo_builder.tuning.trials import Trials

_WITHIN_REACH = math.log(1.3)  # a better config seldom closes a wider gap between two artifacts
_WORTH_A_SECOND_LOOK = math.log(1.6)  # a single window can be that far out on a shared machine
_WORTH_A_LARGE_BATCH = math.log(3)  # at a small one, a GPU's time goes on launching kernels, however fast they are
_ENOUGH_WINDOWS, _FEWER_WINDOWS = 8, 4
_LONG_CALL, _BANDWIDTH = 0.2, 5e9  # seconds, and the bytes of weights that a core reads in one
_SMALL_LOSS = 0.06  # unless a budget is stated, the search ends once no rival can be faster by more than this
_LONG_WINDOW = 1.5  # seconds
_LOSERS_WINDOW = 2  # times the leader's
_FULL, _NO_ROOM = 0.7, 0.9  # of the maximum batch
_MERGES = 2  # times the leader's mean batch
_CHEAP_TRY = 3.5  # seconds to load and time a config
_MANY_CORES = 5  # from here on, one instance with all of them says little of what a candidate can do


def _seconds_to_read(candidate: Candidate) -> float:
    """Its weights, once."""
    assert candidate.artifact
    return files.size_of(candidate.artifact.folder) / _BANDWIDTH


def _waits_for_its_weights(timed: TimedConfig) -> bool:
    """Whether it generates text, and spends most of each step on reading its weights, whatever its batch."""
    steps = timed.windows[-1].between_tokens
    return bool(steps) and _seconds_to_read(timed.candidate) > statistics.fmean(steps) / 2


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
        *,
        brief: bool = False,
    ) -> None:
        """A `brief` search spends fewer windows on close calls, and on a native model that is far behind."""
        self._is_brief = brief and not options.time_budget
        self._lab = lab
        self._signature = signature
        self._options = options
        self._plain = plain
        self._losers = KnownLosers(cache, options, lab.info)
        self.incumbent = incumbent
        self.trials = Trials(lab, requests, options, plain)
        self._other_loads: list[TimedConfig] = []
        self.cut_short = False  # the budget left no time for a second config

    def run(
        self, candidates: Sequence[Candidate], *, stages_can_merge: bool = False, needs_a_clear_gain: bool = False
    ) -> bool:
        """False if it `needs_a_clear_gain` over the native model, and has stopped since the first timings show none."""
        with self.trials.generators:
            self._screen(candidates)
            baseline = Baseline(self.trials, candidates, brief=self._is_brief)
            if needs_a_clear_gain and not baseline.is_behind_by(_WITHIN_REACH):
                return False
            if not self.trials.configs:
                return True
            if space.climbs(self._options, self._lab.info):
                self._tune_by_climbing(stages_can_merge)
            else:
                self._tune_under_one_load(stages_can_merge)
            self._try_cuda_graphs()
            while self.trials.round(self._close_calls(), until=1.0):
                baseline.keep_up()
            baseline.settle()
            self._vary_the_load()
        self._losers.learn_from(self.trials)
        return True

    def time_as_they_are(self, candidates: Sequence[Candidate]) -> None:
        with self.trials.generators:
            for candidate in candidates:
                self.trials.add(candidate, candidate.within_limit(self._plain), self.trials.budget.longest_window)

    def _vary_the_load(self) -> None:
        contenders = self.trials.contenders()
        if any(timed.first_token_ms for timed in contenders):
            winner, _ = race.choose(contenders, self.trials.spread, self.incumbent)
            self._other_loads = self.trials.under_other_loads(winner)

    def _tune_by_climbing(self, stages_can_merge: bool) -> None:
        self._try_stagings(stages_can_merge, until=0.2)  # first, or the stages would hold the model back
        self._raise_the_batch()
        self._try(self._promoted(stages_can_merge), until=0.8)
        if leader := self.trials.leader():
            self._try(self._baseline(leader.config), until=0.9)
        leader = self.trials.leader()
        if leader and self._batching_matters(leader):
            self._try_batchings(leader, leader.config.max_batch_size)

    def _tune_under_one_load(self, stages_can_merge: bool) -> None:
        self._try_layouts(stages_can_merge)
        if not self._is_slow:
            self.trials.round(self.trials.contenders(), until=0.6)
        self._try_stagings(stages_can_merge, until=0.8)
        for timed in self._to_batch_otherwise():
            if self._batching_matters(timed):
                self._try_batchings(timed, self._signature.batch_limit)

    def _try_cuda_graphs(self) -> None:
        leaders = self.trials.leaders(_WITHIN_REACH)
        able = [timed for timed in leaders if BACKENDS[timed.candidate.backend].on_server.has_cuda_graphs]
        self._try([(timed.candidate, replace(timed.config, cuda_graphs=True)) for timed in able[:2]], until=0.85)

    def _screen(self, candidates: Sequence[Candidate]) -> None:
        trials = self.trials
        limit = trials.budget.longest_window / len(candidates)
        loaded_first = sorted(candidates, key=lambda candidate: not self._lab.is_loaded(candidate, self._plain))
        for candidate in loaded_first:
            trials.add(candidate, candidate.within_limit(self._plain), limit)
            second = self._spread_over_many_cores(candidate)
            if second and candidate.name not in trials.faults and not trials.find(candidate, second):
                trials.add(candidate, second, limit)
            if self._is_brief and (leader := trials.leader()):  # one that takes longer than this is far behind
                limit = min(limit, _LOSERS_WINDOW * trials.window_seconds[leader.candidate.name])
        if leader := trials.leader():
            name = leader.candidate.name
            trials.budget.share_out(self._lab.load_seconds[name], trials.window_seconds[name])
        close = trials.leaders(_WORTH_A_SECOND_LOOK)
        if len(close) > 1 and not self._is_slow:
            trials.round(close, until=0.2)

    def _spread_over_many_cores(self, candidate: Candidate) -> ServingConfig | None:
        """The layout with the most instances that fits in the memory, where the cores are many."""
        server = self._lab.info
        if server.device != "cpu" or server.cpus < _MANY_CORES:
            return None
        for config in sorted(self._layouts(), key=lambda config: (-config.instances, config.threads)):
            if config != self._plain and self._lab.fits(candidate, config):
                return self._fitted(candidate, config)
        return None

    def _layouts(self) -> list[ServingConfig]:
        return list(space.layouts(self._plain, self._lab.info, self._options.clients))

    @property
    def _is_slow(self) -> bool:
        """Whether every window is so long that it is costly, and seldom far out. A stated budget is for using."""
        return not self._options.time_budget and min(self.trials.window_seconds.values(), default=0) > _LONG_WINDOW

    def _fitted(self, candidate: Candidate, config: ServingConfig) -> ServingConfig:
        return candidate.within_limit(self._lab.overlay.pin(config))

    def _promoted(self, stages_can_merge: bool) -> list[tuple[Candidate, ServingConfig]]:
        """What is promoted now, if it is still in the running."""
        if not self.incumbent:
            return []
        name, config = self.incumbent
        if not space.could_be(config, self._plain, self._lab.info.cpus, stages_can_merge):
            return []
        return [
            (timed.candidate, config)
            for timed in self.trials.leaders(_WITHIN_REACH)[:3]
            if timed.candidate.name == name
        ]

    def _try_layouts(self, stages_can_merge: bool) -> None:
        layouts = [config for config in self._layouts() if config != self._plain]
        promoted = self._promoted(stages_can_merge)
        vital = self._unlike_leaders()
        leaders = list(dict.fromkeys([*vital, *self._leaders_to_lay_out()]))[:3]
        likeliest = [(one.candidate, layouts[0]) for one in leaders if layouts and self._may_gain(one, layouts[0])]
        if likeliest:
            likeliest = [*likeliest[: len(vital)], *self._baseline(layouts[0]), *likeliest[len(vital) :]]
        # Their first other layout is where most of the gain lies, so it may take all the time that is left.
        self._note_time(self._try([*promoted, *likeliest], until=0.5, vital=len(promoted) + len(vital)))
        if leader := self.trials.leader():
            others = [config for config in layouts[1:] if self._may_gain(leader, config)]
            self._try([(leader.candidate, config) for config in others], until=0.6)

    def _may_gain(self, timed: TimedConfig, layout: ServingConfig) -> bool:
        if layout.instances == 1:  # fewer threads leave cores idle, which can be faster only for a very short call
            return timed.windows[-1].server_seconds["compute"] < 0.003
        return not (self._is_brief and _waits_for_its_weights(timed))  # each instance would read them all

    def _leaders_to_lay_out(self) -> list[TimedConfig]:
        """Graphs of one backend gain alike from a layout, so where windows are costly its fastest tries for all."""
        leaders = self.trials.leaders(_WITHIN_REACH)[:3]
        if not self._is_slow:
            return leaders
        by_backend: dict[str, TimedConfig] = {}
        for timed in leaders:
            by_backend.setdefault(timed.candidate.backend, timed)
        return list(by_backend.values())

    def _unlike_leaders(self) -> list[TimedConfig]:
        """The leader, and rivals for which its gain from a layout says little: one that merges, and another backend."""
        near = self.trials.leaders(_WORTH_A_SECOND_LOOK)
        close = self.trials.contenders()
        merging = [timed for timed in near if timed.mean_batch > _MERGES * near[0].mean_batch]
        tied = [timed for timed in near if timed in close and timed.candidate.backend != near[0].candidate.backend]
        return list(dict.fromkeys([*merging[:1], *near[:1], *tied[:1]]))

    def _baseline(self, config: ServingConfig) -> list[tuple[Candidate, ServingConfig]]:
        """Speed-ups are stated over the native model, so it tries what helps the others, unless that is costly."""
        native = next((timed.candidate for timed in self.trials.configs if is_native(timed.candidate.backend)), None)
        if native and (self._options.time_budget or self.trials.cost(native, config) < _CHEAP_TRY):
            return [(native, config)]
        return []

    def _to_batch_otherwise(self) -> list[TimedConfig]:
        """The leader. Before it, a near layout whose instances share out the queue: a delay may put that ahead."""
        leader = self.trials.leader()
        if not leader:
            return []
        near = [
            timed
            for timed in self.trials.configs
            if (timed.candidate.name, timed.config.stages) == (leader.candidate.name, leader.config.stages)
            and timed.config.instances > leader.config.instances
            and leader.score - timed.score < _WITHIN_REACH
            and timed.mean_batch < _FULL * timed.config.batch
        ]
        if near:
            return [max(near, key=lambda timed: timed.score), leader]
        return [leader]

    def _try_batchings(self, timed: TimedConfig, limit: int) -> None:
        def attempt(configs: Sequence[ServingConfig]) -> None:
            self._try([(timed.candidate, config) for config in configs], until=0.8)

        variants = list(
            space.batchings(timed.config, limit, timed.clients, timed.windows[-1].server_seconds["compute"])
        )
        if self._options.time_budget:
            attempt(variants)
            return
        # A delay is for batches with room. A larger maximum is for clients who are left out of full batches: by
        # themselves, or once they wait for company.
        size = timed.config.max_batch_size
        delayed = [
            config for config in variants if config.max_batch_size == size and timed.mean_batch < _NO_ROOM * size
        ]
        larger = [
            config for config in variants if config.max_batch_size > size and config.instances * size < timed.clients
        ]
        if timed.mean_batch > _FULL * size:
            attempt(delayed + larger)
        else:
            attempt(delayed)
        leader = self.trials.leader()
        if leader and leader is not timed and leader.config in delayed:
            attempt(larger)

    def _batching_matters(self, timed: TimedConfig) -> bool:
        """A larger batch saves calls, and passes over the weights. A long call on a CPU spends little on either."""
        seconds = timed.windows[-1].server_seconds["compute"]
        if self._lab.info.device == "gpu" or self._options.time_budget or seconds < _LONG_CALL:
            return True
        return _seconds_to_read(timed.candidate) > seconds / 5

    def _note_time(self, in_time: bool) -> None:
        configs = self.trials.configs
        each_has_one_config = len({timed.candidate.name for timed in configs}) == len(configs)
        self.cut_short = not in_time and each_has_one_config

    def _try_stagings(self, can_merge: bool, until: float) -> None:
        if leader := self.trials.leader():
            latency = leader.latency_ms(50) / 1000
            variants = space.stagings(leader.config, can_merge, self._lab.info.cpus, leader.clients, latency)
            self._try([(leader.candidate, config) for config in variants], until)

    def _raise_the_batch(self) -> None:
        """The leader climbs. Its rivals, then more instances, try where it ended, and climb on if they gain more."""
        first, *rivals = self.trials.leaders(_WORTH_A_LARGE_BATCH)[:5]
        self._climb(first.candidate, first.config, patience=2)
        best = self.trials.leader()
        if not best:
            return
        for rival in rivals:
            rung = self._rung(rival.candidate, best.config, best.config.batch)
            if rung and rung.score - rival.score > best.score - first.score + GAIN:
                self._climb(rival.candidate, best.config, patience=1)
        for layout in self._layouts():
            gained = self._climb_under(layout)
            if not gained and self._lab.info.device == "gpu":  # still more instances would only take memory
                return

    def _climb_under(self, layout: ServingConfig) -> bool:
        """Try the leader with these instances and threads. If it gains, it climbs on from there."""
        leader = self.trials.leader()
        if not leader:
            return False
        config = replace(leader.config, instances=layout.instances, threads=layout.threads)
        same_rows_in_flight = max(1, config.batch * leader.config.instances // config.instances)
        rungs = {size: self._rung(leader.candidate, config, size) for size in {config.batch, same_rows_in_flight}}
        score, size = max(((rung.score, size) for size, rung in rungs.items() if rung), default=(-math.inf, 0))
        if score - leader.score <= GAIN:
            return False
        self._climb(leader.candidate, self._merging_up_to(config, size), patience=1)
        return True

    def _merging_up_to(self, config: ServingConfig, size: int) -> ServingConfig:
        if not config.max_batch_size:
            return config
        return space.merging_up_to(config, size, self._plain)

    def _climb(self, candidate: Candidate, config: ServingConfig, patience: int) -> None:
        top = candidate.within_limit(replace(config, max_batch_size=self._signature.batch_limit)).max_batch_size
        climb(lambda size: self._rung(candidate, config, size), config.batch, top, patience)

    def _rung(self, candidate: Candidate, config: ServingConfig, size: int) -> Rung | None:
        config = self._fitted(candidate, self._merging_up_to(config, size))
        if config.batch > config.max_batch_size > 0:
            return None
        if not self.trials.attempt([(candidate, config)], until=0.75):
            self._note_time(False)
        timed = self.trials.find(candidate, config)
        if not timed or not self.trials.meets_bound(timed):
            return None
        return Rung(timed.score, at_bound=timed.clients < space.clients_for(config, self._options, self._lab.info))

    def measured(self, candidate: Candidate) -> Candidate:
        """The candidate with its trials, or with the fault that stopped them."""
        if fault := self.trials.faults.get(candidate.name):
            return replace(candidate.failed(fault.stage, fault.reason), log=self._lab.log)
        configs = [timed for timed in self.trials.configs if timed.candidate.name == candidate.name]
        best = self.trials.best_of(configs)
        configs += [timed for timed in self._other_loads if timed.candidate.name == candidate.name]
        return replace(
            candidate,
            trial=best.trial(self.trials.spread),
            trials=tuple(timed.trial(self.trials.spread) for timed in configs),
        )

    def _close_calls(self) -> list[TimedConfig]:
        """The leader and as many of its rivals as there is time for. Alone, it is timed until luck has evened out."""
        if not self.trials.configs:
            return []
        leader, *rivals = self.trials.contenders()[:4]
        rivals = [timed for timed in rivals if self._is_worth_settling(leader, timed)]
        while rivals and not self.trials.budget.allows(self.trials.round_cost([leader, *rivals])):
            rivals.pop()
        is_steady = len(leader.windows) > 2 or (self._is_brief and leader.is_confirmed)
        enough = _FEWER_WINDOWS if self._is_brief else _ENOUGH_WINDOWS
        if not is_steady or any(len(timed.windows) < enough for timed in rivals):
            return [leader, *rivals]
        return []

    def _is_worth_settling(self, leader: TimedConfig, rival: TimedConfig) -> bool:
        margin = race.margin(leader, rival, self.trials.spread)
        if margin <= race.INDIFFERENCE:
            return False
        if self._options.time_budget:
            return True
        bearable_loss = 2 * _SMALL_LOSS if self._is_slow else _SMALL_LOSS
        return rival.score + margin > leader.score + bearable_loss

    def _try(self, tries: Iterable[tuple[Candidate, ServingConfig]], until: float, vital: int = 0) -> bool:
        """As `Trials.attempt`, less the batches that were never proved right and the configs that lost before."""
        fitted = [(candidate, self._fitted(candidate, config)) for candidate, config in tries]
        worth_trying = [
            (candidate, config)
            for candidate, config in fitted
            if config.max_batch_size <= self._signature.batch_limit and not self._losers.include(candidate, config)
        ]
        vital_left = [pair for pair in fitted[:vital] if pair in worth_trying]
        return self.trials.attempt(worth_trying, until, len(vital_left))
