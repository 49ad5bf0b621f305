"""Compare generated tokens with the native model's."""

import itertools
from collections.abc import Sequence

import numpy as np

from repo_builder.runtime.structure import Arrays


def first_difference(tokens: Sequence[int], native: Arrays) -> int | None:
    """The step at which they part, if they do. Neither side has its end token."""
    for step, (token, native_token) in enumerate(itertools.zip_longest(tokens, native["token_ids"].tolist())):
        if token != native_token:
            return step
    return None


def is_a_tie(tokens: Sequence[int], step: int, native: Arrays) -> bool:
    """`ties` has, for each step, the token or tokens that rounding could have put first."""
    if step >= len(native["ties"]):
        return False
    chosen = tokens[step : step + 1] or native["end_tokens"].tolist()
    return bool(np.isin(native["ties"][step], chosen).any())
