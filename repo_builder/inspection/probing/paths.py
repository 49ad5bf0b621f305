"""Find the inputs that take the model's code somewhere new. Each is probed further, as the first sample is."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from repo_builder.inspection.loading.hints import Hints, hints_in
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost
from repo_builder.worker.user_code import is_users, recorded_calls

_MOST_STEPS = 200_000  # following a step costs far more than taking it
Step = tuple[str, int, int]  # a file, the first line of a function in it, and one of that function's instructions


class Paths:
    def __init__(self, study: NativeAnswers) -> None:
        self._study, self._taken = study, set[Step]()
        self._calls: set[tuple[str, ...]] = set()  # by the inputs that they have

    def leads(self, items: Sequence[Answered]) -> list[Answered]:
        """Those that take a step that none before them took. What the code there compares with becomes a hint."""
        study, found = self._study, []
        seen = set(self._taken)  # in the fork, it grows as `_taken` does here

        def walk(inputs: Arrays) -> tuple[set[Step], Hints | None]:
            steps = _steps(study.native, inputs) - seen
            seen.update(steps)
            with recorded_calls() as calls:
                if steps:
                    study.native.call(inputs)
            return steps, hints_in(calls) if steps else None

        for item, reply in zip(items, study.runner.ask(walk, [item.inputs for item in items]), strict=True):
            steps, hints = (set(), None) if isinstance(reply, Lost) else reply
            if steps - self._taken or tuple(item.inputs) not in self._calls:
                found.append(item)
            self._taken |= steps
            self._calls.add(tuple(item.inputs))
            if hints:
                study.runner = replace(study.runner, hints=study.runner.hints | hints)
        return found


def _steps(native: NativeModel, inputs: Arrays) -> set[Step]:
    """By instruction, since both sides of `a if c else b` are on one line."""
    steps, theirs, left = set[Step](), functools.cache(is_users), _MOST_STEPS

    def step(frame: FrameType, *_: object) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            sys.settrace(None)
        steps.add((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
        return step

    def enter(frame: FrameType, *_: object) -> Any:
        frame.f_trace_opcodes = theirs(frame.f_code.co_filename)
        return step if frame.f_trace_opcodes else None

    previous, sys._getframe().f_trace_opcodes = sys.gettrace(), True  # Python 3.12 wants one such frame beforehand
    sys.settrace(enter)
    try:
        native.call(inputs)
    finally:
        sys.settrace(previous)
    return steps
