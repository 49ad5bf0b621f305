"""Find a size on every side of each decision that the model's Python code makes on sizes.

A decision is a formula of some tensors' sizes. Along one axis of the input, those sizes are measured at a few points
and interpolated between them, which tells where the formula's outcome should change. The model is run there, which
confirms it, corrects the estimate, or brings further decisions to light.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import Axis, parts, resize
from repo_builder.accuracy.sides import Decision, Decisions, Formula
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.inspection.probing.native_answers import NativeAnswers, is_refusal
from repo_builder.inspection.probing.probes import Probe
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.worker.forks import Lost

Key = tuple[str, Formula, int]  # a place, its formula, and how often the two came before in the same call
Seen = dict[Key, Decision]
_TRIES = 3  # to reach a side, before it is taken for an error of the estimate
_REVEALED = 3  # decisions at one place, beyond those of the first inputs. A loop would reveal them without end.
_REPEATS = 64  # of one decision in one call


@dataclass
class _Side:
    within: bool  # the range that --shape states, if it states one
    titles: list[str] = field(default_factory=list)  # of the probes that should show it; none if they cannot be run
    shown: bool = False  # by an input that is a case in any event


class SizeSearch:
    def __init__(self, study: NativeAnswers, axes: Sequence[Axis], masks: frozenset[str]) -> None:
        self._study, self._axes, self._masks = study, axes, masks
        self._left = 400 if study.thorough else 40  # runs under the tracer
        self._most = 256 if study.thorough else 16  # sides of one decision
        self._sides: dict[tuple[Key, float], _Side] = {}
        self._tries: collections.Counter[tuple[Key, float]] = collections.Counter()
        self._unsettled: dict[str, bool] = {}
        self._on_values: list[set[str]] = []  # for each run
        self._dropped, self._kept = set[str](), set[str]()  # the places of caught decisions, and of kept ones
        self._known: set[Key] = set()
        self._revealed: collections.Counter[str] = collections.Counter()
        self._moved: set[Key] = set()  # the decisions whose sizes have been seen to change
        self._probes: dict[str, Probe] = {}
        #: The titles of the probes at which a condition went a new way.
        self.turns: set[str] = set()

    def probes(self, starts: Sequence[Sample], axes: Sequence[Axis], most_rows: int = 0) -> list[Probe]:
        """From these inputs, along these axes. With `most_rows`, no other number of rows can reach the model."""
        self._probes = {}
        directions = [part for axis in axes for part in (axis, *([] if most_rows else parts(axis, self._masks)[:8]))]
        traced = (
            self._trace([start.inputs for start in starts]) if self._study.runner.loaded_model.source.decisions else []
        )
        waiting = [(start, seen) for start, seen in zip(starts, traced, strict=False) if not isinstance(seen, Lost)]
        first = not self._known
        self._known.update(key for _, seen in waiting for key in seen if first)
        waiting = [(start, self._followed(seen, self._is_in_range(start))) for start, seen in waiting]
        for _, seen in waiting:
            for key, decision in seen.items():
                self._sides.setdefault((key, _outcome(decision)), _Side(True)).shown = True
        for start, seen in waiting:  # it grows
            for axis in (axis for axis in directions[:32] if seen and axis.size(start.inputs)):
                found = list(self._along(start, seen, axis, most_rows))
                waiting += found if len(directions) > 1 else []
        return list(self._probes.values())

    def _trace(self, inputs: Sequence[Arrays]) -> list[Seen | Lost]:
        study = self._study
        decisions_on, model = study.runner.loaded_model.source.decisions, study.runner.loaded_model.model
        assert decisions_on

        def decide(item: Arrays) -> list[Decision]:
            before = Snapshot(model)  # a cache that grew would move the next run's decisions
            try:
                return decisions_on(study.native, item)
            finally:
                before.restore()

        return [found if isinstance(found, Lost) else self._keyed(found) for found in study.runner.ask(decide, inputs)]

    def _keyed(self, decisions: Sequence[Decision]) -> Seen:
        self._left -= 1
        self._on_values.append({decision.place for decision in decisions if not decision.formula})
        self._kept |= {decision.place for decision in decisions if decision.kept}
        self._dropped |= {decision.place for decision in decisions if decision.caught}
        counts, seen = collections.Counter[tuple[str, Formula]](), {}
        for decision in decisions:
            if decision.formula and counts[decision.place, decision.formula] < _REPEATS:
                seen[decision.place, decision.formula, counts[decision.place, decision.formula]] = decision
                counts[decision.place, decision.formula] += 1
        return seen

    def _followed(self, seen: Seen, within: bool) -> Seen:
        counted: set[Decision] = set()  # each of many like layers makes the very same one
        for key in (key for key in seen if key not in self._known):
            if seen[key] in counted or self._revealed[key[0]] < _REVEALED:
                self._revealed[key[0]] += seen[key] not in counted
                counted.add(seen[key])
                self._known.add(key)
            else:
                self._unsettle(key[0], within)
        return {key: decision for key, decision in seen.items() if key in self._known}

    def _is_in_range(self, start: Sample) -> bool:
        return all(axis.allows(axis.size(start.inputs)) for axis in self._axes)

    def _along(self, start: Sample, seen: Seen, axis: Axis, most_rows: int) -> Iterator[tuple[Sample, Seen]]:
        """Yields each input at which a condition goes a new way."""
        own = axis.size(start.inputs)
        line: dict[int, Seen | Lost] = {own: seen}
        far = -(-max(4 * axis.high, 300) // own) * own
        wanted = [2 * own, *([far] if self._study.thorough else [])]
        for attempt in range(8):
            sizes = [
                size for size in dict.fromkeys(wanted) if size not in line and sides.can_run(start.inputs, axis, size)
            ]
            if self._left <= 0:
                self._unsettled |= {key[0]: True for key in seen if key in self._moved}
                return
            probes = [self._probe(start, axis, size) for size in sizes]
            for size, probe, found in zip(sizes, probes, self._trace([probe.inputs for probe in probes]), strict=True):
                reachable = not most_rows or size <= most_rows
                if reachable and not isinstance(found, Lost):
                    found = self._followed(found, axis.allows(size))
                line[size] = found
                if reachable and not isinstance(found, Lost) and self._note(probe, found, axis.allows(size)):
                    yield Sample(probe.title, probe.inputs), found
            if not attempt and sum(not isinstance(found, Lost) for found in line.values()) == 1:
                wanted = [size for size in (own + axis.stride, own - axis.stride) if size > 0]
            elif not (wanted := self._next_sizes(start, axis, line, most_rows)):
                return

    def _probe(self, start: Sample, axis: Axis, size: int) -> Probe:
        which = f"{axis}" if axis in self._axes else f"only {axis.in_full}"
        return Probe("length", f"{start.title} with {which} of size {size}", resize(start.inputs, axis, size))

    def _note(self, probe: Probe, seen: Seen, within: bool) -> bool:
        """Keep the probe if it is among the first on some side."""
        turned = False
        for key, decision in seen.items():
            side = self._sides.setdefault((key, _outcome(decision)), _Side(within))
            if _is_condition(key) and not side.shown and (len(side.titles) < 4 or within > side.within):
                turned |= not side.titles
                side.titles.append(probe.title)
                side.within |= within
                self._probes[probe.title] = probe
        if turned:
            self.turns.add(probe.title)
        return turned

    def _next_sizes(self, start: Sample, axis: Axis, line: dict[int, Seen | Lost], most_rows: int) -> list[int]:
        known = {size: seen for size, seen in sorted(line.items()) if not isinstance(seen, Lost)}
        keys = list(dict.fromkeys(key for seen in known.values() for key in seen))
        sizes = sides.scan(start.inputs, axis, (number for key in keys for number in sides.numbers_in(key[1])))
        sizes = sizes[(sizes > 0) & (sizes <= most_rows)] if most_rows else sizes
        refused = [size for size, found in line.items() if isinstance(found, Lost) and is_refusal(found)]
        sizes, wanted = sizes[~np.isin(sizes, refused)], []
        silent = {size for size, found in line.items() if isinstance(found, Lost) and not is_refusal(found)}
        for key in keys:
            points = {size: seen[key].sizes for size, seen in known.items() if key in seen}
            if len(points) == 1:  # it came to light here, so measure it again nearby
                (size,) = points
                wanted += [size + axis.stride, 2 * size] if len(known) > 1 and size else []
            elif len(set(points.values())) > 1:
                self._moved.add(key)
                outcomes = np.broadcast_to(sides.evaluate(key[1], _estimated(points, sizes)), sizes.shape)
                if _is_condition(key):
                    wanted += self._for_a_condition(key, start, axis, sizes, outcomes, silent)
                else:
                    self._for_a_number(key, start, axis, sizes, outcomes, max(points))
        return [size for size in wanted if size not in line]

    def _for_a_condition(
        self, key: Key, start: Sample, axis: Axis, sizes: Array, outcomes: Array, silent: set[int]
    ) -> list[int]:
        """`silent` are the sizes at which the model ran out of time or memory."""
        wanted = []
        for outcome in np.unique(outcomes).tolist():
            side = self._sides.get((key, outcome))
            if side and side.shown:
                continue
            self._tries[key, outcome] += 1
            chosen = sides.witnesses(sizes, outcomes == outcome, axis.stride, deep=self._study.thorough)
            runnable = [size for size in chosen if sides.can_run(start.inputs, axis, size) and size not in silent]
            if not runnable and not side:
                self._unsettle(key[0], axis.allows(min(chosen)))
            if self._tries[key, outcome] <= _TRIES * (1 + len(self._axes)) and not (side and len(side.titles) > 2):
                wanted += runnable
            for size in (size - 1 for size in runnable[:1] if size > 1):  # merged with another, it may cross over
                probe = self._probe(start, axis, size)
                self._probes.setdefault(probe.title, probe)
        return wanted

    def _for_a_number(self, key: Key, start: Sample, axis: Axis, sizes: Array, outcomes: Array, last: int) -> None:
        """Python may do anything with a number, so each of its values is a side."""
        inside = (sizes >= axis.low) & (sizes <= axis.high) if axis.stated else np.ones(len(sizes), bool)
        for within, part in ((True, inside), (False, ~inside)):
            values, firsts = np.unique(outcomes[part], return_index=True)
            chosen = sorted(zip(sizes[part][firsts].astype(int).tolist(), values.tolist(), strict=True))
            largest = sides.largest_probe(start.inputs, axis)
            runnable = [(size, value) for size, value in chosen if size <= largest]
            if len(chosen) > min(self._most, len(runnable)) or (key[1][0] == "unknown" and len(chosen) > 1):
                self._unsettle(key[0], within)
                # To show what goes wrong: the first few, the `last` that was run, and the numbers that the code names.
                named = {last, *(self._study.runner.hints.sizes if self._study.thorough else ())}
                runnable = [pair for number, pair in enumerate(runnable) if number < 4 or pair[0] in named]
            for size, value in runnable:
                side = self._sides.setdefault((key, value), _Side(within))
                if not side.shown and not side.titles:
                    probe = self._probe(start, axis, size)
                    side.titles.append(probe.title)
                    self._probes[probe.title] = probe

    def _unsettle(self, place: str, within: bool) -> None:
        self._unsettled[place] = within or self._unsettled.get(place, False)

    def conclusion(self, caught: str | None) -> Decisions:
        """Once the probes have been examined. One that was dropped as unstable or too slow shows nothing."""
        study = self._study
        for (key, _), side in self._sides.items():
            if side.titles and all(title in study.dropped and title not in study.refused for title in side.titles):
                self._unsettle(key[0], side.within)
        places = sorted(set().union(*self._on_values))
        on_values = {place: all(place in run - self._dropped for run in self._on_values) for place in places}
        ways = collections.Counter(key for key, _ in self._sides)
        varying = frozenset(key[0] for key, number in ways.items() if number > 1)
        unsettled = {place: within for place, within in self._unsettled.items() if place not in self._kept}
        return Decisions(bool(self._on_values), on_values, caught, varying, unsettled)


def _is_condition(key: Key) -> bool:
    return bool(key[1][0] == "ne")


def _outcome(decision: Decision) -> float:
    assert decision.formula
    return float(sides.evaluate(decision.formula, decision.sizes))


def _estimated(points: dict[int, tuple[float, ...]], sizes: Array) -> list[Array]:
    """Each of a formula's sizes at these sizes of the axis: straight between the known points, and on beyond them."""
    at, estimates = np.array(list(points), dtype=np.float64), []
    halfway = max(0, int(np.searchsorted(at, at[-1] / 2, "right")) - 1)
    for known in np.array(list(points.values()), dtype=np.float64).T:
        early, late = ((known[-1] - known[n]) / (at[-1] - at[n]) for n in (0, halfway))
        outside = early * np.minimum(sizes - at[0], 0) + late * np.maximum(sizes - at[-1], 0)
        estimates.append(np.maximum(np.round(np.interp(sizes, at, known) + outside), 0))
    return estimates
