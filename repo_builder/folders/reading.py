"""Read what is in a repository."""

from pathlib import Path

from repo_builder.domain.graph import Servable, TritonModel
from repo_builder.triton import config, fields, written


def read(folder: Path) -> Servable:
    """The model in `folder`, with all that it calls. It can be written again under any name."""
    configs = {one.name: fields.of(config.read(one)) for one in (folder, *steps_of(folder))}
    return written.servable_of(folder.name, configs, folder.parent)


def steps_of(folder: Path) -> list[Path]:
    """The folders of the models that the model in `folder` calls, each after those that it calls in turn."""
    folders = []
    for name in config.steps_of(config.read(folder)):
        step = folder.with_name(name)
        folders += [*steps_of(step), step]
    return list(dict.fromkeys(folders))


def tuned_models(servable: Servable, folder: Path) -> list[tuple[TritonModel, Path]]:
    """The models that do the work of a servable that was written to `folder`, each with its own folder."""
    if isinstance(servable, TritonModel):
        return [(servable, folder)]
    models = []
    for step, name in zip(servable.steps, config.steps_of(config.read(folder)), strict=True):
        if step.tuned:
            models += tuned_models(step.model, folder.with_name(name))
    return models
