"""List a model's releases, oldest first. --json gives each one's whole manifest."""

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.options.flags import Once


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)
    parser.add_argument("--to", metavar="DIR_OR_URL", action=Once, help="list what was published to this store instead")


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    output.update(model=workspace.name, current=None, releases=[])

    from rich.table import Column

    from repo_builder.cli import terminal
    from repo_builder.release import history, storage
    from repo_builder.release.ledger import Ledger
    from repo_builder.system import stored

    if arguments.to is None:
        records, current = history.listing(workspace)
    else:
        listing = Ledger.of(storage.open_store(arguments.to, workspace), workspace.name).listing()
        records, current = listing.records, listing.current.version if listing.current else None
    output.update(current=current, releases=[stored.plain(record) for record in records])
    columns = Column("version", no_wrap=True), Column("made (UTC)", no_wrap=True), Column("candidate", overflow="fold")
    unit = "tokens/s" if records and records[-1].signature.generates else "samples/s"
    table = terminal.table(*columns, figures=(unit, "p99 ms"), collapse_padding=True)
    table.add_column()
    for record in records:
        promoted = record.version == current
        remarks = [*["promoted"] * promoted, *[f"restores {record.restored_from}"] * bool(record.restored_from)]
        facts = str(record.version), record.created[:16].replace("T", " "), record.candidate
        figures = f"{record.trial.throughput:,.1f}", f"{record.trial.p99_ms:,.1f}"
        table.add_row(*facts, *figures, ", ".join(remarks), style="bold" if promoted else None)
    output.say(table)
