"""Choose which of the probes that the native model refuses are sent to every candidate."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from repo_builder.inspection.probing.probes import Probe

_MOST_FOR_A_SMALL_MODEL = 64
_MOST = 24


@dataclass(frozen=True)
class Refused:
    probe: Probe
    error: str  # that the native model raised


def telling(refused: Sequence[Refused], *, thorough: bool) -> list[Refused]:
    """Each cause gets a turn before any gets a second. Errors that differ only in their numbers have one cause."""
    by_cause: dict[tuple[str, str], list[Refused]] = {}
    for item in refused:
        by_cause.setdefault((item.probe.kind, re.sub(r"\d+", "", item.error)), []).append(item)
    in_turns = [item for turn in itertools.zip_longest(*by_cause.values()) for item in turn if item]
    return in_turns[: _MOST_FOR_A_SMALL_MODEL if thorough else _MOST]
