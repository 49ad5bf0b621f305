"""Serve a failed candidate, send it the input that it failed on, and compare
with the saved native answer. Exits 1 if the failure shows again."""

from pathlib import Path

from repo_builder.cli import parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import short
from repo_builder.errors import BuildError


def add_flags(parser: Parser) -> None:
    parser.add_argument("candidate", metavar="FOLDER", type=Path, help="the candidate's folder, as its log gives it")
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = parser.parse_args(words)

    from repo_builder.commands.replay import replay

    candidate, saved = replay(arguments.candidate.absolute(), parsing.stated(arguments))
    output.update(candidate=candidate.name, passed=candidate.passing, reason=candidate.reason, input=str(saved))
    if not candidate.passing:
        raise BuildError(f"{candidate.name} fails: {candidate.reason}. The input is {short(saved)}.")
    output.say(f"{candidate.name} answers the saved input correctly this time.")
