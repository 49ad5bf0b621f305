"""Compare an answer with the native one, and say where and by how much they differ."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from repo_builder.accuracy import structured
from repo_builder.accuracy.structured import ByField
from repo_builder.runtime.structure import Array, Arrays

# By the least precise float type in the model, as shares of an output's scale: the strict tolerance, the most
# that measured rounding noise may widen it to, and the noise above which a probe cannot judge anything.
_LIMITS = {
    "bfloat16": (1.6e-2, 1.6e-2, 1e-2),  # two of its steps, as for float16
    "float16": (2e-3, 2e-3, 1e-2),
    "float32": (1e-4, 1e-3, 1.25e-4),
    "float64": (1e-6, 1e-3, 1.25e-4),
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
    while top >= 1e3 and 0 < (below := float(sizes[sizes < top / 10].max(initial=0))) < top / 1e3:
        top = below
    return top


def typical_scales(answers: Sequence[Arrays], as_json: Collection[str] = ()) -> dict[str, float]:
    """An output that is JSON has an entry too, which marks it as that, and one for each of its fields."""
    names = [name for name, array in answers[0].items() if array.dtype.kind == "f"]
    scales = {name: statistics.median_low(scale_of(answer[name]) for answer in answers) for name in names}
    for name in as_json:
        each = [structured.scales_in(structured.values_in(answer[name])) for answer in answers]
        fields = {own for found in each for own in found}
        scales |= {name: 0.0} | {
            name + f: statistics.median_low(found[f] for found in each if f in found) for f in fields
        }
    return scales


@dataclass(frozen=True)
class Tolerance:
    scales: dict[str, float]
    coarsest_float: str
    atol: float | None = None
    rtol: float | None = None

    def scale(self, name: str, want: Array) -> float:
        return max(scale_of(want), _FLOOR * self.scales.get(name, 0.0))

    def allowance(self, name: str, want: Array, noise: float, *, probe: bool = False) -> Array | float | ByField:
        """The absolute error allowed at each position."""
        strict, widest, _ = _LIMITS[self.coarsest_float]
        if want.dtype == object and name in self.scales:
            floors = {
                key.removeprefix(name): _FLOOR * scale for key, scale in self.scales.items() if key.startswith(name)
            }
            if self.atol is None and self.rtol is None:
                return ByField(max(strict, min(_NOISE_MARGIN * noise, widest)), floors)
            return ByField(self.rtol or 0.0, floors, self.atol)
        if want.dtype.kind != "f":
            return 0.0
        sizes = np.abs(np.nan_to_num(want.astype(np.float64), posinf=0, neginf=0))
        scale, peak = self.scale(name, want), float(sizes.max(initial=0))
        rounding = min(_NOISE_MARGIN * noise, widest * max(scale, peak))
        if self.atol is None and self.rtol is None:
            return np.maximum(strict * np.maximum(sizes, scale), rounding)
        rtol = self.rtol or 0.0
        stated = rtol * np.maximum(sizes, scale) if self.atol is None else self.atol + rtol * sizes
        if not probe:
            return stated
        # An absolute tolerance is meant for values like the samples'. A probe's may be far larger.
        growth = np.maximum(1.0, np.maximum(sizes, scale) / self.scales[name]) if self.scales[name] else 1.0
        return np.maximum(stated + (self.atol or 0.0) * (growth - 1), rounding)

    def is_unstable(self, name: str, want: Array, noise: float) -> bool:
        if want.dtype.kind != "f":
            return noise > (_LIMITS[self.coarsest_float][2] if name in self.scales else 0)
        return noise > _LIMITS[self.coarsest_float][2] * max(self.scale(name, want), _magnitudes(want).max(initial=0))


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
        wrong_value, largest, _ = structured.differences(name, got, want, allowance)
        return Comparison(wrong_value, True, largest, largest)
    if want.dtype == object:
        return _compare_strings(name, got, want)
    finite = np.isfinite(got) & np.isfinite(want)
    ours, theirs = (np.where(finite, array, 0).astype(np.float64).ravel() for array in (got, want))
    with np.errstate(over="ignore"):
        errors = np.minimum(np.abs(ours - theirs), np.finfo(np.float64).max)
    allowed = np.broadcast_to(allowance, want.shape).ravel()
    special = (~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))).ravel()
    wrong = special | (errors > allowed) if want.dtype.kind == "f" else (got != want).ravel()
    worst = int(np.argmax(special if special.any() else np.where(wrong, errors + 1, 0) if wrong.any() else errors))

    fault = None
    if wrong.any():
        where = ", ".join(str(int(index)) for index in np.unravel_index(worst, want.shape))
        shown = [f"{a.flat[worst]:.7g}" if want.dtype.kind == "f" else str(a.flat[worst]) for a in (got, want)]
        fault = f"{name}[{where}] is {shown[0]}, expected {shown[1]}"
        if want.dtype.kind == "f" and not special.any():
            fault += f" (off by {errors[worst]:.2g}, allowed {allowed[worst]:.2g})"
    l2 = min(_norm(errors), float(np.finfo(np.float64).max))
    return Comparison(fault, not special.any(), float(errors.max()), l2, cosine(ours, theirs), float(allowed[worst]))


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
    return peak * float(np.sqrt(np.sum(np.square(values / peak)))) if peak else 0.0  # squares could overflow


def distance(got: Array, want: Array) -> float:
    """The largest difference; infinite if the two cannot be compared, or are integers and differ.

    Between strings that are JSON, it is a share of the field's scale.
    """
    if want.dtype == object and got.shape == want.shape and (got != want).any():
        return structured.differences("", got, want, ByField(0.0))[2] or np.inf
    result = compare("", got, want, 0.0)
    return np.inf if not result.comparable or (result.fault and want.dtype.kind != "f") else result.max_abs
