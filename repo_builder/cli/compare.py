"""Measure the last build's passing candidates and the native model with
perf_analyzer, on your samples, at several levels of concurrency."""

from __future__ import annotations

from typing import Any

from repo_builder.cli import parsing, release_flags
from repo_builder.cli.parsing import Parser
from repo_builder.options.values import above_zero, checked, whole_numbers


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)
    parser.add_argument("--concurrency", metavar="LIST", help="requests in flight (default: 1,4,16)")
    parser.add_argument(
        "--interval", metavar="SECONDS", default="1", help="least length of a timed window (default: 1)"
    )
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: dict[str, Any]) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    values = {key: value for key, value in vars(arguments).items() if key not in ("repository", "name")}
    as_json, verbose = values.pop("json"), values.pop("verbose")
    stated = values.pop("concurrency")
    levels = () if stated is None else checked("concurrency", stated, whole_numbers)
    seconds = checked("interval", values.pop("interval"), above_zero)

    from rich import box
    from rich.table import Table

    from repo_builder.cli import terminal
    from repo_builder.commands.compare import compare
    from repo_builder.domain import is_native
    from repo_builder.system import stored

    with terminal.progress(verbose):
        result = compare(workspace, levels, seconds, values)
    assert result.sweep
    output.update(model=result.model, server=result.server, **stored.plain(result.sweep))

    python = {candidate.name for candidate in result.candidates if is_native(candidate.backend)}
    native = {point.concurrency: point.throughput for point in result.sweep.points if point.candidate in python}
    table = Table("candidate", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("clients", "samples/s", "p50 ms", "p99 ms", "speed-up"):
        table.add_column(heading, justify="right", no_wrap=True)
    for point in result.sweep.points:
        figures = (f"{value:,.1f}" for value in (point.throughput, point.p50_ms, point.p99_ms))
        speedup = f"{point.throughput / native[point.concurrency]:.2f}x" if point.concurrency in native else "-"
        table.add_row(
            point.candidate + " (native)" * (point.candidate in python), str(point.concurrency), *figures, speedup
        )
    console = terminal.console(stderr=as_json)
    console.print(table)
    places = {"CSV files": result.sweep.folder, "Report": result.report}
    for line in (*result.sweep.notes, *(f"{what}: {terminal.short(path)}" for what, path in places.items() if path)):
        console.print(line, soft_wrap=True)
