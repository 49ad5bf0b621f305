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
    from repo_builder.domain.kinds import REQUESTS
    from repo_builder.release import history, storage
    from repo_builder.release.ledger import Ledger
    from repo_builder.system import stored

    if arguments.to is None:
        records, current = history.listing(workspace)
    else:
        listing = Ledger.of(storage.open_store(arguments.to, workspace), workspace.name).listing()
        records = listing.records
        current = listing.current.version if listing.current else None
    output.update(current=current, releases=[stored.plain(record) for record in records])
    columns = Column("version", no_wrap=True), Column("made (UTC)", no_wrap=True), Column("candidate", overflow="fold")
    unit = records[-1].signature.kind.rate_unit if records else REQUESTS.rate_unit
    table = terminal.table(*columns, figures=(unit, "p99 ms"), collapse_padding=True)
    table.add_column()
    for record in records:
        remarks = []
        style = None
        if record.version == current:
            remarks.append("promoted")
            style = "bold"
        if record.restored_from:
            remarks.append(f"restores {record.restored_from}")
        to_the_minute = record.created[:16].replace("T", " ")
        figures = "-", "-"
        if record.trial:
            figures = f"{record.trial.throughput:,.1f}", f"{record.trial.p99_ms:,.1f}"
        table.add_row(str(record.version), to_the_minute, record.candidate, *figures, ", ".join(remarks), style=style)
    output.say(table)
