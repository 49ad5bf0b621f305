"""Build every model and pipeline in build-repo.toml, or those named. Unchanged
ones are skipped, and one that fails does not stop the others. Any flag of
build-repo itself may be added, and wins over the file."""

import argparse

from repo_builder.cli import build, parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import short
from repo_builder.errors import BuildError
from repo_builder.options import GROUPS, BuildOptions, flags

PROG = "build-repo build"


def add_flags(parser: Parser) -> None:
    parser.usage = f"{PROG} [NAME...] [--env ENV] [flags]"
    parser.add_argument(
        "models", metavar="NAME", nargs="*", help="as in [models.NAME] or [pipelines.NAME] (default: all)"
    )
    parsing.add_project_flags(parser)
    listed = len(parser._actions)
    for group in GROUPS:
        flags.add_group(parser, group)
    for action in parser._actions[listed:]:
        action.help = argparse.SUPPRESS


def run(parser: Parser, words: list[str], output: Output) -> None:
    if any(word.partition("=")[0] in ("--model", "--package") for word in words):
        build.run(Parser.of("build", build), words, output)
        return
    output["models"] = []
    arguments = parser.parse_intermixed_args(words)

    from repo_builder.cli import as_json, summary, terminal
    from repo_builder.commands.project import build_all
    from repo_builder.options import project

    project_file = project.load(project.find(arguments.project), arguments.env)
    results = []
    try:
        for result in build_all(project_file, arguments.models, parsing.stated(arguments, BuildOptions)):
            results.append(result)
            output["models"].append({"schema_version": output["schema_version"], **as_json.of_build(result)})
    finally:
        if results:
            summary.show_project(results, terminal.console(stderr=output.as_json))
    if failed := [result.model for result in results if result.error]:
        raise BuildError(f"{len(failed)} of {len(results)} in {short(project_file.file)} failed: {', '.join(failed)}.")
