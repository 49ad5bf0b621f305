"""Find a size on every side of each decision that the model's Python code makes on sizes.

A decision is a formula of some tensors' sizes. Along one axis of the input, those sizes are measured at a few points
and interpolated between them, which tells where the formula's outcome should change. The model is run there, which
confirms it, corrects the estimate, or brings further decisions to light.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import Axis, parts, resize
from repo_builder.accuracy.sides import Condition, Decision, Decisions, Formula
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.inspection.probing.native_answers import NativeAnswers, is_refusal
from repo_builder.inspection.probing.probes import Probe
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.worker.forks import Lost

_TRIES = 3  # to reach a side, before it is taken for an error of the estimate
_REVEALED = 3  # decisions at one place, beyond those of the first inputs. A loop would reveal them without end.
_REPEATS = 64  # of one decision in one call
_ATTEMPTS = 8  # along one axis, each with the sizes that the one before suggests


class _Key(NamedTuple):
    """Names one decision, whatever the input."""

    place: str
    formula: Formula
    repeat: int  # how often the two came before in the same call

    @property
    def is_condition(self) -> bool:
        """If not, Python takes the formula's value as a number."""
        return bool(self.formula[0] == "ne")


_Trace = dict[_Key, Decision]  # the decisions of one call


@dataclass
class _Side:
    """One outcome of a decision."""

    within: bool  # the range that --shape states, if it states one
    titles: list[str] = field(default_factory=list)  # of the probes that should show it; none if they cannot be run
    shown: bool = False  # by an input that is a case in any event


@dataclass
class _Line:
    """One input at several sizes of one axis."""

    start: Sample
    axis: Axis
    most_rows: int  # if not 0, no larger size can reach the model
    runs: dict[int, _Trace | Lost]  # by size

    @property
    def traces(self) -> dict[int, _Trace]:
        """Of the runs that the model answered, from the smallest size up."""
        return {size: run for size, run in sorted(self.runs.items()) if not isinstance(run, Lost)}

    @property
    def refused(self) -> list[int]:
        return [size for size, run in self.runs.items() if isinstance(run, Lost) and is_refusal(run)]

    def can_run(self, size: int) -> bool:
        """Unless it is too large, or the model has run out of time or memory there."""
        run = self.runs.get(size)
        if isinstance(run, Lost) and not is_refusal(run):
            return False
        return sides.can_run(self.start.inputs, self.axis, size)


class SizeSearch:
    def __init__(self, answers: NativeAnswers, axes: Sequence[Axis], masks: frozenset[str]) -> None:
        self._answers = answers
        self._axes = axes
        self._masks = masks
        self._runs_left = 400 if answers.thorough else 40  # under the tracer
        self._most_sides = 256 if answers.thorough else 16  # of one decision
        self._sides: dict[tuple[_Key, float], _Side] = {}  # by decision and outcome
        self._tries: collections.Counter[tuple[_Key, float]] = collections.Counter()
        self._unsettled: dict[str, bool] = {}  # as in `Decisions`
        self._on_values: list[set[str]] = []  # for each run, the places that read the inputs' values
        self._caught_places: set[str] = set()
        self._kept_places: set[str] = set()
        self._conditions: dict[str, Condition] = {}  # by place, those on which the model raises
        self._can_fail: set[str] = set()  # the places of those that a request is not known to keep
        self._followed: set[_Key] = set()
        self._revealed: collections.Counter[str] = collections.Counter()  # by place
        self._moved: set[_Key] = set()  # the decisions whose sizes have been seen to change
        self._probes: dict[str, Probe] = {}  # by title
        #: The titles of the probes at which a condition went a new way.
        self.turns: set[str] = set()

    def probes(self, starts: Sequence[Sample], axes: Sequence[Axis], most_rows: int = 0) -> list[Probe]:
        """From these inputs, along these axes. With `most_rows`, no other number of rows can reach the model."""
        if not self._answers.loaded_model.source.decisions:
            return []
        self._probes = {}
        directions = []
        for axis in axes:
            directions.append(axis)
            if not most_rows:
                directions += parts(axis, self._masks)[:8]

        waiting = collections.deque(self._traced_starts(starts))
        while waiting:
            start, trace = waiting.popleft()
            for axis in directions[:32]:
                if not trace or not axis.size(start.inputs):
                    continue
                turns = self._along(_Line(start, axis, most_rows, {axis.size(start.inputs): trace}), trace)
                if len(directions) > 1:  # beyond a turn, another axis may meet decisions of its own
                    waiting += turns
        return list(self._probes.values())

    def _traced_starts(self, starts: Sequence[Sample]) -> list[tuple[Sample, _Trace]]:
        """The starts are cases in any event, so the sides that they are on need no probe."""
        runs = zip(starts, self._trace([start.inputs for start in starts]), strict=True)
        answered = [(start, run) for start, run in runs if not isinstance(run, Lost)]
        if not self._followed:  # all decisions of the first inputs are followed, however many there are
            self._followed.update(key for _, trace in answered for key in trace)
        traced = []
        for start, whole_trace in answered:
            within = all(axis.allows(axis.size(start.inputs)) for axis in self._axes)
            trace = self._follow(whole_trace, within)
            for key, decision in trace.items():
                self._side(key, _outcome(decision), within=True).shown = True
            traced.append((start, trace))
        return traced

    def _side(self, key: _Key, outcome: float, within: bool) -> _Side:
        return self._sides.setdefault((key, outcome), _Side(within))

    def _trace(self, inputs: Sequence[Arrays]) -> list[_Trace | Lost]:
        answers = self._answers
        decisions_on = answers.loaded_model.source.decisions
        assert decisions_on

        def decide(item: Arrays) -> list[Decision]:
            before = Snapshot(answers.loaded_model.model)  # a cache that grew would move the next run's decisions
            try:
                return decisions_on(answers.native, item)
            finally:
                before.restore()

        return [run if isinstance(run, Lost) else self._record(run) for run in answers.runner.ask(decide, inputs)]

    def _record(self, decisions: Sequence[Decision]) -> _Trace | Lost:
        """Take note of one run, and return its decisions on sizes."""
        for decision in decisions:
            if decision.failed and decision.condition:
                self._conditions[decision.place] = decision.condition
                self._can_fail.add(decision.place)
                return Lost("it fails a condition")
        self._runs_left -= 1
        decisions = [decision for decision in decisions if self._is_searched(decision)]
        self._on_values.append({decision.place for decision in decisions if not decision.formula})
        self._kept_places |= {decision.place for decision in decisions if decision.kept}
        self._caught_places |= {decision.place for decision in decisions if decision.caught}
        repeats = collections.Counter[tuple[str, Formula]]()
        trace = {}
        for decision in decisions:
            if not decision.formula:
                continue
            repeat = repeats[decision.place, decision.formula]
            if repeat < _REPEATS:
                trace[_Key(decision.place, decision.formula, repeat)] = decision
                repeats[decision.place, decision.formula] += 1
        return trace

    def _is_searched(self, decision: Decision) -> bool:
        """Take note of a condition. Only for a plain test of sizes can the search show that no request fails it."""
        if not decision.condition:
            return True
        self._conditions[decision.place] = decision.condition
        if decision.formula and decision.formula[0] == "ne":
            return True
        self._can_fail.add(decision.place)
        return False

    def _follow(self, trace: _Trace, within: bool) -> _Trace:
        """Take on its new decisions, unless their place has revealed too many, and return those that are followed."""
        counted: set[Decision] = set()  # each of many like layers makes the very same one
        for key, decision in trace.items():
            if key in self._followed:
                continue
            if decision in counted:
                self._followed.add(key)
            elif self._revealed[key.place] < _REVEALED:
                self._revealed[key.place] += 1
                counted.add(decision)
                self._followed.add(key)
            else:
                self._unsettle(key.place, within)
        return {key: decision for key, decision in trace.items() if key in self._followed}

    def _along(self, line: _Line, start_trace: _Trace) -> list[tuple[Sample, _Trace]]:
        """Search one line, and return each input on it at which a condition goes a new way."""
        axis = line.axis
        start_size = axis.size(line.start.inputs)
        wanted = [2 * start_size]
        if self._answers.thorough:  # and a multiple of it that is far out
            wanted.append(math.ceil(max(4 * axis.high, 300) / start_size) * start_size)
        turns = []
        for attempt in range(_ATTEMPTS):
            if self._runs_left <= 0:
                self._unsettled |= {key.place: True for key in start_trace if key in self._moved}
                break
            turns += self._run(line, wanted)
            if attempt == 0 and len(line.traces) == 1:  # the model took neither, so stay close
                wanted = [size for size in (start_size + axis.stride, start_size - axis.stride) if size > 0]
                continue
            wanted = self._next_sizes(line)
            if not wanted:
                break
        return turns

    def _run(self, line: _Line, wanted: Sequence[int]) -> list[tuple[Sample, _Trace]]:
        """Add these sizes to the line, and return the turns among them."""
        sizes = [size for size in dict.fromkeys(wanted) if size not in line.runs and line.can_run(size)]
        probes = [self._probe(line, size) for size in sizes]
        turns = []
        for size, probe, run in zip(sizes, probes, self._trace([probe.inputs for probe in probes]), strict=True):
            if 0 < line.most_rows < size:  # such a size only helps the estimates
                line.runs[size] = run
                continue
            if isinstance(run, Lost):
                line.runs[size] = run
                if is_refusal(run):  # so every candidate must refuse it
                    self._probes[probe.title] = probe
                continue
            within = line.axis.allows(size)
            trace = line.runs[size] = self._follow(run, within)
            if self._keep_if_new(probe, trace, within):
                turns.append((Sample(probe.title, probe.inputs), trace))
        return turns

    def _probe(self, line: _Line, size: int) -> Probe:
        axis = line.axis
        which = f"{axis}" if axis in self._axes else f"only {axis.in_full}"
        return Probe("length", f"{line.start.title} with {which} of size {size}", resize(line.start.inputs, axis, size))

    def _keep_if_new(self, probe: Probe, trace: _Trace, within: bool) -> bool:
        """Keep the probe if it is among the first on some side of a condition. True if it is the very first."""
        is_turn = False
        for key, decision in trace.items():
            side = self._side(key, _outcome(decision), within)
            if not key.is_condition or side.shown:
                continue
            is_first_within = within and not side.within
            if len(side.titles) < 4 or is_first_within:
                if not side.titles:
                    is_turn = True
                side.titles.append(probe.title)
                side.within |= within
                self._probes[probe.title] = probe
        if is_turn:
            self.turns.add(probe.title)
        return is_turn

    def _next_sizes(self, line: _Line) -> list[int]:
        """Estimate each decision all along the line, and say where to run the model next."""
        traces = line.traces
        keys = list(dict.fromkeys(key for trace in traces.values() for key in trace))
        sizes = _scanned(line, keys)
        wanted = []
        for key in keys:
            points = {size: trace[key].sizes for size, trace in traces.items() if key in trace}
            if len(points) == 1:  # it came to light here, so measure it again nearby
                (size,) = points
                if len(traces) > 1 and size:
                    wanted += [size + line.axis.stride, 2 * size]
            elif len(set(points.values())) > 1:
                self._moved.add(key)
                outcomes = np.broadcast_to(sides.evaluate(key.formula, _estimated(points, sizes)), sizes.shape)
                if key.is_condition:
                    wanted += self._for_a_condition(key, line, sizes, outcomes)
                else:
                    self._for_a_number(key, line, sizes, outcomes, max(points))
        return [size for size in wanted if size not in line.runs]

    def _for_a_condition(self, key: _Key, line: _Line, sizes: Array, outcomes: Array) -> list[int]:
        """The sizes at which to look for the sides that too few probes show."""
        wanted = []
        if len(np.unique(outcomes)) > 1:
            self._can_fail.add(key.place)
        for outcome in np.unique(outcomes).tolist():
            side = self._sides.get((key, outcome))
            if side and side.shown:
                continue
            self._tries[key, outcome] += 1
            chosen = sides.witnesses(sizes, outcomes == outcome, line.axis.stride, deep=self._answers.thorough)
            runnable = list(filter(line.can_run, chosen))
            if not runnable and not side:
                self._unsettle(key.place, line.axis.allows(min(chosen)))
            has_enough = side and len(side.titles) > 2
            if not has_enough and self._tries[key, outcome] <= _TRIES * (1 + len(self._axes)):
                wanted += runnable
            if runnable and runnable[0] > 1:  # just short of the side: merged with another, it may cross over
                probe = self._probe(line, runnable[0] - 1)
                self._probes.setdefault(probe.title, probe)
        return wanted

    def _for_a_number(self, key: _Key, line: _Line, sizes: Array, outcomes: Array, last_run: int) -> None:
        """Python may do anything with a number, so each of its values is a side."""
        axis = line.axis
        inside = np.ones(len(sizes), bool)
        if axis.stated:
            inside = (sizes >= axis.low) & (sizes <= axis.high)
        largest = sides.largest_probe(line.start.inputs, axis)
        for within, part in ((True, inside), (False, ~inside)):
            values, firsts = np.unique(outcomes[part], return_index=True)
            chosen = sorted(zip(sizes[part][firsts].astype(int).tolist(), values.tolist(), strict=True))
            runnable = [(size, value) for size, value in chosen if size <= largest]
            is_unreadable = key.formula[0] == "unknown" and len(chosen) > 1
            if is_unreadable or len(chosen) > min(self._most_sides, len(runnable)):
                self._unsettle(key.place, within)
                runnable = self._telling(runnable, last_run)
            for size, value in runnable:
                side = self._side(key, value, within)
                if not side.shown and not side.titles:
                    probe = self._probe(line, size)
                    side.titles.append(probe.title)
                    self._probes[probe.title] = probe

    def _telling(self, runnable: Sequence[tuple[int, float]], last_run: int) -> list[tuple[int, float]]:
        """Enough to show what goes wrong: the first few sizes, the last that was run, and those that the code names."""
        named = {last_run}
        if self._answers.thorough:
            named.update(self._answers.runner.hints.sizes)
        return [*runnable[:4], *((size, value) for size, value in runnable[4:] if size in named)]

    def _unsettle(self, place: str, within: bool) -> None:
        self._unsettled[place] = within or self._unsettled.get(place, False)

    def conclusion(self, caught: str | None) -> Decisions:
        """Once the probes have been examined. One that was dropped as unstable or too slow shows nothing."""
        inconclusive = self._answers.dropped.keys() - self._answers.not_taken
        for (key, _), side in self._sides.items():
            if side.titles and inconclusive.issuperset(side.titles):
                self._unsettle(key.place, side.within)
        on_values = {
            place: place not in self._caught_places and all(place in run for run in self._on_values)
            for place in sorted(set().union(*self._on_values))
        }
        side_counts = collections.Counter(key for key, _ in self._sides)
        needed = {place for place in self._conditions if place in self._can_fail or place in self._unsettled}
        if self._runs_left <= 0:  # not every axis has been searched
            needed = set(self._conditions)
        return Decisions(
            explored=bool(self._on_values),
            on_values=on_values,
            caught=caught,
            varying=frozenset(key.place for key, count in side_counts.items() if count > 1),
            unsettled={place: within for place, within in self._unsettled.items() if place not in self._kept_places},
            conditions=tuple(self._conditions[place] for place in sorted(needed)),
            idle_conditions=frozenset(
                condition for place, condition in self._conditions.items() if place not in needed
            ),
        )


def _scanned(line: _Line, keys: Sequence[_Key]) -> Array:
    """The sizes at which to estimate these decisions: all that could reach the model, and that it has not refused."""
    named = (number for key in keys for number in sides.numbers_in(key.formula))
    sizes = sides.scan(line.start.inputs, line.axis, named)
    if line.most_rows:
        sizes = sizes[(sizes > 0) & (sizes <= line.most_rows)]
    return sizes[~np.isin(sizes, line.refused)]


def _outcome(decision: Decision) -> float:
    assert decision.formula
    return float(sides.evaluate(decision.formula, decision.sizes))


def _estimated(points: dict[int, tuple[float, ...]], sizes: Array) -> list[Array]:
    """Each of a formula's sizes at these sizes of the axis: straight between the known points, and on beyond them."""
    at = np.array(list(points), dtype=np.float64)
    halfway = max(0, int(np.searchsorted(at, at[-1] / 2, "right")) - 1)
    estimates = []
    for measured in np.array(list(points.values()), dtype=np.float64).T:
        overall_slope = (measured[-1] - measured[0]) / (at[-1] - at[0])
        late_slope = (measured[-1] - measured[halfway]) / (at[-1] - at[halfway])
        beyond = overall_slope * np.minimum(sizes - at[0], 0) + late_slope * np.maximum(sizes - at[-1], 0)
        estimates.append(np.maximum(np.round(np.interp(sizes, at, measured) + beyond), 0))
    return estimates
