"""Check a model on any running Triton against the native model: samples, batch
sizes, probes and merged requests."""

from repo_builder.cli import parsing, release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import short
from repo_builder.errors import BuildError, brief
from repo_builder.options import GateOptions, LimitOptions


def add_flags(parser: Parser) -> None:
    parser.usage = "build-repo check --model FILE --url HOST:PORT [flags]"
    parser.add_argument("--model-version", metavar="N", default="", help="(default: the one that the server picks)")
    release_flags.add_connection(parser, required=True)
    parsing.add_build_flags(parser, GateOptions, LimitOptions)


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, path, settings = parsing.model_options(parser, words)
    client = release_flags.client(arguments, settings.step_timeout)
    assert client
    output.update(model=settings.name, url=arguments.url, passed=False)

    from repo_builder.commands.check import check_remote
    from repo_builder.system import stored

    report = check_remote(path, settings, client, arguments.model_version)
    check = report.check
    error = max((error.max_abs for error in check.errors), default=None)
    output.update(stored.plain(check), passed=not check.fault, max_abs_error=error, notes=list(report.notes))
    output.update(server_version=report.server_version, failing_input=stored.plain(report.failing_input))
    output.say(*(brief(note, 600) for note in report.notes))
    if check.fault:
        message = f"{settings.name} at {arguments.url} fails: {check.fault}."
        if report.failing_input:
            message += f" The input is saved in {short(report.failing_input)}."
        raise BuildError(message)
    verdict = f"{settings.name} at {arguments.url} passes {check.cases} cases"
    if check.merged:
        verdict += ", merged requests included"
    output.say(f"{verdict}.", style="bold green")
    if error is not None:
        output.say(f"  largest error on the samples: {error:.2g} ({check.worst_sample})")
