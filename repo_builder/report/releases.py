"""What the report takes from the release history: the final configs, and the change from the release before."""

import difflib
from dataclasses import dataclass

from repo_builder.domain import BuildResult, ServerInfo, Trial, count
from repo_builder.release import history, interface
from repo_builder.release.history import Release
from repo_builder.report import words
from repo_builder.triton import config
from repo_builder.workspace import Workspace


@dataclass(frozen=True)
class Change:
    what: str
    before: str
    after: str


@dataclass(frozen=True)
class Previous:
    """The release that this build replaced or, if it promoted nothing, left in place."""

    version: int
    candidate: str
    created: str
    throughput: float
    p99_ms: float
    max_abs_error: float | None
    changes: tuple[Change, ...]
    breaks_clients: str | None
    config_diff: str | None


def configs_and_previous(result: BuildResult, workspace: Workspace) -> tuple[dict[str, str], Previous | None]:
    """The configs are by model name: an ensemble has one of its own, and one for each step."""
    releases = history.releases(workspace)
    configs = {}
    if promoted := next((release for release in releases if release.manifest.version == result.version), None):
        configs = _configs(promoted)
    elif result.folder and (result.folder / "config.pbtxt").is_file():  # --no-promote
        configs = {result.model: (result.folder / "config.pbtxt").read_text(encoding="utf-8")}
    if result.version:
        releases = [release for release in releases if release.manifest.version < result.version]
    trial = releases[-1].manifest.trial if releases else None  # a model that is kept as written is not timed
    if trial and (result.version or workspace.model.is_dir()):
        return configs, _previous(releases[-1], trial, result, configs)
    return configs, None


def _configs(release: Release) -> dict[str, str]:
    files = {name: release.models / name / "config.pbtxt" for name in (release.manifest.model, *release.manifest.steps)}
    return {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.is_file()}


def _previous(release: Release, trial: Trial, result: BuildResult, configs: dict[str, str]) -> Previous:
    old = release.manifest
    old_configs = _configs(release)
    changes = []
    broken = diff = None
    winner = words.chosen(result)
    if winner and winner.trial and result.server_info:
        before = _facts(old.candidate, trial, old.speedup, old.max_abs_error, old.server)
        after = _facts(winner.name, winner.trial, result.speedup(winner), winner.max_abs_error, result.server_info)
        changes = [Change(what, before[what], after[what]) for what in before]
    if result.model in configs and result.model in old_configs:
        broken = interface.changes(config.parse(old_configs[result.model]), config.parse(configs[result.model]))
        lines = difflib.unified_diff(
            _lines(old_configs), _lines(configs), f"version {old.version}", "this build", n=2, lineterm=""
        )
        diff = "\n".join(lines) or None
    figures = trial.throughput, trial.p99_ms, old.max_abs_error
    return Previous(old.version, old.candidate, old.created, *figures, tuple(changes), broken, diff)


def _facts(name: str, trial: Trial, speedup: float | None, error: float | None, server: ServerInfo) -> dict[str, str]:
    return {
        "candidate": name,
        "config": trial.config_in_words,
        "samples/s": words.rate(trial.throughput),
        "p99 ms": words.ms(trial.p99_ms),
        "load": count(trial.clients, "client"),
        "speed-up": words.times(speedup),
        "error": words.error(error),
        "server": f"{words.checked_by(server)} on {words.hardware(server)}",
    }


def _lines(configs: dict[str, str]) -> list[str]:
    """Without the release's id, which always differs."""
    return [line for text in configs.values() for line in text.splitlines() if config.RELEASE_PARAMETER not in line]
