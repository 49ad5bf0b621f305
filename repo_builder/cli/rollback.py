"""Restore an earlier release, with its own config, under a fresh version number.

By default this changes the repository. With --url or --to it changes that
server or store instead, going back from the release that it has."""

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import short
from repo_builder.options.values import positive


def add_flags(parser: Parser) -> None:
    parser.usage = "build-repo rollback [REPO] --name N [--to-version N] [--url HOST:PORT] [flags]"
    release_flags.add_model(parser)
    release_flags.add_number(parser, "to_version", positive, "as history lists it (default: the previous)")
    release_flags.add_number(parser, "keep", positive, "then keep only the newest N releases")
    release_flags.add_destinations(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments, workspace = release_flags.parse(parser, words)
    output.update(model=workspace.name, version=None)
    client = release_flags.client(arguments)
    if (arguments.to or "").isdigit():
        parser.error(f"--to names a repository. Write --to-version {arguments.to}, or ./{arguments.to} for a folder")

    from repo_builder.release import deploy, promote
    from repo_builder.triton.versions import in_words

    if client or arguments.to is not None:
        if arguments.keep:
            parser.error("--keep does not go with --url or --to, which make no release")
        deployment = deploy.roll_back(workspace, client, arguments.to, arguments.to_version, arguments.force)
        release_flags.show(deployment, arguments, output)
        if workspace.model.is_dir():
            output.say(f"{short(workspace.repository)} is unchanged. To roll it back too, leave out --url and --to.")
        return

    done = promote.rollback(workspace, arguments.to_version, arguments.force, arguments.keep)
    record = done.manifest
    output.update(release=record.restored_from or record.version, release_id=record.release_id)
    output.update(candidate=record.candidate, version=record.version, unchanged=done.unchanged, notes=list(done.notes))
    where = short(workspace.repository / workspace.name)
    verb = "already has" if done.unchanged else "has"
    what = f"release {output['release']} ({record.candidate})"
    output.say(f"{where} {verb} {what} as {in_words(record.served_as(record.version))}.", style="bold")
    output.say(*done.notes)
