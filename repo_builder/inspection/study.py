"""Collect the native model's answers, and keep only those that can judge a conversion."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from repo_builder.accuracy.axes import Axis
from repo_builder.accuracy.compare import Tolerance, compare, typical_scales
from repo_builder.errors import BuildError
from repo_builder.inspection import first_run
from repo_builder.inspection.examiner import Examiner
from repo_builder.inspection.hints import hints_in
from repo_builder.inspection.probes import Probe
from repo_builder.inspection.samples import Sample
from repo_builder.interfaces import Subject
from repo_builder.options import ModelOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import rows_of
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost
from repo_builder.worker.host import report
from repo_builder.worker.user_code import recorded_calls


@dataclass(frozen=True)
class Answered:
    """An input, with the native model's answer to it."""

    kind: str
    title: str
    inputs: Arrays
    answer: Arrays
    noise: dict[str, float] = field(default_factory=dict)
    label: object = None
    outsized: bool = False

    @property
    def rows(self) -> int:
        return rows_of(self.inputs)


def make_examiner(
    subject: Subject, samples: Sequence[Sample], native: NativeModel, log: Path, options: ModelOptions
) -> Examiner:
    first = samples[0].inputs
    with recorded_calls() as calls:
        native.call(first)
    started = time.monotonic()
    native.call(first)
    seconds = time.monotonic() - started
    sizes = [max(array.size for array in sample.inputs.values()) for sample in samples]
    growth = 4 * options.max_batch * max(sizes) / max(1, sizes[0])  # the largest probe over the first sample
    examiner = Examiner(subject, min(options.step_timeout / 2, 3 + 10 * seconds * growth), log)
    trial = replace(examiner, timeout=min(examiner.timeout, 10 + 20 * seconds))
    (answer,) = trial.ask(lambda item: native.call(item) is None, [first])
    return replace(examiner, forks=not isinstance(answer, Lost), hints=hints_in(calls))


def _is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f")


@dataclass
class Study:
    """The native model's answers so far, and the means to get more."""

    native: NativeModel
    examiner: Examiner
    tolerance: Tolerance
    thorough: bool
    samples: list[Answered] = field(default_factory=list)
    random_outputs: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    unstable: list[Answered] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_samples(cls, items: Sequence[Sample], native: NativeModel, examiner: Examiner) -> Study:
        answers: list[Arrays] = []
        quickest = float("inf")
        for sample in items:
            started = time.monotonic()
            answers.append(first_run.answer(native, sample, answers[0] if answers else None))
            quickest = min(quickest, time.monotonic() - started)
            report()
        weights = examiner.subject.weights
        arrays = [*items[0].inputs.values(), *answers[0].values(), *weights.arrays]
        floats = [array.dtype for array in arrays if array.dtype.kind == "f"]
        tolerance = Tolerance(
            typical_scales(answers), min(floats, key=lambda d: d.itemsize, default=np.dtype("f4")).name
        )
        elements = max(sum(array.size for array in sample.inputs.values()) for sample in items)
        # Where the weights cannot be seen, only its speed tells that a model is large.
        small = quickest < 0.2 if weights.size is None else weights.size < 4 << 20
        study = cls(native, examiner, tolerance, thorough=small and elements < 20_000)
        study.samples = [
            Answered("sample", s.title, s.inputs, a, label=s.label) for s, a in zip(items, answers, strict=True)
        ]
        study._compare_repeats(study.samples[:8] * (3 if study.thorough else 1))
        study.samples = study.with_noise(study.samples)
        return study

    def _compare_repeats(self, items: Sequence[Answered]) -> None:
        for item in reversed(items):
            again = first_run.answer(self.native, Sample(item.title, item.inputs), item.answer)
            self._require_same(item, again)
            report()

    def check_repeats(self, tried: Sequence[Answered]) -> None:
        """Randomness and state can stay hidden until an unusual input wakes them, or until many calls have passed."""
        if self.random_outputs:
            return

        def twice(inputs: Arrays) -> tuple[Arrays, Arrays, str | None]:
            result, cause = first_run.watched(self.native, inputs)
            return result, self.native(inputs) if cause else result, cause

        first, moved = self.samples[0], None
        odd = [*(item for item in tried if item.kind != "length"), *self.unstable][:: 1 if self.thorough else 4]
        items = [*odd, first]
        for item, reply in zip(items, self.examiner.ask(twice, [item.inputs for item in items]), strict=True):
            if not isinstance(reply, Lost):
                result, again, cause = reply
                moved = cause or moved
                self._require_same(item if item is first else replace(item, answer=result), again, moved)
        for later in self.ask([first.inputs] * (2048 if self.thorough else 16)) if moved else ():
            if not isinstance(later, Lost):
                self._require_same(first, later, moved)

    def _require_same(self, item: Answered, again: Arrays, cause: str | None = None) -> None:
        for name, want in item.answer.items():
            fault = compare(name, again[name], want, self.tolerance.allowance(name, want, 0.0)).fault
            if fault and name not in self.random_outputs:
                problem = (
                    f"the model disagrees with itself: {cause or first_run.why_it_varies(self.native, item.inputs)}"
                )
                if "get_verify_function" not in self.examiner.subject.hooks:
                    raise BuildError(
                        f"{problem}. On a later run of {item.title}, {fault}. Make the model deterministic, or add "
                        "get_verify_function() to the model file to say which answers are acceptable."
                    )
                self.random_outputs.append(name)
                self.notes.append(f"Only your verify function judges the values of {name}, since {problem}.")

    def with_noise(self, items: Sequence[Answered]) -> list[Answered]:
        inputs, answers = [item.inputs for item in items], [item.answer for item in items]
        noise = self.examiner.noise(self.native, inputs, answers, draws=3 if self.thorough else 1)
        return [replace(item, noise=moved) for item, moved in zip(items, noise, strict=True)]

    def ask(self, inputs: Sequence[Arrays]) -> list[Arrays | Lost]:
        like = self.samples[0].answer
        return list(self.examiner.ask(lambda item: first_run.same_dtypes(self.native(item), like), inputs))

    def examine(self, asked: Iterable[Probe]) -> list[Answered]:
        """The native model is the judge: keep the probes that it accepts and answers stably."""
        asked = list(asked)
        answered = []
        for probe, answer in zip(asked, self.ask([probe.inputs for probe in asked]), strict=True):
            if isinstance(answer, Lost):
                self.dropped[probe.title] = f"the native model rejects it: {answer.reason}"
            elif sum(array.nbytes for array in answer.values()) > 1 << 30:
                self.dropped[probe.title] = "its answer is over 1 GiB"
            elif not _is_finite(probe.inputs) and not _is_finite(answer) and _is_finite(self.samples[0].inputs):
                self.dropped[probe.title] = (
                    "the native model lets it through, and runtimes differ on where that spreads"
                )
            else:
                answered.append(Answered(probe.kind, probe.title, probe.inputs, answer, outsized=probe.outsized))
        return self.stable(self.with_noise(answered))

    def check_shapes(self, axes: Sequence[Axis], tried: Sequence[Answered]) -> None:
        """Say where the native model does not take the range that --shape states."""
        for axis in (axis for axis in axes if axis.stated and not axis.leading and axis.low < axis.high):
            if len({axis.size(item.inputs) for item in (*self.samples, *tried, *self.unstable)}) == 1:
                self.notes.append(f"The model rejects every other size of {axis} that was tried. Check --shape.")

    def stable(self, items: Iterable[Answered]) -> list[Answered]:
        kept = []
        for item in items:
            shaky = [
                name
                for name, want in item.answer.items()
                if name not in self.random_outputs and self.tolerance.is_unstable(name, want, item.noise[name])
            ]
            if shaky and item.kind != "batch":
                self.dropped[item.title] = f"the native {shaky[0]} is unstable to rounding"
                self.unstable.append(item)
            else:
                kept.append(item)
        return kept
