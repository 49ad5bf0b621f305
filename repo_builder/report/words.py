"""The wording and rounding that the terminal and the report share, so that they cannot disagree."""

from __future__ import annotations

from collections.abc import Mapping

from repo_builder.domain import BuildResult, Candidate, ServerInfo, count
from repo_builder.options import BuildOptions, flag

_STATUSES = ("promoted", "passed", "failed", "skipped")
#: Each score of a lower precision: what to call it, and the option that bounds it.
SCORES = {
    "cosine": ("cosine", "min_cosine"),
    "top1": ("top-1 agreement", "min_top1"),
    "metric_drop": ("metric drop", "max_metric_drop"),
}


def ranked(result: BuildResult) -> list[Candidate]:
    """The winner, then the others by status and speed."""
    return sorted(
        result.candidates, key=lambda c: (c.name != result.chosen, _STATUSES.index(c.status), -(c.throughput or 0))
    )


def checked_by(server: ServerInfo) -> str:
    return f"Triton {server.version} ({server.kind}{f', {server.image}' if server.image else ''})"


def hardware(server: ServerInfo) -> str:
    cores = count(server.cpus, "CPU core")
    return f"{server.gpus or 1} x {server.gpu or 'GPU'} and {cores}" if server.device == "gpu" else cores


def server_caveat(result: BuildResult) -> str | None:
    if result.server == "embedded" and any(candidate.checks for candidate in result.candidates):
        return "NVIDIA's native backends did not check this; --server container or --server local has them do it."
    return None


def scores_of(candidate: Candidate) -> dict[str, float]:
    return next((check.scores for check in reversed(candidate.checks) if check.scores), {})


def scores(values: Mapping[str, float], options: BuildOptions | None) -> list[str]:
    """Such as "cosine 0.99871 (--min-cosine 0.98)"."""
    phrases = []
    for key, value in values.items():
        label, option = SCORES.get(key, (key, ""))
        bound = getattr(options, option, None)
        phrases.append(f"{label} {value:.6g}" + ("" if bound is None else f" ({flag(option)} {bound:g})"))
    return phrases


def precision_facts(candidate: Candidate, options: BuildOptions | None) -> str | None:
    """What a lower precision was judged by, and how much of it is not lower after all."""
    phrases = scores(scores_of(candidate), options)
    if candidate.fallback_ratio is not None:
        phrases.append(f"{percent(candidate.fallback_ratio)} of its nodes stay in fp32")
    return ", ".join(phrases) or None


def error(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def rate(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if value >= 1 else f"{value:.2g}"


def ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0%", "%")
