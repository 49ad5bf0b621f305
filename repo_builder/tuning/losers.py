"""Remember the configs that lost clearly, so that the next build of the same artifact need not time them.

Rates from another day cannot be compared with today's, but a loss that was measured side by side still holds.
"""

from repo_builder.domain import Candidate, ServerInfo, ServingConfig
from repo_builder.options import BuildOptions
from repo_builder.system import machine
from repo_builder.system.cache import Cache, key_of
from repo_builder.tuning import race
from repo_builder.tuning.trials import Trials


class KnownLosers:
    def __init__(self, cache: Cache, options: BuildOptions, server: ServerInfo) -> None:
        self._cache = cache
        self._options = options
        self._server = server

    def include(self, candidate: Candidate, config: ServingConfig) -> bool:
        return str(config) in self._of(candidate)

    def learn_from(self, trials: Trials) -> None:
        if self._options.max_latency_ms is not None:  # under a bound, a slower config may be the one that wins
            return
        candidates = {timed.candidate.name: timed.candidate for timed in trials.configs}
        for name, candidate in candidates.items():
            configs = [timed for timed in trials.configs if timed.candidate.name == name]
            best = max(configs, key=lambda timed: timed.score)
            lost = [
                str(timed.config)
                for timed in configs
                if best.score - timed.score > 2 * race.margin(best, timed, trials.spread)
            ]
            self._cache.store(self._key(candidate), {"losers": sorted({*self._of(candidate), *lost})})

    def _of(self, candidate: Candidate) -> list[str]:
        if self._options.max_latency_ms:
            return []
        entry = self._cache.fetch(self._key(candidate)) or {}
        return list(entry.get("losers", ()))

    def _key(self, candidate: Candidate) -> str:
        assert candidate.artifact
        return key_of("trials", candidate.artifact.key, self._server, machine.cpu_name(), self._options.clients)
