"""Measure the last build's passing candidates and the native model with
perf_analyzer, on your samples, at several levels of concurrency."""

from repo_builder.cli import parsing, release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.options.values import above_zero, checked, whole_numbers


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)
    parser.add_argument("--concurrency", metavar="LIST", help="requests in flight (default: 1,4,16)")
    parser.add_argument("--interval", metavar="SECONDS", default="1", help="least length of a window (default: 1)")
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    levels: tuple[int, ...] = ()
    if arguments.concurrency is not None:
        levels = checked("concurrency", arguments.concurrency, whole_numbers)
    seconds = checked("interval", arguments.interval, above_zero)

    from repo_builder.cli import summary, terminal
    from repo_builder.commands.compare import compare
    from repo_builder.system import stored

    result = compare(workspace, levels, seconds, parsing.stated(arguments))
    assert result.sweep
    output.update(model=result.model, server=result.server, **stored.plain(result.sweep))
    summary.show_sweep(result, terminal.console(stderr=output.as_json))
