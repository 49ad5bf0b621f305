"""How large a replica must be to serve some releases, and how many replicas a load takes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repo_builder.errors import UsageError
from repo_builder.release.history import Release
from repo_builder.release.interface import CACHE_MIB
from repo_builder.release.manifest import Manifest
from repo_builder.system import files

#: The measured rate is a saturated server's. Replicas are sized, and scaled, to run at this share of it.
UTILISATION = 0.7
#: An engine that fetches its own weights, as vLLM does, has processes of its own. An estimate, in 512 MiB.
_ENGINE_RUNTIMES = 12
_MOST_REPLICAS = 10_000


@dataclass(frozen=True)
class Replica:
    cpus: int
    gpus: int
    memory_mib: int
    wanted_cpus: int  # what its busiest model's config keeps busy


def replica_for(releases: Sequence[Release], cpus: int | None, gpus: int | None) -> Replica:
    """`cpus` and `gpus` are the user's, if they state any.

    It is not all that the build's machine had: no node of that size could schedule it, let alone a second in a
    rollout. Nor is it larger than that machine, on which each model's rate was measured.
    """
    on_gpu = any(map(runs_on_a_gpu, releases))
    if gpus and not on_gpu:
        what = f"{releases[0]} runs" if len(releases) == 1 else "every model runs"
        raise UsageError(f"{what} on the CPU, so --gpus does not apply. Leave it out, or build on a GPU.")
    gpus = (gpus or 1) if on_gpu else 0
    wanted = [_busy_cores(release, gpus) for release in releases]
    largest_machine = max(release.manifest.server.cpus for release in releases)
    return Replica(cpus or min(sum(wanted), largest_machine), gpus, _memory_mib(releases), max(wanted))


def _busy_cores(release: Release, gpus: int) -> int:
    record = release.manifest
    copies = gpus if runs_on_a_gpu(release) else 1  # Triton puts its instances on each GPU
    busy = record.serving.instances * max(1, record.serving.threads) * copies + _stage_instances(record)
    return min(record.server.cpus, busy)


def _stage_instances(record: Manifest) -> int:
    stages = [step for step in record.steps if step.endswith((".pre", ".post"))]
    if record.serving.stages:
        return record.serving.stages.instances * len(stages)
    return len(stages)


def runs_on_a_gpu(release: Release) -> bool:
    """A build on a GPU machine may still promote a model that is served on its CPU."""
    record = release.manifest
    if any(path.endswith(".plan") for path in record.files):  # a hand-written config need not say where that runs
        return True
    groups = [group for name in (record.model, *record.steps) for group in release.config(name).instance_group]
    return any(group.kind == group.KIND_GPU or group.gpus for group in groups)


def rate_alone(release: Release, replica: Replica) -> float:
    """What it would serve if it had the replica to itself: its share of the rate that was measured."""
    record = release.manifest
    assert record.trial
    if runs_on_a_gpu(release):
        return record.trial.throughput * replica.gpus / max(1, record.server.gpus)
    return record.trial.throughput * min(1.0, replica.cpus / _busy_cores(release, replica.gpus))


def replicas_for(releases: Sequence[Release], targets: Mapping[str, float], replica: Replica) -> int:
    """Enough for all these rates at once. Each model has only its own instances, and all share the cores and GPUs."""
    cores = gpu_replicas = 0.0
    alone = []
    for release in releases:
        record = release.manifest
        if record.model not in targets:
            continue
        assert record.trial
        alone.append(targets[record.model] / rate_alone(release, replica))
        if runs_on_a_gpu(release):
            gpu_replicas += alone[-1]
        else:
            cores += targets[record.model] / record.trial.throughput * _busy_cores(release, replica.gpus)
    replicas = max(1, math.ceil(max([cores / replica.cpus, gpu_replicas, *alone]) / UTILISATION))
    if replicas > _MOST_REPLICAS:
        raise UsageError(f"--target-throughput would take {replicas:,} replicas. Give it in samples a second.")
    return replicas


def _memory_mib(releases: Sequence[Release]) -> int:
    """An estimate: the server, and each instance's weights twice over, as a load needs them."""
    mib = 2048 + sum(map(_model_mib, releases))
    if any(release.config().response_cache.enable for release in releases):
        mib += CACHE_MIB
    return 256 * math.ceil(mib / 256)


def _model_mib(release: Release) -> float:
    record = release.manifest
    size = record.fetched_bytes + sum(files.size_of(release.models / name) for name in (record.model, *record.steps))
    runtimes = record.serving.instances + _stage_instances(record)
    if record.fetched_bytes:
        runtimes += _ENGINE_RUNTIMES
    return 512 * runtimes + record.serving.instances * (2 * size + _engine_bytes(release)) / 2**20


def _engine_bytes(release: Release) -> int:
    """What each instance of a text generator takes beside its files, with its cache of keys and values."""
    record = release.manifest
    if not record.signature.kind.engine_batches:
        return 0
    facts = (release.models / record.model / str(record.version) / "generation.json").read_bytes()
    return int(json.loads(facts).get("working_bytes", 0))
