"""The wording and rounding that the terminal and the report share, so that they cannot disagree."""

from repo_builder.domain import BuildResult, Candidate, ServerInfo, count
from repo_builder.options import BuildOptions
from repo_builder.options.values import flag
from repo_builder.triton import versions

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


def promoted_as(result: BuildResult) -> str:
    """An adopted folder keeps its own version numbers, which may not be its release's."""
    if result.kept_versions in ((), (result.version,)):
        return f"version {result.version}"
    return f"release {result.version}, which serves {versions.in_words(result.kept_versions)}"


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


def precision_facts(candidate: Candidate, options: BuildOptions | None) -> str | None:
    """The scores that a lower precision was judged by, and how much of it is not lower after all."""
    phrases = []
    for key, value in scores_of(candidate).items():
        label, option = SCORES.get(key, (key, ""))
        if (bound := getattr(options, option, None)) is not None:
            phrases.append(f"{label} {value:.5g} ({flag(option)} {bound:g})")
        elif key == "cosine":  # it means something for any output, where top-1 does not for an embedding
            phrases.append(f"{label} {value:.5g}")
    if (ratio := candidate.fallback_ratio) is not None:
        phrases.append(f"{percent(ratio)} of its nodes stay in fp32" if ratio else "no fallback to fp32")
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


def baseline(result: BuildResult) -> str | None:
    """What the speed-ups are over, and how much of the winner's is not from tuning."""
    native, winner = result.baseline, next((c for c in result.candidates if c.name == result.chosen), None)
    if not (native and winner) or winner is native:
        return None
    is_folder = bool(native.artifact and "serving" in native.artifact.facts)
    if result.speedup(winner) == 1:
        what = "the folder as it is" if is_folder else "the native code"
        return f"{winner.name} shows no gain over {native.name}, {what}: the gap is within this machine's noise."
    if is_folder:
        return f"{winner.name} serves {times(result.speedup(winner))} the rate of {native.name}, the folder as it is."
    tuned = f"tuned, as the best of {len(native.trials)} configs" if len(native.trials) > 1 else "untuned"
    sentence = f"Speed-ups are over {native.name}, {tuned}."
    if untuned := result.untuned_speedup(winner):
        return f"{sentence} With neither tuned, {winner.name}'s is {times(untuned)}."
    return sentence


def generates(result: BuildResult) -> bool:
    return bool(result.reference and result.reference.signature.generates)


def unit(result: BuildResult) -> str:
    return "tokens/s" if generates(result) else "samples/s"
