"""The gate: judge one stage of one candidate against the native answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from repo_builder.accuracy import lossy, rankings
from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.compare import Comparison, Tolerance, compare
from repo_builder.accuracy.structured import ByField
from repo_builder.domain import BuildResult, Case, OutputError, Reference, StageCheck
from repo_builder.errors import describe, refusal_in
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Array, Arrays


@dataclass(frozen=True)
class Gate:
    reference: Reference
    store: CaseStore
    options: BuildOptions
    lossy: bool = False  # judge by the gates that the user stated for lower precisions
    advises: bool = True  # name the tolerance that would accept a near miss
    draws_natively: bool = False  # under one seed, the candidate draws the native model's own random numbers

    @classmethod
    def of(cls, reference: Reference, store: CaseStore, options: BuildOptions) -> Gate:
        return cls(reference, store, options)

    @property
    def max_batch(self) -> int:
        """The largest batch that the user asked for."""
        return self.options.max_batch

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.reference.scales, self.reference.coarsest_float, self.options.atol, self.options.rtol)

    def at(self, precision: str) -> Gate:
        return replace(self, lossy=precision != "fp32")

    @property
    def uses_metric(self) -> bool:
        return self.lossy and self.options.max_metric_drop is not None

    @property
    def asks_user(self) -> bool:
        """Whether a function of the user's has a say."""
        return self.reference.has_verify or self.uses_metric

    def holds_to_tolerance(self, want: Array) -> bool:
        """A lower precision is freed from the tolerance only by another gate that covers this kind of output."""
        options = self.options
        if not self.lossy:
            return True
        if want.dtype.kind == "f":
            return options.atol is not None or options.rtol is not None or not options.states_a_gate
        return options.min_top1 is None and options.max_metric_drop is None

    def first_sample(self) -> Arrays:
        return self.store.inputs(self.reference.samples[0])

    def cases(self, max_batch: int) -> list[Case]:
        """The cases that a model with this maximum batch accepts, samples first."""
        return [case for case in self.reference.cases if case.rows <= max(1, max_batch)]

    def may_refuse(self, case: Case) -> bool:
        """Whether it is outside what --shape states. A preprocess function may take any probe there."""
        return self.reference.is_beyond(case.shapes) or (self.reference.is_chain and case.is_probe)

    def check(self, stage: str, run: Callable[[Arrays], Arrays], cases: Iterable[Case]) -> StageCheck:
        judge = Judge(self, stage)
        judge.replay(run, cases)
        return judge.verdict()


def gates_of(result: BuildResult) -> tuple[Gate, Gate]:
    """A build's gate for the model itself, and its gate from end to end. Without stages they are the same."""
    assert result.reference and result.folder and result.options  # noqa: PT018
    whole = Gate(result.reference, CaseStore.of(result.folder), result.options)
    inner = result.chain and Gate(result.chain.reference, CaseStore.of(result.folder, inner=True), result.options)
    return inner or whole, whole


@dataclass(frozen=True)
class Opinion:
    fault: str | None = None
    scores: dict[str, float] = field(default_factory=dict)


#: What the user's own checks make of these answers to the samples, given by case id.
UserCheck = Callable[[Gate, dict[str, Arrays]], Opinion]


_REAL = ("sample", "sequence")
OR_A_RANGE = ", and a range stated with --shape may"


def skip_advice(kinds: Collection[str]) -> str:
    # A mixed batch is left out along with the probes in it.
    named = ",".join(kind for kind in kinds if kind not in ("mixed", "nan")) or "mixed"
    if "nan" in kinds:
        return (
            "Leaving out --check-nan"
            + (f", and --skip-probes {named}," if named != "mixed" else "")
            + " would accept it"
        )
    return f"--skip-probes {named} would accept it"


class Judge:
    """Collects one stage's answers, and keeps the first fault."""

    def __init__(self, gate: Gate, stage: str, user_check: UserCheck | None = None) -> None:
        self.gate, self._stage, self._user_check = gate, stage, user_check
        self._answers: dict[str, Arrays] = {}  # the latest to each sample, if the user's functions will want them
        self._errors: dict[tuple[str, str], OutputError] = {}
        self._seen: dict[str, Case] = {}
        self.fault: str | None = None
        self.refused: set[str] = set()
        self._failed_case: Case | None = None
        self._failed_kinds: dict[str, None] = {}
        self._card = (
            lossy.Scorecard(gate.reference, gate.options)
            if gate.lossy and not gate.reference.signature.generates
            else None
        )
        self.scores: dict[str, float] = {}
        self.note: str | None = None

    def replay(self, run: Callable[[Arrays], Arrays], cases: Iterable[Case]) -> None:
        """Judge each case alone.

        After a wrong answer the samples go on, for their figures. After a failed probe the other kinds go on too,
        so that the verdict can name every kind that fails.
        """
        for case in cases:
            if self.fault and case.kind != "sample" and (not self._failed_kinds or case.kind in self._failed_kinds):
                continue
            try:
                answer = run(self.gate.store.inputs(case))
            except Exception as error:
                if refusal_in(str(error)) and self.gate.may_refuse(case):
                    self.refused.add(case.id)
                    continue
                self.fail(case, f"it raised {describe(error, 200)}")
                if self._stage == "served":  # each further try could wait out a time limit
                    break
                continue
            self.see(case, answer)

    def see(self, case: Case, answer: Arrays, how: str = "") -> None:
        self._seen[case.id] = case
        if case.kind in _REAL and self.gate.asks_user:
            self._answers[case.id] = answer
        comparable, expected = {}, self.gate.store.answer(case)
        if self.gate.reference.signature.layout.get("ranks"):
            answer = self._with_ties_settled(case, answer, expected)
        for name, want in expected.items():
            if name not in answer:
                self.fail(case, f"{name} is missing", how)
            elif name in self.gate.reference.random_outputs:
                self._see_form(case, name, answer[name], want, how)
            elif self.gate.lossy and case.is_probe:
                if fault := lossy.overflow(name, answer[name], want):
                    self.fail(case, fault, how)
            elif self._see_values(case, name, answer[name], want, how):
                comparable[name] = want
        if self._card and comparable:
            got = {name: answer[name] for name in comparable}
            if fault := self._card.see(case, self.gate.store.inputs(case), got, comparable):
                self.fail(case, fault, how)

    def _with_ties_settled(self, case: Case, answer: Arrays, expected: Arrays) -> Arrays:
        allowance = self.gate.tolerance.allowance("scores", expected["scores"], case.noise.get("scores", 0.0))
        assert not isinstance(allowance, ByField)
        if self.gate.lossy:  # --min-top1 is about the best label, so the others may come in any order
            settled = rankings.with_ties_as_expected(answer, expected, np.inf)
            return answer | {name: settled[name] for name in settled.keys() & {"labels"}}
        return rankings.with_ties_as_expected(answer, expected, allowance)

    def count(self, case: Case) -> None:
        """For a kind that compares answers in its own way."""
        self._seen[case.id] = case

    def keep(self, answers: dict[str, Arrays]) -> None:
        if self.gate.asks_user or self.gate.lossy:
            self._answers.update(answers)

    def ask_user(self, how: str = "") -> None:
        if self._user_check and self._answers and not self.fault:
            opinion = self._user_check(self.gate, self._answers)
            for name, score in opinion.scores.items():
                self.scores[name] = max(score, self.scores.get(name, score))
            if opinion.fault:
                self.fail(None, opinion.fault + how)

    def _see_form(self, case: Case, name: str, got: Array, want: Array, how: str) -> None:
        random_shape = case.noise.get(name, 0.0) >= 1e300 and want.dtype.kind == "f"
        if got.dtype != want.dtype or (got.ndim != want.ndim if random_shape else got.shape != want.shape):
            self.fail(case, str(compare(name, got, want, np.inf).fault), how)

    def _see_values(self, case: Case, name: str, got: Array, want: Array, how: str) -> bool:
        """Returns whether the two can be compared at all."""
        tolerance, max_l2 = self.gate.tolerance, self.gate.options.max_l2
        result = compare(
            name, got, want, tolerance.allowance(name, want, case.noise.get(name, 0.0), probe=case.is_probe)
        )
        if case.kind in _REAL and got.shape == want.shape:
            self._record(case, name, result, tolerance.scale(name, want))
        if result.fault and (not result.comparable or self.gate.holds_to_tolerance(want)):
            advises = self.gate.advises and result.comparable and want.dtype.kind == "f"
            near = advises and result.max_abs < 0.05 * tolerance.scale(name, want)
            self.fail(case, result.fault, how, f"--atol {2 * result.max_abs:.1g}" if near else None)
        elif max_l2 is not None and case.kind == "sample" and result.l2 > max_l2:
            self.fail(case, f"the L2 error of {name} is {result.l2:.2g}, over --max-l2 {max_l2:g}", how)
        return result.comparable

    def _record(self, case: Case, name: str, result: Comparison, scale: float) -> None:
        old = self._errors.get((case.id, name))
        if old is None or result.max_abs > old.max_abs:
            relative = min(result.max_abs / (scale or 1.0), 1e300)
            self._errors[case.id, name] = OutputError(
                case.id, name, result.max_abs, relative, result.l2, result.cosine, result.allowed
            )

    def fail(self, case: Case | None, fault: str, how: str = "", remedy: str | None = None) -> None:
        if case and case.is_probe and (self._failed_kinds or not self.fault):
            self._failed_kinds[case.kind] = None
            remedy = None
        if self.fault:
            return
        subject = "" if case is None else f'probe "{case.title}"{how}: ' if case.is_probe else f"{case.title}{how}: "
        self.fault = f"{subject}{fault}" + (f". {remedy} would accept it" if remedy else "")
        self._failed_case = case

    def verdict(self, merged: bool | None = None) -> StageCheck:
        if self._card:
            fault, scores = self._card.verdict()
            self.scores.update(scores)
            if fault and not self.fault:
                self.fail(None, fault)
        worst = max(self._errors.values(), key=lambda error: error.max_rel, default=None)
        advice = skip_advice(self._failed_kinds)
        if self._failed_case and self._failed_case.far and not self.gate.reference.ranges:
            advice += OR_A_RANGE
        return StageCheck(
            stage=self._stage,
            cases=len(self._seen),
            errors=tuple(self._errors.values()),
            worst_sample=self._seen[worst.case].title if worst else None,
            fault=f"{self.fault}. {advice}" if self._failed_kinds else self.fault,
            failed_case=self._failed_case.id if self._failed_case else None,
            merged=merged,
            scores=self.scores,
            note=self.note,
        )
