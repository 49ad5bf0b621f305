"""Time the native model as often as the winner, since every stated gain rests on both."""

import math
from collections.abc import Sequence

from repo_builder.domain import Candidate, is_native
from repo_builder.tuning.race import TimedConfig
from repo_builder.tuning.trials import Trials

_FAR = math.log(1.6)
_LONG = 5.0  # seconds, for a window


class Baseline:
    def __init__(self, trials: Trials, candidates: Sequence[Candidate], *, brief: bool = False) -> None:
        self._is_brief = brief
        self._trials = trials
        self._natives = [candidate.name for candidate in candidates if is_native(candidate.backend)]

    def configs(self) -> list[TimedConfig]:
        """Those of the first native candidate that could be timed, in the order in which they were tried."""
        for name in self._natives:
            if configs := [timed for timed in self._trials.configs if timed.candidate.name == name]:
                return configs
        return []

    def is_behind_by(self, gap: float) -> bool:
        best = self._best()
        leader = self._trials.leader()
        return bool(best and leader and leader.score - best.score > gap)

    def _is_a_plain_loser(self) -> bool:
        """A brief search only makes sure of a wide gap, since the slower side's windows are the long ones."""
        return self._is_brief and self.is_behind_by(_FAR)

    def _is_known_well_enough(self, best: TimedConfig) -> bool:
        """A brief search times a slow loser once: its window is long, so a burst of other work moves it little."""
        is_slow = self._trials.window_seconds[best.candidate.name] > _LONG
        return is_slow and len(best.windows) == 1 and self._is_a_plain_loser()

    def _is_owed_a_window(self, best: TimedConfig, rivals: Sequence[TimedConfig]) -> bool:
        if self._is_a_plain_loser():
            return len(best.windows) < 2 and not self._is_known_well_enough(best)
        return len(best.windows) < max(len(timed.windows) for timed in rivals)

    def keep_up(self) -> None:
        """One window between the rivals' rounds, so that a drift in the machine reaches both sides."""
        best = self._best()
        rivals = self._rivals()
        if best and rivals and self._trials.is_loaded(best) and self._is_owed_a_window(best, rivals):
            self._trials.time_on_top(best)

    def settle(self) -> None:
        """Even past the budget: one disturbed window would otherwise pass for a gain."""
        while timed := self._next():
            self._trials.time_on_top(timed)

    def _best(self) -> TimedConfig | None:
        if configs := self.configs():
            return self._trials.best_of(configs)
        return None

    def _rivals(self) -> list[TimedConfig]:
        """The configs of other candidates that may win."""
        native = self.configs()
        return [timed for timed in self._trials.contenders() if timed not in native]

    def _next(self) -> TimedConfig | None:
        best = self._best()
        rivals = self._rivals()
        if not (best and rivals):
            return None
        if self._is_owed_a_window(best, rivals):
            return best
        wanted = [rivals[0]]
        if not self._is_known_well_enough(best):
            wanted.append(best)
            untuned = self.configs()[0]  # the gain with neither side tuned rests on it
            if self._trials.is_loaded(untuned):
                wanted.append(untuned)
        return next((timed for timed in wanted if not timed.is_confirmed), None)
