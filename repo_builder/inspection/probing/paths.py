"""Find the inputs that take the model's code somewhere new. Each is probed further, as the first sample is."""

import functools
import sys
from collections.abc import Sequence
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
    def __init__(self, answers: NativeAnswers) -> None:
        self._answers = answers
        self._taken: set[Step] = set()
        self._input_names: set[tuple[str, ...]] = set()  # of each call so far, since optional inputs make paths too
        self.leaders: list[Answered] = []  # each took a step in the user's code that none before it took

    def leads(self, items: Sequence[Answered]) -> list[Answered]:
        """Those that take a step that none before them took. What the code there compares with becomes a hint."""
        answers = self._answers
        taken_in_the_fork = set(self._taken)  # it grows there as `_taken` does here

        def walk(inputs: Arrays) -> tuple[set[Step], Hints | None]:
            new_steps = _steps(answers.native, inputs) - taken_in_the_fork
            if not new_steps:
                return new_steps, None
            taken_in_the_fork.update(new_steps)
            with recorded_calls() as calls:
                answers.native.call(inputs)
            return new_steps, hints_in(calls)

        leads = []
        for item, reply in zip(items, answers.runner.ask(walk, [item.inputs for item in items]), strict=True):
            steps, hints = (set(), None) if isinstance(reply, Lost) else reply
            if steps - self._taken:
                self.leaders.append(item)
            if steps - self._taken or tuple(item.inputs) not in self._input_names:
                leads.append(item)
            self._taken |= steps
            self._input_names.add(tuple(item.inputs))
            if hints:
                answers.add_hints(hints)
        return leads


def _steps(native: NativeModel, inputs: Arrays) -> set[Step]:
    """The steps that a call takes in the user's code. By instruction, since `a if c else b` is on one line."""
    steps: set[Step] = set()
    steps_left = _MOST_STEPS
    is_users_file = functools.cache(is_users)

    def on_step(frame: FrameType, *_: object) -> Any:
        nonlocal steps_left
        steps_left -= 1
        if steps_left < 0:
            sys.settrace(None)
        steps.add((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
        return on_step

    def on_call(frame: FrameType, *_: object) -> Any:
        frame.f_trace_opcodes = is_users_file(frame.f_code.co_filename)
        return on_step if frame.f_trace_opcodes else None

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants one such frame beforehand
    sys.settrace(on_call)
    try:
        native.call(inputs)
    finally:
        sys.settrace(previous)
    return steps
