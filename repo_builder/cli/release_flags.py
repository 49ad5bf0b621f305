"""The flags and output that the commands on releases share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.cli.output import Output
from repo_builder.cli.parsing import DEFAULT, Parser
from repo_builder.errors import UsageError
from repo_builder.options import BuildOptions
from repo_builder.options.flags import Once
from repo_builder.options.values import check_name, checked, flag, path

if TYPE_CHECKING:
    from repo_builder.release.target import Deployment
    from repo_builder.triton.client import Client
    from repo_builder.workspace import Workspace

_CONNECTION = ("url", "tls", "ca_cert", "client_cert", "client_key", "header")


def add_number(parser: Parser, name: str, convert: Callable[[str], float], text: str) -> None:
    parser.add_argument(flag(name), metavar="N", type=partial(checked, name, convert=convert), help=text)


def add_model(parser: Parser, *, repeated: bool = False) -> None:
    parser.add_argument("repository", metavar="REPO", nargs="?", type=path, default="model_repository", help=DEFAULT)
    text = "the model (default: the only one there that no other calls)"
    if repeated:
        parser.add_argument("--name", metavar="N", action="append", help=f"{text} (repeatable)")
        parser.add_argument("--all", action="store_true", help="every model that was built there")
    else:
        parser.add_argument("--name", metavar="N", action=Once, help=text)


def add_connection(parser: Parser, *, required: bool = False) -> None:
    add = parser.add_argument_group("a running Triton").add_argument
    add("--url", action=Once, required=required, help="a gRPC address, or HTTP if it starts with http:// or https://")
    add("--tls", action="store_true", help="use TLS for gRPC; the certificate flags imply it")
    add("--ca-cert", metavar="PEM", type=path, help="trust this authority in place of the system's")
    add("--client-cert", metavar="PEM", type=path, help="for mutual TLS")
    add("--client-key", metavar="PEM", type=path, help="if the key is not in --client-cert")
    add("--header", metavar="'NAME: VALUE'", action="append", help="or @FILE, with one on each line (repeatable)")


def add_destinations(parser: Parser) -> None:
    add = parser.add_argument
    add("--to", metavar="DIR_OR_URL", action=Once, help="a repository to publish to: a folder, s3://, gs:// or as://")
    add("--force", action="store_true", help="replace a model that is not ours, has no copy here, or has other tensors")
    add_connection(parser)


def parse_words(parser: Parser, words: list[str]) -> argparse.Namespace:
    arguments, rest = parser.parse_known_args(words)
    if getattr(arguments, "header", None):
        from repo_builder.triton.access import parse_headers

        parse_headers(arguments.header)  # before any message repeats the stray words of an unquoted header
        rest = [word if word.startswith("--") else "..." for word in rest]
    if rest:
        parser.error(f"unknown arguments: {' '.join(word.partition('=')[0] for word in rest)}")
    return arguments


def parse(parser: Parser, words: list[str]) -> tuple[argparse.Namespace, Workspace]:
    arguments = parse_words(parser, words)

    from repo_builder.release import history

    name = arguments.name or history.only_model(arguments.repository)
    return arguments, _workspace(arguments.repository, name)


def _workspace(repository: Path, name: str) -> Workspace:
    """An adopted model keeps its name, which may be one that a build would not give."""
    from repo_builder.workspace import Workspace

    if all(folder.name != name for folder in repository.glob("*")):
        check_name(name)
    return Workspace(repository, name)


def wants_several(parser: Parser, arguments: argparse.Namespace) -> bool:
    """For a command whose --name may be repeated: whether its JSON is a list of models."""
    if arguments.all and arguments.name:
        parser.error("give --name or --all, not both")
    return bool(arguments.all or len(arguments.name or ()) > 1)


def workspaces(arguments: argparse.Namespace) -> list[Workspace]:
    """Those that --name or --all chooses in the repository. With --all, each comes after those that it calls."""
    from repo_builder.release import callees, history

    names = list(dict.fromkeys(arguments.name or ()))
    if arguments.all and not names:
        calls = callees.calls_in(arguments.repository)
        names = sorted(history.models_in(arguments.repository), key=lambda name: len(calls.get(name, ())))
    elif not names:
        names = [history.only_model(arguments.repository)]
    return [_workspace(arguments.repository, name) for name in names]


def client(arguments: argparse.Namespace, timeout: float = BuildOptions.step_timeout) -> Client | None:
    from repo_builder.triton.access import Access, parse_headers
    from repo_builder.triton.client import Client

    if arguments.url is None:
        if stray := [flag(name) for name in _CONNECTION if getattr(arguments, name)]:
            raise UsageError(f"{stray[0]} needs --url.")
        return None
    headers = parse_headers(arguments.header or ())
    access = Access(arguments.tls, arguments.ca_cert, arguments.client_cert, arguments.client_key, headers)
    return Client(arguments.url, timeout, access)


def show(deployment: Deployment, arguments: argparse.Namespace, output: Output) -> None:
    from repo_builder.accuracy import drift
    from repo_builder.domain import count
    from repo_builder.system import stored
    from repo_builder.triton.versions import in_words

    record = deployment.release
    check = deployment.check
    served = record.served_as(deployment.version)
    output.update(release=record.version, release_id=record.release_id, candidate=record.candidate)
    output.update(version=deployment.version, unchanged=deployment.unchanged, url=arguments.url, to=arguments.to)
    output.update(checked_cases=check.cases if check else 0, notes=list(deployment.notes))
    output["served_versions"] = list(served)
    where = f"{arguments.url} serves" if arguments.url else f"{arguments.to} has"
    verdict = f"{where} release {record.version} of {record.model} ({record.candidate}) as {in_words(served)}."
    if deployment.unchanged:
        verdict += " Nothing needed to change."
    output.say(verdict, style="bold")
    if check and check.cases:
        output.say(f"  It answers {count(check.cases, 'saved case')} as the native model did.")
    output["drift"] = stored.plain(deployment.drift)
    if deployment.drift:
        output.say(*drift.in_words(deployment.drift))
    output.say(*deployment.notes)
