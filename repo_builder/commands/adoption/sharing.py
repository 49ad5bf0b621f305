"""Protect the models that are in the output repository already, and call one that is being adopted."""

import contextlib
from collections.abc import Collection, Mapping

from repo_builder.commands.adoption.survey import Survey
from repo_builder.errors import RepoBuilderError, UsageError
from repo_builder.options import BuildOptions
from repo_builder.release import callees, history
from repo_builder.release.manifest import Manifest
from repo_builder.workspace import Workspace


def staying(survey: Survey, main: str | None, options: BuildOptions) -> list[str]:
    """The callees whose releases stay, since others call them too and their originals are unchanged."""
    promoted = callees.promoted_in(options.output)
    names: list[str] = []
    for name in survey.names:
        is_shared = name != main and _other_callers(name, survey, promoted)
        is_settled = all(callee in names for callee in survey.calls.required_by(name))
        if is_shared and is_settled and _is_unchanged(name, survey, promoted):
            with contextlib.suppress(RepoBuilderError):  # a damaged one is made again
                history.promoted(Workspace(options.output, name))
                names.append(name)
    return names


def callers_to_check_again(survey: Survey, main: str | None, options: BuildOptions) -> list[str]:
    """Those whose callees may change now. One whose original is gone, or has changed too, cannot be judged."""
    promoted = callees.promoted_in(options.output)
    left_alone: Collection[str] = staying(survey, main, options)
    if main and main != options.name:  # under its new name, it replaces nothing of that one
        left_alone = [*left_alone, main]
    again = []
    for name in [name for name in survey.names if name not in left_alone]:
        for caller in _other_callers(name, survey, promoted):
            if caller in survey.originals.names and _is_unchanged(caller, survey, promoted):
                again.append(caller)
            elif not (options.force or _is_unchanged(name, survey, promoted)):
                raise UsageError(
                    f"this would change {name}, which {caller} in {options.output} calls too. Adopt a whole repository "
                    "that has both, choose another --output, or pass --force."
                )
    return list(dict.fromkeys(again))


def _other_callers(name: str, survey: Survey, promoted: Mapping[str, Manifest]) -> list[str]:
    calls = {caller: record.requires for caller, record in promoted.items()}
    return callees.callers_of(name, calls, apart_from=[*survey.names, survey.samples.options.name])


def _is_unchanged(name: str, survey: Survey, promoted: Mapping[str, Manifest]) -> bool:
    return name in promoted and promoted[name].adopted_from == survey.originals.copy_of(name).digest
