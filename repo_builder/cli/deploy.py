"""Put the promoted release on a running Triton without losing a request (--url),
publish it to a folder or an object store (--to), or both, so that it survives
a restart. If it does not load or answers wrongly, the old one keeps serving."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

from repo_builder.cli import parsing, release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.errors import BuildError, RepoBuilderError, UsageError
from repo_builder.options import values

if TYPE_CHECKING:
    from repo_builder.workspace import Workspace


def add_flags(parser: Parser) -> None:
    parser.usage = "build-repo deploy [REPO] --name N|--all [--url HOST:PORT] [--to DIR_OR_URL] [flags]"
    release_flags.add_model(parser, repeated=True)
    parsing.add_project_flags(parser, "in place of REPO: where this [env.ENV] of the project builds to")
    release_flags.add_destinations(parser)
    parser.add_argument(
        "--min-agreement",
        type=partial(values.checked, "min_agreement", convert=values.share),
        metavar="X",
        help="refuse if a smaller share of the saved samples' answers agree with the live model's",
    )


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = release_flags.parse_words(parser, words)
    several = release_flags.wants_several(parser, arguments)
    if several:
        output["models"] = []
    workspaces = _workspaces(arguments)
    if arguments.url is None and arguments.to is None:
        parser.error("give --url, --to or both")
    if arguments.url is None and arguments.min_agreement is not None:
        parser.error("--min-agreement needs --url. To compare with a store's release, build with --against")
    if several:
        _deploy_each(workspaces, arguments, output)
    else:
        _deploy(workspaces[0], arguments, output)


def _deploy_each(workspaces: list[Workspace], arguments: argparse.Namespace, output: Output) -> None:
    """One that fails does not stop the others."""
    errors = {}
    for workspace in workspaces:
        entry = Output(schema_version=output["schema_version"], error=None)
        entry.as_json = output.as_json
        output["models"].append(entry)
        try:
            _deploy(workspace, arguments, entry)
        except RepoBuilderError as error:
            errors[workspace.name] = error
            entry["error"] = str(error)
            entry.say(f"{workspace.name}: {error}", style="red", stderr=True)
    if errors:
        failure = BuildError(f"{len(errors)} of {len(workspaces)} were not deployed: {', '.join(errors)}.")
        codes = {error.exit_code for error in errors.values()}
        if len(errors) == len(workspaces) and len(codes) == 1:  # such as a server that cannot be reached
            failure.exit_code = codes.pop()
        raise failure


def _workspaces(arguments: argparse.Namespace) -> list[Workspace]:
    from repo_builder.options import project
    from repo_builder.workspace import Workspace

    if not (arguments.env or arguments.project):
        return release_flags.workspaces(arguments)
    names = list(dict.fromkeys(arguments.name or ()))
    entries = project.load(project.find(arguments.project), arguments.env).chosen(names).values()
    if arguments.all or names or len(entries) == 1:
        return [Workspace(entry.options["output"], entry.options["name"]) for entry in entries]
    raise UsageError("the project has several models. Pass --name, or --all.")


def _deploy(workspace: Workspace, arguments: argparse.Namespace, output: Output) -> None:
    from repo_builder.release.deploy import deploy

    output.update(model=workspace.name, version=None)
    deployment = deploy(
        workspace, release_flags.client(arguments), arguments.to, arguments.force, arguments.min_agreement
    )
    release_flags.show(deployment, arguments, output)
