"""Build a project's models and pipelines, one after another. And start a project."""

import contextlib
import logging
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from repo_builder.commands.build import build
from repo_builder.commands.pipeline import BuiltModel, build_pipeline
from repo_builder.domain import BuildResult
from repo_builder.errors import UsageError, as_known
from repo_builder.options import BuildOptions, make_options
from repo_builder.options.pipeline import PipelineError
from repo_builder.options.project import FILE, NOT_FOR_PIPELINES, Entry, Project
from repo_builder.options.values import flag
from repo_builder.system import templating
from repo_builder.triton import fields

log = logging.getLogger(__name__)
SCHEMA = "build-repo.schema.json"
_FOR_ONE_MODEL = frozenset({"name", "dataloader", "candidate", "report_dir"})


def build_all(project: Project, names: Collection[str], flags: Mapping[str, Any]) -> Iterator[BuildResult]:
    """A model that fails has a result with the error. A pipeline's models are built before it, named or not.

    Steps that do not fit together are a fault in the project file. That is raised once all else is built.
    """
    for place, table in project.configs.items():
        fields.checked(table, f"{project.file}: {place}")
    chosen = project.chosen(names)
    checked = make_options({"name": "unnamed"}, flags).given
    stated = {name: checked[name] for name in flags}
    if len(chosen) > 1 and (for_one := stated.keys() & _FOR_ONE_MODEL):
        raise UsageError(f"{flag(min(for_one))} is for one model. Name that model, or put it in {FILE}.")

    built: dict[str, BuiltModel] = {}
    misfits = []
    for name in _with_members(chosen):
        entry = project.models[name]
        options = _options_for(entry, stated, is_chosen=name in chosen)
        log.info("Building %s", name)
        try:
            with _within(project.file.parent):
                result = build(entry.model, options) if entry.model else build_pipeline(entry.steps, options, built)
        except Exception as raised:
            error = as_known(raised)
            log.debug("%s", error.details or "", exc_info=not error.details)
            log.warning("%s failed: %s", name, error)
            result = error.result or BuildResult(options.name, options.output, error=str(error))
            if isinstance(error, PipelineError):
                misfits.append(f"[pipelines.{name}]: {error}")
        if entry.model and not result.error:
            built[name] = BuiltModel(entry.model, options, result)
        yield result
    if misfits:
        raise UsageError(f"{project.file}: {' '.join(misfits)}")


def _with_members(chosen: Mapping[str, Entry]) -> list[str]:
    """In the order to build them."""
    models = [name for name, entry in chosen.items() if not entry.steps]
    members = [step.model for entry in chosen.values() for step in entry.steps]
    return list(dict.fromkeys([*models, *members, *chosen]))


def _options_for(entry: Entry, flags: Mapping[str, Any], *, is_chosen: bool) -> BuildOptions:
    left_out: Collection[str] = ()
    if entry.steps:
        left_out = NOT_FOR_PIPELINES
    elif not is_chosen:
        left_out = _FOR_ONE_MODEL
    stated = {name: value for name, value in flags.items() if name not in left_out}
    return make_options(entry.options, stated, {"config": (*entry.options["config"], *stated.get("config", ()))})


@contextlib.contextmanager
def _within(folder: Path) -> Iterator[None]:
    here = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(here)


def init(folder: Path) -> list[Path]:
    """Returns the files that it wrote."""
    theirs_to_edit = [folder / FILE, folder / "ranker.py"]
    for file in theirs_to_edit:
        if file.exists():
            raise UsageError(f"{file} exists already, and is left as it is. Run build-repo init in another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(templating.FOLDER / SCHEMA, folder / SCHEMA)
        for file in reversed(theirs_to_edit):
            shutil.copyfile(templating.FOLDER / f"init-{file.name}.txt", file)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return [*theirs_to_edit, folder / SCHEMA]
