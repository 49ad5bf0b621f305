"""Tell rivals apart on a noisy machine: pure statistics on their timed windows."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repo_builder.domain import Candidate, ServingConfig, Trial, is_native
from repo_builder.tuning.load import Window

_PRIOR_SPREAD, _PRIOR_WEIGHT = 0.06, 3  # assumed noise of one window, until enough have been timed to know
_Z = 2.0  # about 95%
_Z_OF_A_GAIN = 3.0  # wider, since a winner is the best of many tries, and so was probably lucky
_PRICE_OF_PLAIN = 0.06  # the most speed that plainer batching may cost, however wide the noise makes a tie
_FULLER = 1.3  # batches this much larger explain a lead, so it is less likely to be noise
_DISTURBED = math.log(1.4)  # a window this much slower than its config's usual one timed other work on the machine
_CLEARLY_LONGER = 1.1  # than the shortest wait for a first token
INDIFFERENCE = 0.02  # a gap this small is not worth more of the budget


@dataclass(eq=False)
class TimedConfig:
    """A candidate under one config, and its windows so far."""

    candidate: Candidate
    config: ServingConfig
    clients: int
    windows: list[Window] = field(default_factory=list)
    gpu_memory_mb: int | None = None

    @property
    def logs(self) -> list[float]:
        """Noise scales with the rate, so rates are compared by their logarithms. Disturbed windows are left out."""
        logs = [math.log(window.throughput) for window in self.windows]
        if len(logs) < 3:  # of two that differ, either may be the odd one
            return logs
        usual = statistics.median(logs)
        return [value for value in logs if usual - value < _DISTURBED]

    @property
    def is_confirmed(self) -> bool:
        """Whether one disturbed window cannot have set its rate."""
        if len(self.windows) == 2:
            return max(self.logs) - min(self.logs) < _DISTURBED / 2
        return len(self.windows) > 2

    @property
    def score(self) -> float:
        return statistics.fmean(self.logs)

    @property
    def mean_batch(self) -> float:
        return sum(w.rows for w in self.windows) / max(1, sum(w.executions for w in self.windows))

    @property
    def first_token_ms(self) -> float:
        """The median wait for it. 0 for a model that streams no tokens."""
        if not any(window.between_tokens for window in self.windows):
            return 0.0
        return self.latency_ms(50)

    def latency_ms(self, percentile: float) -> float:
        return float(np.percentile([t for window in self.windows for t in window.latencies], percentile)) * 1e3

    def trial(self, spread: float) -> Trial:
        own_spread = statistics.stdev(self.logs) if len(self.logs) > 1 else 0.0
        margin = _Z * max(spread, own_spread) / math.sqrt(len(self.logs))
        between = [seconds for window in self.windows for seconds in window.between_tokens]
        return Trial(
            between_tokens_ms=1e3 * statistics.fmean(between) if between else None,
            config=self.config,
            clients=self.clients,
            throughput=math.exp(self.score),
            interval=(math.exp(self.score - margin), math.exp(self.score + margin)),
            p50_ms=self.latency_ms(50),
            p99_ms=self.latency_ms(99),
            windows=tuple(window.throughput for window in self.windows),
            requests=sum(len(window.latencies) for window in self.windows),
            mean_batch=self.mean_batch,
            server_ms={
                phase: 1e3 * statistics.fmean(window.server_seconds[phase] for window in self.windows)
                for phase in self.windows[0].server_seconds
            },
            gpu_memory_mb=self.gpu_memory_mb,
            noise=margin * _Z_OF_A_GAIN / _Z,
        )


def spread_of(configs: Sequence[TimedConfig]) -> float:
    """The noise of one window, pooled over all configs: it is the machine's more than any model's."""
    measured = [timed for timed in configs if timed.windows]
    squares = sum((value - timed.score) ** 2 for timed in measured for value in timed.logs)
    freedom = sum(len(timed.logs) - 1 for timed in measured)
    return math.sqrt((squares + _PRIOR_WEIGHT * _PRIOR_SPREAD**2) / (freedom + _PRIOR_WEIGHT))


def margin(first: TimedConfig, second: TimedConfig, spread: float) -> float:
    return _Z * spread * math.sqrt(1 / len(first.windows) + 1 / len(second.windows))


def contenders(configs: Sequence[TimedConfig], spread: float) -> list[TimedConfig]:
    """The fastest config, and those that noise alone could have put behind it, fastest first."""
    ranked = sorted(configs, key=lambda timed: -timed.score)
    return [timed for timed in ranked if ranked[0].score - timed.score <= margin(ranked[0], timed, spread)]


def choose(
    configs: Sequence[TimedConfig], spread: float, incumbent: tuple[str, ServingConfig] | None
) -> tuple[TimedConfig, list[TimedConfig]]:
    """The winner, and the configs that it tied with.

    A tie goes to the more accurate, then to a clearly shorter wait for the first token, then to what is promoted now.
    """
    close = contenders(configs, spread)
    # A config that was dropped early has a wide interval, which is no evidence that it is as fast.
    tied = [timed for timed in close if close[0].score - timed.score <= margin(close[0], close[0], spread)]
    shortest_wait = min((timed.first_token_ms for timed in tied if timed.first_token_ms), default=0.0)

    def preference(timed: TimedConfig) -> tuple[float, ...]:
        """The least wins."""
        errors = [error.max_rel for check in timed.candidate.checks[-1:] for error in check.errors]
        digits = math.ceil(math.log10(max([*errors, 1e-4])))  # whatever meets the strict tolerance is equally right
        is_promoted = (timed.candidate.name, timed.config) == incumbent
        unoptimised = timed.candidate.artifact is not None and not timed.candidate.artifact.optimise
        # A queue delay costs every request at light load, and a larger batch costs memory: each must show its worth.
        batching = (
            bool(timed.config.queue_delay_us),
            timed.config.max_batch_size,
            bool(timed.config.preferred_batch),
            timed.config.cuda_graphs,
        )
        price = INDIFFERENCE if close[0].mean_batch > _FULLER * timed.mean_batch else _PRICE_OF_PLAIN
        is_dear = len(close[0].windows) > 2 and close[0].score - timed.score > price
        return (
            digits,
            max(timed.first_token_ms, _CLEARLY_LONGER * shortest_wait),
            not is_promoted,
            is_native(timed.candidate.backend),
            unoptimised,
            is_dear,
            *batching,
            timed.first_token_ms,
            -timed.score,
        )

    winner = min(tied, key=preference)
    return winner, [timed for timed in tied if timed is not winner]
