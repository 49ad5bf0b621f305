"""Probe the native model along every path through its code that the samples, or earlier probes, lead to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.sides import Decisions
from repo_builder.inspection import probes, text_probes
from repo_builder.inspection.hints import Hints
from repo_builder.inspection.paths import Paths
from repo_builder.inspection.samples import Sample
from repo_builder.inspection.sizes import SizeSearch
from repo_builder.inspection.study import Answered, Study
from repo_builder.interfaces import Flow
from repo_builder.runtime.rows import take_rows
from repo_builder.worker.forks import Lost

_ROUNDS = 3


class Explorer:
    def __init__(
        self, study: Study, samples: Sequence[Sample], axes: Sequence[Axis], rows: Axis | None, scalars: set[str]
    ) -> None:
        self._study, self._samples, self._axes, self._rows, self._scalars = study, samples, axes, rows, scalars
        self.masks = probes.masks_in(samples)
        self._paths, self._sizes = Paths(study), SizeSearch(study, axes, self.masks)
        self._room = 8 if study.thorough else 3  # for paths to follow
        self._leads: list[Sample] = []
        self._titles: set[str] = set()
        self._caught: str | None = None
        #: How the operators show that rows affect each other.
        self.coupling: str | None = None

    def within_rows(self, given: Sequence[probes.Probe]) -> list[Answered]:
        """The probes of values, and of every axis but the rows."""
        study, samples = self._study, self._samples
        others = [axis for axis in self._axes if axis is not self._rows]
        leads = self._take(self._paths.leads(study.samples))
        asked = [*self._plain_sizes(others), *text_probes.probes(samples), *given]
        tried: list[Answered] = []
        for number in range(_ROUNDS):
            sized = self._examine([*asked, *self._sizes.probes(leads, others)])
            leads += self._take(self._turns(sized))
            self._follow(leads)
            hints = study.examiner.hints
            asked = [] if number else [*probes.value_probes(samples, self._axes, self._scalars, study.thorough, hints)]
            valued = self._examine([*asked, *self._around(leads[not number :], hints)])
            tried += [*valued, *sized]
            leads, asked = (
                self._take(self._paths.leads([i for i in valued if study.thorough or i.kind == "scalar"])),
                [],
            )
            if not leads:
                break
        return tried

    def along_rows(self, most: int = 0) -> list[Answered]:
        """Other numbers of rows: up to `most` where the code decides by that number, or else any."""
        if not self._rows:
            return []
        found = self._examine(
            [*([] if most else self._plain_sizes([self._rows])), *self._sizes.probes(self._leads, [self._rows], most)]
        )
        leads = self._take(self._turns(found))
        if most:
            self._follow(leads)
        others = [axis for axis in self._axes if axis is not self._rows]
        return found + self._examine(
            [*self._sizes.probes(leads, others), *self._around(leads, self._study.examiner.hints)]
        )

    def decisions(self) -> Decisions:
        return self._sizes.conclusion(self._caught)

    def _plain_sizes(self, varied: Sequence[Axis]) -> list[probes.Probe]:
        """Where the code's decisions cannot be read, the numbers that it compares with are tried as sizes."""
        study = self._study
        named = study.examiner.hints.sizes if study.thorough and not study.examiner.subject.source.decisions else []
        return list(probes.size_probes(self._samples, self._axes, varied, study.thorough, named))

    def _examine(self, asked: Sequence[probes.Probe]) -> list[Answered]:
        new = {probe.title: probe for probe in asked if probe.title not in self._titles}
        self._titles.update(new)
        return self._study.examine(new.values())

    def _turns(self, sized: Sequence[Answered]) -> list[Answered]:
        walked = self._paths.leads(sized)
        return [item for item in sized if item in walked or item.title in self._sizes.turns]

    def _take(self, items: Sequence[Answered]) -> list[Sample]:
        """As many as there is room for. A sample is cut to two rows, to be cheap and to leave room in a batch."""
        leads: list[Sample] = []
        for item in items[: self._room - len(self._leads)]:
            cut = self._rows and item.kind == "sample" and item.rows > 2 and not self._leads and not leads
            title = f"rows 0 to 1 of {item.title}" if cut else item.title
            leads.append(Sample(title, take_rows(item.inputs, 0, 2) if cut else item.inputs))
        self._leads += leads
        return leads

    def _around(self, leads: Sequence[Sample], hints: Hints) -> list[probes.Probe]:
        """A path that is right for ordinary values may not be for others."""
        return [
            probe
            for lead in leads
            if sum(array.size for array in lead.inputs.values()) < 1 << 19
            for probe in probes.changes_to(lead, self._samples, self._scalars, hints, thorough=False)
        ]

    def _follow(self, leads: Sequence[Sample]) -> None:
        """Learn from the operators what the inputs are compared with, and whether rows reach each other."""
        study, rows = self._study, self._rows
        if not (follow := study.examiner.subject.source.follow):
            return
        least = 3 if study.thorough else 2
        inputs = [resize(i.inputs, rows, min(max(rows.size(i.inputs), least), 8)) if rows else i.inputs for i in leads]
        for flow in study.examiner.ask(lambda item: follow(study.native, item, bool(rows)), inputs):
            if not isinstance(flow, Lost):
                hints = study.examiner.hints | Hints(flow.sentinels, flow.limits)
                study.examiner, self._caught = replace(study.examiner, hints=hints), self._caught or flow.caught
                self.coupling = self.coupling or self._coupling(flow)

    def _coupling(self, flow: Flow) -> str | None:
        if flow.crossing:
            return f"rows affect each other: a value of one row flows into another's answer, at {flow.crossing}"
        for place, answer in flow.forced.items():
            for name, want in flow.answer.items():
                if compare(name, answer[name], want, self._study.tolerance.allowance(name, want, np.inf)).fault:
                    return f"rows affect each other: one row can change the path, and the answer, of all, at {place}"
        return None
