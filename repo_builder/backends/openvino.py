"""OpenVINO GenAI's running batch, within Triton's `python` backend."""

from __future__ import annotations

import json

from repo_builder.backends import engines, generation_cache, python
from repo_builder.backends.requirements import requirements
from repo_builder.domain import ServerInfo
from repo_builder.interfaces import Backend, Job, Limits, Making, NotApplicable, Packaging, TextGenerator
from repo_builder.runtime.generation_paged_orders import MODEL_FILE
from repo_builder.system import files
from repo_builder.system.extras import required

_FOLLOWED = {"top_p", "min_new_tokens", "repetition_penalty"}
_QUANTISED_GROUP = 64  # in int8, this many of a layer's inputs share a scale, which is found as it runs
_PROCESS_BYTES = 256 << 20  # of the batch's own process, without the weights and the cache


def _write_files(job: Job, generator: TextGenerator) -> list[str]:
    if generator.facts.kind != "decoder":
        raise NotApplicable("its running batch takes only a decoder-only model")
    if setting := engines.unsupported_setting(job, generator, _FOLLOWED):
        raise NotApplicable(f"OpenVINO is not known to apply {setting} as transformers does")
    with required("generate", "OpenVINO GenAI"):
        from repo_builder.backends import openvino_full_cache, openvino_graph

    shape = generation_cache.key_shape(generator.model)
    cache = generation_cache.cache_for(job, generator, shape, value_bytes=4)
    in_int8 = job.precision == "int8"
    openvino_graph.save(generator.model, shape, job.folder / "model" / MODEL_FILE, in_int8=in_int8)
    engines.save_tokenizer(job, generator)
    engines.write(
        job,
        generator,
        "openvino",
        engines.pins(generator, "openvino_genai") + requirements({"openvino"}),
        vocabulary=generator.model.config.vocab_size,
        quantised_group=_QUANTISED_GROUP if in_int8 else 0,
        cache_blocks=cache.blocks,
        # The slower path lays out the weights once more.
        working_bytes=cache.bytes + files.size_of(job.folder / "model") + _PROCESS_BYTES,
    )
    if not in_int8:  # which has no tokens to be equal to
        openvino_full_cache.check(job, generator, json.loads((job.folder / "generation.json").read_bytes()))
    return [cache.note]


def _obstacle(server: ServerInfo) -> str | None:
    if server.device != "cpu":
        return "runs only on a CPU"
    return None


BACKEND = Backend(
    name="openvino",
    triton_name="python",
    takes="writer",
    served_as=python.BACKEND.served_as,
    making=Making(write_files=_write_files, key=lambda job: job.options.cache_mb, listed=False),
    limits=Limits(dtypes=python.BACKEND.limits.dtypes, takes_any_call=True, obstacle=_obstacle),
    packaging=Packaging(runs_code=True),
)
