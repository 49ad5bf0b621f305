"""Ask the native model about inputs that it may reject, crash on or never finish, and measure its rounding noise."""

import contextlib
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil

from repo_builder.accuracy.compare import distance
from repo_builder.errors import describe
from repo_builder.inspection.loading.hints import NO_HINTS, Hints
from repo_builder.interfaces import LoadedModel
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.system import machine
from repo_builder.worker.forks import Lost, Task, isolated

T = TypeVar("T")
Asked = TypeVar("Asked")

_SECONDS_TO_DISTURB = 30  # for changing the weights, before the first answer
_BLOCK = 99991  # numbers that are changed at a time. It is a prime, so that no two rows of a matrix change alike.
_BFLOAT16_EXPONENT = 0x7F80


@dataclass(frozen=True)
class NativeRunner:
    loaded_model: LoadedModel
    timeout: float  # for one call
    log: Path
    #: False for a model that does not work after a fork, as with JAX or TensorFlow inside a function.
    forks: bool = True
    hints: Hints = NO_HINTS
    width: int = 1  # how many forks share the inputs, and the cores
    disturbs_bfloat16: bool = False  # whether the test of rounding noise changes weights of that type too

    def ask(
        self, question: Callable[[Arrays], T], inputs: Sequence[Arrays], seed: int | None = None
    ) -> Iterator[T | Lost]:
        """Yield `question(i)` for each input, or why there is no answer. A seed turns on the rounding noise."""
        if seed is None:
            return self.each(question, inputs)
        return self.each(lambda item: question(_jittered(item, seed, self.hints)), inputs, seed)

    def each(
        self, question: Callable[[Asked], T], inputs: Sequence[Asked], seed: int | None = None
    ) -> Iterator[T | Lost]:
        """As `ask`, for inputs of any kind. A seed disturbs only the weights."""
        width = 1
        if self.forks:
            width = max(1, min(self.width, len(inputs)))
        lead = 0 if seed is None else _SECONDS_TO_DISTURB
        queues = [list(range(start, len(inputs), width)) for start in range(width)]
        early: dict[int, T | Lost] = {}  # by the input's number, until those before it have been yielded
        next_number = 0
        # A fork that is lost costs one input. Another then goes on with the rest of its queue.
        while queues := [queue for queue in queues if queue]:
            shares = [[inputs[number] for number in queue] for queue in queues]
            tasks = [
                Task(partial(self._answers, question, share, seed, width), self.log, self.forks) for share in shares
            ]
            for index, result in isolated(tasks, width * self.timeout, lead=lead, width=width):
                if queues[index]:
                    early[queues[index].pop(0)] = result
                while next_number in early:
                    yield early.pop(next_number)
                    next_number += 1

    def _answers(
        self, question: Callable[[Asked], T], inputs: Sequence[Asked], seed: int | None, width: int
    ) -> Iterator[T | Lost]:
        """The work of one of `width` forks."""
        if self.forks:
            _limit_memory(width)
        if width > 1 and (torch := sys.modules.get("torch")):
            torch.set_num_threads(max(1, machine.cpu_count() // width))
        if seed is not None:
            self._flip_weights(seed)
        try:
            yield from (_answer(question, item) for item in inputs)
        finally:
            if seed is not None and not self.forks:  # a fork's weights end with it
                self._flip_weights(seed)

    def _flip_weights(self, seed: int) -> None:
        for array in self.loaded_model.weights.arrays:
            if array.dtype.kind == "f" or self.disturbs_bfloat16:
                _flip_low_bits(array, seed)

    def noise(
        self, native: Callable[[Arrays], Arrays], inputs: Sequence[Arrays], answers: Sequence[Arrays], draws: int
    ) -> list[dict[str, float]]:
        """How far each answer moves when the last bits of inputs and weights change, or operators round otherwise."""
        noise = [dict.fromkeys(answer, 0.0) for answer in answers]

        def note(number: int, other: Arrays | Lost) -> None:
            for name, want in answers[number].items():
                moved = np.inf if isinstance(other, Lost) else distance(other[name], want)
                noise[number][name] = max(noise[number][name], moved)

        if not self.loaded_model.judging.stepwise:
            for seed in range(draws):
                for number, other in enumerate(self.ask(native, inputs, seed)):
                    note(number, other)
        for number, other in self._with_other_rounding(native, inputs):
            note(number, other)
        return noise

    def _with_other_rounding(
        self, native: Callable[[Arrays], Arrays], inputs: Sequence[Arrays]
    ) -> Iterator[tuple[int, Arrays]]:
        """For each input on which that could show, its number and its answer when operators round otherwise."""
        other_rounding = self.loaded_model.source.other_rounding
        if not other_rounding:
            return

        def answer(item: Arrays) -> Arrays:
            with other_rounding():
                return native(item)

        huge = {number: item for number, item in enumerate(inputs) if _is_huge(item)}
        for number, other in zip(huge, self.ask(answer, list(huge.values())), strict=True):
            if not isinstance(other, Lost):
                yield number, other


def _answer(question: Callable[[Asked], T], inputs: Asked) -> T | Lost:
    try:
        with np.errstate(all="ignore"):
            return question(inputs)
    except Exception as error:
        return Lost(describe(error, 160))


def _is_huge(inputs: Arrays) -> bool:
    """Whether a step of 1e-7, times one of these values, could come near the tolerance."""
    return any(array.dtype.kind == "f" and np.abs(array).max(initial=0) > 30 for array in inputs.values())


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
    """Change the last two bits (one for 16-bit types) of each normal number, in place. Doing it again undoes it."""
    flat = array.reshape(-1)
    unsigned = np.dtype(f"u{array.itemsize}")
    bits = 1 if array.itemsize == 2 else 2
    pattern = np.random.default_rng(seed).integers(0, 2**bits, min(flat.size, _BLOCK)).astype(unsigned)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        block.view(unsigned)[:] ^= np.where(_are_normal(block), pattern[: block.size], 0)


def _are_normal(numbers: Array) -> Array:
    """Neither zero, subnormal, infinite nor NaN. NumPy has no bfloat16, so such numbers come as their bits."""
    if numbers.dtype.kind == "f":
        return np.asarray(np.isfinite(numbers) & (np.abs(numbers) >= np.finfo(numbers.dtype).tiny))
    exponents = numbers & _BFLOAT16_EXPONENT
    return np.asarray((exponents != 0) & (exponents != _BFLOAT16_EXPONENT))


def _limit_memory(forks: int) -> None:
    """Make a probe that asks for absurd amounts of memory fail, instead of waking the kernel's OOM killer."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limit = psutil.Process().memory_info().data + psutil.virtual_memory().available // (2 + forks)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
