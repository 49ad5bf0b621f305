"""Compare results that travel as JSON, value by value: floats within the tolerance, and all else exactly."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repo_builder.errors import brief
from repo_builder.runtime.structure import Array

Value = tuple[str, str, Any]  # where it is, its field (the same without positions), and itself


@dataclass(frozen=True)
class ByField:
    """An allowance. Each field has a scale of its own, since scores and pixels stand side by side."""

    share: float  # of that scale
    floors: Mapping[str, float] = field(default_factory=dict)  # the least scale, by field
    atol: float | None = None  # if stated, the share is of each value itself


def values_in(strings: Array) -> list[Value]:
    """A container counts too, by its length or keys."""
    return list(_walk([json.loads(item) for item in strings.flat], "", ""))


def _walk(value: Any, place: str, name: str) -> Iterator[Value]:
    if isinstance(value, list):
        yield place, name, f"a list of {len(value)}"
        for index, item in enumerate(value):
            yield from _walk(item, f"{place}[{index}]", name)
    elif isinstance(value, dict):
        yield place, name, f"an object with {', '.join(value)}"
        for key, item in value.items():
            yield from _walk(item, f"{place}[{key!r}]", f"{name}/{key}")
    else:
        yield place, name, value


def scales_in(values: list[Value]) -> dict[str, float]:
    scales: dict[str, float] = {}
    for _, name, value in values:
        if isinstance(value, float) and np.isfinite(value):
            scales[name] = max(scales.get(name, 0.0), abs(value))
    return scales


def differences(name: str, got: Array, want: Array, allowance: ByField) -> tuple[str | None, float, float]:
    """The first fault, the largest error, and the largest as a share of its scale. For another form, infinity."""
    try:
        ours, theirs = values_in(got), values_in(want)
    except (ValueError, RecursionError):
        return f"{name} is not JSON", 1.0, np.inf
    scales, fault, largest, share = scales_in(theirs), None, 0.0, 0.0
    for (_, _, value), (place, own, wanted) in zip(ours, theirs, strict=False):
        if repr(value) == repr(wanted):
            continue
        if not (isinstance(value, float) and isinstance(wanted, float) and np.isfinite(value - wanted)):
            return f"{name}{place} is {brief(repr(value), 60)}, expected {brief(repr(wanted), 60)}", 1.0, np.inf
        error, scale = abs(value - wanted), max(scales[own], allowance.floors.get(own, 0.0), 1e-300)
        allowed = allowance.share * scale if allowance.atol is None else allowance.atol + allowance.share * abs(wanted)
        largest, share = max(largest, error), max(share, error / scale)
        if error > allowed and not fault:
            fault = f"{name}{place} is {value:.7g}, expected {wanted:.7g} (off by {error:.2g}, allowed {allowed:.2g})"
    return fault, largest, share
