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

        width = max(1, min(self.width if self.forks else 1, len(inputs)))

        def work(numbers: Sequence[int]) -> Iterator[T | Lost]:
            if self.forks:
                _limit_memory(width)
            if width > 1 and (torch := sys.modules.get("torch")):
                torch.set_num_threads(max(1, machine.cpu_count() // width))
            weights = self.loaded_model.weights.arrays if seed is not None else []
            for array in weights:
                _flip_low_bits(array, seed or 0)
            try:
                for item in (inputs[number] for number in numbers):
                    try:
                        with np.errstate(all="ignore"):
                            answer: T | Lost = question(item if seed is None else _jittered(item, seed, self.hints))
                    except Exception as error:
                        answer = Lost(describe(error, 160))
                    yield answer
            finally:
                for array in [] if self.forks else weights:
                    _flip_low_bits(array, seed or 0)

        shares = [list(range(start, len(inputs), width)) for start in range(width)]
        results, done, lead = dict[int, T | Lost](), 0, 0 if seed is None else 30  # time to change the weights
        while shares := [share for share in shares if share]:  # a fork that is lost costs one input; the next goes on
            tasks = [Task(partial(work, tuple(share)), self.log, self.forks) for share in shares]
            for index, result in isolated(tasks, width * self.timeout, lead=lead, width=width):
                if shares[index]:
                    results[shares[index].pop(0)] = result
                while done in results:
                    done += 1
                    yield results.pop(done - 1)

    def noise(
        self, native: Callable[[Arrays], Arrays], inputs: Sequence[Arrays], answers: Sequence[Arrays], draws: int
    ) -> list[dict[str, float]]:
        """How far each answer moves when the last bits of inputs and weights change, or operators round otherwise."""
        noise = [dict.fromkeys(answer, 0.0) for answer in answers]

        def note(number: int, other: Arrays | Lost) -> None:
            for name, want in answers[number].items():
                moved = np.inf if isinstance(other, Lost) else distance(other[name], want)
                noise[number][name] = max(noise[number][name], moved)

        for seed in range(0 if self.loaded_model.judging.stepwise else draws):
            for number, other in enumerate(self.ask(native, inputs, seed)):
                note(number, other)
        if rounding := self.loaded_model.source.other_rounding:

            def otherwise(item: Arrays) -> Arrays:
                with rounding():
                    return native(item)

            huge = [number for number, item in enumerate(inputs) if _is_huge(item)]
            for number, other in zip(huge, self.ask(otherwise, [inputs[number] for number in huge]), strict=True):
                if not isinstance(other, Lost):
                    note(number, other)
        return noise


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


def _limit_memory(forks: int) -> None:
    """Make a probe that asks for absurd amounts of memory fail, instead of waking the kernel's OOM killer."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limit = psutil.Process().memory_info().data + psutil.virtual_memory().available // (2 + forks)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
