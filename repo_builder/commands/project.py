"""Build a project's models, one after another. And start a project."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from repo_builder.commands.build import build
from repo_builder.domain import BuildResult
from repo_builder.errors import UsageError, as_known
from repo_builder.options import make_options
from repo_builder.options.project import FILE, Project
from repo_builder.options.values import flag
from repo_builder.system import templating
from repo_builder.triton import fields

log = logging.getLogger(__name__)
SCHEMA = "build-repo.schema.json"


def build_all(project: Project, names: Collection[str], flags: Mapping[str, Any]) -> Iterator[BuildResult]:
    """A model that fails has a result with the error. Each is built in the project's folder."""
    for place, table in project.configs.items():
        fields.checked(table, f"{project.file}: {place}")
    entries = project.chosen(names)
    checked = make_options({"name": "unnamed"}, flags).given
    stated = {name: checked[name] for name in flags}
    for_one_model = stated.keys() & {"name", "dataloader", "candidate", "report_dir"}
    if len(entries) > 1 and for_one_model:
        raise UsageError(f"{flag(min(for_one_model))} is for one model. Name that model, or put it in {FILE}.")
    for name, entry in entries.items():
        options = make_options(entry.options, stated, {"config": (*entry.options["config"], *stated.get("config", ()))})
        log.info("Building %s", name)
        here = Path.cwd()
        os.chdir(project.file.parent)
        try:
            result = build(entry.model, options)
        except Exception as raised:
            error = as_known(raised)
            log.debug("%s", error.details or "", exc_info=not error.details)
            log.warning("%s failed: %s", name, error)
            result = error.result or BuildResult(options.name, options.output, error=str(error))
        finally:
            os.chdir(here)
        yield result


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
