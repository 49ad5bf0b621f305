"""The build's own Triton, for a model with stages: a config that has `stages` serves the whole ensemble."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import BuildResult, Candidate, ServingConfig, Signature, StageConfig
from repo_builder.lab.lab import Lab
from repo_builder.runtime.structure import Arrays
from repo_builder.servers.server import Launcher
from repo_builder.system import files, templating
from repo_builder.system.cache import key_of
from repo_builder.triton import config
from repo_builder.triton.client import COLUMNS_PARAMETER, Model


def gates_of(result: BuildResult) -> tuple[Gate, Gate]:
    """A build's gate for the model itself, and its gate from end to end. Without stages they are the same."""
    assert result.reference and result.folder and result.options  # noqa: PT018
    whole = Gate(result.reference, CaseStore(result.folder / "cases"), result.options)
    if result.chain is None:
        return whole, whole
    return Gate(result.chain.reference, CaseStore(result.folder / "chain" / "cases"), result.options), whole


def open_lab(launcher: Launcher, folder: Path, result: BuildResult) -> Lab:
    """A lab in `folder` for a build's candidates."""
    gate, _ = gates_of(result)
    arguments = launcher, folder, gate.reference.signature, gate.first_sample(), gate.options.step_timeout
    return _EnsembleLab(result, *arguments) if result.chain else Lab(*arguments)


def steps_of(folder: Path) -> list[Path]:
    """The folders of the models that the model in `folder` calls."""
    parsed = config.parse((folder / "config.pbtxt").read_text(encoding="ascii"))
    return [folder.with_name(step.model_name) for step in parsed.ensemble_scheduling.step]


@dataclass(frozen=True)
class _Ensemble(Model):
    inner: str

    def statistics(self) -> Any:
        """An ensemble counts each request as one execution. Batches form in its model."""
        return self.client.statistics(self.inner)


class _EnsembleLab(Lab):
    def __init__(self, result: BuildResult, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert result.chain
        self._name, self._chain = result.model, result.chain
        self._inner, self._whole = gates_of(result)
        self._ensembles: dict[tuple[str, StageConfig], Model] = {}  # by the inner model's name, which no load reuses
        self._count = itertools.count(1)

    @contextlib.contextmanager
    def serving(self, candidate: Candidate, serving: ServingConfig, name: str | None = None) -> Iterator[Model]:
        stages, alone = serving.stages, replace(serving, stages=None)
        for stage in filter(None, (self._chain.pre, self._chain.post)):
            self.equip("python", stage.artifact.folder)
        step = self._step_name("model", candidate, self._signature, alone, self._sample) if stages and name else name
        with super().serving(candidate, alone, step) as model:
            if stages and (name or (model.name, stages) not in self._ensembles):
                folder = self.repository / (name or f"ensemble-{next(self._count)}")
                self._write(folder, model, stages)
                if name:
                    config.stamp_release(folder)
                served = self._load_model(folder.name)  # and with it the stages that are not loaded yet
                self._ensembles[model.name, stages] = _Ensemble(
                    model.client, folder.name, "", served.config, model.name
                )
            yield self._ensembles[model.name, stages] if stages else model

    def _step_name(
        self, role: str, candidate: Candidate, signature: Signature, serving: ServingConfig, sample: Arrays
    ) -> str:
        """One config governs all of a model's versions, so a changed step is a new model, under a name of its own."""
        assert candidate.artifact
        warmup = [config.raw_bytes(array) for array in sample.values()]
        text = config.render(role, candidate, signature, serving, sample)
        return f"{self._name}.{key_of(files.hashes(candidate.artifact.folder), text, warmup)[:8]}.{role}"

    def _write_stage(self, role: str, stages: StageConfig) -> str:
        stage, first = getattr(self._chain, role), self._inner.reference.samples[0]
        sample = self._whole.first_sample() if role == "pre" else self._inner.store.answer(first)
        candidate = Candidate(role, "python", "fp32", artifact=stage.artifact)
        # Only the first stage waits for company. The second gets its requests a batch at a time.
        delay = stages.queue_delay_us if role == "pre" else 0
        serving = ServingConfig(stage.signature.batch_limit, stages.instances, 1, delay, stages)
        folder = self.repository / self._step_name(role, candidate, stage.signature, serving, sample)
        if not folder.exists():
            config.write_model(folder, candidate, stage.signature, serving, sample)
        return folder.name

    def _write(self, folder: Path, model: Model, stages: StageConfig) -> None:
        whole, inner, chain = self._whole.reference.signature, self._signature, self._chain
        outside = [[spec.name for spec in specs] for specs in (whole.inputs, whole.outputs)]
        inside = [[spec.name for spec in specs] for specs in (inner.inputs, inner.outputs)]
        prefix = "model."
        while any(name.startswith(prefix) for names in outside for name in names):
            prefix = f"_{prefix}"
        takes = {own: prefix + own for own in inside[0]} if chain.pre else dict(zip(inside[0], outside[0], strict=True))
        gives = {own: prefix + own for own in inside[1]} if chain.post else {own: own for own in inside[1]}
        steps = [{"model": model.name, "inputs": takes, "outputs": gives}]
        if chain.pre:
            same = {name: name for name in outside[0]}
            steps.insert(0, {"model": self._write_stage("pre", stages), "inputs": same, "outputs": takes})
        if chain.post:
            same = {name: name for name in outside[1]}
            steps.append({"model": self._write_stage("post", stages), "inputs": gives, "outputs": same})

        batched = model.config.max_batch_size > 0
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "1").mkdir(parents=True)
        # Git, object stores and uploads all lose an empty folder.
        (folder / "1" / "steps.json").write_text(json.dumps([step["model"] for step in steps]))
        tensors = [config.tensor(spec, batched) for spec in (*whole.inputs, *whole.outputs)]
        plain = [replace(tensor, per_row_scalar=False) for tensor in tensors]
        parameters = config.own_parameters(whole, model.config.parameters[config.PRECISION_PARAMETER].string_value)
        parameters[COLUMNS_PARAMETER] = json.dumps([tensor.name for tensor in tensors if tensor.per_row_scalar])
        text = templating.render(
            "ensemble.pbtxt.j2",
            name=folder.name,
            max_batch_size=model.config.max_batch_size,
            inputs=plain[: len(whole.inputs)],
            outputs=plain[len(whole.inputs) :],
            steps=steps,
            parameters=parameters,
        )
        (folder / "config.pbtxt").write_text(text, encoding="ascii")
