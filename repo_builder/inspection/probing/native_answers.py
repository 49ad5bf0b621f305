"""Collect the native model's answers, and keep only those that can judge a conversion."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from repo_builder.accuracy.axes import Axis
from repo_builder.accuracy.compare import Tolerance, typical_scales
from repo_builder.errors import BuildError
from repo_builder.inspection.loading import first_run
from repo_builder.inspection.loading.hints import Hints
from repo_builder.inspection.loading.native_runner import NativeRunner
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing.probes import WIDE, Probe
from repo_builder.inspection.probing.refused import Refused
from repo_builder.interfaces import LoadedModel, Weights
from repo_builder.options import ModelOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import rows_of
from repo_builder.runtime.structure import Arrays, tensors
from repo_builder.system import machine
from repo_builder.worker.forks import Lost
from repo_builder.worker.host import report

# A model within these is small enough to be probed thoroughly.
_SMALL_WEIGHTS = 4 << 20  # bytes
_SMALL_SECONDS = 0.2  # for a sample, where the weights cannot be seen
_SMALL_SAMPLE = 20_000  # values
#: Seconds for a sample, times the number of inputs. The sweeps make about a thousand calls for each input.
_QUICK = 0.04
_HUGE = 1 << 20
_PATIENCE = 20  # seconds, for the model to finish a probe that was given up


@dataclass(frozen=True, eq=False)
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


def make_runner(
    loaded_model: LoadedModel, samples: Sequence[Sample], native: NativeModel, log: Path, options: ModelOptions
) -> NativeRunner:
    """Time the model to set a limit for each probe, and find out whether it works in a fork."""
    first = samples[0].inputs
    native.call(first)
    started = time.monotonic()
    native.call(first)
    seconds = time.monotonic() - started
    sizes = [max(array.size for array in sample.inputs.values()) for sample in samples]
    growth = 4 * options.max_batch * max(sizes) / max(1, sizes[0])  # the largest probe over the first sample
    timeout = min(options.step_timeout / 2, 3 + 10 * seconds * growth)
    runner = NativeRunner(loaded_model, timeout, log, disturbs_bfloat16=options.for_gpu)
    if not loaded_model.source.forks:
        return replace(runner, forks=False)
    trial = replace(runner, timeout=min(runner.timeout, 10 + 20 * seconds))
    (answer,) = trial.ask(lambda item: native.call(item) is None, [first])
    return replace(runner, forks=not isinstance(answer, Lost))


def is_refusal(lost: Lost) -> bool:
    """With more time or memory than a probe gets, the model may take an input on which it hung or ran out."""
    return not lost.hung and not re.search("alloc|memory|SIGKILL", lost.reason, re.IGNORECASE)


def _non_finite(arrays: Arrays) -> set[object]:
    """Which of NaN and infinity each of these holds."""
    floats = [(name, array) for name, array in arrays.items() if array.dtype.kind == "f"]
    return {(name, test) for name, array in floats for test in (np.isnan, np.isinf) if test(array).any()}


def _tolerance(native: NativeModel, weights: Weights, first: Sample, answers: Sequence[Arrays]) -> Tolerance:
    """From the scale of the samples' answers, and the least precise float in the model."""
    arrays = [*first.inputs.values(), *answers[0].values(), *weights.arrays]
    floats = [array.dtype for array in arrays if array.dtype.kind == "f"]
    coarsest = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype("f4")).name
    nodes = [node for side in ("call", "result") for _, node in tensors(native.layout[side])]
    if weights.bfloat16 or any(node.get("bfloat16") for node in nodes):
        coarsest = "bfloat16"
    as_json = [node["name"] for _, node in tensors(native.layout["result"]) if node["form"] == "json"]
    return Tolerance(typical_scales(answers, as_json), coarsest)


@dataclass
class NativeAnswers:
    """The native model's answers so far, and the means to get more."""

    native: NativeModel
    runner: NativeRunner
    tolerance: Tolerance
    thorough: bool  # the model is small, so that many more probes cost next to nothing
    is_slow: bool = False  # by the measured time of a call
    row_seconds: float = 0.0  # the native model's time for one row of the samples
    samples: list[Answered] = field(default_factory=list)
    random_outputs: list[str] = field(default_factory=list)  # on which the model disagrees with itself
    dropped: dict[str, str] = field(default_factory=dict)  # by a probe's title, why it cannot judge
    not_taken: set[str] = field(default_factory=set)  # those of the dropped that the model does not take
    refused: list[Refused] = field(default_factory=list)  # those of the dropped on which it raised an error
    odd: list[Answered] = field(default_factory=list)  # those of the dropped that need their answer or an error
    unstable: list[Answered] = field(default_factory=list)  # those of the dropped that move under rounding
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_samples(cls, items: Sequence[Sample], native: NativeModel, runner: NativeRunner) -> NativeAnswers:
        answers: list[Arrays] = []
        times = []
        for sample in items:
            started = time.monotonic()
            answers.append(first_run.answer(native, sample, answers[0] if answers else None))
            times.append(time.monotonic() - started)
            report()
        weights = runner.loaded_model.weights
        is_small = min(times) < _SMALL_SECONDS if weights.size is None else weights.size < _SMALL_WEIGHTS
        if weights.size and not is_small:  # a small input keeps few threads busy. Each fork may copy the weights.
            runner = replace(runner, width=min(4, machine.cpu_count(), max(1, (512 << 20) // weights.size)))
        most_values = max(sum(array.size for array in sample.inputs.values()) for sample in items)
        row_times = [seconds / max(1, rows_of(sample.inputs)) for seconds, sample in zip(times, items, strict=True)]
        return cls(
            native,
            runner,
            _tolerance(native, weights, items[0], answers),
            thorough=is_small and most_values < _SMALL_SAMPLE and not runner.loaded_model.judging.stepwise,
            is_slow=min(times) * min(len(items[0].inputs), WIDE) > _QUICK,
            row_seconds=statistics.median(row_times),
            samples=[
                Answered("sample", sample.title, sample.inputs, answer, label=sample.label)
                for sample, answer in zip(items, answers, strict=True)
            ],
        )

    @property
    def sweeps(self) -> bool:
        """Whether it is tried at every size and scale, beside those that its own code points to."""
        return self.thorough and not self.is_slow

    @property
    def loaded_model(self) -> LoadedModel:
        return self.runner.loaded_model

    def add_hints(self, hints: Hints) -> None:
        self.runner = replace(self.runner, hints=self.runner.hints | hints)

    def with_noise(self, items: Sequence[Answered]) -> list[Answered]:
        """Measure how far each answer moves under rounding."""
        inputs = [item.inputs for item in items]
        answers = [item.answer for item in items]
        noise = self.runner.noise(self.native, inputs, answers, draws=3 if self.sweeps else 1)
        return [replace(item, noise=moved) for item, moved in zip(items, noise, strict=True)]

    def ask(self, inputs: Sequence[Arrays]) -> list[Arrays | Lost]:
        like = self.samples[0].answer
        answers = []
        for answer in self.runner.ask(lambda item: first_run.same_dtypes(self.native(item), like), inputs):
            if isinstance(answer, Lost) and answer.hung:
                self._wait_until_free()
            answers.append(answer)
        return answers

    def _wait_until_free(self) -> None:
        """Ending a fork does not end the work that it gave a server, and all later probes would queue behind that."""
        patient = replace(self.runner, timeout=max(_PATIENCE, self.runner.timeout))
        (answer,) = patient.ask(lambda item: self.native(item) is None, [self.samples[0].inputs])
        if isinstance(answer, Lost) and answer.hung:
            raise BuildError("the model has not finished a probe, and answers nothing since. Bound its loops.")

    def _holds_a_huge_count(self, probe: Probe) -> bool:
        for name, array in probe.inputs.items():
            if array.dtype.kind in "iu" and array.max(initial=0) > _HUGE:
                seen = [sample.inputs[name] for sample in self.samples if name in sample.inputs]
                if not any(values.max(initial=0) > _HUGE // 4 for values in seen):
                    return True
        return False

    def examine(self, asked: Iterable[Probe]) -> list[Answered]:
        """The native model is the judge: keep the probes that it accepts and answers stably."""
        asked = list(asked)
        if not self.loaded_model.judging.takes_huge_counts:  # huge negative ones still show a bad index
            asked = [probe for probe in asked if not self._holds_a_huge_count(probe)]
        answered = []
        for probe, answer in zip(asked, self.ask([probe.inputs for probe in asked]), strict=True):
            if isinstance(answer, Lost):
                self._note_lost(probe, answer)
                continue
            item = Answered(probe.kind, probe.title, probe.inputs, answer, outsized=probe.outsized)
            if sum(array.nbytes for array in answer.values()) > 1 << 30:
                self.dropped[probe.title] = "its answer is over 1 GiB"
            elif not all(map(len, probe.inputs.values())) and not any(array.size for array in answer.values()):
                self.dropped[probe.title] = "it has no rows, and its answer no values"
                self.not_taken.add(probe.title)
                self.odd.append(item)
            elif probe.needs_finite and _non_finite(answer) - _non_finite(self.samples[0].answer):
                self.dropped[probe.title] = "the native answer is not finite"
                self.odd.append(item)
            else:
                answered.append(item)
        return self.stable(self.with_noise(answered))

    def _note_lost(self, probe: Probe, lost: Lost) -> None:
        self.dropped[probe.title] = f"the native model rejects it: {lost.reason}"
        if not is_refusal(lost):
            return
        self.not_taken.add(probe.title)
        if not lost.reason.startswith("crashed"):  # such a probe would end the server that runs the same code
            self.refused.append(Refused(probe, lost.reason))

    def further(self, inputs: Sequence[Arrays]) -> list[tuple[Arrays, dict[str, float]] | None]:
        """For the sizes that an exporter calls into doubt. One that the model refuses has an empty answer."""
        probes = [Probe("length", f"doubt {number}", item) for number, item in enumerate(inputs)]
        afresh = replace(self, dropped={}, not_taken=set(), refused=[], odd=[], unstable=[])
        answers = {item.title: (item.answer, item.noise) for item in afresh.examine(probes)}
        answers |= {item.probe.title: ({}, {}) for item in afresh.refused}
        return [answers.get(probe.title) for probe in probes]

    def check_shapes(self, axes: Sequence[Axis], tried: Sequence[Answered]) -> None:
        """Say where the native model does not take the range that --shape states."""
        for axis in axes:
            if not axis.stated or axis.leading or axis.low >= axis.high:
                continue
            if len({axis.size(item.inputs) for item in (*self.samples, *tried, *self.unstable)}) == 1:
                self.notes.append(f"The model rejects every other size of {axis} that was tried. Check --shape.")

    def stable(self, items: Iterable[Answered]) -> list[Answered]:
        """Drop the probes whose answers move too far under rounding. A batch of the samples always stays."""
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
