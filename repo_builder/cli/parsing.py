"""The list of commands, and the flags that several of them share."""

from __future__ import annotations

import argparse
import difflib
import importlib
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from repo_builder.cli.output import Output
from repo_builder.options import BuildOptions, ModelOptions, ServerOptions, flags, make_options, options_of, values

DEFAULT = "(default: %(default)s)"
#: Each is a module in this package. With none of these as its first word, the command builds one model.
COMMANDS = {
    "init": "start a project: write build-repo.toml and a model file",
    "build": "build the models in build-repo.toml",
    "serve": "serve a repository until stopped",
    "api": "serve the OpenAI API in front of any running Triton",
    "check": "run the accuracy gate against any running Triton",
    "compare": "sweep the last build's passing candidates with perf_analyzer",
    "deploy": "put the promoted version on a running Triton, or in a folder or object store",
    "history": "list a model's releases",
    "rollback": "restore an earlier release",
    "manifests": "write KServe or Kubernetes manifests for the promoted version",
    "pack": "save the last build as one file, for --package",
    "clean": "free the disk that the cache and old builds take",
    "doctor": "say what this machine can build and serve, and how to get the rest",
    "replay": "send a failed candidate its saved failing input again",
    "completion": "print the script for a shell's completion",
}


class Command(Protocol):
    def add_flags(self, parser: Parser) -> None: ...

    def run(self, parser: Parser, words: list[str], output: Output) -> None: ...


class Parser(flags.Parser):
    #: Prints what --help shows after the command's own flags.
    more_help: Callable[[], None] | None = None

    @classmethod
    def of(cls, name: str, command: Command) -> Parser:
        prog = "build-repo" if name == "build" else f"build-repo {name}"
        prog = getattr(command, "PROG", prog)
        layout = argparse.RawDescriptionHelpFormatter
        parser = cls(f"See {prog} --help.", prog=prog, description=command.__doc__, formatter_class=layout)
        command.add_flags(parser)
        group = parser.add_argument_group("output")
        group.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, to stdout")
        group.add_argument("-v", "--verbose", action="store_true", help="show every measurement, and tracebacks")
        return parser

    def print_help(self, file: Any = None) -> None:
        super().print_help(file)
        if self.more_help:
            self.more_help()


def parser_of(name: str | None) -> tuple[Command, Parser]:
    module = {None: "build", "build": "project"}.get(name, name)
    command: Command = importlib.import_module(f"repo_builder.cli.{module}")
    return command, Parser.of(name or "build", command)


def add_project_flags(parser: Parser, text: str = "merge this [env.ENV] over the rest") -> None:
    parser.add_argument("--env", help=text)
    parser.add_argument("--project", metavar="FILE", type=values.path, help="(default: the nearest build-repo.toml)")


def add_build_flags(parser: Parser, *groups: type, more: Mapping[str, str] = {}) -> None:
    """For a command that takes a model file: --model, `more` flags that name a file, and these groups of options."""
    model = {
        "--model": "a saved model, a Triton model's folder, hf:NAME[@REVISION], or a Python file with get_model()",
        **more,
    }
    flags.add_group(parser, ModelOptions, first=model)
    for group in groups:
        flags.add_group(parser, group)


def add_server_flags(parser: Parser) -> None:
    flags.add_group(parser, ServerOptions)


def stated(arguments: argparse.Namespace, group: type = ServerOptions) -> dict[str, Any]:
    """This group's options among the arguments."""
    return {name: value for name in options_of(group) if (value := getattr(arguments, name, None)) is not None}


def model_options(parser: Parser, words: list[str]) -> tuple[argparse.Namespace, Path | str, BuildOptions]:
    """Parse a command that takes a model file. Unknown flags are that file's, as is all that follows `--`."""
    parser.more_help = lambda: _print_model_help(words)
    end = words.index("--") if "--" in words else len(words)
    arguments, rest = parser.parse_known_args(words[:end])
    rest += words[end + 1 :]
    package = getattr(arguments, "package", None)
    if bool(arguments.model) == bool(package):
        parser.error("give --model or --package, not both" if package else _without_a_model(parser, rest))
    path, ours = values.path(package) if package else values.model(arguments.model), stated(arguments, BuildOptions)
    settings = make_options(ours, {"name": arguments.name or values.default_name(path), "model_argv": rest})
    settings = replace(settings, taken=frozenset(parser._option_string_actions) - {"-h", "-v"})
    if package:
        from repo_builder.commands.package import model_name

        if rest:
            parser.error(f"unknown arguments: {' '.join(rest)}")
        settings = replace(settings, name=arguments.name or values.check_name(model_name(Path(path))))
    return arguments, path, settings


def _without_a_model(parser: Parser, unknown: list[str]) -> str:
    """What was most likely meant, by words that name no model."""
    for word in unknown:
        if difflib.get_close_matches(flag := word.partition("=")[0], ["--model"], cutoff=0.8):
            return f"there is no flag {flag}. Did you mean --model"
    if not unknown or unknown[0].startswith("-"):
        return "--model FILE is required"
    word = unknown[0]
    if parser.prog == "build-repo" and word in COMMANDS:
        return f"the command goes before its flags: build-repo {word} ..."
    if parser.prog != "build-repo" or Path(word).suffix or Path(word).exists() or word.startswith(values.HUB):
        return f"--model FILE is required. Did you mean --model {shlex.quote(word)}"
    if near := difflib.get_close_matches(word.lower(), COMMANDS, 1):
        return f"there is no command {word!r}. Did you mean build-repo {near[0]}"
    return f"there is no command {word!r}. The commands are {', '.join(COMMANDS)}"


def _print_model_help(words: list[str]) -> None:
    finder = Parser("See build-repo --help.", add_help=False)
    finder.add_argument("--model", nargs="?", type=values.model)
    finder.add_argument("--dataloader", nargs="?", type=values.path)
    found, _ = finder.parse_known_args(words)
    if found.model:
        from repo_builder.inspection.loading.model_file import check_source, flag_help
        from repo_builder.worker.parent import Worker

        check_source(found.model, BuildOptions("help", dataloader=found.dataloader))
        with Worker(BuildOptions.step_timeout) as worker:
            listed = worker.call(flag_help, found.model, found.dataloader)
        print(f"\n{listed or 'The model file has no flags of its own.'}")
