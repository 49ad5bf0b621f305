"""Remove the cache, and what stopped builds left, and say how much that frees.
No release is touched. To remove old releases, build or roll back with --keep."""

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import DEFAULT, Parser
from repo_builder.cli.quoting import short
from repo_builder.options.flags import Once
from repo_builder.options.values import path


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("repository", metavar="REPO", nargs="?", type=path, default="model_repository", help=DEFAULT)
    add("--name", metavar="N", action=Once, help="only this model's builds, and not the cache, which all share")
    add("--builds", action="store_true", help="also each model's last build, which compare, pack and replay need")
    add("--dry-run", action="store_true", help="only say what would be freed")


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = release_flags.parse_words(parser, words)

    from repo_builder.commands.clean import clean

    freed = clean(arguments.repository, arguments.name, everything=arguments.builds, dry_run=arguments.dry_run)
    total = sum(item.size for item in freed)
    removed = [{"what": item.what, "path": str(item.path), "bytes": item.size} for item in freed]
    output.update(freed_bytes=total, removed=removed, dry_run=arguments.dry_run)
    output.say(*(f"{item.size / 1e6:10,.1f} MB  {item.what}, in {short(item.path)}" for item in freed))
    output.say(f"{'Would free' if arguments.dry_run else 'Freed'} {total / 1e6:,.1f} MB.", style="bold")
    if not arguments.builds:
        output.say("Each model's last build stays, for compare and pack. --builds removes those too.")
