"""Say which of the flags that were given had nothing to apply to."""

from collections.abc import Iterator

from repo_builder.domain import BuildResult
from repo_builder.options import GateOptions
from repo_builder.options.values import flag

_LOWER_PRECISION_GATES = ("min_cosine", "min_top1", "max_metric_drop")


def lower_precision_gates(options: GateOptions) -> list[str]:
    """Those that are stated, as flags."""
    return [flag(name) for name in _LOWER_PRECISION_GATES if getattr(options, name) is not None]


def notes(result: BuildResult) -> Iterator[str]:
    assert result.options and result.server_info  # noqa: PT018
    options = result.options
    if not any(candidate.precision != "fp32" and candidate.checks for candidate in result.candidates):
        idle = lower_precision_gates(options)
        if "max_fallback_ratio" in options.stated:
            idle.append(flag("max_fallback_ratio"))
        if idle:
            yield (
                f"{' and '.join(idle)} had no effect, since no lower precision was made for it to judge. At full "
                "precision, a candidate must give the native answers."
            )
    if result.server_info.device != "gpu":
        for name in ("max_gpu_memory_mb", "static_shapes"):
            if getattr(options, name):
                yield f"{flag(name)} had no effect, since this build has no GPU."
