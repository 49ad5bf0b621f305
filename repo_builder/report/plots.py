"""Which plots a report has, as plain data. `drawing` turns them into SVG."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from repo_builder.domain import OutputError
from repo_builder.domain.measurements import NATIVE
from repo_builder.report.document import Report

Point = tuple[float, float]
_MOST_SAMPLES = 250  # points in one series; report.json has them all
_STAGES = ("exported", "optimised", "converted", "served")
# Okabe and Ito's colours, which most colour-blind readers can tell apart. The shapes differ too.
_COLOURS = ("#007a59", "#0072b2", "#e69f00", "#cc79a7", "#56b4e9", "#d55e00", "#6a3d9a", "#8c6d31")
_MARKERS = {"o": "circle", "s": "square", "^": "up", "D": "diamond", "v": "down"}  # matplotlib's names, and the page's


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str = "o"

    @property
    def shape(self) -> str:
        return _MARKERS[self.marker]


@dataclass(frozen=True)
class Series:
    name: str
    style: Style
    points: tuple[Point, ...]
    look: Literal["points", "dots", "hollow", "line", "steps"] = "points"


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False  # zeros then get a place of their own, below the rest
    ticks: tuple[tuple[float, str], ...] = ()
    limit: tuple[float, str] | None = None  # a bound to draw, and its name
    whole: bool = False
    dodge: float = 0.0  # the room to spread the series over, since candidates often have the very same error


@dataclass(frozen=True)
class Plot:
    key: str
    title: str
    caption: str
    x: Axis
    y: Axis
    series: tuple[Series, ...]

    @property
    def legend(self) -> dict[str, Style]:
        return {series.name: series.style for series in self.series if series.name}


def styles(report: Report) -> dict[str, Style]:
    """A candidate looks the same in every plot and table."""
    names = [entry.name for entry in report.candidates if entry.status != "skipped" or entry.checks or entry.trial]
    if report.sweep:
        names += [point.candidate for point in report.sweep.points]
    looks = zip(dict.fromkeys(names), itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    return {**{name: Style(colour, marker) for name, colour, marker in looks}, NATIVE: Style("#57606a")}


def plots(report: Report) -> list[Plot]:
    """Those that have something to show."""
    makers = (_frontier, _first_token, _speed_and_error, _error_by_sample, _error_by_stage, _by_batch_size, _sweep)
    every_plot = [make(report, styles(report)) for make in makers]
    return [plot for plot in every_plot if plot.series]


def frontier(points: Iterable[Point]) -> Iterator[Point]:
    """The (latency, throughput) points that no other beats on both, quickest first."""
    best = 0.0
    for latency, throughput in sorted(points, key=lambda point: (point[0], -point[1])):
        if throughput > best:
            best = throughput
            yield latency, throughput


def _frontier(report: Report, style: dict[str, Style]) -> Plot:
    tried = {entry.name: tuple((t.p99_ms, t.throughput) for t in entry.trials) for entry in report.candidates}
    passing = [p for entry in report.candidates if entry.status != "failed" for p in tried[entry.name]]
    series = []
    if passing:
        series.append(Series("", style[NATIVE], tuple(frontier(passing)), "steps"))
    for entry in report.candidates:
        if entry.trial:
            best = ((entry.trial.p99_ms, entry.trial.throughput),)
            series.append(Series(entry.name, style[entry.name], tried[entry.name], "dots"))
            series.append(Series(entry.name, style[entry.name], best, _look(entry.status)))
    caption = (
        "Up and to the left is better. Large marks are each candidate's best config, and small ones the others "
        "tried. The grey line is the frontier."
    )
    limit = None
    if report.criteria.max_latency_ms:
        limit = report.criteria.max_latency_ms, "latency budget"
    else:
        caption += " --max-latency-ms would set a latency budget."
    x = Axis("p99 latency, ms", limit=limit)
    return Plot("frontier", "Throughput against p99 latency", caption, x, Axis("samples a second"), tuple(series))


def _first_token(report: Report, style: dict[str, Style]) -> Plot:
    """Only a model that generates text has trials of one config under several loads."""
    trials = [
        (entry.name, trial)
        for entry in report.candidates
        for trial in entry.trials
        if entry.trial and trial.config == entry.trial.config
    ]
    rows = [(name, trial.clients, trial.p50_ms) for name, trial in trials]
    if len(rows) == len({name for name, _ in trials}):
        rows = []
    caption = "The median, under each candidate's best config. The winner was timed under several loads."
    plot = _by_count("first-token", "Wait for the first token, by load", caption, "requests in flight", rows, style)
    return replace(plot, y=Axis("time to the first token, ms"))


def _look(status: str) -> Literal["points", "hollow"]:
    return "hollow" if status == "failed" else "points"


def _speed_and_error(report: Report, style: dict[str, Style]) -> Plot:
    """If nothing was timed, each candidate gets a row of its own."""
    shares = [(entry, entry.gate_share) for entry in report.candidates if entry.gate_share is not None]
    timed = any(entry.trial for entry, _ in shares)
    caption = "The worst error on the samples, over what the gate allows."
    if any(entry.status == "failed" for entry, _ in shares):
        caption += " Hollow marks failed; left of the line, it was on a probe or another check."
    if timed and not all(entry.trial for entry, _ in shares):
        caption += " What was never timed lies at 0."
    if timed:
        title = "Speed against error"
        heights = [entry.throughput or 0.0 for entry, _ in shares]
        y = Axis("samples a second")
    else:
        title = "Error against the gate"
        heights = list(reversed(range(len(shares))))
        y = Axis("", ticks=tuple((row, "") for row in heights))
    series = tuple(
        Series(entry.name, style[entry.name], ((share, height),), _look(entry.status))
        for height, (entry, share) in zip(heights, shares, strict=True)
    )
    return Plot(
        "error", title, caption, Axis("share of the gate's allowance", log=True, limit=(1.0, "gate")), y, series
    )


def _worst_by_sample(errors: Iterable[OutputError], places: dict[str, int]) -> tuple[Point, ...]:
    worst: dict[int, Point] = {}
    for error in sorted(errors, key=lambda error: error.max_abs):
        if (place := places.get(error.case)) is not None:
            worst[place * _MOST_SAMPLES // len(places)] = (place, error.max_abs)
    return tuple(sorted(worst.values()))


def _error_by_sample(report: Report, style: dict[str, Style]) -> Plot:
    samples = [case.id for case in report.inspection.cases if case.kind == "sample"] if report.inspection else []
    places = {case: place for place, case in enumerate(samples)}
    caption = "The largest difference from the native answer, at the last stage that each candidate reached."
    if len(samples) > _MOST_SAMPLES:
        caption += " Of neighbouring samples, the worst is drawn."
    return Plot(
        "samples",
        "Error per sample",
        caption,
        Axis("sample, in the dataloader's order", whole=True, dodge=0.6),
        Axis("absolute error", log=True),
        tuple(
            Series(entry.name, style[entry.name], points, "dots" if len(samples) > 12 else "points")
            for entry in report.candidates
            if entry.checks and (points := _worst_by_sample(entry.checks[-1].errors, places))
        ),
    )


def _error_by_stage(report: Report, style: dict[str, Style]) -> Plot:
    worst = {
        entry.name: {check.stage: max(e.max_abs for e in check.errors) for check in entry.checks if check.errors}
        for entry in report.candidates
    }
    seen = dict.fromkeys(stage for errors in worst.values() for stage in errors)
    stages = [stage for stage in dict.fromkeys([*_STAGES, *seen]) if stage in seen]
    return Plot(
        "stages",
        "Error per stage",
        "The worst sample after each stage. A rise shows which stage brought the error in.",
        Axis("stage", ticks=tuple(enumerate(stages)), dodge=0.3),
        Axis("absolute error", log=True),
        _lines([(name, stages.index(stage), e) for name in worst for stage, e in worst[name].items()], style),
    )


def _by_batch_size(report: Report, style: dict[str, Style]) -> Plot:
    rows = [(row.model, row.latency.batch_size, row.latency.median_throughput) for row in report.benchmarks]
    caption = "The median of the timed runs, in one process with no server."
    return _by_count("batches", "Throughput by batch size", caption, "batch size", rows, style)


def _sweep(report: Report, style: dict[str, Style]) -> Plot:
    rows = [(p.candidate, p.concurrency, p.throughput) for p in report.sweep.points] if report.sweep else []
    caption = "Measured by perf_analyzer, on the server."
    return _by_count("sweep", "Throughput by concurrency", caption, "requests in flight", rows, style)


def _by_count(
    key: str, title: str, caption: str, label: str, rows: Sequence[tuple[str, int, float]], style: dict[str, Style]
) -> Plot:
    """The counts are spaced evenly, since they mostly double."""
    counts = sorted({number for _, number, _ in rows})
    ticks = tuple(enumerate(map(str, counts)))[:: 1 + len(counts) // 12]
    lines = _lines([(name, counts.index(number), value) for name, number, value in rows], style)
    return Plot(key, title, caption, Axis(label, ticks=ticks), Axis("samples a second"), lines)


def _lines(rows: Sequence[tuple[str, float, float]], style: dict[str, Style]) -> tuple[Series, ...]:
    return tuple(
        Series(name, style[name], tuple(sorted((x, y) for other, x, y in rows if other == name)), "line")
        for name in dict.fromkeys(name for name, _, _ in rows)
    )
