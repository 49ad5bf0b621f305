"""Time the native model as often as the winner, since every stated gain rests on both."""

from collections.abc import Sequence

from repo_builder.domain import Candidate, is_native
from repo_builder.tuning.race import TimedConfig
from repo_builder.tuning.trials import Trials


class Baseline:
    def __init__(self, trials: Trials, candidates: Sequence[Candidate]) -> None:
        self._trials = trials
        self._natives = [candidate.name for candidate in candidates if is_native(candidate.backend)]

    def arms(self) -> list[TimedConfig]:
        """Those of the first native candidate that could be timed, in the order in which they were tried."""
        for name in self._natives:
            if arms := [arm for arm in self._trials.arms if arm.candidate.name == name]:
                return arms
        return []

    def keep_up(self) -> None:
        """One window between the rivals' rounds, so that a drift in the machine reaches both sides."""
        best = self._best()
        rivals = self._rivals()
        if best and rivals and self._trials.is_loaded(best) and len(best.windows) < _most_windows(rivals):
            self._trials.time_on_top(best)

    def settle(self) -> None:
        """Even past the budget: one disturbed window would otherwise pass for a gain."""
        while arm := self._next():
            self._trials.time_on_top(arm)

    def _best(self) -> TimedConfig | None:
        if arms := self.arms():
            return self._trials.best_of(arms)
        return None

    def _rivals(self) -> list[TimedConfig]:
        """The arms of other candidates that may win."""
        native = self.arms()
        return [arm for arm in self._trials.contenders() if arm not in native]

    def _next(self) -> TimedConfig | None:
        best = self._best()
        rivals = self._rivals()
        if not (best and rivals):
            return None
        if len(best.windows) < _most_windows(rivals):
            return best
        untuned = self.arms()[0]  # the gain with neither side tuned rests on it
        wanted = [rivals[0], best]
        if self._trials.is_loaded(untuned):
            wanted.append(untuned)
        return next((arm for arm in wanted if not arm.is_confirmed), None)


def _most_windows(arms: Sequence[TimedConfig]) -> int:
    return max(len(arm.windows) for arm in arms)
