"""Show a recorded failure again from the build's saved files. No model file is needed."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from repo_builder.accuracy import landmarks
from repo_builder.accuracy.gate import Opinion, gates_of
from repo_builder.commands import leftovers
from repo_builder.domain import Candidate, StageConfig
from repo_builder.errors import UsageError
from repo_builder.lab.admission import check_on_server
from repo_builder.lab.lab import Lab
from repo_builder.options import make_options
from repo_builder.servers.choice import choose_launcher
from repo_builder.tuning.space import plain_config
from repo_builder.workspace import read_result


def replay(folder: Path, server_flags: Mapping[str, object]) -> tuple[Candidate, Path]:
    """The candidate as judged on its failing input, and that input's file."""
    build = folder.parent.parent
    if not (build / "result.json").is_file():
        raise UsageError(f"{folder} is not a candidate of a recorded build; later builds remove it. Build again.")
    result = read_result(build)
    candidate = next((candidate for candidate in result.candidates if candidate.name == folder.name), None)
    failed = next((check for check in candidate.checks if check.failed_case), None) if candidate else None
    if not (candidate and candidate.artifact and result.options and failed):
        raise UsageError(
            f"{folder.name} has no failing input in that build. Its log has a command that shows its failure."
        )

    build_options = result.options
    result = replace(result, folder=build)
    inner, whole = gates_of(result)
    failed_as_a_whole = failed.stage == "ensemble"
    gate = (whole if failed_as_a_whole else inner).at(candidate.precision)
    case = landmarks.find(gate, str(failed.failed_case))
    stated = make_options(server_flags, {"name": result.model}).given
    options = replace(build_options, **stated, batch_sizes=(max(case.rows, gate.max_batch),))
    gate = replace(gate, reference=gate.reference.with_only([case]), max_batch=options.max_batch)
    artifact = replace(candidate.artifact, folder=folder / "files")
    fresh = replace(candidate, status="passed", reason=None, checks=(), artifact=artifact)
    with (
        leftovers.unpacked(result, [fresh]) as (fresh,),
        tempfile.TemporaryDirectory() as scratch,
        Lab(choose_launcher(options), Path(scratch), result) as lab,
    ):
        if not fresh.artifact:
            raise UsageError(f"the files of {fresh.name} were not kept. Build it again with --only {fresh.name}.")
        config = plain_config(gate.reference.signature, options, lab.info)
        if failed_as_a_whole:
            config = replace(config, stages=StageConfig())
        return check_on_server(lab, gate, lambda *_: Opinion(), fresh, config), gate.store.inputs_file(case)
