"""Whether sampled answers could have come from the native model's chances."""

import collections
import math
from collections.abc import Mapping, Sequence

from repo_builder.errors import brief

_FALSE_ALARM = 1e-8  # at most, for a candidate that draws exactly as the native model does


def fault(texts: Sequence[bytes], chances: Mapping[bytes, float]) -> str | None:
    """`chances` has every text that the native model can give, from the likeliest down.

    The likeliest one, the likeliest two and so on must each have had about their share of the draws.
    """
    counts = collections.Counter(texts)
    if stray := counts.keys() - chances.keys():
        shown = brief(repr(min(stray).decode(errors="replace")), 90)
        return f"it drew {shown}, which the native model never does under these settings"
    # By Chernoff's bound, a share is as far out as this divergence with a chance under exp(-draws * divergence).
    most = math.log(2 * len(chances) / _FALSE_ALARM) / len(texts)
    seen = 0
    expected = 0.0
    for rank, (text, chance) in enumerate(chances.items(), 1):
        seen += counts[text]
        expected += chance
        if _divergence(seen / len(texts), expected) > most:
            observed = f"{seen} of {len(texts)} draws were among the {rank} likeliest answers"
            return f"{observed}, whose native chance is {expected:.2g}"
    return None


def _divergence(share: float, chance: float) -> float:
    chance = min(max(chance, 1e-12), 1 - 1e-12)
    sides = ((share, chance), (1 - share, 1 - chance))
    return sum(seen * math.log(seen / expected) for seen, expected in sides if seen > 0)
