"""Write a servable: for each of its models, config.pbtxt, the warm-up files and the version folder."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.domain.graph import Generated, Graph, Servable, Step, TritonModel, Written, steps_in
from repo_builder.folders import naming, overlaying, rendering
from repo_builder.folders.config_file import add_parameters, save_config, save_text
from repo_builder.system import files
from repo_builder.triton import config, fields, platforms, warmup
from repo_builder.triton.overlay import Overlay


def write(
    servable: Servable,
    folder: Path,
    overlay: Overlay | None = None,
    *,
    is_trial: bool = False,
    existing: Mapping[str, str] | None = None,
) -> list[Path]:
    """Write the model that `folder` names, with its steps beside it. Returns the folders, each after those it calls.

    A trial is only timed, so it gets no response cache or labels. `existing` has the names of those of its own steps
    that are in the repository already, by role.
    """
    writer = _Writer(overlay or Overlay(), is_trial)
    writer.write(servable, folder, _Place(is_outermost=True, is_tuned=True), existing or {})
    return writer.folders


def write_step(step: Step, folder: Path, overlay: Overlay) -> list[Path]:
    """Write one step of a trial by itself, so that several graphs can share it."""
    writer = _Writer(overlay, is_trial=True)
    writer.write(step.model, folder, _Place(is_outermost=False, is_tuned=step.tuned), {})
    return writer.folders


def stamp_release(folder: Path) -> None:
    """Add an id of the model's files and config to that config, so a server can be asked which release it has."""
    digest = hashlib.sha256(json.dumps(files.hashes(folder)).encode()).hexdigest()[:16]
    add_parameters(folder, {config.RELEASE_PARAMETER: digest})


def take_out_warmup(folder: Path) -> ModelConfig:
    """Returns the config as it was, for `warmup.send`."""
    parsed = config.read(folder)
    save_config(folder, warmup.left_out(parsed))
    return parsed


@dataclass(frozen=True)
class _Place:
    """Where a model stands in all that is served."""

    is_outermost: bool  # clients call it
    is_tuned: bool  # it does the work, or holds the step that does
    stem: str | None = None  # of its steps' names, under a written config


@dataclass
class _Writer:
    overlay: Overlay
    is_trial: bool
    folders: list[Path] = field(default_factory=list)

    def write(self, servable: Servable, folder: Path, place: _Place, existing: Mapping[str, str]) -> None:
        model = naming.as_one_model(servable)
        stem = place.stem
        if model and isinstance(model.config, Written) and not stem and steps_in(servable):
            stem = naming.shared_stem(folder.name, servable, self.overlay)

        names = []
        for step in steps_in(servable):
            if step.role in existing:
                names.append(existing[step.role])
                continue
            name = f"{stem}.{step.role}" if stem else naming.step_name(folder.name, step, self.overlay)
            names.append(name)
            if folder.with_name(name) not in self.folders:
                self.write(step.model, folder.with_name(name), _Place(False, place.is_tuned and step.tuned, stem), {})
            if step.tuned and model is None and not self.is_trial:  # a candidate within other steps has its own id
                stamp_release(folder.with_name(name))

        shutil.rmtree(folder, ignore_errors=True)
        _write_folder(servable, folder, names)
        if place.is_tuned:
            overlaying.apply_fields(self.overlay, folder, is_outermost=place.is_outermost, is_trial=self.is_trial)
        overlaying.apply_warmups(self.overlay, folder)
        if _needs_embedded_config(model, folder):  # last, so that the user's fields are gated there too
            _write_embedded_config(folder)
        self.folders.append(folder)


def _write_folder(servable: Servable, folder: Path, step_names: Sequence[str]) -> None:
    model = naming.as_one_model(servable)
    if model and isinstance(model.config, Written):
        _write_as_written(servable, model.files, model.config, folder, step_names)
    elif isinstance(servable, Graph):
        _write_ensemble(servable, folder, step_names)
    else:
        assert isinstance(servable.config, Generated)
        _write_generated(servable, servable.config, folder, step_names)


def _write_ensemble(graph: Graph, folder: Path, step_names: Sequence[str]) -> None:
    (folder / "1").mkdir(parents=True)
    # Git, object stores and uploads would lose the version folder if it were empty.
    (folder / "1" / "steps.json").write_text(json.dumps(step_names))
    save_text(folder, rendering.ensemble_text(folder.name, graph, step_names))


def _write_generated(model: TritonModel, generated: Generated, folder: Path, callees: Sequence[str]) -> None:
    files.link_tree(model.files, folder / "1")
    for name in model.left_out:
        shutil.rmtree(folder / "1" / name)
    for step in model.calls:
        callee = naming.as_one_model(step.model)
        if callee and callee.files.is_relative_to(model.files):  # they are in the callee's own folder now
            shutil.rmtree(folder / "1" / callee.files.relative_to(model.files))
    for request in generated.warmups:
        (folder / "warmup").mkdir(exist_ok=True)
        for number, array in enumerate(request.inputs.values()):
            (folder / "warmup" / request.file(number)).write_bytes(config.raw_bytes(array))
    save_text(folder, rendering.model_text(folder.name, model.signature, generated, callees))


def _write_as_written(servable: Servable, source: Path, written: Written, folder: Path, names: Sequence[str]) -> None:
    """Only the names change: its own, and those of the models that it calls."""
    files.link_tree(source, folder)
    parsed = fields.message(written.fields)
    parsed.name = folder.name
    if isinstance(servable, Graph):
        for step, name in zip(parsed.ensemble_scheduling.step, names, strict=True):
            step.model_name = name
    elif names:
        parsed.parameters[config.PARTS_PARAMETER].string_value = json.dumps(names)
    save_config(folder, parsed)
    if written.is_candidate:
        add_parameters(folder, rendering.adopted_parameters(servable.signature, written.precision))


def _embedded_config(folder: Path) -> Path:
    return folder / "configs" / f"{platforms.EMBEDDED_CONFIG}.pbtxt"


def _needs_embedded_config(model: TritonModel | None, folder: Path) -> bool:
    """The embedded server is too old to know a newer platform, so it reads a second config."""
    if model and isinstance(model.config, Generated):
        return bool(model.config.settings.platform)
    return _embedded_config(folder).exists()


def _write_embedded_config(folder: Path) -> None:
    file = _embedded_config(folder)
    file.parent.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)  # it may be a link to a release's own
    file.write_text(config.unparse(platforms.for_embedded(config.read(folder))), encoding="ascii")
