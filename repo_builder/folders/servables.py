"""What a candidate is served as, alone and between its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from repo_builder.backends import BACKENDS, guards
from repo_builder.domain import NATIVE_BACKEND, Artifact, Candidate, Chain, ServingConfig, Signature, Stage, StageConfig
from repo_builder.domain.graph import Generated, Graph, Servable, Step, Warmup, around
from repo_builder.interfaces import Backend, ToServe
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Arrays


def servable_of(
    candidate: Candidate, signature: Signature, serving: ServingConfig, requests: Sequence[Arrays] = ()
) -> Servable:
    """Every trial, gate and release gets its models from here, so a step that is put around the result is in them all.

    `requests` are to warm it up with: a typical one, and perhaps a longer.
    """
    assert candidate.artifact
    backend = BACKENDS[candidate.backend]
    config = _config(backend, candidate.artifact, signature, replace(serving, stages=None), requests)
    config = replace(config, purpose="candidate", precision=candidate.precision)
    return guards.guarded(backend.served_as(ToServe(candidate.artifact, signature, config)), candidate.artifact)


def within_stages(
    inner: Servable, chain: Chain, whole: Signature, stages: StageConfig, requests: Mapping[str, Sequence[Arrays]]
) -> Graph:
    """The ensemble of a model with pre- or post-processing. `requests` are to warm each stage up with, by its role."""
    before, after = stage_steps(chain, stages, requests)
    context = chain.post.context if chain.post else None
    return around(inner, before=before, after=after, signature=whole, context=context)


def stage_steps(
    chain: Chain, stages: StageConfig, requests: Mapping[str, Sequence[Arrays]]
) -> tuple[Step | None, Step | None]:
    """Only the first step waits for company. A later one gets its requests a batch at a time."""
    before = after = None
    if chain.pre:
        before = Step("pre", _stage_model(chain.pre, stages, requests.get("pre", ())))
    if chain.post:
        after = Step("post", _stage_model(chain.post, replace(stages, queue_delay_us=0), requests.get("post", ())))
    return before, after


def _stage_model(stage: Stage, stages: StageConfig, requests: Sequence[Arrays]) -> Servable:
    backend = BACKENDS[NATIVE_BACKEND]
    serving = ServingConfig(stage.signature.batch_limit, stages.instances, queue_delay_us=stages.queue_delay_us)
    config = _config(backend, stage.artifact, stage.signature, serving, requests)
    config = replace(config, purpose="stage", merges=stages.merge)
    return backend.served_as(ToServe(stage.artifact, stage.signature, config))


def _config(
    backend: Backend, artifact: Artifact, signature: Signature, serving: ServingConfig, requests: Sequence[Arrays]
) -> Generated:
    warmups = _warmups(requests, serving.max_batch_size, artifact.device) if signature.kind.has_warmup else ()
    return Generated(
        backend.triton_name,
        serving,
        device=artifact.device,
        outputs=artifact.outputs,
        state_keeper=backend.limits.state_keeper,
        warmups=warmups,
    )


def _warmups(requests: Sequence[Arrays], max_batch_size: int, device: str) -> tuple[Warmup, ...]:
    """From real requests, since Triton's own random data is raw bytes."""
    if max_batch_size:
        requests = [take_rows(request, 0, 1) for request in requests]
    warmups = []
    if requests:
        warmups.append(Warmup("sample", requests[0]))
    # A GPU's libraries choose their kernels anew for each shape, and take their memory at the first large one.
    if len(requests) > 1 and device == "gpu":
        warmups.append(Warmup("largest", requests[1], rows=max_batch_size or 1, count=1))
    return tuple(warmup for warmup in warmups if _triton_takes(warmup))


def _triton_takes(warmup: Warmup) -> bool:
    """It refuses a size of 0."""
    return bool(warmup.inputs) and all(array.size for array in warmup.inputs.values())
