"""Write a project file, a working model file, and the schema for editors."""

from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import command, short
from repo_builder.options.values import path


def add_flags(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", type=path, default=".", help="(default: this folder)")


def run(parser: Parser, words: list[str], output: Output) -> None:
    folder = parser.parse_args(words).folder

    from repo_builder.commands.project import init

    written = init(folder)
    output["files"] = list(map(str, written))
    output.say(f"Wrote {', '.join(map(short, written))}.")
    if short(folder) == ".":
        output.say("Next: build-repo build")
    else:
        output.say(f"Next: {command('build-repo', 'build', '--project', written[0])}")
