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
from repo_builder.inspection.loading.snapshot import Slot, Snapshot, fill, on_the_host
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.runtime.structure import Arrays, is_torch
from repo_builder.worker.forks import Lost, Task, isolated

_HIDDEN = "it keeps hidden state between calls, or has a random generator of its own"
_AS_TENSORS = " To have the server keep state, take it as an input, return it, and pass --state INPUT=OUTPUT."
_LONGEST = 1 << 20  # that a growing container is made
_FARTHEST = 2**31 - 8  # that a counter is wound to


@dataclass(frozen=True)
class _Finding:
    output: str
    cause: str
    evidence: str


def check(answers: NativeAnswers, items: Sequence[Answered], untouched: Snapshot | None = None) -> None:
    """The first check of a model gets `untouched`, which is from before any call, and goes deeper."""
    runner = answers.runner
    task = Task(lambda: _Trial(answers).findings(items, untouched), runner.log, runner.forks)
    results = [result for _, result in isolated([task], 4 * runner.timeout)]
    findings = [result for result in results if isinstance(result, _Finding)]
    for result in results:
        if isinstance(result, Lost) and not findings:
            answers.notes.append(f"The search for state between calls is incomplete: the model {result.reason}.")
    # A changed answer may be met before the call that explains it.
    likeliest_cause = next((finding.cause for finding in findings if finding.cause), _HIDDEN)
    for finding in findings:
        if finding.output not in answers.random_outputs:
            _refuse_or_note(answers, finding, finding.cause or likeliest_cause)


def _refuse_or_note(answers: NativeAnswers, finding: _Finding, cause: str) -> None:
    """Only a verify function can judge an output that varies."""
    problem = f"the model disagrees with itself: {cause}"
    if "get_verify_function" not in answers.loaded_model.code.hooks:
        message = (
            f"{problem}. {finding.evidence}. Make the model deterministic, or add "
            "get_verify_function() to the model file to say which answers are acceptable."
        )
        if "keeps state" in cause:
            message += _AS_TENSORS
        raise BuildError(message)
    answers.random_outputs.append(finding.output)
    answers.notes.append(f"Only your verify function judges the values of {finding.output}, since {problem}.")


class _Trial:
    """Runs in a fork. It yields None as a sign of life."""

    def __init__(self, answers: NativeAnswers) -> None:
        self._answers = answers
        self._witnesses = [answers.samples[0], answers.samples[-1]]  # which are asked again after each change
        self._cause = ""  # the latest suspect
        self._explained = False  # an answer has changed, and there was a suspect

    def findings(self, items: Sequence[Answered], untouched: Snapshot | None) -> Iterator[_Finding | None]:
        start = self._snapshot()
        try:
            yield from self._in_reverse(start, items)
            if self._explained:
                return
            if self._cause and untouched:
                yield from self._many_times()
            yield from self._much_later(start, items)
            if untouched and (changed := untouched.changes()):
                self._cause = _blame(changed)
                yield from self._as_the_first_call(untouched)
        finally:
            start.restore()

    def _snapshot(self) -> Snapshot:
        loaded_model = self._answers.loaded_model
        return Snapshot(loaded_model.model, *loaded_model.code.hooks.values())

    def _in_reverse(self, start: Snapshot, items: Sequence[Answered]) -> Iterator[_Finding | None]:
        """Their answers were taken in order. In reverse, each comes after what it came before."""
        witnesses = self._witnesses if self._answers.thorough else self._witnesses[:1]
        before = start
        generators = _generator_states()
        for item in reversed(items):
            answer = self._answer(item)
            drawn = [cause for cause, state in _generator_states().items() if generators.get(cause) != state]
            changed = before.changes()
            if drawn:
                self._cause = drawn[0]
            else:
                self._cause = _blame(changed) or self._cause
            if item in self._answers.unstable:  # its first answer is no standard, so two runs here are compared
                yield from self._compare(replace(item, answer=answer or {}, noise={}), self._answer(item))
            else:
                yield from self._compare(item, answer)
            if changed or drawn:
                yield from self._replay(witnesses)
                before = self._snapshot()
                generators = _generator_states()

    def _many_times(self) -> Iterator[_Finding | None]:
        """What changes in each call may reach the answer only now and then."""
        calls = 16
        if self._answers.thorough:
            calls = min(2048, calls + int(8 / self._answers.row_seconds))
        return self._replay([self._witnesses[0]] * calls)

    def _answer(self, item: Answered) -> Arrays | None:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # to fail is not to answer otherwise
            return self._answers.native(item.inputs)
        return None

    def _compare(
        self, item: Answered, answer: Arrays | None, when: str = "On a later run"
    ) -> Iterator[_Finding | None]:
        yield None
        if not answer:
            return
        for name, want in item.answer.items():
            noise = item.noise.get(name, 0.0) if item.kind != "sample" else 0.0
            allowance = self._answers.tolerance.allowance(name, want, noise)
            if fault := compare(name, answer[name], want, allowance).fault:
                self._explained |= bool(self._cause)
                yield _Finding(name, self._cause, f"{when} of {item.title}, {fault}")

    def _replay(self, items: Sequence[Answered], when: str = "On a later run") -> Iterator[_Finding | None]:
        for item in items:
            yield from self._compare(item, self._answer(item), when)

    def _much_later(self, start: Snapshot, items: Sequence[Answered]) -> Iterator[_Finding | None]:
        """Wind what accumulates forward: to each number that the code holds, and beyond any that a server reaches."""
        grown = [slot for slot in start.changes() if slot.key is None and isinstance(slot.holder, (dict, set))]
        slots = [*self._counters(), *grown][:16]
        named = sorted(number for number in start.numbers if 16 < abs(number) < 1e15)
        most_named = 32 if self._answers.thorough else 4
        targets = [*named[-most_named:], 1e6, _FARTHEST]
        for slot, target in itertools.product(slots, targets):
            before = self._snapshot()
            self._cause = _blame([slot])
            asked = [*self._witnesses, *self._witnesses]
            if target == _FARTHEST:  # what it changes may show only on an odd input
                asked += [item for item in items if item not in self._answers.unstable]
            try:
                if _wind(slot, math.ceil(target) - 2):
                    yield from self._replay(asked, f"With that at {target:g}, on a run")
            finally:
                before.restore()

    def _counters(self) -> list[Slot]:
        """What changes in every call on the same input. A cache settles after one, and a counter does not."""
        witness = self._witnesses[0]
        self._answer(witness)
        before = self._snapshot()
        self._answer(witness)
        changing = {(id(slot.holder), slot.key): slot for slot in before.changes()}
        values = {key: slot.get() for key, slot in changing.items() if slot.key is not None}
        self._answer(witness)
        return [slot for key, slot in changing.items() if key not in values or _moved(values[key], slot)]

    def _as_the_first_call(self, untouched: Snapshot) -> Iterator[_Finding | None]:
        """A model may set itself up from whichever input comes first. Weights drawn at random then are not state."""
        other, witness = self._witnesses
        replies = []
        for first in (witness, witness, other):
            untouched.restore()
            _seed()
            self._answer(first)
            replies.append(self._answer(witness))
            yield None
        after_itself, after_itself_again, after_the_other = replies
        item = replace(witness, answer=after_itself or {})
        if not any(self._compare(item, after_itself_again)):
            yield from self._compare(item, after_the_other, f"After a first call with {other.title}, on a run")


def _blame(changed: Sequence[Slot]) -> str:
    names = list(dict.fromkeys(f"`{slot.name.rstrip('.')}`" for slot in changed if slot.name))
    if not names:
        return ""
    return f"it keeps state between calls, in {' and '.join(names[:3])}"


def _moved(old: object, slot: Slot) -> bool:
    """An array that is only made anew in each call does not accumulate."""
    with contextlib.suppress(Exception):
        return not np.array_equal(on_the_host(old), on_the_host(slot.get()))
    return False


def _wind(slot: Slot, target: int) -> bool:
    """Set a number to `target`, or make a container that long."""
    with contextlib.suppress(Exception):
        value: Any = slot.holder if slot.key is None else slot.get()
        if isinstance(value, (int, float, np.number)) and not isinstance(value, bool):
            slot.set(type(value)(target))
        elif is_torch(value) or isinstance(value, np.ndarray):
            fill(value, target)
        elif not len(value) < target <= _LONGEST:
            return False
        elif isinstance(value, (list, collections.deque)):
            value.extend([value[-1]] * (target - len(value)))
        else:
            last = next(reversed(value.values())) if isinstance(value, dict) else None
            value.update(dict.fromkeys((f"unseen {n}" for n in range(target - len(value))), last))
        return True
    return False


def _generator_states() -> dict[str, object]:
    """Of the global random generators, each by what to tell the user if it changes."""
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
