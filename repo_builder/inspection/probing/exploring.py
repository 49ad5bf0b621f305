"""Probe the native model along every path through its code that the samples, or earlier probes, lead to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.sides import Decisions
from repo_builder.inspection.loading.hints import Hints
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing import probes, text_probes
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.inspection.probing.paths import Paths
from repo_builder.inspection.probing.sizes import SizeSearch
from repo_builder.interfaces import Flow
from repo_builder.runtime.rows import take_rows
from repo_builder.worker.forks import Lost

_ROUNDS = 3


class Explorer:
    def __init__(
        self,
        study: NativeAnswers,
        samples: Sequence[Sample],
        axes: Sequence[Axis],
        rows: Axis | None,
        scalars: set[str],
    ) -> None:
        self._study, self._samples, self._axes, self._rows, self._scalars = study, samples, axes, rows, scalars
        self.masks = probes.masks_in(samples)
        self._paths, self._sizes = Paths(study), SizeSearch(study, axes, self.masks)
        self._room = 8 if study.thorough else 3  # for paths to follow
        self._others = [axis for axis in axes if axis is not rows]
        self._leads: list[Sample] = []
        self._titles: set[str] = set()
        self._caught: str | None = None
        #: How the operators show that rows affect each other.
        self.coupling: str | None = None

    def within_rows(self, given: Sequence[probes.Probe]) -> list[Answered]:
        """The probes of values, and of every axis but the rows."""
        study, samples = self._study, self._samples
        leads = self._take(self._paths.leads(study.samples))
        asked = [*self._plain_sizes(self._others), *text_probes.probes(samples), *given]
        tried: list[Answered] = []
        for number in range(_ROUNDS):
            sized = self._examine([*asked, *sorted(self._sizes.probes(leads, self._others), key=_elements)])
            turns = self._take(self._turns(sized))
            self._follow([*leads, *turns])
            hints = study.runner.hints
            asked = [] if number else [*probes.value_probes(samples, self._axes, self._scalars, study.thorough, hints)]
            # The first sample's path has just had its probes.
            valued = self._examine([*asked, *self._around(leads[not number :])])
            tried += [*valued, *sized, *self._examine(self._around(turns, "length"))]
            walked = self._paths.leads([item for item in valued if study.thorough or item.kind == "scalar"])
            leads, asked = self._take(walked), []
            if not leads:
                break
        return tried

    def along_rows(self, most: int, *, batched: bool) -> list[Answered]:
        """Other numbers of rows. If no more than `most` can come, only those by which the code decides."""
        if not (rows := self._rows):
            return []
        plain = [] if batched else self._plain_sizes([rows])
        plain = [replace(probe, kind="batch") if 0 < rows.size(probe.inputs) <= most else probe for probe in plain]
        found = self._examine([*plain, *self._sizes.probes(self._leads, [rows], most * batched)])
        turns = self._take(self._turns(found))
        if batched:
            self._follow(turns)
        return found + self._examine([*self._sizes.probes(turns, self._others), *self._around(turns, "length")])

    def decisions(self) -> Decisions:
        return self._sizes.conclusion(self._caught)

    def _plain_sizes(self, varied: Sequence[Axis]) -> list[probes.Probe]:
        """Where the code's decisions cannot be read, the numbers that it compares with are tried as sizes."""
        study = self._study
        named = study.runner.hints.sizes if study.thorough and not study.runner.loaded_model.source.decisions else []
        return list(probes.size_probes(self._samples, self._axes, varied, study.thorough, named))

    def _examine(self, asked: Sequence[probes.Probe]) -> list[Answered]:
        new = {probe.title: probe for probe in asked if probe.title not in self._titles}
        self._titles.update(new)
        return self._study.examine(new.values())

    def _turns(self, sized: Sequence[Answered]) -> list[Answered]:
        sized = sorted(sized, key=_elements)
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

    def _around(self, leads: Sequence[Sample], kind: str | None = None) -> list[probes.Probe]:
        """A path that is right for ordinary values may not be for others. `kind` is that of the leads themselves."""
        hints = self._study.runner.hints
        return [
            replace(probe, kind=kind or probe.kind)
            for lead in leads
            if _elements(lead) < 1 << 19
            for probe in probes.changes_to(lead, self._samples, self._scalars, hints, thorough=False)
        ]

    def _follow(self, leads: Sequence[Sample]) -> None:
        """Learn from the operators what the inputs are compared with, and whether rows reach each other."""
        study, rows = self._study, self._rows
        if not (follow := study.runner.loaded_model.source.follow):
            return
        least = 3 if study.thorough else 2
        inputs = [resize(i.inputs, rows, min(max(rows.size(i.inputs), least), 8)) if rows else i.inputs for i in leads]
        for flow in study.runner.ask(lambda item: follow(study.native, item, bool(rows)), inputs):
            if not isinstance(flow, Lost):
                hints = study.runner.hints | Hints(flow.sentinels, flow.limits)
                study.runner, self._caught = replace(study.runner, hints=hints), self._caught or flow.caught
                self.coupling = self.coupling or self._coupling(flow)

    def _coupling(self, flow: Flow) -> str | None:
        if flow.crossing:
            return f"rows affect each other: a value of one row flows into another's answer, at {flow.crossing}"
        for place, answer in flow.forced.items():
            for name, want in flow.answer.items():
                if compare(name, answer[name], want, self._study.tolerance.allowance(name, want, np.inf)).fault:
                    return f"rows affect each other: one row can change the path, and the answer, of all, at {place}"
        return None


def _elements(item: Sample | Answered | probes.Probe) -> int:
    return sum(array.size for array in item.inputs.values())
