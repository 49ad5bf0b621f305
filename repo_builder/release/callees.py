"""Models that call others which have names and releases of their own. Nothing here writes."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.release import manifest
from repo_builder.release.manifest import Manifest

#: By name, each model of a repository, store or server, with all the models that it requires.
Calls = Mapping[str, Collection[str]]


def promoted_in(repository: Path) -> dict[str, Manifest]:
    records = {}
    for file in sorted(repository.glob(f"*/{manifest.FILE}")):
        with contextlib.suppress(UsageError):  # it is someone else's file
            records[file.parent.name] = manifest.decode(file)
    return records


def calls_in(repository: Path) -> Calls:
    return {name: record.requires for name, record in promoted_in(repository).items()}


def callers_of(name: str, calls: Calls, *, apart_from: Collection[str] = ()) -> list[str]:
    return [caller for caller, required in calls.items() if name in required and caller not in apart_from]


def to_restore(
    old: Manifest,
    present: Mapping[str, str | None],
    calls: Calls,
    record_of: Callable[[str, str | None], Manifest | None],
    force: bool,
) -> dict[str, Manifest]:
    """The releases of its callees that must come back with an old release, each after those that it calls.

    `present` has the id of the release that each callee has now, and `record_of` finds one by name and id.
    A callee that other models call too is never changed for this one's sake.
    """
    restored = {}
    for name, wanted_id in old.requires.items():
        if present.get(name) == wanted_id:
            continue
        wanted = record_of(name, wanted_id)
        others = callers_of(name, calls, apart_from=[old.model, *old.requires])
        if wanted and not (others and present.get(name)):
            restored[name] = wanted
        elif not (force or answer_alike(wanted, record_of(name, present.get(name)))):
            raise _refusal(old, name, wanted, others)
    return restored


def answer_alike(first: Manifest | None, second: Manifest | None) -> bool:
    """Whether both passed the strict gate against the same original, so that only their tuning differs."""
    if not (first and second and first.adopted_from):
        return False
    return first.adopted_from == second.adopted_from and first.precision == second.precision == "fp32"


def _refusal(old: Manifest, name: str, wanted: Manifest | None, others: list[str]) -> UsageError:
    checked_with = f"release {old.version} of {old.model} was checked with"
    or_force = f"or pass --force to leave {name} as it is."
    if not wanted:
        return UsageError(f"{checked_with} a release of {name} that is no longer kept. Choose another, {or_force}")
    return UsageError(
        f"{checked_with} release {wanted.version} of {name}, which {' and '.join(others)} would get too. Roll that "
        f"back first, with --name {name} --to-version {wanted.version}, {or_force}"
    )


def note_on_callers(name: str, calls: Calls, *, apart_from: Collection[str] = ()) -> list[str]:
    """For a model that has just been changed by itself."""
    if callers := callers_of(name, calls, apart_from=apart_from):
        return [f"{name} is called by {' and '.join(callers)}, so that changes too."]
    return []
