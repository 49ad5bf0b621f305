"""An adopted folder's versions: where they go, and a gate for each that is served beside the latest."""

import contextlib
import http.client
import logging
from dataclasses import replace
from pathlib import Path

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.compare import typical_scales
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case
from repo_builder.errors import BuildError, UsageError
from repo_builder.folders.placement import AsAdopted
from repo_builder.interfaces import AdoptedFolder
from repo_builder.sources import triton_folder
from repo_builder.triton import versions
from repo_builder.triton.overlay import Overlay
from repo_builder.worker.parent import Worker

log = logging.getLogger(__name__)


def refuse_another_policy(adopted: AdoptedFolder, overlay: Overlay) -> None:
    if "version_policy" not in overlay.stated:
        return
    present = versions.in_folder(adopted.repository / adopted.name)
    if versions.served(overlay.stated, present) != triton_folder.served_versions(adopted):
        raise UsageError(
            f"the config's version_policy would serve other versions than {adopted.name} does, and those are the ones "
            "that are checked. Set the policy in the folder's own config.pbtxt."
        )


def placement(adopted: AdoptedFolder, worker: Worker, *, takes_any_rows: bool) -> AsAdopted:
    return AsAdopted(
        source=adopted.repository / adopted.name,
        served=triton_folder.served_versions(adopted),
        policy=adopted.config["version_policy"],
        model_files=worker.call(triton_folder.model_files, adopted),
        takes_any_rows=takes_any_rows,
    )


def older_gates(adopted: AdoptedFolder, latest: Gate, folder: Path, timeout: float) -> dict[int, Gate]:
    """One config governs all versions, so a tuned one must leave each with the answers that it gave before."""
    older = triton_folder.served_versions(adopted)[:-1]
    return {
        version: _gate_of(adopted, version, latest, folder / "versions" / str(version), timeout) for version in older
    }


def _gate_of(adopted: AdoptedFolder, version: int, latest: Gate, folder: Path, timeout: float) -> Gate:
    log.info("Asking version %d of %s", version, adopted.name)
    original = triton_folder.called(adopted, version, timeout)
    folder.mkdir(parents=True)
    store = CaseStore(folder)
    answered: list[Case] = []
    for case in latest.reference.cases:
        inputs = latest.store.inputs(case)
        with contextlib.suppress(ValueError, OSError, http.client.HTTPException):  # what it rejects cannot judge
            store.save(case, inputs, original(**inputs))
            answered.append(case)

    what = f"version {version} of {adopted.name}"
    reference = replace(latest.reference.with_only(answered), has_verify=False)
    if not reference.samples:
        raise BuildError(f"{what} rejects every sample, so it cannot be checked. Add some that it takes.")
    scales = typical_scales([store.answer(case) for case in reference.samples])
    gate = replace(latest, reference=replace(reference, scales=scales), store=store, advises=False)
    again = gate.check("served", lambda inputs: original(**inputs), reversed(reference.samples))
    if again.fault:
        raise BuildError(
            f"{what} disagrees with itself, so it cannot be checked: {again.fault}. Take it out of the version_policy."
        )
    return gate
