"""A build's result as --json prints it. docs/commands.md describes the keys."""

import shlex
from typing import Any

from repo_builder.domain import BuildResult, Candidate
from repo_builder.report import words
from repo_builder.system import stored

_OF_THE_RESULT = ("model", "version", "promoted", "chosen", "unchanged", "max_batch_size", "server", "error")
_OF_A_CANDIDATE = ("name", "backend", "precision", "status", "reason", "max_abs_error", "throughput", "p99_ms", "stage")


def of_build(result: BuildResult) -> dict[str, Any]:
    if result.models:
        return _of_one(result) | {"models": [_of_one(model) for model in result.models]}
    return _of_one(result)


def _of_one(result: BuildResult) -> dict[str, Any]:
    return {
        **{name: getattr(result, name) for name in _OF_THE_RESULT},
        "status": result.status,
        "unchecked": result.unchecked,
        "requires": list(result.requires),
        "served_versions": _served_versions(result),
        "server_version": result.server_info.version if result.server_info else None,
        "server_caveat": words.server_caveat(result),
        "seconds": round(result.seconds, 1),
        "repository": str(result.repository),
        "report": stored.plain(result.report),
        "perf_analyzer": shlex.join(result.perf_analyzer) or None,
        "batching": result.reference.signature.batching if result.reference else None,
        "baseline": words.baseline(result),
        "config_difference": result.config_difference,
        "drift": stored.plain(result.drift),
        "notes": list(result.notes),
        "candidates": [_of_candidate(candidate, result) for candidate in result.candidates],
    }


def _served_versions(result: BuildResult) -> list[int]:
    if not result.version:
        return []
    return list(result.kept_versions or [result.version])


def _of_candidate(candidate: Candidate, result: BuildResult) -> dict[str, Any]:
    trial = candidate.trial
    entry = {name: getattr(candidate, name) for name in _OF_A_CANDIDATE}
    entry.update(speedup=result.speedup(candidate), untuned_speedup=result.untuned_speedup(candidate))
    if trial and result.kind.counts_tokens:
        entry.update(tokens_per_second=trial.throughput, first_token_p50_ms=trial.p50_ms)
        entry.update(first_token_p99_ms=trial.p99_ms, between_tokens_ms=trial.between_tokens_ms)
    return entry | {
        "config": stored.plain(trial.config) if trial else None,
        "worst_sample": candidate.checks[-1].worst_sample if candidate.checks else None,
        "scores": stored.plain(words.scores_of(candidate)),
        "screened": candidate.screened,
        "fallback_ratio": candidate.fallback_ratio,
        "notes": list(candidate.notes),
        "log": stored.plain(candidate.log),
        "reproduce": candidate.reproduce,
    }
