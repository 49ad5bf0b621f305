"""Draw a plot as SVG that can sit inside a page. No text from the user's model comes through here."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repo_builder.report.plots import Axis, Plot
from repo_builder.system import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INK, _RULE, _LIMIT = "#57606a", "#e3e7eb", "#c62828"
_SETTINGS: dict[str, object] = {
    "svg.fonttype": "none",  # text stays text, which is smaller and quicker than outlines
    "svg.hashsalt": "report",
    "font.size": 10.5,
    "text.parse_math": False,
    "axes.edgecolor": "#afb8c1",
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 7,
    "ytick.major.pad": 6,
}
_LOOKS: dict[str, dict[str, Any]] = {
    "points": {"linestyle": "", "markersize": 9, "markeredgecolor": "white", "markeredgewidth": 0.8},
    "hollow": {"linestyle": "", "markersize": 8, "markerfacecolor": "white", "markeredgewidth": 1.6},
    "dots": {"linestyle": "", "markersize": 4.5, "markeredgewidth": 0, "alpha": 0.65},
    "line": {"linewidth": 1.6, "markersize": 6},
    "steps": {"linewidth": 1.2, "marker": "", "drawstyle": "steps-post", "alpha": 0.6, "zorder": 2},
}


def svg(plot: Plot, cache: Path | None) -> str:
    """Importing matplotlib and drawing take a second, which a rebuild that changed nothing need not spend."""
    key = hashlib.sha256(ascii(plot).encode() + Path(__file__).read_bytes()).hexdigest()[:16]
    if cache and (cache / f"{key}.svg").is_file():
        return (cache / f"{key}.svg").read_text(encoding="utf-8")
    text = _inline(_draw(plot), plot.key)
    if cache:
        with contextlib.suppress(OSError):
            cache.mkdir(exist_ok=True)
            stored.write_atomically(cache / f"{key}.svg", text)
    return text


def _draw(plot: Plot) -> str:
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # it announces building its font cache
    import matplotlib
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    settings: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}  # not the user's
    with matplotlib.rc_context(settings | _SETTINGS):
        figure = Figure(figsize=(5.6, 3.1))
        axes = figure.add_axes((0.145, 0.17, 0.825, 0.79))
        points = [point for series in plot.series for point in series.points]
        x = _Scale(plot.x, [point[0] for point in points])
        y = _Scale(plot.y, [point[1] for point in points])
        _draw_series(axes, plot, x, y)
        _draw_limit(axes, x)
        _draw_scales(axes, x, y)
        axes.set_title("", y=1)
        axes.grid(axis="y", color=_RULE)
        axes.set_axisbelow(True)
        text = io.StringIO()
        FigureCanvasSVG(figure).print_svg(text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))  # type: ignore[no-untyped-call]
    return text.getvalue()


def _draw_series(axes: Axes, plot: Plot, x: _Scale, y: _Scale) -> None:
    for order, series in enumerate(plot.series):
        shift = plot.x.dodge * ((order + 0.5) / len(plot.series) - 0.5)
        xs = [x.place(point[0]) + shift for point in series.points]
        ys = [y.place(point[1]) for point in series.points]
        if series.look == "steps":  # nothing slower is any faster
            xs.append(x.bounds[1])
            ys.append(ys[-1])
        style: dict[str, Any] = {"color": series.style.colour, "marker": series.style.marker, "zorder": 99 - order}
        axes.plot(xs, ys, clip_on=False, **(style | _LOOKS[series.look]))


def _draw_limit(axes: Axes, x: _Scale) -> None:
    if not x.axis.limit:
        return
    value, name = x.axis.limit
    place = x.place(value)
    axes.axvline(place, color=_LIMIT, linestyle="--", linewidth=1.2)
    side = "right" if place > sum(x.bounds) / 2 else "left"
    axes.text(place, 1, f"\u00a0{name}\u00a0", color=_LIMIT, ha=side, va="top", transform=axes.get_xaxis_transform())


def _draw_scales(axes: Axes, x: _Scale, y: _Scale) -> None:
    axes.set(xlim=x.bounds, ylim=y.bounds)
    for axis, scale, where in ((axes.xaxis, x, (0.5, -0.135)), (axes.yaxis, y, (-0.13, 0.5))):
        axis.set_ticks(list(scale.ticks), list(scale.ticks.values()))
        axis.set_label_text(scale.axis.label)
        axis.set_label_coords(*where)  # placing labels and titles by measuring text takes longer than the rest


class _Scale:
    """Where an axis puts each value. matplotlib's own log scale has no place for 0, the commonest error of all."""

    bounds: tuple[float, float]

    def __init__(self, axis: Axis, values: Sequence[float]) -> None:
        self.axis = axis
        self.ticks: dict[float, str] = dict(axis.ticks)
        if axis.limit:
            values = [*values, axis.limit[0]]
        if axis.ticks:
            self.bounds = (-0.4, max(values) + 0.4)
        elif axis.log:
            self._fit_powers_of_ten(values)
        else:
            self._fit_from_zero(max(values))

    def _fit_powers_of_ten(self, values: Sequence[float]) -> None:
        powers = [math.log10(value) for value in values if value > 0] or [-7]
        low, high = math.floor(min(powers)), math.ceil(max(powers))
        if self.axis.limit and low >= 0:  # or 0 would look close to the limit
            low -= 2
        step = math.ceil(max(1, high - low) / 5)
        decades = range(high, min(low, high - 1) - step, -step)
        fits_in_decimals = decades[-1] >= -3 and high <= 3
        for power in decades:
            self.ticks[power] = f"{10**power:g}" if fits_in_decimals or power == 0 else f"1e{power}"
        self._zero = decades[-1] - step
        if min(values) <= 0:
            self.ticks[self._zero] = "0"
        self.bounds = (min(self.ticks) - 0.3 * step, high + 0.3 * step)

    def _fit_from_zero(self, largest: float) -> None:
        from matplotlib.ticker import MaxNLocator

        top = (1.1 * largest + self.axis.dodge) or 1
        self.bounds = (-self.axis.dodge, top)
        last_tick = max(1, top) if self.axis.whole else top
        ticks = MaxNLocator(5, integer=self.axis.whole, steps=(1, 2, 5, 10)).tick_values(0, last_tick)
        in_thousands = ticks[1] >= 1e3
        for tick in ticks:
            if tick <= top:
                self.ticks[tick] = f"{tick / 1e3:g}k" if in_thousands and tick else f"{tick:g}"

    def place(self, value: float) -> float:
        if not self.axis.log:
            return value
        if value > 0:
            return math.log10(value)
        return self._zero


def _inline(document: str, key: str) -> str:
    """Leave the size and the font to the page, and keep this plot's ids apart from the others'."""
    view = re.search(r'viewBox="[^"]*"', document)
    assert view
    body = document[document.index(">", view.end()) + 1 :]
    body = re.sub(r"<style.*?</style>|<!--.*?-->| id=\"\w+_\d+\"|font-family: [^;\"]*;? ?", "", body, flags=re.DOTALL)
    body = re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{key}-", body)
    return f'<svg {view[0]} role="img" aria-labelledby="{key}-title">' + re.sub(r"\s*\n\s*", " ", body)
