"""Put the promoted release on a running Triton without losing a request (--url),
publish it to a folder or an object store (--to), or both, so that it survives
a restart. If it does not load or answers wrongly, the old one keeps serving."""

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser


def add_flags(parser: Parser) -> None:
    parser.usage = "build-repo deploy [REPO] --name N [--url HOST:PORT] [--to DIR_OR_URL] [flags]"
    release_flags.add_model(parser)
    release_flags.add_destinations(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    if arguments.url is None and arguments.to is None:
        parser.error("give --url, --to or both")
    output.update(model=workspace.name, version=None)

    from repo_builder.release.deploy import deploy

    deployment = deploy(workspace, release_flags.client(arguments), arguments.to, arguments.force)
    release_flags.show(deployment, arguments, output)
