"""Print the script that completes commands, flags and a project's models.
For bash, add this to ~/.bashrc:  eval "$(build-repo completion bash)\""""

import argparse
import contextlib
import os
from collections.abc import Iterable
from typing import Any

from repo_builder.cli import parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import COMMANDS, Parser
from repo_builder.errors import RepoBuilderError
from repo_builder.options import PRECISIONS, PROBES, values
from repo_builder.tables import BACKENDS

_VALUES = {"backends": BACKENDS, "precisions": PRECISIONS, "skip_probes": PROBES, "task": values.TASKS}


def add_flags(parser: Parser) -> None:
    shells = ("bash", "zsh", "fish")
    parser.add_argument("shell", nargs="?", choices=shells, default="bash", help=parsing.DEFAULT)


def run(parser: Parser, words: list[str], output: Output) -> None:
    shell = parser.parse_args(words).shell
    import argcomplete

    output["script"] = argcomplete.shellcode(["build-repo"], shell=shell)
    if not output.as_json:
        print(output["script"])


def complete() -> None:
    """Answer the shell, and exit."""
    import argcomplete

    _, *typed = os.environ.get("COMP_LINE", "").split(" ") or [""]
    name = typed[0] if len(typed) > 1 and typed[0] in COMMANDS else None
    parser = parsing.parser_of(name)[1]
    for action in parser._actions:
        if action.help == argparse.SUPPRESS:  # argcomplete would not offer it
            action.help = None
        if choices := _choices(action):
            action.completer = argcomplete.ChoicesCompleter(list(choices))  # type: ignore[attr-defined]
    if name:
        parser._actions.insert(0, argparse._StoreAction([], "command", choices=[name]))
    elif len(typed) < 2:
        parser.add_argument("command", nargs="?", choices=COMMANDS)
    argcomplete.autocomplete(parser, always_complete_options=False)


def _choices(action: Any) -> Iterable[str]:
    if action.dest in ("models", "env"):
        from repo_builder.options import project

        with contextlib.suppress(RepoBuilderError):
            read = project.load(project.find())
            return read.environments if action.dest == "env" else read.models
    return _VALUES.get(action.dest) or (action.metavar.split("|") if "|" in (action.metavar or "") else ())
