"""List a model's releases, oldest first. --json gives each one's whole manifest."""

from __future__ import annotations

from typing import Any

from repo_builder.cli import release_flags
from repo_builder.cli.parsing import Parser


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)


def run(parser: Parser, words: list[str], output: dict[str, Any]) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    output.update(model=workspace.name, current=None, releases=[])

    from rich import box
    from rich.table import Table

    from repo_builder.cli import terminal
    from repo_builder.release import history
    from repo_builder.system import stored

    with terminal.progress(arguments.verbose):
        records, current = history.listing(workspace)
    output.update(current=current, releases=[stored.plain(record) for record in records])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("version", no_wrap=True)
    table.add_column("made (UTC)", no_wrap=True)
    table.add_column("candidate", overflow="fold")
    for heading in ("samples/s", "p99 ms"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column()
    for record in records:
        promoted = record.version == current
        remarks = [*["promoted"] * promoted, *[f"restores {record.restored_from}"] * bool(record.restored_from)]
        table.add_row(
            str(record.version),
            record.created[:16].replace("T", " "),
            record.candidate,
            f"{record.trial.throughput:,.1f}",
            f"{record.trial.p99_ms:,.1f}",
            ", ".join(remarks),
            style="bold" if promoted else None,
        )
    terminal.console(stderr=arguments.json).print(table)
