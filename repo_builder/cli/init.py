"""Write a project file, a working model file, and the schema for editors."""

from repo_builder.cli.output import Output, command, short
from repo_builder.cli.parsing import Parser
from repo_builder.options.values import path


def add_flags(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", type=path, default=".", help="(default: this folder)")


def run(parser: Parser, words: list[str], output: Output) -> None:
    folder = parser.parse_args(words).folder

    from repo_builder.commands.project import init

    written = init(folder)
    output["files"] = list(map(str, written))
    elsewhere = () if short(folder) == "." else ("--project", written[0])
    output.say(f"Wrote {', '.join(map(short, written))}.", f"Next: {command('build-repo', 'build', *elsewhere)}")
