"""--max-regression: hold the winner to the speed of the release that it would replace."""

import logging
from pathlib import Path

from repo_builder import kinds
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Candidate
from repo_builder.errors import BuildError
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.options import BuildOptions
from repo_builder.release import history, interface, manifest, storage
from repo_builder.release.history import Release
from repo_builder.release.ledger import Ledger
from repo_builder.triton import config
from repo_builder.tuning.regression import slowdown
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)


def check(lab: Lab, winner: Candidate, gate: Gate, options: BuildOptions, workspace: Workspace) -> str:
    """Returns a note, or raises."""
    allowed = options.max_regression
    assert winner.trial and allowed is not None  # noqa: PT018
    old = _incumbent(workspace, options.against, lab.repository.with_name("incumbent"))
    if old is None:
        return f"{options.against or workspace.repository} has no release yet, for --max-regression to compare with."
    if old.manifest.release_id == interface.release_id(config.read(lab.repository / options.name)):
        return f"It is the same as {old}, so --max-regression has nothing to compare."
    log.info("Timing it beside %s", old)
    try:
        with lab.serving(winner, winner.trial.config, options.name) as new:
            theirs = lab.load_beside(old.models / options.name)
            lost = slowdown(new, theirs, kinds.workload(gate), winner.trial.clients, allowed)
    except ServingFault as fault:
        raise BuildError(
            f"{old} could not be timed on these samples: {fault.reason}. To replace it, leave out --max-regression."
        ) from None
    found = f"{winner.name} is {abs(lost):.1f}% {'slower' if lost > 0 else 'faster'} than {old}, timed side by side"
    if lost > allowed:
        raise BuildError(f"{found}, so it was not promoted. --max-regression allows {allowed:g}%.")
    return f"{found}."


def _incumbent(workspace: Workspace, address: str | None, scratch: Path) -> Release | None:
    if address is None:
        if not manifest.read(workspace.model):
            return None
        return history.promoted(workspace)
    ledger = Ledger.of(storage.open_store(address, workspace), workspace.name)
    listing = ledger.listing()
    if not listing.current:
        return None
    return ledger.fetch(listing, listing.current, scratch)
