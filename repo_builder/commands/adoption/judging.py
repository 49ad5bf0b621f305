"""Serve the new repository as it will be, and hold each model that is kept as written to its transcript."""

import contextlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from repo_builder import folders
from repo_builder.commands.adoption import talking
from repo_builder.commands.adoption.staging import Staged
from repo_builder.commands.adoption.survey import Survey
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.errors import BuildError, RepoBuilderError, brief
from repo_builder.release.history import Release
from repo_builder.release.transcripts import Transcript
from repo_builder.servers.server import Server, running
from repo_builder.system import files
from repo_builder.triton import config

log = logging.getLogger(__name__)


def judged(staged: Mapping[str, Staged], survey: Survey, scratch: Path) -> dict[str, Staged]:
    """Each of those gets its check, or an error."""
    done = dict(staged)
    waiting = [name for name, one in staged.items() if one.transcript]
    if not waiting:
        return done
    releases = {name: one.release for name, one in staged.items() if one.release}
    with laid_out(releases.values(), scratch) as repository:
        while waiting:
            needed = [releases[name] for name in survey.calls.with_callees(waiting)]
            with serving(repository, needed, survey, scratch / "judged.log") as server:
                is_sound = True
                while waiting and is_sound:  # after any fault, the next model gets a new server
                    name = waiting.pop(0)
                    callees = [releases[callee] for callee in survey.calls.required_by(name)]
                    done[name], is_sound = _judge(staged[name], callees, server, repository)
    return done


@contextlib.contextmanager
def laid_out(releases: Iterable[Release], scratch: Path) -> Iterator[Path]:
    """A repository of these."""
    with tempfile.TemporaryDirectory(prefix="judged-", dir=scratch) as folder:
        repository = Path(folder)
        repository.chmod(0o755)  # an image may run as another user
        for release in releases:
            release.link_into(repository)
        yield repository


def load(releases: Iterable[Release], server: Server) -> None:
    for release in releases:
        for name in (*release.manifest.steps, release.manifest.model):
            server.client.load(name)


@contextlib.contextmanager
def serving(repository: Path, needed: list[Release], survey: Survey, log_file: Path) -> Iterator[Server]:
    launcher = survey.originals.launcher
    if lists := [repository / path for release in needed for path in release.manifest.requirements]:
        launcher.install_requirements(NATIVE_BACKEND, [file.parent for file in lists])
    with running(launcher, repository, log_file, arguments=[], timeout=survey.originals.timeout) as server:
        try:
            yield server
        finally:
            if launcher.info.kind != "container":  # unloading takes seconds
                server.process.stop(at_once=True)


def _judge(staged: Staged, callees: list[Release], server: Server, repository: Path) -> tuple[Staged, bool]:
    """Also says whether the server can be trusted with the next."""
    assert staged.release and staged.transcript  # noqa: PT018
    record = staged.release.manifest
    log.info("Checking %s beside its original", record.model)
    try:
        load([*callees, staged.release], server)
        check = staged.transcript.check(talking.patient(server.client), record.model)
        fault = check.fault
    except RepoBuilderError as error:
        fault = brief(server.death() or str(error), 400)
    if fault:
        wrong = BuildError(
            f"{record.model} does not answer as its original does: {fault.rstrip('. ')}. If it reads a file outside "
            "its folder, move that in."
        )
        return replace(staged, error=wrong), False
    needs_its_name = not _answers_as_another(staged.release, staged.transcript, server, repository)
    record = replace(record, checks=(check,), needs_its_name=needs_its_name)
    return replace(staged, release=replace(staged.release, manifest=record)), not needs_its_name


def _answers_as_another(release: Release, transcript: Transcript, server: Server, repository: Path) -> bool:
    """A deploy tries a release under another name first, away from its clients, if it can."""
    record = release.manifest
    alias = repository / f"{record.model}.trial-{record.release_id[:8]}"
    files.link_tree(repository / record.model, alias)
    renamed = config.read(alias)
    renamed.name = alias.name
    folders.save_config(alias, renamed)
    try:
        server.client.load(alias.name)
        fault = transcript.check(talking.patient(server.client), alias.name).fault
        server.client.unload(alias.name)
    except RepoBuilderError:
        return False
    return not fault
