"""The list of commands, and the flags that several of them share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NoReturn, Protocol

from repo_builder import options
from repo_builder.errors import UsageError
from repo_builder.options import BuildOptions

#: Each is a module in this package. With none of these as its first word, the command is `build`.
COMMANDS = {
    "serve": "serve a repository until stopped",
    "check": "run the accuracy gate against any running Triton",
    "compare": "sweep the last build's passing candidates with perf_analyzer",
    "deploy": "put the promoted version on a running Triton, or in a folder or object store",
    "history": "list a model's releases",
    "rollback": "restore an earlier release",
    "manifests": "write KServe or Kubernetes manifests for the promoted version",
    "pack": "save the last build as one file, for --package",
    "doctor": "say what this machine can build and serve, and how to get the rest",
    "replay": "send a failed candidate its saved failing input again",
}


class Command(Protocol):
    def add_flags(self, parser: Parser) -> None: ...

    def run(self, parser: Parser, words: list[str], output: dict[str, Any]) -> None:
        """Do the work. `output` is what --json prints, even if this raises."""


class Parser(argparse.ArgumentParser):
    @classmethod
    def of(cls, name: str, command: Command) -> Parser:
        parser = cls(
            prog="build-repo" if name == "build" else f"build-repo {name}",
            description=command.__doc__,
            allow_abbrev=False,  # an abbreviation could swallow one of the model file's flags
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_flags(parser)
        group = parser.add_argument_group("output")
        group.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, to stdout")
        group.add_argument("-v", "--verbose", action="store_true", help="show every measurement, and tracebacks")
        return parser

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def print_help(self, file: Any = None) -> None:
        super().print_help(file)
        if hook := getattr(self, "more_help", None):
            hook()


def add_model_flags(parser: Parser) -> None:
    group = parser.add_argument_group("the model")
    add = group.add_argument
    add("--model", metavar="FILE", help="a Python file with get_model() and get_dataloader()")
    add("--name", metavar="N", help="the model's name in Triton (default: the file's stem)")
    add("--dataloader", metavar="FILE", help="take the samples from this file instead")
    add("--label", metavar="INDEX_OR_KEY", help="which item of a sample is its label, or 'none'")
    add("--max-samples", metavar="N", help=f"stop the dataloader after this many (default: {BuildOptions.max_samples})")
    add("--batch-sizes", metavar="1,2,4,8", help="the largest is always accepted by what is promoted")
    add("--shape", metavar="NAME:MIN:OPT:MAX", action="append", help="an input's range, as in x:1:16:64 (repeatable)")
    add(
        "--step-timeout",
        metavar="SECONDS",
        help=f"limit for loading, and for each conversion (default: {BuildOptions.step_timeout:g})",
    )
    add("--ignore-unknown-parameters", action="store_true", help="skip flags that the model file does not take")


def add_gate_flags(parser: Parser) -> None:
    group = parser.add_argument_group("the accuracy gate (default: within 1e-4 of each output's scale)")
    add = group.add_argument
    add("--atol", metavar="X", help="allow atol + rtol * |expected| instead")
    add("--rtol", metavar="X", help="without --atol, relative to the output's scale")
    add("--max-l2", metavar="X", help="also bound each sample's L2 error, at every stage")
    add("--min-cosine", metavar="X", help="for lower precisions: each sample's least cosine similarity")
    add("--min-top1", metavar="X", help="for lower precisions: the least share of unchanged top-1 answers")
    add("--max-metric-drop", metavar="X", help="for lower precisions: how far get_metric() may fall")
    add("--skip-probes", metavar="KINDS", help=f"leave out some of: {', '.join(options.PROBES)}")


def add_server_flags(parser: Parser) -> None:
    group = parser.add_argument_group("the server")
    group.add_argument("--server", metavar="|".join(options.SERVERS), help="which Triton to run (default: auto)")
    group.add_argument("--image", help="the Triton image for --server container (default: a pinned NVIDIA tag)")
    group.add_argument("--triton-dir", metavar="DIR", help="for --server local (default: /opt/tritonserver)")
    group.add_argument("--device", metavar="|".join(options.DEVICES), help="(default: auto)")


def model_options(parser: Parser, words: list[str], *others: str) -> tuple[argparse.Namespace, Path, BuildOptions]:
    """Parse a command that takes a model file. Unknown flags are that file's; `others` are not build options."""
    parser.more_help = lambda: _print_model_help(words)  # type: ignore[attr-defined]
    arguments, rest = parser.parse_known_args(words)
    package = getattr(arguments, "package", None)
    if bool(arguments.model) == bool(package):
        parser.error("give --model or --package, not both" if package else "--model FILE is required")
    path = Path(package or arguments.model).expanduser().absolute()
    if package and rest:
        parser.error(f"unknown arguments: {' '.join(rest)}")
    if package and not arguments.name:
        from repo_builder.commands.package import model_name

        arguments.name = model_name(path)
    values = {key: value for key, value in vars(arguments).items() if key not in ("model", "json", "verbose", *others)}
    values.update(name=arguments.name or options.default_name(path), model_argv=rest)
    return arguments, path, options.make_options(values)


def _print_model_help(words: list[str]) -> None:
    finder = Parser(prog="build-repo", add_help=False, allow_abbrev=False)
    for flag in ("--model", "--dataloader"):
        finder.add_argument(flag, nargs="?", type=lambda text: Path(text).expanduser().absolute())
    found, _ = finder.parse_known_args(words)
    if found.model:
        from repo_builder.inspection.model_file import flag_help
        from repo_builder.worker.parent import Worker, check_source

        check_source(found.model, BuildOptions("help", dataloader=found.dataloader))
        with Worker(BuildOptions.step_timeout) as worker:
            print(
                "\n"
                + (worker.call(flag_help, found.model, found.dataloader) or "The model file has no flags of its own.")
            )
