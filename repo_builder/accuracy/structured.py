"""Compare results that travel as JSON, value by value: floats within the tolerance, and all else exactly."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from repo_builder.errors import brief
from repo_builder.runtime.structure import Array


class Value(NamedTuple):
    place: str  # as in [0]['score']
    field: str  # the same without positions, as in /score
    content: object


class Difference(NamedTuple):
    fault: str | None  # the first
    largest: float  # of the errors
    share: float  # the largest error as a share of its scale; infinite if the two differ in form


@dataclass(frozen=True)
class ByField:
    """An allowance. Each field has a scale of its own, since scores and pixels stand side by side."""

    share: float  # of that scale
    floors: Mapping[str, float] = field(default_factory=dict)  # the least scale, by field
    atol: float | None = None  # if stated, the share is of each value itself


def values_in(strings: Array) -> list[Value]:
    """A container counts too, by its length or keys."""
    return list(_walk([json.loads(item) for item in strings.flat], "", ""))


def _walk(value: object, place: str, name: str) -> Iterator[Value]:
    if isinstance(value, list):
        yield Value(place, name, f"a list of {len(value)}")
        for index, item in enumerate(value):
            yield from _walk(item, f"{place}[{index}]", name)
    elif isinstance(value, dict):
        yield Value(place, name, f"an object with {', '.join(value)}")
        for key, item in value.items():
            yield from _walk(item, f"{place}[{key!r}]", f"{name}/{key}")
    else:
        yield Value(place, name, value)


def scales_in(values: list[Value]) -> dict[str, float]:
    scales: dict[str, float] = {}
    for _, name, value in values:
        if isinstance(value, float) and np.isfinite(value):
            scales[name] = max(scales.get(name, 0.0), abs(value))
    return scales


def differences(name: str, got: Array, want: Array, allowance: ByField) -> Difference:
    try:
        ours = values_in(got)
        theirs = values_in(want)
    except (ValueError, RecursionError):
        return Difference(f"{name} is not JSON", 1.0, np.inf)
    scales = scales_in(theirs)
    fault = None
    largest = share = 0.0
    for (_, _, value), (place, field_name, wanted) in zip(ours, theirs, strict=False):
        if repr(value) == repr(wanted):
            continue
        if not (isinstance(value, float) and isinstance(wanted, float) and np.isfinite(value - wanted)):
            fault = f"{name}{place} is {brief(repr(value), 60)}, expected {brief(repr(wanted), 60)}"
            return Difference(fault, 1.0, np.inf)
        error = abs(value - wanted)
        scale = max(scales[field_name], allowance.floors.get(field_name, 0.0), 1e-300)
        allowed = allowance.share * scale
        if allowance.atol is not None:
            allowed = allowance.atol + allowance.share * abs(wanted)
        largest = max(largest, error)
        share = max(share, error / scale)
        if error > allowed and not fault:
            fault = f"{name}{place} is {value:.7g}, expected {wanted:.7g} (off by {error:.2g}, allowed {allowed:.2g})"
    return Difference(fault, largest, share)
