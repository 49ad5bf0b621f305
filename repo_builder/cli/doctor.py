"""Say what this machine can build and serve, and how to get the rest. It downloads nothing."""

from repo_builder.cli import parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.errors import UnavailableError
from repo_builder.options import make_options


def add_flags(parser: Parser) -> None:
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    options = make_options(parsing.stated(parser.parse_args(words)), {"name": "doctor"})

    from rich.table import Table
    from rich.text import Text

    from repo_builder.commands import doctor
    from repo_builder.system import stored

    diagnosis = doctor.diagnose(options)
    output.update(stored.plain(diagnosis))
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, overflow="fold")  # the topic
    table.add_column(no_wrap=True, overflow="fold")  # yes or no
    table.add_column(overflow="fold")
    for finding in diagnosis.findings:
        answer = Text("yes", "green") if finding.ok else Text("no", "yellow")
        detail = Text(finding.detail)
        if finding.fix:
            detail.append(f"\n{finding.fix}", "dim")
        table.add_row(Text(finding.topic), answer, detail)
    output.say(table)
    if not diagnosis.server:
        raise UnavailableError("a build with these flags could start no server here. The fixes are listed above.")
    output.say(f"\nA build would use the {diagnosis.server} server, on the {diagnosis.device.upper()}.", style="bold")
