"""`Backend.settings`, `ensemble` and `callees`, until every backend has moved to `served_as`."""

from dataclasses import dataclass
from typing import Any

from repo_builder.domain import graph
from repo_builder.domain.candidate import Artifact, ServingConfig, Settings
from repo_builder.domain.signature import Signature


@dataclass(frozen=True)
class Step:
    name: str
    signature: Signature
    takes: dict[str, str]
    gives: dict[str, str]
    artifact: Artifact


@dataclass(frozen=True)
class Part:
    triton_name: str
    step: Step
    settings: Settings
    serving: ServingConfig | None = None


def adapt(backend: Any, default: Any) -> None:
    def step(part: Part, model: Any, tuned: bool) -> graph.Step:
        old = part.step
        serving = part.serving or model.serving
        config = graph.Generated(part.triton_name, serving, part.settings, device=old.artifact.device)
        served = graph.TritonModel(old.signature, old.artifact.folder, config)
        return graph.Step(old.name, served, old.takes, old.gives, tuned)

    def served_as(model: Any) -> Any:
        settings = stated(model.artifact, model.precision, model.serving) if stated else Settings()
        parts = backend.ensemble(model.artifact, model.precision, model.serving)
        if parts and callable(parts[0]):
            return parts[0](model, settings)
        if parts:
            return model.as_steps(*(step(part, model, True) for part in parts), settings=settings)
        calls = [step(part, model, False) for part in backend.callees(model.artifact, model.serving)]
        return model.as_one_model(settings, calls)

    stated = backend.settings
    if backend.served_as is default:
        object.__setattr__(backend, "served_as", getattr(stated, "served_as", served_as))
    elif stated is None:  # for a backend that takes this one's `settings`
        object.__setattr__(backend, "settings", lambda *_: None)
        backend.settings.served_as = backend.served_as
