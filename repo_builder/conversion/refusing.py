"""Send an artifact bad requests, and find the rules by which it would refuse those that it gets wrong.

A runtime may answer where the native model raises, make a number of NaN, or abort on an empty tensor. The artifact is
sound for all other requests, so it is rewritten to refuse those. A rule is never taken if a case breaks it that needs
its answer.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from repo_builder.accuracy.axes import Axis, empty_axes, resize
from repo_builder.accuracy.gate import Gate
from repo_builder.accuracy.rules import Finite, Rule, SameSize, Sizes
from repo_builder.accuracy.sides import can_run
from repo_builder.conversion.doubts import Doubted
from repo_builder.domain import Case
from repo_builder.errors import refusal_in
from repo_builder.interfaces import Job, Runner
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost, Task, isolated


@dataclass(frozen=True)
class BadRequest:
    """One to which an error is a right answer."""

    kind: str  # of probe
    title: str
    inputs: Arrays
    fault_in: Callable[[Arrays], str | None]  # an answer to it
    is_refused: bool  # by the native model
    case_id: str | None = None


@dataclass(frozen=True)
class Outcome:
    request: BadRequest
    fault: str | None = None
    error: str | None = None  # that the artifact raised

    @property
    def is_obscure(self) -> bool:
        """Whether an empty tensor, which the native model takes, made an operator raise in words of its own."""
        if self.error is None or self.request.is_refused:
            return False
        return bool(empty_axes(self.request.inputs)) and not refusal_in(self.error)


def bad_requests(gate: Gate, doubted: Sequence[Doubted]) -> list[BadRequest]:
    empty = [case for case in gate.cases(gate.max_batch) if case.may_refuse]
    requests = []
    for case in (*empty, *gate.refused(gate.max_batch), *gate.odd(gate.max_batch)):
        fault_in = partial(gate.fault_in_answering, case)
        inputs = gate.store.inputs(case)
        requests.append(BadRequest(case.kind, case.title, inputs, fault_in, bool(case.refusal), case.id))
    for item in doubted:
        if item.may_be_refused:
            requests.append(
                BadRequest("length", item.title, item.inputs, partial(item.fault_in, gate), not item.answer)
            )
    if gate.reference.signature.batched:  # Triton itself refuses a request with no rows
        return [request for request in requests if all(map(len, request.inputs.values()))]
    return requests


def outcomes(run: Runner, requests: Sequence[BadRequest], job: Job) -> list[Outcome]:
    """They run in a fork, since a runtime may abort on one. Another fork then goes on with the rest."""

    def judged(request: BadRequest) -> tuple[str | None, str | None]:
        try:
            answer = run(request.inputs)
        except Exception as error:
            return None, str(error)
        return request.fault_in(answer), None

    found: list[Outcome] = []
    while waiting := requests[len(found) :]:
        task = Task(partial(map, judged, waiting), job.scratch / "bad_requests.log")
        results = [result for _, result in isolated([task], job.options.step_timeout / 4)]
        for request, result in zip(waiting, results, strict=False):
            if isinstance(result, Lost):
                found.append(Outcome(request, fault=f"it {result.reason}"))
            else:
                found.append(Outcome(request, *result))
    return found


def rules_against(requests: Sequence[BadRequest], job: Job) -> list[Rule]:
    """Those that refuse as many of these requests as can be."""
    if not requests:
        return []
    gate = job.gate
    needed = [case for case in gate.cases(gate.max_batch) if not case.may_refuse]
    finder = _Finder(job, needed)
    rules: list[Rule] = []
    for request in requests:
        rules += [rule for rule in finder.on_values(request) if rule not in rules]
        if not any(rule.is_broken_by(request.inputs) for rule in rules):
            rules += itertools.islice(finder.on_sizes(request), 1)
    return rules


class _Finder:
    """Finds rules that a bad request breaks, and none of the `needed` cases does."""

    def __init__(self, job: Job, needed: Sequence[Case]) -> None:
        self._job = job
        names = [spec.name for spec in job.signature.inputs]
        self._shapes = [dict(zip(names, case.shapes, strict=True)) for case in needed]
        self._finite = _finite_rules(job, needed)

    def on_values(self, request: BadRequest) -> list[Rule]:
        return [rule for rule in self._finite if rule.is_broken_by(request.inputs)]

    def on_sizes(self, request: BadRequest) -> Iterator[Rule]:
        """The plainest first."""
        for name, index in sorted(empty_axes(request.inputs)):
            if all(shapes[name][index] for shapes in self._shapes):
                yield Sizes.not_empty(name, index)
        if not (request.is_refused and self._job.network):  # a package has no native model to ask
            return
        for axis in self._job.network.axes:
            yield from self._ties(axis, request)
        for axis in self._job.network.axes:
            yield from self._limit(axis, request)

    def _ties(self, axis: Axis, request: BadRequest) -> Iterator[SameSize]:
        for first, second in itertools.combinations(axis.members, 2):
            rule = SameSize(first, second)
            always_holds = all(shapes[first[0]][first[1]] == shapes[second[0]][second[1]] for shapes in self._shapes)
            if always_holds and rule.is_broken_by(request.inputs):
                yield rule

    def _limit(self, axis: Axis, request: BadRequest) -> Iterator[Sizes]:
        name, index = axis.members[0]
        size = axis.size(request.inputs)
        taken = [shapes[name][index] for shapes in self._shapes]
        if size > max(taken) and self._refuses(axis, size) and not self._takes_more(axis, size):
            yield Sizes.at_most(name, index, self._last_taken(axis, max(taken), size))
        elif size < min(taken) and self._refuses(axis, size):
            yield Sizes.at_least(name, index, self._last_taken(axis, min(taken), size))

    def _last_taken(self, axis: Axis, taken: int, refused: int) -> int:
        """By bisection, on the native model."""
        while abs(refused - taken) > 1:
            middle = (taken + refused) // 2
            if self._refuses(axis, middle):
                refused = middle
            else:
                taken = middle
        return taken

    def _takes_more(self, axis: Axis, size: int) -> bool:
        """A model may refuse one size, or the odd ones, and take larger ones again."""
        larger = [size + axis.stride, 2 * size, 1 << size.bit_length()]
        example = self._job.example()
        replies = self._job.network.examine([resize(example, axis, n) for n in larger if can_run(example, axis, n)])
        return any(reply and reply[0] for reply in replies)

    def _refuses(self, axis: Axis, size: int) -> bool:
        (reply,) = self._job.network.examine([resize(self._job.example(), axis, size)])
        return reply is not None and not reply[0]


def _finite_rules(job: Job, needed: Sequence[Case]) -> list[Finite]:
    """For each float input that clients send, the strictest rule that all these cases keep."""
    sent = job.signature.on_the_wire(job.signature.inputs)
    floats = [spec.name for spec in sent if spec.dtype.startswith("float")]
    if not floats:
        return []
    kept = [Finite(name, *refuses) for name in floats for refuses in ((True, True), (True, False), (False, True))]
    for case in needed:
        inputs = job.gate.store.inputs(case)
        kept = [rule for rule in kept if not rule.is_broken_by(inputs)]
    strictest: dict[str, Finite] = {}
    for rule in kept:
        strictest.setdefault(rule.name, rule)
    return list(strictest.values())
