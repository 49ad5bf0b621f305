"""Adopt a repository, or one model of it with all that it calls."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from repo_builder import report
from repo_builder.commands import single
from repo_builder.commands.adoption import (
    judging,
    layout,
    outcome,
    pace,
    packages,
    recording,
    samples,
    settings,
    sharing,
)
from repo_builder.commands.adoption.calls import Calls
from repo_builder.commands.adoption.originals import Originals
from repo_builder.commands.adoption.samples import Requests, Samples
from repo_builder.commands.adoption.staging import SLOWER, Staged, Stager
from repo_builder.commands.adoption.survey import Survey
from repo_builder.domain import BuildResult
from repo_builder.errors import BuildError, RepoBuilderError, UsageError
from repo_builder.interfaces import AdoptedFolder
from repo_builder.options import BuildOptions
from repo_builder.options.secrets import without_secrets
from repo_builder.options.values import default_name
from repo_builder.release import promote
from repo_builder.workspace import Workspace, scratch_for


def adopt(given: Path, options: BuildOptions, requests: Requests | None = None) -> BuildResult:
    """The result is that of the model which the user has named, if any. Its `models` has one for every model."""
    started = time.monotonic()
    layout.refuse_overwriting(given, options.output)
    is_whole = layout.is_repository(given)
    main = _named_in(given, options) if is_whole else given.name
    workspace = Workspace(options.output, options.name)
    workspace.check_writable()
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(scratch_for(options.output))
            survey = stack.enter_context(_surveying(given if is_whole else given.parent, options, scratch))
            if requests and main:
                survey.samples.known[main] = requests
            _survey(survey, survey.originals.names if is_whole else [given.name], main, options)
            staying = sharing.staying(survey, main, options)
            staged = _stage(Stager(survey, options, main, staying, scratch, stack))
        except RepoBuilderError as error:
            if main:  # it gets a report, or the last build's would pass for this one's
                refused = BuildResult(options.name, options.output, error=str(error), options=without_secrets(options))
                error.result = report.added_to(refused, workspace)
            raise
        errors = {name: one.error for name, one in staged.items() if one.error}
        staged = outcome.with_those_held_back(staged, survey, all_or_none=not is_whole)
        results = {name: outcome.settle(name, one, survey) for name, one in staged.items()}

    result = results[main] if main else BuildResult(options.name, options.output, options=without_secrets(options))
    notes = _notes_on_the_rest(survey, is_whole=is_whole)
    seconds = time.monotonic() - started
    result = replace(result, models=tuple(results.values()), notes=(*result.notes, *notes), seconds=seconds)
    if errors:
        failure = _failure(errors, results, main, is_whole=is_whole)
        failure.result = replace(result, error=str(failure))
        raise failure
    return result


def adopt_package(path: Path, options: BuildOptions) -> BuildResult:
    Workspace(options.output, options.name).check_writable()
    with scratch_for(options.output) as scratch:
        folder, requests, options = packages.unpack(path, scratch, options)
        return adopt(folder, options, requests)


@contextlib.contextmanager
def serving_a_copy(folder: Path, options: BuildOptions, scratch: Path) -> Iterator[AdoptedFolder]:
    """One model with all that it may call, as the reference for `check`."""
    with _surveying(folder.parent, options, scratch, scratch / "original.log") as survey:
        survey.add([folder.name])
        if obstacle := survey.obstacle(folder.name):
            raise UsageError(f"{folder} cannot be the reference, since {obstacle}.")
        if not survey.is_plain(folder.name):
            raise UsageError(
                f"{folder.name} streams or keeps state, so single requests cannot judge it. Adopt it: build-repo "
                "deploy --url then checks the server, even one that has that release already."
            )
        yield survey.originals.folder(folder.name)


def _named_in(repository: Path, options: BuildOptions) -> str | None:
    """With a repository, --name says which model the samples, and other flags for one model, are meant for."""
    if options.name == default_name(repository):
        settings.refuse_without_a_name(options)
        return None
    names = layout.models_in(repository)
    if options.name not in names:
        raise UsageError(
            f"every model of {repository} keeps its name, and none is {options.name}. Leave out --name, or choose "
            f"from: {', '.join(names)}."
        )
    return options.name


@contextlib.contextmanager
def _surveying(source: Path, options: BuildOptions, scratch: Path, log: Path | None = None) -> Iterator[Survey]:
    if log is None:
        log = scratch.with_name(".originals.log")  # it outlasts a failure
        log.unlink(missing_ok=True)
    with Originals(source, single.launcher_for(options), scratch, log, options.step_timeout) as originals:
        calls = Calls()
        yield Survey(originals, calls, Samples(originals, calls, options), [])


def _survey(survey: Survey, wanted: Sequence[str], main: str | None, options: BuildOptions) -> None:
    """Whatever cannot work is refused here, before any time is spent on a build."""
    files = survey.samples.files
    if options.dataloader:
        files |= samples.by_model(options.dataloader, survey.originals.names)
        if main and not files:
            files[main] = options.dataloader
    survey.add(wanted)
    unloadable = survey.originals.unloadable.get(main or "")
    if main and unloadable and unloadable.is_broken:
        folder = survey.originals.source / main
        raise UsageError(f"{folder} cannot be adopted, since {unloadable.reason}. Mend the folder.")
    if options.dataloader and not files:
        survey.offer_samples()
    survey.watch()

    while callers := sharing.callers_to_check_again(survey, main, options):
        for name in callers:
            if saved := packages.saved_samples(Workspace(options.output, name)):
                survey.samples.known[name] = saved
        survey.add(callers)
        survey.watch()
    if main and main != options.name and options.name in survey.names:
        raise UsageError(f"{options.name} is the name of a model that goes with {main}. Choose another --name.")
    for name in survey.names:
        workspace = Workspace(options.output, options.name if name == main else name)
        promote.current(workspace, options.force or options.no_promote)
    recording.record(survey)


def _stage(stager: Stager) -> dict[str, Staged]:
    """Where a caller fails, cannot be judged or has become slower, it is tried again with callees as they were."""
    while True:
        staged = stager.stage_all()
        if stager.pin_callees(staged, [name for name, one in staged.items() if one.doubts_its_callees]):
            continue
        staged = judging.judged(staged, stager.survey, stager.scratch)
        if stager.pin_callees(staged, [name for name, one in staged.items() if one.transcript and one.error]):
            continue
        if not stager.pin_callees(staged, pace.slower(staged, stager.survey, stager.scratch), fault=SLOWER):
            return staged


def _notes_on_the_rest(survey: Survey, *, is_whole: bool) -> list[str]:
    source = survey.originals.source
    if not is_whole:
        return []
    others = [path.name for path in sorted(source.iterdir()) if path.name not in survey.names]
    if others := [name for name in others if not name.startswith(".")]:
        return [f"These are no models, and are left out: {', '.join(others)}."]
    return []


def _failure(
    errors: Mapping[str, RepoBuilderError], results: Mapping[str, BuildResult], main: str | None, *, is_whole: bool
) -> RepoBuilderError:
    if is_whole:
        failed = [name for name, result in results.items() if result.error]
        return BuildError(f"{len(failed)} of {len(results)} models were not adopted: {', '.join(failed)}.")
    name, first = next(iter(errors.items()))
    if name == main:
        return first
    return type(first)(f"{name}: {first}")
