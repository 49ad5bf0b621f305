"""All that a candidate must pass on the build's server: its own gate and, within an ensemble, the end-to-end one."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Candidate, ServingConfig
from repo_builder.inspection.hooks import UserCheck
from repo_builder.lab.candidates import check_on_server
from repo_builder.lab.lab import Lab
from repo_builder.tuning.space import within_limit

# How PyTorch, ONNX Runtime, TensorRT and CUDA's libraries each say it.
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|failed to allocate memory|_ALLOC_FAILED", re.IGNORECASE)


@dataclass(frozen=True)
class Admission:
    lab: Lab
    inner: Gate
    whole: Gate
    user_check: UserCheck

    def first(self, candidate: Candidate, plain: ServingConfig) -> Candidate:
        """Under the plain config. Where a GPU's memory runs out, the candidate's largest batch is halved."""
        assert candidate.artifact
        # Only a torch module can be moved to a GPU by the Python backend.
        movable = candidate.backend != "python" or self.inner.reference.source in ("module", "torchscript")
        artifact = replace(candidate.artifact, device=self.lab.info.device if movable else "cpu")
        candidate = replace(candidate, artifact=artifact)
        while True:
            config = within_limit(plain, candidate)
            checked = self.check(candidate, config)
            ran_out = artifact.device == "gpu" and _OUT_OF_MEMORY.search(checked.reason or "")
            if not (ran_out and config.max_batch_size > 1):
                break
            candidate = replace(candidate, max_batch=config.max_batch_size // 2)
        if checked.passing and config.max_batch_size < plain.max_batch_size:
            note = f"The GPU's memory runs out at larger batches, so it takes at most {config.max_batch_size} rows."
            return replace(checked, notes=(*checked.notes, note))
        return checked

    def check(self, candidate: Candidate, config: ServingConfig, name: str | None = None) -> Candidate:
        inner, whole = self.inner.at(candidate.precision), self.whole.at(candidate.precision)
        if not config.stages:
            return check_on_server(self.lab, inner, self.user_check, candidate, config, name)
        alone = replace(config, stages=None)
        candidate = check_on_server(self.lab, inner, self.user_check, candidate, alone)
        if not candidate.passing:
            return candidate
        chained = check_on_server(self.lab, whole, self.user_check, replace(candidate, checks=()), config, name)
        if not chained.checks:  # it did not load
            return replace(chained, checks=candidate.checks)
        return candidate.checked(replace(chained.checks[0], stage="ensemble"))
