"""Compare an answer with the native one, and say where and by how much they differ."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from repo_builder.accuracy import structured
from repo_builder.accuracy.structured import ByField
from repo_builder.runtime.structure import Array, Arrays


class _Limits(NamedTuple):
    """As shares of an output's scale."""

    strict: float
    widest: float  # that measured rounding noise may widen the tolerance to
    unstable: float  # the noise above which a probe cannot judge anything


#: By the least precise float type in the model.
_LIMITS = {
    "bfloat16": _Limits(1.6e-2, 1.6e-2, 1e-2),  # two of its steps, as for float16
    "float16": _Limits(2e-3, 2e-3, 1e-2),
    "float32": _Limits(1e-4, 1e-3, 1.25e-4),
    "float64": _Limits(1e-6, 1e-3, 1.25e-4),
}
_NOISE_MARGIN = 8  # another runtime rounds every operation differently, not only the inputs and weights
_FLOOR = 1 / 50  # of the typical scale. Saturated sigmoids are right to 1e-7 absolutely, but not relatively.


def _magnitudes(array: Array) -> Array:
    if array.dtype == object:
        return np.zeros(0)
    return np.asarray(np.abs(array[np.isfinite(array)], dtype=np.float64))


def scale_of(array: Array) -> float:
    """The largest finite magnitude, leaving out huge values that stand far apart, such as -1e9 in masked logits."""
    sizes = _magnitudes(array)
    top = float(sizes.max(initial=0))
    while top >= 1e3:
        below = float(sizes[sizes < top / 10].max(initial=0))
        if not 0 < below < top / 1e3:
            break
        top = below
    return top


def typical_scales(answers: Sequence[Arrays], as_json: Collection[str] = ()) -> dict[str, float]:
    """An output that is JSON has an entry too, which marks it as that, and one for each of its fields."""
    names = [name for name, array in answers[0].items() if array.dtype.kind == "f"]
    scales = {name: statistics.median_low(scale_of(answer[name]) for answer in answers) for name in names}
    for name in as_json:
        by_answer = [structured.scales_in(structured.values_in(answer[name])) for answer in answers]
        scales[name] = 0.0
        for key in set[str]().union(*by_answer):
            scales[name + key] = statistics.median_low(fields[key] for fields in by_answer if key in fields)
    return scales


@dataclass(frozen=True)
class Tolerance:
    scales: dict[str, float]
    coarsest_float: str
    atol: float | None = None
    rtol: float | None = None
    #: For a 16-bit model on a GPU: by output, the share of its scale that rounding can move it by.
    rounding: Mapping[str, float] = field(default_factory=dict)

    def scale(self, name: str, want: Array) -> float:
        return max(scale_of(want), self._floor(name) * self.scales.get(name, 0.0))

    def _floor(self, name: str) -> float:
        """In 16 bits, a logit near zero has the same absolute error as any other."""
        return 1.0 if name in self.rounding else _FLOOR

    def _limits(self, name: str) -> _Limits:
        if name in self.rounding:
            share = self.rounding[name]
            return _Limits(strict=share, widest=share, unstable=share / 2)
        return _LIMITS[self.coarsest_float]

    def allowance(self, name: str, want: Array, noise: float, *, probe: bool = False) -> Array | float | ByField:
        """The absolute error allowed at each position."""
        if want.dtype == object and name in self.scales:
            return self._json_allowance(name, noise)
        if want.dtype.kind != "f":
            return 0.0
        limits = self._limits(name)
        sizes = np.abs(np.nan_to_num(want.astype(np.float64), posinf=0, neginf=0))
        scale = self.scale(name, want)
        scaled = np.maximum(sizes, scale)
        peak = max(scale, float(sizes.max(initial=0)))
        for_noise = min(_NOISE_MARGIN * noise, limits.widest * peak)
        if self.atol is None and self.rtol is None:
            return np.maximum(limits.strict * scaled, for_noise)
        rtol = self.rtol or 0.0
        stated = rtol * scaled if self.atol is None else self.atol + rtol * sizes
        if not probe:
            return stated
        # An absolute tolerance is meant for values like the samples'. A probe's may be far larger.
        if self.atol and self.scales[name]:
            growth = np.maximum(1.0, scaled / self.scales[name])
            stated = stated + self.atol * (growth - 1)
        return np.maximum(stated, for_noise)

    def _json_allowance(self, name: str, noise: float) -> ByField:
        limits = self._limits(name)
        floor = self._floor(name)
        floors = {key.removeprefix(name): floor * scale for key, scale in self.scales.items() if key.startswith(name)}
        if self.atol is None and self.rtol is None:
            return ByField(max(limits.strict, min(_NOISE_MARGIN * noise, limits.widest)), floors)
        return ByField(self.rtol or 0.0, floors, self.atol)

    def is_unstable(self, name: str, want: Array, noise: float) -> bool:
        """Whether rounding alone moves the native answer too far for it to judge a candidate."""
        share = self._limits(name).unstable
        if want.dtype.kind == "f":
            return noise > share * max(self.scale(name, want), _magnitudes(want).max(initial=0))
        if name in self.scales:  # JSON, whose noise is a share already
            return noise > share
        return noise > 0


@dataclass(frozen=True)
class Comparison:
    """The figures cover the positions where both sides are finite."""

    fault: str | None
    comparable: bool = False  # same dtype and shape, with NaN and infinity in the same places
    max_abs: float = 0.0
    l2: float = 0.0
    cosine: float = 1.0
    allowed: float | None = None


def compare(name: str, got: Array, want: Array, allowance: Array | float | ByField) -> Comparison:
    """Floats must be within `allowance`, and all else equal. NaN and infinity match by position."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return Comparison(f"{name} is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}")
    if not want.size:
        return Comparison(None, comparable=True)
    if isinstance(allowance, ByField):
        difference = structured.differences(name, got, want, allowance)
        return Comparison(difference.fault, comparable=True, max_abs=difference.largest, l2=difference.largest)
    if want.dtype == object:
        return _compare_strings(name, got, want)
    return _compare_numbers(name, got, want, allowance)


def _compare_numbers(name: str, got: Array, want: Array, allowance: Array | float) -> Comparison:
    is_float = want.dtype.kind == "f"
    finite = np.isfinite(got) & np.isfinite(want)
    ours = np.where(finite, got, 0).astype(np.float64).ravel()
    theirs = np.where(finite, want, 0).astype(np.float64).ravel()
    with np.errstate(over="ignore"):
        errors = np.minimum(np.abs(ours - theirs), np.finfo(np.float64).max)
    allowed = np.broadcast_to(allowance, want.shape).ravel()
    misplaced = (~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))).ravel()  # NaN or infinity
    wrong = misplaced | (errors > allowed) if is_float else (got != want).ravel()

    if misplaced.any():
        worst = int(np.argmax(misplaced))
    elif wrong.any():
        worst = int(np.argmax(np.where(wrong, errors + 1, 0)))  # long integers may differ and have an error of 0
    else:
        worst = int(np.argmax(errors))

    fault = None
    if wrong.any():
        where = ", ".join(str(int(index)) for index in np.unravel_index(worst, want.shape))
        fault = f"{name}[{where}] is {_shown(got, worst)}, expected {_shown(want, worst)}"
        if is_float and not misplaced.any():
            fault += f" (off by {errors[worst]:.2g}, allowed {allowed[worst]:.2g})"
    return Comparison(
        fault,
        comparable=not misplaced.any(),
        max_abs=float(errors.max()),
        l2=min(_norm(errors), float(np.finfo(np.float64).max)),
        cosine=cosine(ours, theirs),
        allowed=float(allowed[worst]),
    )


def _shown(array: Array, position: int) -> str:
    if array.dtype.kind == "f":
        return f"{array.flat[position]:.7g}"
    return str(array.flat[position])


def _compare_strings(name: str, got: Array, want: Array) -> Comparison:
    """A string that differs counts as an error of 1."""
    wrong = np.argwhere(got != want)
    if not len(wrong):
        return Comparison(None, comparable=True, allowed=0.0)
    shown = [repr(array[tuple(wrong[0])][:60].decode(errors="replace")) for array in (got, want)]
    fault = f"{name}[{', '.join(map(str, wrong[0]))}] is {shown[0]}, expected {shown[1]}"
    return Comparison(fault, True, 1.0, len(wrong) ** 0.5, 1 - len(wrong) / want.size, 0.0)


def cosine(ours: Array, theirs: Array) -> float:
    norms = _norm(ours), _norm(theirs)
    if not all(norms):
        return float(norms[0] == norms[1])
    return float(np.clip(np.sum(ours / norms[0] * (theirs / norms[1])), -1, 1))


def _norm(values: Array) -> float:
    peak = float(np.abs(values).max(initial=0))
    if not peak:
        return 0.0
    return peak * float(np.sqrt(np.sum(np.square(values / peak))))  # the values' own squares could overflow


def distance(got: Array, want: Array) -> float:
    """The largest difference; infinite if the two cannot be compared, or are integers and differ.

    Between strings that are JSON, it is a share of the field's scale.
    """
    if want.dtype == object and got.shape == want.shape and (got != want).any():
        return structured.differences("", got, want, ByField(0.0)).share or np.inf
    result = compare("", got, want, 0.0)
    if not result.comparable or (result.fault and want.dtype.kind != "f"):
        return np.inf
    return result.max_abs
