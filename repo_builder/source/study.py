"""Collect the native model's answers, and keep only those that can judge a conversion."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from repo_builder.accuracy.compare import Tolerance, compare, typical_scales
from repo_builder.accuracy.rows import rows_of
from repo_builder.errors import BuildError
from repo_builder.options import BuildOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.source import first_run
from repo_builder.source.examiner import Examiner, weights_of
from repo_builder.source.forks import Lost
from repo_builder.source.host import Host
from repo_builder.source.probes import Probe
from repo_builder.source.samples import Sample


@dataclass(frozen=True)
class Answered:
    """An input, with the native model's answer to it."""

    kind: str
    title: str
    inputs: Arrays
    answer: Arrays
    noise: dict[str, float] = field(default_factory=dict)
    label: object = None

    @property
    def rows(self) -> int:
        return rows_of(self.inputs)


def make_examiner(host: Host, native: NativeModel, log: Path, options: BuildOptions) -> Examiner:
    first = host.samples.items[0].inputs
    started = time.monotonic()
    native.call(first)
    seconds = time.monotonic() - started
    sizes = [max(array.size for array in sample.inputs.values()) for sample in host.samples.items]
    growth = 4 * options.max_batch * max(sizes) / max(1, sizes[0])  # the largest probe over the first sample
    examiner = Examiner(native.model, min(options.step_timeout / 2, 3 + 10 * seconds * growth), log, host.report)
    trial = replace(examiner, timeout=min(examiner.timeout, 10 + 20 * seconds))
    (answer,) = trial.ask(lambda item: native.call(item) is None, [first])
    return replace(examiner, isolated=not isinstance(answer, Lost))


def weight_bytes(host: Host) -> int:
    model = host.subject.model
    return int(model.path.stat().st_size) if host.subject.source == "onnx" else sum(w.nbytes for w in weights_of(model))


@dataclass
class Study:
    """The native model's answers so far, and the means to get more."""

    host: Host
    native: NativeModel
    examiner: Examiner
    tolerance: Tolerance
    thorough: bool
    samples: list[Answered] = field(default_factory=list)
    random_outputs: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_samples(cls, host: Host, native: NativeModel, examiner: Examiner) -> Study:
        items = host.samples.items
        answers: list[Arrays] = []
        for sample in items:
            answers.append(first_run.answer(native, sample, answers[0] if answers else None))
            host.report()
        arrays = [*items[0].inputs.values(), *answers[0].values(), *weights_of(native.model)]
        floats = [array.dtype for array in arrays if array.dtype.kind == "f"]
        tolerance = Tolerance(
            typical_scales(answers), min(floats, key=lambda d: d.itemsize, default=np.dtype("f4")).name
        )
        elements = max(sum(array.size for array in sample.inputs.values()) for sample in items)
        study = cls(host, native, examiner, tolerance, thorough=weight_bytes(host) < 4 << 20 and elements < 20_000)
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
            self.host.report()

    def check_repeats(self, tried: Sequence[Answered]) -> None:
        """State can stay hidden until an unusual input moves it, so ask again about a sample after the probes."""
        if self.random_outputs:
            return
        odd = [item.inputs for item in tried if item.kind != "length"]
        *_, again = self.examiner.ask(self.native, [*odd[:: 1 if self.thorough else 4], self.samples[0].inputs])
        if not isinstance(again, Lost):
            self._require_same(self.samples[0], again)

    def _require_same(self, item: Answered, again: Arrays) -> None:
        for name, want in item.answer.items():
            fault = compare(name, again[name], want, self.tolerance.allowance(name, want, 0.0)).fault
            if fault and name not in self.random_outputs:
                problem = f"the model disagrees with itself: {first_run.why_it_varies(self.native, item.inputs)}"
                if "get_verify_function" not in self.host.subject.hooks:
                    raise BuildError(
                        f"{problem}. On a second run of {item.title}, {fault}. Make the model deterministic, or add "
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
            else:
                answered.append(Answered(probe.kind, probe.title, probe.inputs, answer))
        return self.stable(self.with_noise(answered))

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
            else:
                kept.append(item)
        return kept
