"""Say what this machine can build and serve, and how to get the rest. It downloads nothing."""

from __future__ import annotations

from typing import Any

from repo_builder.cli import parsing
from repo_builder.cli.parsing import Parser
from repo_builder.errors import UnavailableError
from repo_builder.options import make_options


def add_flags(parser: Parser) -> None:
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: dict[str, Any]) -> None:
    settings = vars(parser.parse_args(words))
    as_json, _ = settings.pop("json"), settings.pop("verbose")
    options = make_options({**settings, "name": "doctor"})

    from rich.table import Table
    from rich.text import Text

    from repo_builder.cli import terminal
    from repo_builder.commands import doctor
    from repo_builder.system import stored

    diagnosis = doctor.diagnose(options)
    output.update(stored.plain(diagnosis))
    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    for finding in diagnosis.findings:
        said = Text.assemble(finding.detail, (f"\n{finding.fix}" if finding.fix else "", "dim"))
        table.add_row(Text(finding.topic), Text("yes", "green") if finding.ok else Text("no", "yellow"), said)
    console = terminal.console(stderr=as_json)
    console.print(table)
    if not diagnosis.server:
        raise UnavailableError("a build with these flags could start no server here. The fixes are listed above.")
    console.print(
        f"\nA build would use the {diagnosis.server} server, on the {diagnosis.device.upper()}.", style="bold"
    )
