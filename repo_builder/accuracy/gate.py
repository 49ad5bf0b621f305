"""The gate: judge one stage of one candidate against the native answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from repo_builder.accuracy import lossy, odd, rankings, rounding
from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.compare import Comparison, Tolerance, compare
from repo_builder.accuracy.structured import ByField
from repo_builder.domain import BuildResult, Case, OutputError, Reference, StageCheck
from repo_builder.errors import describe, refusal_in
from repo_builder.options import BuildOptions, GateOptions
from repo_builder.runtime.structure import Array, Arrays

FEW_SAMPLES = 8


@dataclass(frozen=True)
class Gate:
    reference: Reference
    store: CaseStore
    options: GateOptions
    max_batch: int  # the largest that the user asked for
    lossy: bool = False  # judge by the gates that the user stated for lower precisions
    advises: bool = True  # name the tolerance that would accept a near miss
    draws_natively: bool = False  # under one seed, the candidate draws the native model's own random numbers
    merges_as_written: bool = False  # an adopted folder's own config merges requests, and the build has added none
    only_screens: bool = False  # its verdict lets a candidate be timed, and never promoted

    @classmethod
    def of(cls, reference: Reference, store: CaseStore, options: BuildOptions) -> Gate:
        return cls(reference, store, options.part(GateOptions), options.max_batch)

    @property
    def tolerance(self) -> Tolerance:
        reference = self.reference
        return Tolerance(
            reference.scales, reference.coarsest_float, self.options.atol, self.options.rtol, reference.rounding
        )

    def at(self, precision: str) -> Gate:
        """For a candidate of this precision. A stated gate applies to all but fp32, even to the model's own type."""
        if self.options.states_a_gate:
            return replace(self, lossy=precision != "fp32")
        return replace(self, lossy=precision not in rounding.full_precisions(self.reference))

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

    def on_a_few_samples(self) -> Gate:
        """The user's own functions may judge the samples as a whole, so they get them all."""
        samples = list(self.reference.samples)
        if not self.asks_user:
            samples = samples[: 2 if self.reference.signature.kind.counts_tokens else FEW_SAMPLES]
        return replace(self, reference=self.reference.with_only(samples), only_screens=True)

    def first_sample(self) -> Arrays:
        return self.store.inputs(self.reference.samples[0])

    def cases(self, max_batch: int) -> list[Case]:
        """The cases that a model with this maximum batch accepts, samples first."""
        return [case for case in self.reference.cases if case.rows <= max(1, max_batch)]

    def refused(self, max_batch: int) -> list[Case]:
        """The cases on which the native model raised, and that a model with this maximum batch accepts."""
        return self._wanted(self.reference.refused, max_batch)

    def odd(self, max_batch: int) -> list[Case]:
        """Likewise, those that need the native answer or an error."""
        return self._wanted(self.reference.nan_cases, max_batch)

    def _wanted(self, cases: Iterable[Case], max_batch: int) -> list[Case]:
        """A package brings its cases along, whatever probes this build leaves out."""
        return [case for case in cases if case.rows <= max(1, max_batch) and case.kind not in self.options.skip_probes]

    def may_refuse(self, case: Case) -> bool:
        """Whether it is outside what --shape states. A preprocess function may take any probe there."""
        return self.reference.is_beyond(case.shapes) or (self.reference.is_chain and case.is_probe)

    def fault_in_answering(self, case: Case, answer: Arrays) -> str | None:
        """For a case to which an error would have been a right answer."""
        if case.refusal:
            return f"it answers what the native model refuses with {case.refusal}"
        for name, want in self.store.answer(case).items():
            if name in self.reference.random_outputs or name not in answer:
                continue
            if fault := odd.fault_in(name, answer[name], want, self.tolerance, lossy=self.lossy):
                return fault
        return None

    def check(self, stage: str, run: Callable[[Arrays], Arrays], cases: Iterable[Case]) -> StageCheck:
        judge = Judge(self, stage)
        judge.replay(run, cases)
        return judge.verdict()


def gates_of(result: BuildResult) -> tuple[Gate, Gate]:
    """A build's gate for the model itself, and its gate from end to end. Without stages they are the same."""
    assert result.reference and result.folder and result.options  # noqa: PT018
    whole = Gate.of(result.reference, CaseStore.of(result.folder), result.options)
    if not result.chain:
        return whole, whole
    return Gate.of(result.chain.reference, CaseStore.of(result.folder, inner=True), result.options), whole


@dataclass(frozen=True)
class Opinion:
    fault: str | None = None
    scores: dict[str, float] = field(default_factory=dict)


#: What the user's own checks make of these answers to the samples, given by case id.
UserCheck = Callable[[Gate, dict[str, Arrays]], Opinion]


_REAL = ("sample", "sequence")  # the kinds of case that are the user's own data
_NEAR_MISS = 0.05  # of an output's scale
OR_A_RANGE = ", and a range stated with --shape may"


def skip_advice(kinds: Collection[str]) -> str:
    """Which flags would leave out the probes of these kinds. A mixed batch goes along with the probes in it."""
    named = ",".join(kind for kind in kinds if kind != "mixed")
    return f"--skip-probes {named or 'mixed'} would accept it"


class Judge:
    """Collects one stage's answers, and keeps the first fault."""

    def __init__(self, gate: Gate, stage: str, user_check: UserCheck | None = None) -> None:
        self.gate = gate
        self.fault: str | None = None
        self.refused: set[str] = set()  # the cases that it was allowed to refuse, and did
        self.scores: dict[str, float] = {}
        self.note: str | None = None
        self._stage = stage
        self._user_check = user_check
        self._answers: dict[str, Arrays] = {}  # the latest to each sample, if the user's functions will want them
        self._errors: dict[tuple[str, str], OutputError] = {}  # the worst, by case and output
        self._seen: dict[str, Case] = {}
        self._failed_case: Case | None = None
        self._failed_kinds: list[str] = []  # of probe, unless a sample failed first
        self._scorecard: lossy.Scorecard | None = None
        if gate.lossy and gate.reference.signature.kind.compares_tensors:
            self._scorecard = lossy.Scorecard(gate.reference, gate.options)

    def replay(self, run: Callable[[Arrays], Arrays], cases: Iterable[Case]) -> None:
        """Judge each case alone.

        After a wrong answer the samples go on, for their figures. After a failed probe the other kinds go on too,
        so that the verdict can name every kind that fails.
        """
        for case in cases:
            if not self._is_worth_running(case):
                continue
            try:
                answer = run(self.gate.store.inputs(case))
            except Exception as error:
                if case.may_refuse or (refusal_in(str(error)) and self.gate.may_refuse(case)):
                    self.refused.add(case.id)
                    continue
                self.fail(case, f"it raised {describe(error, 200)}")
                if self._stage == "served":  # each further try could wait out a time limit
                    break
                continue
            self.see(case, answer)

    def check_refusals(self, run: Callable[[Arrays], Arrays]) -> None:
        """Send each bad request alone. One must get an error, and another the native answer or an error."""
        gate = self.gate
        for case in (*gate.refused(gate.max_batch), *gate.odd(gate.max_batch)):
            if not self._is_worth_running(case):
                continue
            self._seen[case.id] = case
            try:
                answer = run(gate.store.inputs(case))
            except Exception:
                self.refused.add(case.id)
                continue
            if fault := gate.fault_in_answering(case, answer):
                self.fail(case, fault)
        if self.refused and not self.fault:  # a server that has died gives errors too
            self._check_it_goes_on(run)

    def _check_it_goes_on(self, run: Callable[[Arrays], Arrays]) -> None:
        """With a request that it has answered, since it may take fewer rows than any sample has."""
        answered = [case for case in self._seen.values() if case.id not in self.refused]
        for case in answered[:1]:
            try:
                run(self.gate.store.inputs(case))
            except Exception as error:
                self.fail(None, f"after the requests that it refused, {case.title} raised {describe(error, 200)}")

    def _is_worth_running(self, case: Case) -> bool:
        if not self.fault or case.kind == "sample":
            return True
        return bool(self._failed_kinds) and case.kind not in self._failed_kinds

    def see(self, case: Case, answer: Arrays, how: str = "") -> None:
        """Judge one answer. `how` says in what company the case was sent, and follows its title in a fault."""
        self._seen[case.id] = case
        if case.kind in _REAL and self.gate.asks_user:
            self._answers[case.id] = answer
        expected = self.gate.store.answer(case)
        if self.gate.reference.signature.layout.get("ranks"):
            answer = self._with_ties_settled(case, answer, expected)
        comparable = {}
        for name, want in expected.items():
            if self._see_output(case, name, answer.get(name), want, how):
                comparable[name] = want
        if self._scorecard and comparable:
            got = {name: answer[name] for name in comparable}
            if fault := self._scorecard.see(case, self.gate.store.inputs(case), got, comparable):
                self.fail(case, fault, how)

    def _see_output(self, case: Case, name: str, got: Array | None, want: Array, how: str) -> bool:
        """Returns whether its values were compared."""
        if got is None:
            fault: str | None = f"{name} is missing"
        elif name in self.gate.reference.random_outputs:
            fault = _fault_in_form(case, name, got, want)
        elif self.gate.lossy and case.is_probe:
            fault = lossy.overflow(name, got, want)
        else:
            return self._see_values(case, name, got, want, how)
        if fault:
            self.fail(case, fault, how)
        return False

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

    def _see_values(self, case: Case, name: str, got: Array, want: Array, how: str) -> bool:
        """Returns whether the two can be compared at all."""
        tolerance = self.gate.tolerance
        allowance = tolerance.allowance(name, want, case.noise.get(name, 0.0), probe=case.is_probe)
        result = compare(name, got, want, allowance)
        if case.kind in _REAL and got.shape == want.shape:
            self._record(case, name, result, tolerance.scale(name, want))
        max_l2 = self.gate.options.max_l2
        if result.fault and (not result.comparable or self.gate.holds_to_tolerance(want)):
            self.fail(case, result.fault, how, self._remedy(name, want, result))
        elif max_l2 is not None and case.kind == "sample" and result.l2 > max_l2:
            self.fail(case, f"the L2 error of {name} is {result.l2:.2g}, over --max-l2 {max_l2:g}", how)
        return result.comparable

    def _remedy(self, name: str, want: Array, result: Comparison) -> str | None:
        """The flag that would accept a near miss."""
        if not (self.gate.advises and result.comparable and want.dtype.kind == "f"):
            return None
        if result.max_abs >= _NEAR_MISS * self.gate.tolerance.scale(name, want):
            return None
        return f"--atol {2 * result.max_abs:.1g}"

    def _record(self, case: Case, name: str, result: Comparison, scale: float) -> None:
        worst = self._errors.get((case.id, name))
        if worst is None or result.max_abs > worst.max_abs:
            relative = min(result.max_abs / (scale or 1.0), 1e300)  # JSON has no infinity
            self._errors[case.id, name] = OutputError(
                case.id, name, result.max_abs, relative, result.l2, result.cosine, result.allowed
            )

    def fail(self, case: Case | None, fault: str, how: str = "", remedy: str | None = None) -> None:
        """Only the first fault is kept. If that is a probe's, so is the kind of every probe that fails."""
        if case and case.is_probe and case.kind not in self._failed_kinds and (self._failed_kinds or not self.fault):
            self._failed_kinds.append(case.kind)
        if self.fault:
            return
        self._failed_case = case
        if case is None:
            self.fault = fault
        elif case.is_probe:
            self.fault = f'probe "{case.title}"{how}: {fault}'
        else:
            self.fault = f"{case.title}{how}: {fault}"
        if remedy and not self._failed_kinds:
            self.fault += f". {remedy} would accept it"

    def verdict(self, merged: bool | None = None) -> StageCheck:
        if self._scorecard:
            fault, scores = self._scorecard.verdict()
            self.scores.update(scores)
            if fault:
                self.fail(None, fault)
        worst = max(self._errors.values(), key=lambda error: error.max_rel, default=None)
        return StageCheck(
            stage=self._stage,
            cases=len(self._seen),
            errors=tuple(self._errors.values()),
            worst_sample=self._seen[worst.case].title if worst else None,
            fault=self._fault_with_advice(),
            failed_case=self._failed_case.id if self._failed_case else None,
            merged=merged,
            scores=self.scores,
            note=self.note,
        )

    def _fault_with_advice(self) -> str | None:
        if not self._failed_kinds:
            return self.fault
        advice = skip_advice(self._failed_kinds)
        if self._failed_case and self._failed_case.far and not self.gate.reference.ranges:
            advice += OR_A_RANGE
        return f"{self.fault}. {advice}"


def _fault_in_form(case: Case, name: str, got: Array, want: Array) -> str | None:
    """All that can be asked of a random output: its type and shape, or its rank if its shape is random too."""
    has_a_random_shape = case.noise.get(name, 0.0) >= 1e300 and want.dtype.kind == "f"
    has_its_shape = got.shape == want.shape or (has_a_random_shape and got.ndim == want.ndim)
    if got.dtype == want.dtype and has_its_shape:
        return None
    return compare(name, got, want, np.inf).fault
