"""The serving configs that the search may try."""

from collections.abc import Iterator
from dataclasses import replace

from repo_builder.domain import ServerInfo, ServingConfig, Signature
from repo_builder.options import BuildOptions

_GPU_THREADS = 4  # they only feed the GPU, and each is a core that a replica must ask for


def plain_config(signature: Signature, options: BuildOptions, server: ServerInfo) -> ServingConfig:
    threads = min(server.cpus, _GPU_THREADS) if server.device == "gpu" else server.cpus
    return ServingConfig(options.max_batch if signature.batched else 0, instances=1, threads=threads)


def climbs(options: BuildOptions, server: ServerInfo) -> bool:
    """Whether the search raises the batch and the load together."""
    return options.objective == "throughput" and bool(server.device == "gpu" or options.batch_limit)


def clients_for(config: ServingConfig, options: BuildOptions, server: ServerInfo) -> int:
    """In a climb, enough for each instance to have one batch running and one waiting."""
    if options.concurrency or not climbs(options, server):
        return options.clients
    return max(options.clients, 2 * config.batch * config.instances * max(1, server.gpus))


def merging_up_to(config: ServingConfig, size: int, plain: ServingConfig) -> ServingConfig:
    """A request of the largest size in --batch-sizes is always accepted, so below that only the merging is limited."""
    preferred = size if size < plain.max_batch_size else None
    return replace(config, max_batch_size=max(size, plain.max_batch_size), preferred_batch=preferred)


def could_be(config: ServingConfig, plain: ServingConfig, cpus: int, stages_can_merge: bool) -> bool:
    """Whether an earlier build's config is one that this build may promote."""
    if config.stages and config.stages.merge and not stages_can_merge:
        return False
    same_kind = (config.stages is None, not config.max_batch_size) == (plain.stages is None, not plain.max_batch_size)
    return same_kind and config.max_batch_size >= plain.max_batch_size and config.threads <= cpus


def layouts(plain: ServingConfig, server: ServerInfo, clients: int) -> Iterator[ServingConfig]:
    """Other ways to share out the cores or a GPU, likeliest first."""
    cpus = server.cpus
    if server.device == "gpu":  # a second instance copies and launches while the first computes
        for instances in (2, 4):
            if instances <= clients:
                yield replace(plain, instances=instances, threads=max(1, min(plain.threads, cpus // instances)))
        return
    most = min(cpus, clients)
    for instances in dict.fromkeys([most, *(n for n in (2, 4, 8, 16) if n < most)]):
        yield replace(plain, instances=instances, threads=cpus // instances)
    for threads in dict.fromkeys([1, max(1, cpus // 2)]):  # a small model loses more to threading than it gains
        yield replace(plain, threads=threads)


def batchings(config: ServingConfig, batch_limit: int, clients: int, compute_seconds: float) -> Iterator[ServingConfig]:
    """Other ways to form batches. The maximum may only rise."""
    if config.max_batch_size and clients > 1:
        for size in dict.fromkeys([config.max_batch_size, max(config.max_batch_size, min(batch_limit, clients))]):
            for wait in (0, _delay(compute_seconds)):
                yield replace(config, max_batch_size=size, queue_delay_us=wait)


def stagings(
    config: ServingConfig, can_merge: bool, cpus: int, clients: int, latency: float
) -> Iterator[ServingConfig]:
    """Other settings for an ensemble's stages."""
    if not config.stages or clients <= 1:
        return
    if can_merge:  # while the model has a queue, waiting for company costs nothing
        for delay in dict.fromkeys([_delay(latency), _delay(latency / 10)]):
            yield replace(config, stages=replace(config.stages, merge=True, queue_delay_us=delay))
    for instances in dict.fromkeys([min(2, cpus), min(cpus // 2, clients, 8) or 1]):
        yield replace(config, stages=replace(config.stages, instances=instances))


def _delay(compute_seconds: float) -> int:
    """A quarter of a call, in microseconds, to one digit."""
    microseconds = min(20_000, max(100, compute_seconds * 1e6 / 4))
    return int(float(f"{microseconds:.1g}"))
