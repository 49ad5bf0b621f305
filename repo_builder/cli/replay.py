"""Serve a failed candidate, send it the input that it failed on, and compare
with the saved native answer. Exits 1 if the failure shows again."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from repo_builder.cli import parsing
from repo_builder.cli.parsing import Parser
from repo_builder.errors import BuildError


def add_flags(parser: Parser) -> None:
    parser.add_argument("candidate", metavar="FOLDER", type=Path, help="the candidate's folder, as its log gives it")
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: dict[str, Any]) -> None:
    values = vars(parser.parse_args(words))
    folder, as_json, verbose = values.pop("candidate"), values.pop("json"), values.pop("verbose")

    from repo_builder.cli import terminal
    from repo_builder.commands.replay import replay

    with terminal.progress(verbose):
        candidate, saved = replay(folder.absolute(), values)
    output.update(candidate=candidate.name, passed=candidate.passing, reason=candidate.reason, input=str(saved))
    if not candidate.passing:
        raise BuildError(f"{candidate.name} fails: {candidate.reason}. The input is {terminal.short(saved)}.")
    terminal.console(stderr=as_json).print(f"{candidate.name} answers the saved input correctly this time.")
