"""What is promoted gets every check. A costly model's losers need only enough to be ranked, until they are offered."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from repo_builder.accuracy.gate import Opinion, gates_of
from repo_builder.commands import leftovers
from repo_builder.commands.progress import Progress
from repo_builder.conversion import plan, request
from repo_builder.domain import BuildResult, Candidate, Reference, ServerInfo
from repo_builder.lab.admission import ServedChecks
from repo_builder.lab.lab import Lab
from repo_builder.options import BuildOptions
from repo_builder.servers.server import Launcher

log = logging.getLogger(__name__)


def saves_time(reference: Reference, options: BuildOptions, server: ServerInfo) -> bool:
    """A GPU gets through the whole gate quickly, and finds out there how large a batch fits in its memory.

    A lower precision is judged on all the samples in any event, and rests on a graph that has passed every probe.
    """
    if options.thorough or options.only or options.candidate or server.device != "cpu":
        return False
    if request.precisions(options, server) != ("fp32",) or reference.signature.kind.in_sequences:
        return False
    return reference.is_costly


def notes(result: BuildResult) -> Iterator[str]:
    if any(candidate.screened for candidate in result.candidates):
        yield (
            "A screened candidate was right on a few samples, and was timed. Only the leader needed the whole gate. "
            "--thorough gives it to all."
        )
    if any(candidate.reason == plan.HELD_BACK for candidate in result.candidates):
        yield "--thorough also makes the candidates that were left out."


def finished(result: BuildResult, launcher: Launcher) -> BuildResult:
    """A finished build's result, once the screened candidates whose files it has kept have had the whole gate."""
    assert result.folder
    screened = [candidate for candidate in result.candidates if candidate.screened]
    progress = Progress(result)
    with leftovers.unpacked(result, screened) as unpacked, tempfile.TemporaryDirectory(dir=result.folder) as scratch:
        progress.record(_checked(result, launcher, Path(scratch), screened, unpacked))
    return progress.result


def _checked(
    result: BuildResult, launcher: Launcher, scratch: Path, screened: Sequence[Candidate], unpacked: Sequence[Candidate]
) -> Iterator[Candidate]:
    with Lab(launcher, scratch, result) as lab:
        # The user's verify function has judged each of them on all the samples, and it sees no probe.
        checks = ServedChecks(lab, *gates_of(result), user_check=lambda *_: Opinion())
        for recorded, candidate in zip(screened, unpacked, strict=True):
            if candidate.artifact and candidate.trial:
                log.info("Giving %s the whole gate", candidate.name)
                yield replace(checks.check(candidate, candidate.trial.config), artifact=recorded.artifact)
