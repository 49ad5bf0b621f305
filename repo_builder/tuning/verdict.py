"""Turn a finished search into one winner, whose exact files and config have passed the whole gate last."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

from repo_builder.backends import BACKENDS
from repo_builder.domain import Candidate, ServingConfig, count
from repo_builder.errors import BuildError
from repo_builder.options import BuildOptions
from repo_builder.tuning import race
from repo_builder.tuning.race import TimedConfig
from repo_builder.tuning.search import Search

log = logging.getLogger(__name__)


def confirm(
    search: Search,
    options: BuildOptions,
    check: Callable[[Candidate, ServingConfig], Candidate],
    record: Callable[[Candidate], None],
    give_up: Callable[[Candidate], None] = lambda _: None,
) -> tuple[Candidate, tuple[str, ...]]:
    """The winner, and the candidates that it tied with. If the fastest fails the gate, the next best tries.

    `give_up` is told of a candidate that has failed, and has no milder config left to try.
    """
    left = [timed for timed in search.trials.configs if search.trials.meets_bound(timed)]
    failed: set[str] = set()
    while left:
        # One whose memory ran out at the batch size that was asked for comes into question only if all did.
        full_size = [timed for timed in left if not 0 < timed.config.max_batch_size < options.max_batch]
        best, tied = race.choose(full_size or left, search.trials.spread, search.incumbent)
        name = best.candidate.name
        trial = best.trial(search.trials.spread)
        log.info("Checking the winner as it will be promoted: %s, %s", name, trial.config_in_words)
        winner = check(replace(search.measured(best.candidate), trial=trial), best.config)
        record(winner)
        if winner.passing:
            return winner, tuple(sorted({other.candidate.name for other in tied} - {name}))
        left = [
            timed for timed in left if timed.candidate.name != name or _is_milder(timed.config, best.config, options)
        ]
        if any(timed.candidate.name == name for timed in left):
            record(search.measured(best.candidate))
        else:
            failed.add(name)
            give_up(winner)
    raise BuildError(
        _why_none([timed for timed in search.trials.configs if timed.candidate.name not in failed], options)
    )


def notes(winner: Candidate, options: BuildOptions, batch_limit: int) -> Iterator[str]:
    assert winner.trial and winner.artifact  # noqa: PT018
    if winner.trial.gpu_memory_mb:
        yield f"{winner.name} takes {winner.trial.gpu_memory_mb:,} MiB of each GPU under load."
    if winner.trial.config.batch >= batch_limit > options.max_batch:
        yield f"The best batch, {batch_limit}, is the largest that was proved safe. --batch-limit can raise that."
    if winner.precision == "fp32" and (caveat := BACKENDS[winner.backend].on_server.caveat(winner.artifact)):
        yield f"{winner.name}: {caveat}"


def _is_milder(config: ServingConfig, failed: ServingConfig, options: BuildOptions) -> bool:
    """A fault that came with padding, CUDA graphs or a raised batch says nothing against doing without."""
    if failed.stages and failed.stages.merge:
        return config.stages is not None and not config.stages.merge
    if failed.cuda_graphs:
        return not config.cuda_graphs
    return failed.max_batch_size > options.max_batch and config.max_batch_size < failed.max_batch_size


def _why_none(too_slow: list[TimedConfig], options: BuildOptions) -> str:
    if closest := min(too_slow, key=lambda timed: timed.latency_ms(99), default=None):
        return (
            f"no candidate meets --max-latency-ms {options.max_latency_ms:g}. The closest is "
            f"{closest.candidate.name}, with a p99 of {closest.latency_ms(99):.3g} ms at "
            f"{count(closest.clients, 'client')}. Raise the bound, or use faster hardware."
        )
    return "no candidate passed, so nothing was promoted. Each one's reason says what to try, and its log says more."
