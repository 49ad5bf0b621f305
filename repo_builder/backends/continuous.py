"""transformers' own continuous batching, for a GPU where vLLM does not serve the model."""

from __future__ import annotations

from repo_builder.backends import engines, generation_cache, python
from repo_builder.interfaces import Backend, Job, Limits, Making, NotApplicable, Packaging, TextGenerator


def _write_files(job: Job, generator: TextGenerator) -> list[str]:
    import transformers

    if not hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size"):
        raise NotApplicable(f"transformers {transformers.__version__} has an older continuous batching")
    if generator.facts.kind != "decoder":
        raise NotApplicable("its running batch takes only a decoder-only model")
    if setting := engines.unsupported_setting(job, generator, {"top_p"}):
        raise NotApplicable(f"continuous batching is not known to apply {setting} as `generate` does")
    value_bytes = 4 if engines.dtype_of(job, generator) == "float32" else 2
    cache = generation_cache.cache_for(job, generator, generation_cache.key_shape(generator.model), value_bytes)
    engines.with_transformers(
        job,
        generator,
        "continuous",
        vocabulary=generator.model.config.vocab_size,
        cache_blocks=cache.blocks,
        working_bytes=cache.bytes if job.server.device == "cpu" else 0,
    )
    return [cache.note]


BACKEND = Backend(
    name="continuous",
    triton_name="python",
    takes="continuous writer",
    served_as=python.BACKEND.served_as,
    making=Making(
        write_files=_write_files,
        key=lambda job: (job.server.device, job.options.cache_mb),
        instead_of="vllm",
        listed=False,
    ),
    limits=Limits(dtypes=python.BACKEND.limits.dtypes, takes_any_call=True),
    packaging=Packaging(runs_code=True),
)
