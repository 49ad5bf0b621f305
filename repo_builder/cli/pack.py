"""Save the last good build as one file: its converted artifacts, signature, samples,
reference answers and results. `build-repo --package FILE` checks, measures and
promotes from it on another machine, without the model's source."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import command, short
from repo_builder.options import values

if TYPE_CHECKING:
    from repo_builder.domain import BuildResult


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser)
    parser.add_argument("--output-path", metavar="FILE", type=values.path, required=True, help="a ZIP file")


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    output["model"] = workspace.name

    from repo_builder.backends import BACKENDS
    from repo_builder.commands.adoption import packages
    from repo_builder.commands.pack import pack

    path = arguments.output_path
    result = pack(workspace, path)
    if packages.is_of_an_adoption(result):
        _show_adoption(result, path, output)
        return
    packed = [candidate for candidate in result.candidates if candidate.artifact]
    names = [candidate.name for candidate in packed]
    size = path.stat().st_size
    output.update(path=str(path), bytes=size, version=result.version, candidates=names)
    output.say(f"Packed {', '.join(names)} into {short(path)} ({size / 1e6:,.1f} MB).")
    build = f"the build of version {result.version}" if result.version else "a build that promoted nothing"
    output.say(f"It holds {build}, with your samples and the model's answers to them.")
    next_step = command("build-repo", "--package", path.name)
    if result.chain or all(BACKENDS[candidate.backend].packaging.runs_code for candidate in packed):
        next_step += " --trust-code"
    output.say(f"On the target: {next_step}")


def _show_adoption(result: BuildResult, path: Path, output: Output) -> None:
    from repo_builder.commands.adoption import packages

    models = [*result.requires, result.model]
    size = path.stat().st_size
    output.update(path=str(path), bytes=size, version=result.version, candidates=[], models=models)
    output.say(f"Packed the original files of {', '.join(models)} into {short(path)} ({size / 1e6:,.1f} MB).")
    output.say("It holds your samples too. The target adopts them again, and tunes them for itself.")
    trust = " --trust-code" if packages.needs_trust(result) else ""
    output.say(f"On the target: {command('build-repo', '--package', path.name)}{trust}")
