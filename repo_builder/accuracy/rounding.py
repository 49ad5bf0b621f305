"""The strict tolerance of a 16-bit model on a GPU, which is measured.

Such a model's answer is itself off by its rounding, and by more the deeper it is. A right runtime rounds in other
places, and so is as far off in another direction. One fixed tolerance would either fail right runtimes on a deep model
or pass wrong ones on a shallow model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from repo_builder.accuracy.compare import Tolerance, scale_of
from repo_builder.domain import Reference
from repo_builder.runtime.structure import Arrays

#: The distance from 1 to the next number of each type.
_STEPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_FEWEST_STEPS = 4
_MOST_STEPS = 16
_MARGIN = 3  # the samples are few, and the gate has hundreds of cases


def full_precisions(reference: Reference) -> tuple[str, ...]:
    """The precisions in which a candidate loses nothing of the model's own."""
    if not reference.rounding:
        return ("fp32",)
    return "fp32", {"float16": "fp16", "bfloat16": "bf16"}[reference.coarsest_float]


def measured(tolerance: Tolerance, samples: Sequence[tuple[Arrays, Mapping[str, float]]]) -> Tolerance:
    """Each sample is given as its answer, and how far each output moved when the last bits of the weights changed."""
    step = _STEPS.get(tolerance.coarsest_float)
    if step is None:
        return tolerance
    first_answer, _ = samples[0]
    shares = {}
    for name in (name for name in first_answer if name in tolerance.scales):
        movements = [_as_a_share(tolerance, name, answer, noise[name]) for answer, noise in samples]
        # Beyond the widest tolerance it is no rounding of a value, but a decision that went the other way.
        worst = max((movement for movement in movements if movement <= _MOST_STEPS * step), default=0.0)
        shares[name] = min(max(_MARGIN * worst, _FEWEST_STEPS * step), _MOST_STEPS * step)
    return replace(tolerance, rounding=shares)


def _as_a_share(tolerance: Tolerance, name: str, answer: Arrays, movement: float) -> float:
    if answer[name].dtype == object:  # that of JSON is measured as one
        return movement
    return movement / (max(scale_of(answer[name]), tolerance.scales[name]) or 1.0)
