"""What the build's models are warmed up with, and how a trial gets its warm-up."""

import math
from collections.abc import Iterable
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder import folders
from repo_builder.accuracy.cases import read_arrays
from repo_builder.accuracy.gate import gates_of
from repo_builder.domain import BuildResult, Case, Chain
from repo_builder.runtime.structure import Arrays
from repo_builder.triton import warmup
from repo_builder.triton.client import Model

#: For each of the roles "pre", "model" and "post": the requests to warm it up with.
Requests = dict[str, list[Arrays]]


def from_samples(result: BuildResult, *, on_gpu: bool) -> Requests:
    """The first sample, as each step gets it. On a GPU, the longest follows it to the model."""
    inner, whole = gates_of(result)
    if result.folder and result.chain and result.chain.post and result.chain.post.context:
        for_post = read_arrays(result.folder / Chain.POST_SAMPLE)
    else:
        for_post = inner.store.answer(inner.reference.samples[0])
    requests = {"pre": [whole.first_sample()], "model": [inner.first_sample()], "post": [for_post]}
    if on_gpu:
        requests["model"].append(inner.store.inputs(max(inner.reference.samples, key=_row_size)))
    return requests


def _row_size(case: Case) -> float:
    return sum(math.prod(shape) for shape in case.shapes) / max(1, case.rows)


class Postponed:
    """Trials' warm-ups, taken out of their configs to be sent as requests. `triton.warmup` says why."""

    def __init__(self, repository: Path) -> None:
        self._repository = repository
        self._configs: dict[str, ModelConfig] = {}  # by model, from before the warm-up was taken out

    def take_out(self, written: Iterable[Path]) -> None:
        for folder in written:
            self._configs[folder.name] = folders.take_out_warmup(folder)

    def has_any_for(self, model: Model) -> bool:
        names = [one.name for one in (model, *model.steps())]
        return any(self._configs[name].model_warmup for name in names if name in self._configs)

    def send(self, model: Model) -> None:
        """To the model and, in an ensemble, to its steps."""
        for step in model.config.ensemble_scheduling.step:
            self.send(model.client.model(step.model_name))
        if model.name in self._configs:
            folder = self._repository / model.name
            warmup.send(model, self._configs[model.name], lambda path: (folder / path).read_bytes())
