"""Lay out a model's folder as Triton reads it: config.pbtxt, the warm-up files and the version folder."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from repo_builder import kinds
from repo_builder.backends import BACKENDS
from repo_builder.domain import NATIVE_BACKEND, Candidate, Graph, ServingConfig, Signature, StageConfig, Step
from repo_builder.interfaces import Part
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.system import files, templating
from repo_builder.system.cache import key_of
from repo_builder.triton import config, platforms
from repo_builder.triton.client import COLUMNS_PARAMETER
from repo_builder.triton.warmup import Warmup


@dataclass(frozen=True)
class ModelFolder:
    candidate: Candidate
    signature: Signature
    serving: ServingConfig
    sample: Arrays  # to warm it up with, since Triton's own random data is raw bytes. Empty for no warm-up.
    longest: Arrays | None = None  # like the longest sample
    salt: str = ""  # for the names of steps: what else will be laid over their configs

    @classmethod
    def of_stage(cls, step: Step, stages: StageConfig, sample: Arrays, *, first: bool) -> ModelFolder:
        """Only the first step waits for company. A later one gets its requests a batch at a time."""
        serving = ServingConfig(step.signature.batch_limit, stages.instances, 1, stages.queue_delay_us * first, stages)
        return cls(
            Candidate(step.name, NATIVE_BACKEND, "fp32", artifact=step.artifact), step.signature, serving, sample
        )

    @property
    def warmups(self) -> list[Warmup]:
        """A GPU's libraries choose their kernels anew for each shape, and take their memory at the first large one."""
        assert self.candidate.artifact
        # Triton would send it without a state, or before they are loaded. And it would not wait for generated text.
        if self.signature.states or self._callees or self.signature.generates:
            return []
        rows = self.serving.max_batch_size
        first, longest = (take_rows(one, 0, 1) if rows else one for one in (self.sample, self.longest or {}))
        on_gpu = self.candidate.artifact.device == "gpu"
        warmups = [Warmup("sample", first), *[Warmup("largest", longest, rows or 1, 1)] * on_gpu]
        return [w for w in warmups if w.inputs and all(a.size for a in w.inputs.values())]  # Triton refuses a size of 0

    @property
    def _callees(self) -> Sequence[Part]:
        assert self.candidate.artifact
        return BACKENDS[self.candidate.backend].callees(self.candidate.artifact, self.serving)

    def config_text(self, name: str, callees: Sequence[str] = ()) -> str:
        artifact, precision, serving = self.candidate.artifact, self.candidate.precision, self.serving
        assert artifact
        backend, scheduling = BACKENDS[self.candidate.backend], kinds.of(self.signature).scheduling(serving)
        settings = backend.settings(artifact, precision, serving)
        ours = {} if serving.stages else config.own_parameters(self.signature, precision)
        ours |= {config.PARTS_PARAMETER: json.dumps(callees)} if callees else {}
        if self.signature.states and backend.limits.state_keeper == "triton":
            text = config.states_text(config.states(self.signature))
            scheduling = {block: {**fields, "state": text} for block, fields in scheduling.items()}
        elif self.signature.states:
            ours[config.STATE_PARAMETER] = json.dumps(config.states(self.signature))
        inputs = self.signature.on_the_wire(settings.inputs or self.signature.inputs)
        artifact = replace(artifact, outputs=self.signature.on_the_wire(artifact.outputs))
        settings = replace(settings, parameters=settings.parameters | ours, inputs=inputs)
        return config.render(name, backend.triton_name, artifact, serving, settings, scheduling, self.warmups)

    def step_name(self, ensemble: str, role: str) -> str:
        """One config governs all of a model's versions, so a changed step is a new model, under a name of its own."""
        assert self.candidate.artifact
        content = key_of(
            files.hashes(self.candidate.artifact.folder),
            self.config_text(role),
            _contents(self.warmups),
            *[self.salt] * bool(self.salt),
        )
        return f"{ensemble}.{content[:8]}.{role}"

    def _write_parts(self, folder: Path, parts: Sequence[Part]) -> list[str]:
        """A trial's parts are its own, so that they can be unloaded with it."""
        names = []
        for part in parts:
            artifact, signature = part.step.artifact, part.step.signature
            assert artifact
            serving = part.serving or self.serving
            settings = replace(part.settings, inputs=signature.inputs)
            scheduling = kinds.of(signature).scheduling(serving) if part.merges else {}
            warmups = [replace(warmup, inputs=part.warm(warmup.inputs)) for warmup in self.warmups if part.warm]
            render = partial(config.render, backend=part.triton_name, artifact=artifact, serving=serving)
            render = partial(render, settings=settings, scheduling=scheduling, warmups=warmups)
            content = key_of(
                files.hashes(artifact.folder), render(part.step.name), *filter(None, (_contents(warmups), self.salt))
            )
            names.append(f"{folder.name}.{content[:8]}.{part.step.name}")
            shutil.rmtree(home := folder.with_name(names[-1]), ignore_errors=True)
            files.link_tree(artifact.folder, home / "1")
            _write_warmups(home, warmups)
            (home / "config.pbtxt").write_text(render(home.name), encoding="ascii")
            if settings.platform:
                (home / "configs").mkdir()
                text = config.unparse(platforms.for_embedded(config.read(home)))
                (home / "configs" / f"{platforms.EMBEDDED_CONFIG}.pbtxt").write_text(text, encoding="ascii")
        return names

    def write(self, folder: Path) -> Any:
        """Write the model that `folder` names, as version 1, and return its config as Triton will read it."""
        artifact = self.candidate.artifact
        assert artifact
        if lay_out := BACKENDS[self.candidate.backend].lay_out:
            lay_out(artifact, self.serving, folder, self.salt)
            # Its signature has the shapes on the wire, so a tensor that it reshapes is no column of ours.
            ours = config.own_parameters(self.signature, self.candidate.precision) | {COLUMNS_PARAMETER: "[]"}
            _add_parameters(folder, ours)
            return config.read(folder)
        if parts := BACKENDS[self.candidate.backend].ensemble(artifact, self.candidate.precision, self.serving):
            graph, names = Graph(self.signature, tuple(part.step for part in parts)), self._write_parts(folder, parts)
            write_ensemble(folder, graph, names, self.serving.max_batch_size, self.candidate.precision)
            return config.read(folder)
        shutil.rmtree(folder, ignore_errors=True)
        files.link_tree(artifact.folder, folder / "1")
        for own in filter(None, (part.step.artifact for part in self._callees)):
            shutil.rmtree(folder / "1" / own.folder.relative_to(artifact.folder))
        _write_warmups(folder, self.warmups)
        text = self.config_text(folder.name, self._write_parts(folder, self._callees))
        (folder / "config.pbtxt").write_text(text, encoding="ascii")
        return config.parse(text)


def _contents(warmups: Sequence[Warmup]) -> list[bytes]:
    return [config.raw_bytes(array) for warmup in warmups for array in warmup.inputs.values()]


def _write_warmups(folder: Path, warmups: Sequence[Warmup]) -> None:
    for warmup in warmups:
        (folder / "warmup").mkdir(exist_ok=True)
        for number, array in enumerate(warmup.inputs.values()):
            (folder / "warmup" / warmup.file(number)).write_bytes(config.raw_bytes(array))


def write_ensemble(folder: Path, graph: Graph, models: Sequence[str], max_batch_size: int, precision: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "steps.json").write_text(json.dumps(models))  # Git, object stores and uploads lose an empty folder
    text = config.render_ensemble(folder.name, graph, models, max_batch_size, precision)
    (folder / "config.pbtxt").write_text(text, encoding="ascii")


def stamp_release(folder: Path) -> None:
    """Add an id of the model's files and config to that config, so a server can be asked which release it has."""
    digest = hashlib.sha256(json.dumps(files.hashes(folder)).encode()).hexdigest()[:16]
    _add_parameters(folder, {config.RELEASE_PARAMETER: digest})


def _add_parameters(folder: Path, parameters: Mapping[str, str]) -> None:
    with (folder / "config.pbtxt").open("a", encoding="ascii") as file:
        for key, value in parameters.items():
            file.write(f'parameters {{ key: "{key}" value {{ string_value: {templating.pbtxt(value)} }} }}\n')


def steps_of(folder: Path) -> list[Path]:
    """The folders of the models that the model in `folder` calls, and of those that they call."""
    called = [folder.with_name(name) for name in config.steps_of(config.read(folder))]
    return list(dict.fromkeys(inner for step in called for inner in (*steps_of(step), step)))
