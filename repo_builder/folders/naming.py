"""The names of steps. One config governs all of a model's versions, so a changed step must be a new model.

A name therefore has a hash of all that decides the step's folder. Releases hold these names: keep what is hashed.
"""

from repo_builder.domain.graph import Generated, Graph, Servable, Step, TritonModel, Written, steps_in
from repo_builder.folders import rendering
from repo_builder.system import files
from repo_builder.system.cache import key_of
from repo_builder.triton import config
from repo_builder.triton.overlay import Overlay

_DIGITS = 8


def step_name(parent: str, step: Step, overlay: Overlay) -> str:
    return f"{parent}.{_key(step.model, step.role, overlay)[:_DIGITS]}.{step.role}"


def shared_stem(name: str, servable: Servable, overlay: Overlay) -> str:
    """Under a written config, all steps have names that start with this, since two ensembles may share one."""
    return f"{name}.{_key_of_written(servable, overlay)[:_DIGITS]}"


def as_one_model(servable: Servable) -> TritonModel | None:
    """None for a graph that has no files of its own, only steps around another."""
    return servable.origin if isinstance(servable, Graph) else servable


def _key(servable: Servable, role: str, overlay: Overlay) -> str:
    model = as_one_model(servable)
    if model is None:
        assert isinstance(servable, Graph)
        names = [step_name(role, step, overlay) for step in servable.steps]
        return key_of(rendering.ensemble_text(role, servable, names))
    if isinstance(model.config, Written):
        return _key_of_written(servable, overlay)
    return _key_of_generated(model, model.config, role, overlay)


def _key_of_generated(model: TritonModel, generated: Generated, role: str, overlay: Overlay) -> str:
    content: list[object] = [files.hashes(model.files), rendering.model_text(role, model.signature, generated)]
    warmups = [config.raw_bytes(array) for warmup in generated.warmups for array in warmup.inputs.values()]
    if warmups or generated.purpose != "part":
        content.append(warmups)
    # Of the user's fields, only a warm-up can reach a stage.
    if overlay.stated and (generated.purpose != "stage" or overlay.warmups):
        content.append(overlay.key)
    return key_of(*content)


def _key_of_written(servable: Servable, overlay: Overlay) -> str:
    models = _by_folder_name(servable)
    hashes = {
        f"{name}/{path}": digest for name in sorted(models) for path, digest in files.hashes(models[name].files).items()
    }
    configs = {name: model.config.fields for name, model in models.items() if isinstance(model.config, Written)}
    return key_of(hashes, configs, overlay.key)


def _by_folder_name(servable: Servable) -> dict[str, TritonModel]:
    model = as_one_model(servable)
    models = {model.files.name: model} if model else {}
    for step in steps_in(servable):
        models |= _by_folder_name(step.model)
    return models
