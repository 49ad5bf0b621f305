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

    def place(candidate: Candidate) -> tuple[bool, int, float]:
        return candidate.name != result.chosen, _STATUSES.index(candidate.status), -(candidate.throughput or 0)

    return sorted(result.candidates, key=place)


def chosen(result: BuildResult) -> Candidate | None:
    """The candidate that won, whether or not it was promoted."""
    return next((candidate for candidate in result.candidates if candidate.name == result.chosen), None)


def promoted_as(result: BuildResult) -> str:
    """An adopted folder keeps its own version numbers, which may not be its release's."""
    if result.kept_versions in ((), (result.version,)):
        return f"version {result.version}"
    return f"release {result.version}, which serves {versions.in_words(result.kept_versions)}"


def checked_by(server: ServerInfo) -> str:
    if server.image:
        return f"Triton {server.version} ({server.kind}, {server.image})"
    return f"Triton {server.version} ({server.kind})"


def hardware(server: ServerInfo) -> str:
    cores = count(server.cpus, "CPU core")
    if server.device == "gpu":
        return f"{server.gpus or 1} x {server.gpu or 'GPU'} and {cores}"
    return cores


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
    if candidate.fallback_ratio:
        phrases.append(f"{percent(candidate.fallback_ratio)} of its nodes stay in fp32")
    elif candidate.fallback_ratio == 0:
        phrases.append("no fallback to fp32")
    return ", ".join(phrases) or None


def _figure(value: float | None, spelling: str) -> str:
    """A dash stands for what was not measured."""
    if value is None:
        return "-"
    return spelling.format(value)


def error(value: float | None) -> str:
    return _figure(value, "{:.2g}")


def tenths(value: float | None) -> str:
    return _figure(value, "{:,.1f}")


def rate(value: float | None) -> str:
    if value is None or value >= 1:
        return tenths(value)
    return f"{value:.2g}"


def ms(value: float | None) -> str:
    if value is None or value >= 10:
        return tenths(value)
    if value >= 0.1:
        return f"{value:.2f}"
    return f"{value:.3f}"


def times(value: float | None) -> str:
    return _figure(value, "{:.2f}x")


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}".replace(".0%", "%")


def baseline(result: BuildResult) -> str | None:
    """What the speed-ups are over, and how much of the winner's is not from tuning."""
    native = result.baseline
    winner = chosen(result)
    if not (native and winner) or winner is native:
        return None
    is_folder = bool(native.artifact and "serving" in native.artifact.facts)
    if result.speedup(winner) == 1:
        what = "the folder as it is" if is_folder else "the native code"
        return f"{winner.name} shows no gain over {native.name}, {what}: the gap is within this machine's noise."
    if is_folder:
        return f"{winner.name} serves {times(result.speedup(winner))} the rate of {native.name}, the folder as it is."
    sentence = f"Speed-ups are over {native.name}, untuned."
    configs = {trial.config for trial in native.trials}
    if len(configs) > 1:
        sentence = f"Speed-ups are over {native.name}, tuned, as the best of {len(configs)} configs."
    if untuned := result.untuned_speedup(winner):
        return f"{sentence} With neither tuned, {winner.name}'s is {times(untuned)}."
    return sentence
