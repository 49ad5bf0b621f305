"""Probe the native model along every path through its code that the samples, or earlier probes, lead to.

A *lead* is an input that takes a path which none before it took. A *turn* is a lead that does so by its sizes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repo_builder.accuracy.axes import Axis, Member, empty_axes, resize
from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.sides import Decisions
from repo_builder.inspection.loading.hints import Hints
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing import probes, size_probes, text_probes
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.inspection.probing.paths import Paths
from repo_builder.inspection.probing.probes import Probe
from repo_builder.inspection.probing.sizes import SizeSearch
from repo_builder.interfaces import Flow
from repo_builder.runtime.rows import take_rows
from repo_builder.worker.forks import Lost

_ROUNDS = 3  # of leads whose probes give further leads
_LARGEST_LEAD = 1 << 19  # values; a larger one gets no probes of its own


class Explorer:
    def __init__(
        self,
        answers: NativeAnswers,
        samples: Sequence[Sample],
        axes: Sequence[Axis],
        rows: Axis | None,
        scalars: set[str],
    ) -> None:
        self._answers = answers
        self._samples = samples
        self._axes = axes
        self._rows = rows
        self._other_axes = [axis for axis in axes if axis is not rows]
        self._scalars = scalars
        self.masks = probes.masks_in(samples)
        self._paths = Paths(answers)
        self._sizes = SizeSearch(answers, axes, self.masks)
        self._most_leads = 8 if answers.thorough else 3
        self._leads: list[Sample] = []
        self._examined: set[str] = set()  # the probes' titles
        self._caught: str | None = None
        #: How the operators show that rows affect each other.
        self.coupling: str | None = None

    def within_rows(self, given: Sequence[Probe]) -> list[Answered]:
        """The probes of values, and of every axis but the rows."""
        answers = self._answers
        leads = self._admit(self._paths.leads(answers.samples))
        general = [*self._plain_sizes(self._other_axes), *text_probes.probes(self._samples), *given]
        tried: list[Answered] = []
        for number in range(_ROUNDS):
            on_each_side = sorted(self._sizes.probes(leads, self._other_axes), key=_value_count)
            sized = self._examine([*general, *on_each_side])
            turns = self._admit(self._turns(sized))
            self._follow([*leads, *turns])
            if number == 0:  # the first sample's path gets the full set of probes
                valued = self._examine([*self._value_probes(), *self._around(leads[1:])])
            else:
                valued = self._examine(self._around(leads))
            tried += [*valued, *sized, *self._examine(self._around(turns, "length"))]

            worth_walking = [item for item in valued if answers.thorough or item.kind == "scalar"]
            leads = self._admit(self._paths.leads(worth_walking))
            if not leads:
                break
            general = []
        return tried

    def along_rows(self, most: int, *, batched: bool) -> list[Answered]:
        """Other numbers of rows. A batched model gets no more than `most`, and only those by which the code decides."""
        rows = self._rows
        if not rows:
            return []
        if batched:
            asked = self._sizes.probes(self._leads, [rows], most_rows=most)
        else:
            asked = []
            for probe in self._plain_sizes([rows]):
                is_usual = 0 < rows.size(probe.inputs) <= most
                asked.append(replace(probe, kind="batch") if is_usual else probe)
            asked += self._sizes.probes(self._leads, [rows])
        sized = self._examine(asked)
        turns = self._admit(self._turns(sized))
        if batched:
            self._follow(turns)
        return sized + self._examine([*self._sizes.probes(turns, self._other_axes), *self._around(turns, "length")])

    def decisions(self) -> Decisions:
        return self._sizes.conclusion(self._caught)

    def meant_to_be_empty(self) -> set[Member]:
        """The axes that are empty in a sample, or for which the user's code has a path of its own when they are."""
        meant = [*self._answers.samples, *self._paths.leaders]
        return {member for item in meant for member in empty_axes(item.inputs)}

    def _value_probes(self) -> list[Probe]:
        answers = self._answers
        hints = answers.runner.hints
        if not answers.thorough:
            hints = replace(hints, limits=())
        return list(probes.value_probes(self._samples, self._axes, self._scalars, answers.sweeps, hints))

    def _plain_sizes(self, varied: Sequence[Axis]) -> list[Probe]:
        """Where the code's decisions cannot be read, the numbers that it compares with are tried as sizes."""
        answers = self._answers
        named = []
        if answers.thorough and not answers.loaded_model.source.decisions:
            named = answers.runner.hints.sizes
        return list(size_probes.probes(self._samples, self._axes, varied, answers.sweeps, named))

    def _examine(self, asked: Sequence[Probe]) -> list[Answered]:
        new = {probe.title: probe for probe in asked if probe.title not in self._examined}
        self._examined.update(new)
        return self._answers.examine(new.values())

    def _turns(self, sized: Sequence[Answered]) -> list[Answered]:
        """The smallest first."""
        sized = sorted(sized, key=_value_count)
        leads = self._paths.leads(sized)
        return [item for item in sized if item in leads or item.title in self._sizes.turns]

    def _admit(self, items: Sequence[Answered]) -> list[Sample]:
        """As many leads as there is room for. The very first is cut to two rows, to be cheap and fit in a batch."""
        admitted = []
        for item in items[: self._most_leads - len(self._leads)]:
            lead = Sample(item.title, item.inputs)
            if not self._leads and self._rows and item.kind == "sample" and item.rows > 2:
                lead = Sample(f"rows 0 to 1 of {item.title}", take_rows(item.inputs, 0, 2))
            admitted.append(lead)
            self._leads.append(lead)
        return admitted

    def _around(self, leads: Sequence[Sample], kind: str | None = None) -> list[Probe]:
        """A path that is right for ordinary values may not be for others. `kind` is that of the leads themselves."""
        hints = self._answers.runner.hints
        return [
            replace(probe, kind=kind or probe.kind)
            for lead in leads
            if _value_count(lead) < _LARGEST_LEAD
            for probe in probes.changes_to(lead, self._samples, self._scalars, hints, thorough=False)
        ]

    def _follow(self, leads: Sequence[Sample]) -> None:
        """Learn from the operators what the inputs are compared with, and whether rows reach each other."""
        answers = self._answers
        rows = self._rows
        follow = answers.loaded_model.source.follow
        if not follow:
            return
        inputs = [lead.inputs for lead in leads]
        if rows:
            least = 3 if answers.thorough else 2
            inputs = [resize(item, rows, min(max(rows.size(item), least), 8)) for item in inputs]
        for flow in answers.runner.ask(lambda item: follow(answers.native, item, bool(rows)), inputs):
            if isinstance(flow, Lost):
                continue
            answers.add_hints(Hints(flow.sentinels, flow.limits))
            self._caught = self._caught or flow.caught
            self.coupling = self.coupling or self._coupling(flow)

    def _coupling(self, flow: Flow) -> str | None:
        if flow.crossing:
            return f"rows affect each other: a value of one row flows into another's answer, at {flow.crossing}"
        for place, answer in flow.forced.items():
            for name, want in flow.answer.items():
                if compare(name, answer[name], want, self._answers.tolerance.allowance(name, want, np.inf)).fault:
                    return f"rows affect each other: one row can change the path, and the answer, of all, at {place}"
        return None


def _value_count(item: Sample | Answered | Probe) -> int:
    return sum(array.size for array in item.inputs.values())
