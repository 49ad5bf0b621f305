"""List a model's releases, oldest first. --json gives each one's whole manifest."""

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    _, workspace = release_flags.parse(parser, words)
    output.update(model=workspace.name, current=None, releases=[])

    from rich.table import Column

    from repo_builder.cli import terminal
    from repo_builder.release import history
    from repo_builder.system import stored

    records, current = history.listing(workspace)
    output.update(current=current, releases=[stored.plain(record) for record in records])
    columns = Column("version", no_wrap=True), Column("made (UTC)", no_wrap=True), Column("candidate", overflow="fold")
    table = terminal.table(*columns, figures=("samples/s", "p99 ms"), collapse_padding=True)
    table.add_column()
    for record in records:
        promoted = record.version == current
        remarks = [*["promoted"] * promoted, *[f"restores {record.restored_from}"] * bool(record.restored_from)]
        facts = str(record.version), record.created[:16].replace("T", " "), record.candidate
        figures = f"{record.trial.throughput:,.1f}", f"{record.trial.p99_ms:,.1f}"
        table.add_row(*facts, *figures, ", ".join(remarks), style="bold" if promoted else None)
    output.say(table)
