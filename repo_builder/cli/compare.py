"""Measure the last build's passing candidates and the native model with
perf_analyzer, on your samples, at several levels of concurrency."""

from repo_builder.cli import parsing, release_flags
from repo_builder.cli.output import Output, short
from repo_builder.cli.parsing import Parser
from repo_builder.options.values import above_zero, checked, whole_numbers


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)
    parser.add_argument("--concurrency", metavar="LIST", help="requests in flight (default: 1,4,16)")
    parser.add_argument("--interval", metavar="SECONDS", default="1", help="least length of a window (default: 1)")
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    levels = () if arguments.concurrency is None else checked("concurrency", arguments.concurrency, whole_numbers)
    seconds = checked("interval", arguments.interval, above_zero)

    from repo_builder.cli import terminal
    from repo_builder.commands.compare import compare
    from repo_builder.domain import is_native
    from repo_builder.report.words import generates, unit
    from repo_builder.system import stored

    result = compare(workspace, levels, seconds, parsing.stated(arguments))
    assert result.sweep
    output.update(model=result.model, server=result.server, **stored.plain(result.sweep))

    python = {candidate.name for candidate in result.candidates if is_native(candidate.backend)}
    native = {point.concurrency: point.throughput for point in result.sweep.points if point.candidate in python}
    times = ("first token p50 ms", "p99 ms", "between ms") if generates(result) else ("p50 ms", "p99 ms")
    table = terminal.table("candidate", figures=("clients", unit(result), *times, "speed-up"))
    for point in result.sweep.points:
        values = (point.throughput, point.p50_ms, point.p99_ms, point.between_tokens_ms)[: 1 + len(times)]
        figures = ("-" if value is None else f"{value:,.1f}" for value in values)
        speedup = f"{point.throughput / native[point.concurrency]:.2f}x" if point.concurrency in native else "-"
        name = point.candidate + " (native)" * (point.candidate in python)
        table.add_row(name, str(point.concurrency), *figures, speedup)
    places = {"CSV files": not generates(result) and result.sweep.folder, "Report": result.report}
    output.say(table, *result.sweep.notes, *(f"{what}: {short(path)}" for what, path in places.items() if path))
