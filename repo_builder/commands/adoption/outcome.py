"""Promote what has passed, callees first, and record what came of each model."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from repo_builder.commands.adoption import packages
from repo_builder.commands.adoption.staging import Staged
from repo_builder.commands.adoption.survey import Survey
from repo_builder.domain import BuildResult, Candidate, count
from repo_builder.errors import BuildError
from repo_builder.options.secrets import without_secrets
from repo_builder.release import callees, promote
from repo_builder.release.manifest import Manifest


def with_those_held_back(staged: Mapping[str, Staged], survey: Survey, *, all_or_none: bool) -> dict[str, Staged]:
    """A failure holds back its callers. If it leaves an old release in place, that keeps its callees too."""
    done = dict(staged)
    waiting = [name for name, one in staged.items() if one.error]
    while waiting:
        failed = waiting.pop()
        options = done[failed].options
        affected = survey.calls.callers_of(failed, staged)
        if all_or_none:
            affected = list(staged)
        elif old := callees.promoted_in(options.output).get(options.name):
            affected += [name for name in old.requires if name in staged]
        for name in affected:
            if not done[name].error and not (done[name].is_promoted and name != failed and not all_or_none):
                done[name] = replace(done[name], error=BuildError(f"it is held back, since {failed} was not adopted."))
                waiting.append(name)
    return done


def settle(name: str, staged: Staged, survey: Survey) -> BuildResult:
    requires = tuple(survey.calls.required_by(name))
    if staged.error:
        return replace(_failed(staged), requires=requires)
    assert staged.release
    if staged.build and not staged.build.failure:
        stages = staged.build.stages
        stages.progress.result = replace(stages.progress.result, requires=requires)
        if not staged.is_promoted:
            packages.keep_for_packing(name, stages.folder, packages.samples_of(stages.progress.result), survey)
            stages.promote_held()
        return staged.build.finish()
    if staged.is_promoted:
        return replace(_result_of(staged, staged.release.manifest), unchanged=True)
    return _promote_as_written(name, staged, survey)


def _failed(staged: Staged) -> BuildResult:
    """A build that has failed keeps its logs, and gets a report."""
    error = str(staged.error)
    if staged.build and staged.build.failure:
        staged.build.failure = staged.error
        return staged.build.finish()
    return BuildResult(staged.options.name, staged.options.output, error=error, options=without_secrets(staged.options))


def _promote_as_written(name: str, staged: Staged, survey: Survey) -> BuildResult:
    assert staged.release
    workspace = staged.workspace
    if staged.options.no_promote:
        result = _result_of(staged, staged.release.manifest)
        return replace(result, version=None, promoted=None, notes=(*result.notes, "--no-promote left it out."))
    promotion = promote.promote_draft(staged.release, workspace, staged.options)
    result = _result_of(staged, promotion.manifest)
    result = replace(result, unchanged=promotion.unchanged, notes=(*result.notes, *promotion.notes))
    with workspace.new_build() as folder:
        requests = survey.samples.of(name) if staged.transcript else None
        packages.keep_for_packing(name, folder, requests, survey)
        result = replace(result, folder=folder)
        workspace.record(result)
    shutil.rmtree(workspace.root / "report", ignore_errors=True)  # or an earlier build's would pass for this one's
    return result


def _result_of(staged: Staged, record: Manifest) -> BuildResult:
    """Of a model that no build has made just now."""
    result = BuildResult(
        record.model,
        staged.options.output,
        version=record.version,
        max_batch_size=record.serving.max_batch_size,
        notes=staged.notes,
        server_info=record.server,
        options=without_secrets(staged.options),
        kept_versions=record.kept_versions,
        requires=tuple(record.requires),
        unchecked=record.unchecked,
    )
    if record.unchecked:
        return result
    if staged.transcript:
        asked = count(len(staged.transcript.replies), "request")
        result = replace(result, notes=(f"It answers {asked} as its original does, and is not tuned.", *result.notes))
    kept = Candidate(record.candidate, record.backend, record.precision, "promoted", checks=record.checks)
    return replace(result, promoted=kept.name, chosen=kept.name, candidates=(replace(kept, trial=record.trial),))
