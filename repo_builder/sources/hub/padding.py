"""Whether a row's answer changes when it is padded to the length of its company."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from repo_builder.runtime.structure import Arrays
from repo_builder.sources.hub.service import SENTENCES

#: A short row with companions: a little longer, where a convolution or a block ends, and far longer.
TEXTS = [(SENTENCES[0], f"{SENTENCES[0]} a"), (SENTENCES[1], " ".join(SENTENCES)), ("", SENTENCES[3])]
_ROUNDING = 3e-5  # of the answer's scale: a third of what the gate allows
Row = TypeVar("Row", str, bytes)  # a text, or an audio file


def changes_answers(
    answer: Callable[[list[Row]], Arrays], pairs: Iterable[Sequence[Row]], dtype: torch.dtype = torch.float32
) -> bool:
    """`answer` takes a batch of rows. A model that takes them apart, and raises for them together, counts too."""
    rounding = max(_ROUNDING, torch.finfo(dtype).eps)
    for pair in pairs:
        try:
            apart = [answer([row]) for row in pair]
        except Exception:  # it tells nothing of padding
            continue
        try:
            together = answer(list(pair))
        except Exception:
            return True
        for row, alone in enumerate(apart):
            if any(_differs(together[name][row], values[0], rounding) for name, values in alone.items()):
                return True
    return False


def _differs(padded: ArrayLike, alone: ArrayLike, rounding: float) -> bool:
    alone = np.asarray(alone)
    unpadded = np.asarray(padded)[tuple(map(slice, alone.shape))]  # an answer for each token grows with the padding
    if unpadded.shape != alone.shape:
        return True
    scale = np.abs(alone[np.isfinite(alone)]).max(initial=0)
    return not np.allclose(unpadded, alone, rtol=0, atol=rounding * scale, equal_nan=True)


def through(before: Callable[..., Arrays], network: torch.nn.Module) -> Callable[[Sequence[str | bytes]], Arrays]:
    """The network's answer to what this stage makes of a batch."""
    parameters = inspect.signature(network.forward).parameters

    def answer(rows: Sequence[str | bytes]) -> Arrays:
        tensors = {name: torch.from_numpy(array) for name, array in before(rows).items() if name in parameters}
        with torch.no_grad():
            return {name: output.numpy() for name, output in network(**tensors).items()}

    return answer
