"""report.html and report.md. Text from the user's model stays text in both."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from repo_builder.domain import BuildResult, count, is_native
from repo_builder.errors import brief, describe, printable
from repo_builder.report import drawing, plots, words
from repo_builder.report.document import Report
from repo_builder.system import templating

log = logging.getLogger(__name__)
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"}  # the last keeps GitHub from notifying anyone


def html(report: Report, result: BuildResult, folder: Path) -> str:
    figures = {}
    fault = None
    try:
        for plot in plots.plots(report):
            if result.kind.counts_tokens:
                plot = _in_tokens(plot)
            figures[plot.key] = plot, drawing.svg(plot, result.folder and result.folder / "plots")
    except Exception as error:  # the tables are worth having without them
        log.debug("drawing failed", exc_info=True)
        fault = describe(error)
    page = templating.render(
        "report.html.j2",
        **_shared(report, result),
        figures=figures,
        drawing_fault=fault,
        styles=plots.styles(report),
        link=lambda path: quote(os.fsencode(os.path.relpath(path.resolve(), folder.resolve()))),
    )
    return printable(page)


def _in_tokens(plot: plots.Plot) -> plots.Plot:
    labels = {"samples a second": "tokens a second", "p99 latency, ms": "p99 time to the first token, ms"}
    x, y = (replace(axis, label=labels.get(axis.label, axis.label)) for axis in (plot.x, plot.y))
    return replace(plot, x=x, y=y)


def markdown(report: Report, result: BuildResult) -> str:
    return templating.render("report.md.j2", **_shared(report, result), text=markdown_text)


def _shared(report: Report, result: BuildResult) -> dict[str, object]:
    return {
        "r": report,
        "winner": report.winner,
        "words": words,
        "count": count,
        "is_native": is_native,
        "unit": result.kind.rate_unit,
        "counts_tokens": result.kind.counts_tokens,
        "baseline": words.baseline(result),
        "facts": {c.name: words.precision_facts(c, result.options) for c in result.candidates},
    }


def markdown_text(text: str) -> str:
    """One line that renders as itself, in a paragraph, a list or a table, and links to nothing."""
    marks = r"[\\`*\[\]|~$#!&<>@]|(?<=:)/|(?<=www)\.|^[-+=]|(?<!\w)_+|_+(?!\w)"
    line = re.sub(
        marks,
        lambda found: "".join(_ENTITIES.get(mark, f"\\{mark}") for mark in found[0]),
        brief(text, 1000),
        flags=re.IGNORECASE,
    )
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)
