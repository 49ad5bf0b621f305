"""The repository that the build's server loads from: the trials, and the winner as it will be promoted."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from repo_builder import folders
from repo_builder.accuracy.gate import gates_of
from repo_builder.backends import BACKENDS
from repo_builder.domain import BuildResult, Candidate, ServingConfig, StageConfig
from repo_builder.domain.graph import Generated, Servable, Step, Written, core_of
from repo_builder.folders.placement import Placement
from repo_builder.lab import lint, warmups
from repo_builder.lab.faults import ServingFault
from repo_builder.triton import config
from repo_builder.triton.overlay import Overlay


@dataclass(frozen=True)
class Layout:
    """A servable on disk."""

    folders: list[Path]  # each after those that it calls, so the last is the one that clients call
    tuned: list[Path]  # of the models that do the work

    @property
    def name(self) -> str:
        return self.folders[-1].name


class Repository:
    def __init__(self, folder: Path, result: BuildResult, overlay: Overlay, samples: warmups.Requests) -> None:
        inner, whole = gates_of(result)
        self.folder = folder
        self.postponed = warmups.Postponed(folder)
        self._name = result.model
        self._chain = result.chain
        self._inner = inner.reference.signature
        self._whole = whole.reference.signature
        self._overlay = overlay
        self._samples = samples
        self._numbers = itertools.count(1)

    def servable(self, candidate: Candidate, serving: ServingConfig, requests: warmups.Requests) -> Servable:
        """Within its stages, if the config has `stages`."""
        inner = folders.servable_of(candidate, self._inner, serving, requests.get("model", ()))
        if not (serving.stages and self._chain):
            return inner
        return folders.within_stages(inner, self._chain, self._whole, serving.stages, requests)

    def stage_steps(self, stages: StageConfig) -> list[Step]:
        if not self._chain:
            return []
        return [step for step in folders.stage_steps(self._chain, stages, self._samples) if step]

    def write_trial(self, candidate: Candidate, serving: ServingConfig) -> Layout:
        """The candidate without its stages. Its steps are its own, so that they can be unloaded with it."""
        servable = self.servable(candidate, replace(serving, stages=None), self._samples)
        folder = self.folder / f"trial-{next(self._numbers)}-{candidate.name}"
        if self._chain:
            written = folders.write_step(Step("model", servable, tuned=True), folder, self._overlay)
        else:
            written = folders.write(servable, folder, self._overlay, is_trial=True)
        layout = self._linted(candidate, servable, written)
        self.postponed.take_out(written)
        return layout

    def write_stage(self, step: Step) -> str:
        """Returns its name. All candidates' trials share it."""
        folder = self.folder / f"trial-{folders.step_name(self._name, step, self._overlay)}"
        if not folder.exists():
            self.postponed.take_out(folders.write_step(step, folder, self._overlay))
        return folder.name

    def write_around(self, trial: str, candidate: Candidate, serving: ServingConfig) -> tuple[str, list[str]]:
        """An ensemble of the stages and a trial that is there already. Returns its name, and those of the stages."""
        assert serving.stages
        stages = {step.role: self.write_stage(step) for step in self.stage_steps(serving.stages)}
        folder = self.folder / f"ensemble-{next(self._numbers)}"
        graph = self.servable(candidate, serving, {})
        folders.write(graph, folder, self._overlay, is_trial=True, existing={"model": trial, **stages})
        return folder.name, list(stages.values())

    def write_final(
        self, candidate: Candidate, serving: ServingConfig, name: str, requests: warmups.Requests, placement: Placement
    ) -> Layout:
        """Exactly as it would be promoted."""
        if not candidate.max_batch:  # or it has a limit of its own
            serving = placement.as_promoted(serving)
        servable = self.servable(candidate, serving, requests)
        layout = self._linted(candidate, servable, folders.write(servable, self.folder / name, self._overlay))
        placement.finish(self.folder / name, is_original=isinstance(core_of(servable).config, Written))
        return layout

    def write_copy(self, release: Path) -> Layout:
        """Of a promoted model and its steps, under names of their own."""
        servable = folders.read(release)
        written = folders.write(servable, self.folder / f"promoted-{next(self._numbers)}", is_trial=True)
        self.postponed.take_out(written)
        return Layout(written, [folder for _, folder in folders.tuned_models(servable, written[-1])])

    def _linted(self, candidate: Candidate, servable: Servable, written: list[Path]) -> Layout:
        """Only a candidate that is one model has an artifact to hold its config to. Triton checks parts."""
        assert candidate.artifact
        tuned = folders.tuned_models(servable, written[-1])
        for model, folder in tuned:
            if isinstance(model.config, Generated) and model.config.purpose == "candidate":
                backend = BACKENDS[candidate.backend]
                if faults := lint.faults(config.read(folder), folder, backend, candidate.artifact, self._inner):
                    raise ServingFault("config", faults[0])
        return Layout(written, [folder for _, folder in tuned])
