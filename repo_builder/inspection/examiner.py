"""Ask the native model about inputs that it may reject, crash on or never finish, and measure its rounding noise."""

from __future__ import annotations

import contextlib
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from repo_builder.accuracy.compare import distance
from repo_builder.errors import describe
from repo_builder.inspection.hints import NO_HINTS, Hints
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.worker import forks
from repo_builder.worker.forks import Lost

T = TypeVar("T")


@dataclass(frozen=True)
class Examiner:
    model: Any
    timeout: float  # for one call
    log: Path
    pulse: Callable[[], None]
    #: False for a model that does not work after a fork, as with JAX or TensorFlow inside a function.
    isolated: bool = True
    hints: Hints = NO_HINTS

    def ask(
        self, question: Callable[[Arrays], T], inputs: Sequence[Arrays], seed: int | None = None
    ) -> Iterator[T | Lost]:
        """Yield `question(i)` for each input, or why there is no answer. A seed turns on the rounding noise."""

        def work(start: int) -> Iterator[T | Lost]:
            if self.isolated:
                _limit_memory()
            weights = weights_of(self.model) if seed is not None else []
            for array in weights:
                _flip_low_bits(array, seed or 0)
            try:
                for item in inputs[start:]:
                    try:
                        with np.errstate(all="ignore"):
                            answer: T | Lost = question(item if seed is None else _jittered(item, seed, self.hints))
                    except Exception as error:
                        answer = Lost(describe(error, 160))
                    yield answer
            finally:
                for array in [] if self.isolated else weights:
                    _flip_low_bits(array, seed or 0)

        first = self.timeout + (0 if seed is None else 30)  # time to change the weights
        results = forks.stream(work, len(inputs), timeout=self.timeout, first_timeout=first, log=self.log)
        for result in results if self.isolated else work(0):
            self.pulse()
            yield result

    def noise(
        self, native: Callable[[Arrays], Arrays], inputs: Sequence[Arrays], answers: Sequence[Arrays], draws: int
    ) -> list[dict[str, float]]:
        """How far each answer moves when the last bits of the inputs and weights change."""
        noise = [dict.fromkeys(answer, 0.0) for answer in answers]
        for seed in range(draws):
            for moved, answer, other in zip(noise, answers, self.ask(native, inputs, seed), strict=True):
                for name, want in answer.items():
                    moved[name] = max(moved[name], np.inf if isinstance(other, Lost) else distance(other[name], want))
        return noise


def weights_of(model: Any) -> list[Array]:
    """A torch module's float parameters, as arrays that share their memory."""
    torch, model = sys.modules.get("torch"), getattr(model, "wrapped_model", model)  # see ensemble.chain
    if not (torch and isinstance(model, torch.nn.Module)):
        return []
    plain = (torch.float16, torch.float32, torch.float64)
    return [
        p.detach().numpy()
        for p in model.parameters()
        if p.dtype in plain and type(p.data) is torch.Tensor and p.layout == torch.strided and p.is_contiguous()
    ]


def _jittered(inputs: Arrays, seed: int, hints: Hints) -> Arrays:
    jittered = dict(inputs)
    for number, (name, array) in enumerate(inputs.items()):
        # Whole numbers in a float tensor are codes, counts or masks: nothing rounded them.
        if array.dtype.kind == "f" and np.any(array != np.round(array)):
            jittered[name] = array.copy()
            _flip_low_bits(jittered[name], 1000 * seed + number + 1)
            for sentinel in hints.sentinels:  # nor did anything round these
                jittered[name][array == sentinel] = sentinel
    return jittered


def _flip_low_bits(array: Array, seed: int) -> None:
    """Change the last two bits (one for float16) of each normal number, in place. Doing it again undoes it."""
    flat = array.reshape(-1)
    unsigned = np.dtype(f"u{array.itemsize}")
    pattern = (
        np.random.default_rng(seed).integers(0, 2 if array.itemsize == 2 else 4, min(flat.size, 99991)).astype(unsigned)
    )
    for start in range(0, flat.size, 99991):
        block = flat[start : start + 99991]
        normal = np.isfinite(block) & (np.abs(block) >= np.finfo(array.dtype).tiny)
        block.view(unsigned)[:] ^= pattern[: block.size] * normal


def _limit_memory() -> None:
    """Make a probe that asks for absurd amounts of memory fail, instead of waking the kernel's OOM killer."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limit = psutil.Process().memory_info().data + psutil.virtual_memory().available // 3
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
