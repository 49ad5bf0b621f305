"""Give each failed candidate a log that tells the whole story, and a command that shows the failure again."""

import shlex
from dataclasses import replace
from pathlib import Path

from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import Candidate
from repo_builder.options import BuildOptions
from repo_builder.options.flags import as_words


def explained(candidate: Candidate, source: object, options: BuildOptions, folder: Path) -> Candidate:
    if candidate.status != "failed":
        return candidate
    log = folder / "candidates" / candidate.name / "log.txt"
    lines = [f"{candidate.name} failed at the {candidate.stage} stage: {candidate.reason}"]
    command = None
    if case := next((check.failed_case for check in candidate.checks if check.failed_case), None):
        inner = candidate.stage != "ensemble" and (folder / "chain").is_dir()
        lines.append(f"The failing input: {CaseStore.of(folder, inner=inner).folder / case}.inputs.npz")
        command = shlex.join(["build-repo", "replay", str(log.parent)])
    elif isinstance(source, (Path, str)):
        again = replace(options, only=(candidate.name,), no_promote=True)
        command = shlex.join(["build-repo", "--model", str(source), *as_words(again)])
    if candidate.stage in ("served", "ensemble"):
        lines.append(f"The server's log: {folder / 'triton.log'}")
    if command:
        lines.append(f"To see it again: {command}")
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file:
        file.write("\n" + "\n".join(lines) + "\n")
    return replace(candidate, log=log, reproduce=command)
