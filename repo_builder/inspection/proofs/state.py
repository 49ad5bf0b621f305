"""Find out whether the model's answer depends on anything but its input: on chance, or on the calls before.

An attribute that changes is not yet state: a counter may feed only a log, and a cache only saves time. So each
change is followed up, in the ways that would let it show, and the answers decide.
"""

import collections
import contextlib
import itertools
import math
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from repo_builder.accuracy.compare import compare
from repo_builder.errors import BuildError
from repo_builder.inspection.loading.snapshot import Slot, Snapshot, as_array
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.runtime.structure import Arrays, is_torch
from repo_builder.worker.forks import Lost, Task, isolated

_HIDDEN = "it keeps hidden state between calls, or has a random generator of its own"
_AS_TENSORS = " To have the server keep state, take it as an input, return it, and pass --state INPUT=OUTPUT."
_LONGEST = 1 << 20  # that a growing container is made


@dataclass(frozen=True)
class _Finding:
    output: str
    cause: str
    evidence: str


def check(study: NativeAnswers, items: Sequence[Answered], untouched: Snapshot | None = None) -> None:
    """The first check of a model gets `untouched`, which is from before any call, and goes deeper."""
    task = Task(lambda: _Trial(study).findings(items, untouched), study.runner.log, study.runner.forks)
    results = [item for _, item in isolated([task], 4 * study.runner.timeout)]
    found = [item for item in results if isinstance(item, _Finding)]
    for lost in (item for item in results if isinstance(item, Lost) and not found):
        study.notes.append(f"The search for state between calls is incomplete: the model {lost.reason}.")
    # A changed answer may be met before the call that explains it.
    cause = next((finding.cause for finding in found if finding.cause), _HIDDEN)
    for finding in found:
        if finding.output not in study.random_outputs:
            problem = f"the model disagrees with itself: {finding.cause or cause}"
            if "get_verify_function" not in study.runner.loaded_model.code.hooks:
                raise BuildError(
                    f"{problem}. {finding.evidence}. Make the model deterministic, or add "
                    "get_verify_function() to the model file to say which answers are acceptable."
                    + _AS_TENSORS
                    * ("keeps state" in problem)
                )
            study.random_outputs.append(finding.output)
            study.notes.append(f"Only your verify function judges the values of {finding.output}, since {problem}.")


class _Trial:
    """Runs in a fork. It yields None as a sign of life."""

    def __init__(self, study: NativeAnswers) -> None:
        self._study, self._cause, self._explained = study, "", False
        self._roots = study.runner.loaded_model.model, *study.runner.loaded_model.code.hooks.values()

    def findings(self, items: Sequence[Answered], untouched: Snapshot | None) -> Iterator[_Finding | None]:
        study, start = self._study, Snapshot(*self._roots)
        witnesses = [study.samples[0], study.samples[-1]]
        try:
            before, chance = start, _chance()
            # Their answers were taken in order. In reverse, each comes after what it came before.
            for item in reversed(items):
                answer = self._answer(item)
                drawn = [cause for cause, state in _chance().items() if chance.get(cause) != state]
                changed = before.changes()
                self._cause = next(iter(drawn), _blame(changed)) or self._cause
                if item in study.unstable:
                    item, answer = replace(item, answer=answer or {}, noise={}), self._answer(item)
                yield from self._compare(item, answer)
                if changed or drawn:
                    yield from self._replay(witnesses[: 1 + study.thorough])
                    before, chance = Snapshot(*self._roots), _chance()
            if self._explained:
                return
            if self._cause and untouched:
                yield from self._replay(
                    witnesses[:1] * (min(2048, 16 + int(8 / study.row_seconds)) if study.thorough else 16)
                )
            yield from self._much_later(start, witnesses, items)
            if untouched and (changed := untouched.changes()):
                self._cause = _blame(changed)
                yield from self._as_the_first_call(untouched)
        finally:
            start.restore()

    def _answer(self, item: Answered) -> Arrays | None:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # to fail is not to answer otherwise
            return self._study.native(item.inputs)
        return None

    def _compare(
        self, item: Answered, answer: Arrays | None, when: str = "On a later run"
    ) -> Iterator[_Finding | None]:
        yield None
        for name, want in item.answer.items() if answer else ():
            noise = item.noise.get(name, 0.0) if item.kind != "sample" else 0.0
            allowance = self._study.tolerance.allowance(name, want, noise)
            if answer and (fault := compare(name, answer[name], want, allowance).fault):
                self._explained |= bool(self._cause)
                yield _Finding(name, self._cause, f"{when} of {item.title}, {fault}")

    def _replay(self, items: Sequence[Answered], when: str = "On a later run") -> Iterator[_Finding | None]:
        for item in items:
            yield from self._compare(item, self._answer(item), when)

    def _much_later(
        self, start: Snapshot, witnesses: Sequence[Answered], items: Sequence[Answered]
    ) -> Iterator[_Finding | None]:
        """Wind what accumulates forward: to each number that the code holds, and beyond any that a server reaches."""
        grown = [slot for slot in start.changes() if slot.key is None and isinstance(slot.holder, (dict, set))]
        counting: dict[tuple[int, Any], Slot] = {}
        for _ in range(2):  # a cache settles after one call, and a counter does not
            before = Snapshot(*self._roots)
            self._answer(witnesses[0])
            counting = {(id(slot.holder), slot.key): slot for slot in before.changes()}
        held = {key: slot.get() for key, slot in counting.items() if slot.key is not None}
        self._answer(witnesses[0])
        counting = {key: slot for key, slot in counting.items() if key not in held or _moved(held[key], slot)}
        named = sorted(number for number in start.numbers if 16 < abs(number) < 1e15)
        targets = [*named[-32 if self._study.thorough else -4 :], 1e6, 2**31 - 8]
        for slot, target in itertools.product([*counting.values(), *grown][:16], targets):
            before, self._cause = Snapshot(*self._roots), _blame([slot])
            try:
                if _wind(slot, math.ceil(target) - 2):
                    # What it changes may show only on an odd input, so the farthest is tried on all.
                    odd = [item for item in items if target == targets[-1] and item not in self._study.unstable]
                    yield from self._replay([*witnesses, *witnesses, *odd], f"With that at {target:g}, on a run")
            finally:
                before.restore()

    def _as_the_first_call(self, untouched: Snapshot) -> Iterator[_Finding | None]:
        """A model may set itself up from whichever input comes first. Weights drawn at random then are not state."""
        samples, answers = self._study.samples, []
        for first in (samples[-1], samples[-1], samples[0]):
            untouched.restore()
            _seed()
            self._answer(first)
            answers.append(self._answer(samples[-1]))
            yield None
        item = replace(samples[-1], answer=answers[0] or {})
        if not any(self._compare(item, answers[1])):
            yield from self._compare(item, answers[2], f"After a first call with {samples[0].title}, on a run")


def _blame(changed: Sequence[Slot]) -> str:
    names = list(dict.fromkeys(f"`{slot.name.rstrip('.')}`" for slot in changed if slot.name))
    return f"it keeps state between calls, in {' and '.join(names[:3])}" if names else ""


def _moved(old: Any, slot: Slot) -> bool:
    """An array that is only made anew in each call does not accumulate."""
    with contextlib.suppress(Exception):
        return not np.array_equal(as_array(old), as_array(slot.get()))
    return False


def _wind(slot: Slot, target: int) -> bool:
    """Set a number to `target`, or make a container that long."""
    with contextlib.suppress(Exception):
        value = slot.holder if slot.key is None else slot.get()
        if isinstance(value, (int, float, np.number)) and not isinstance(value, bool):
            slot.set(type(value)(target))
        elif is_torch(value) or isinstance(value, np.ndarray):
            as_array(value)[...] = target
        elif not len(value) < target <= _LONGEST:
            return False
        elif isinstance(value, (list, collections.deque)):
            value.extend([value[-1]] * (target - len(value)))
        else:
            fill = next(reversed(value.values())) if isinstance(value, dict) else None
            value.update(dict.fromkeys((f"unseen {n}" for n in range(target - len(value))), fill))
        return True
    return False


def _chance() -> dict[str, object]:
    states: dict[str, object] = {
        "it draws random numbers from Python's generator": random.getstate(),
        "it draws random numbers from NumPy": pickle.dumps(np.random.get_state()),
    }
    if torch := sys.modules.get("torch"):
        states["it draws random numbers from torch, even in eval mode"] = torch.get_rng_state().numpy().tobytes()
    return states


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
