"""Compare a release with the model that a running server has now, on the samples that were saved with the release."""

from repo_builder.accuracy import drift
from repo_builder.domain.drift import Drift
from repo_builder.errors import BuildError
from repo_builder.kinds import answers
from repo_builder.release import interface, samples, transcripts
from repo_builder.release.history import Release
from repo_builder.release.target import Target
from repo_builder.triton.client import RequestError


def compare(target: Target, release: Release, min_agreement: float | None, *, force: bool) -> Drift | None:
    """None if there is nothing to compare with, or the two cannot be compared and no agreement is asked for."""
    record = release.manifest
    client = target.client
    if not (client and target.old) or target.served_id == record.release_id:
        return None
    if not (force or record.unchecked) and interface.changes(target.old.config, release.config()):
        return None  # the swap refuses it, and says why
    try:
        if record.unchecked or not release.samples or transcripts.is_in(release.samples):
            raise RequestError("it has no saved samples that can be compared row by row")
        gate = samples.load(release.samples, record).gate
        before = answers.of_a_served_model(gate, client.model(record.model, str(target.old.version)))
    except RequestError as error:
        if min_agreement is None:
            return None
        raise BuildError(
            f"{release} cannot be compared with what {client.url} serves: {str(error).rstrip('.')}. To deploy it all "
            "the same, leave out --min-agreement."
        ) from None
    since = f"version {target.old.version} on {client.url}"
    moved = drift.measure(gate.reference, since, before, answers.of_the_native_model(gate))
    if fault := drift.too_far(moved, min_agreement):
        raise BuildError(f"{release} was not deployed: {fault}. {' '.join(drift.in_words(moved))}")
    return moved
