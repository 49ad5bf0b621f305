"""Show a recorded failure again from the build's saved files. No model file is needed."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder.accuracy.candidates import check_on_server
from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Candidate
from repo_builder.errors import UsageError
from repo_builder.options import make_options
from repo_builder.triton.choice import choose_launcher
from repo_builder.triton.lab import Lab
from repo_builder.tuning.search import plain_config
from repo_builder.workspace import read_result


def replay(folder: Path, server_flags: Mapping[str, Any]) -> tuple[Candidate, Path]:
    """The candidate as judged on its failing input, and that input's file."""
    build = folder.parent.parent
    if not (build / "result.json").is_file():
        raise UsageError(f"{folder} is not a candidate of a recorded build; later builds remove it. Build again.")
    result = read_result(build)
    candidate = next((candidate for candidate in result.candidates if candidate.name == folder.name), None)
    failed = {check.failed_case for check in candidate.checks} if candidate else set()
    cases = [case for case in result.reference.cases if case.id in failed] if result.reference else []
    if not (candidate and candidate.artifact and result.reference and result.options and cases):
        raise UsageError(
            f"{folder.name} has no failing input in that build. Its log has a command that shows its failure."
        )

    chosen = make_options({**server_flags, "name": result.model})
    stated = {name: getattr(chosen, name) for name, value in server_flags.items() if value is not None}
    options = replace(result.options, **stated, batch_sizes=(max(cases[0].rows, result.options.max_batch),))
    store, signature = CaseStore(build / "cases"), result.reference.signature
    gate = Gate(replace(result.reference, cases=tuple(cases), has_verify=False), store, options)
    fresh = replace(
        candidate,
        status="passed",
        reason=None,
        checks=(),
        artifact=replace(candidate.artifact, folder=folder / "files"),
    )
    launcher, sample = choose_launcher(options), store.inputs(result.reference.samples[0])
    with (
        tempfile.TemporaryDirectory() as scratch,
        Lab(launcher, Path(scratch), signature, sample, options.step_timeout) as lab,
    ):
        config = plain_config(signature, options, lab.info.cpus)
        return check_on_server(lab, gate, lambda *_: None, fresh, config), store.inputs_file(cases[0])
