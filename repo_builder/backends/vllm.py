"""Triton's `vllm` backend, behind a Python model that gives it the interface of the other engines."""

import json

from repo_builder.backends import engines, python
from repo_builder.domain import Artifact, ServingConfig, Signature, TensorSpec
from repo_builder.domain.graph import Generated, Step, TritonModel
from repo_builder.interfaces import (
    Backend,
    Job,
    Limits,
    Making,
    NotApplicable,
    OnServer,
    Packaging,
    TextGenerator,
    ToServe,
)
from repo_builder.runtime.generation import HUB_FILE

_FOLDER = "engine"
_FOLLOWED = {"repetition_penalty", "min_new_tokens", "top_p"}
# Those of the backend's tensors that are used. It would add the rest itself, if the server completed configs.
_FLAGS = ("stream", "exclude_input_in_output", "return_logprobs")
_INPUTS = (
    TensorSpec("text_input", "object", (1,)),
    TensorSpec("sampling_parameters", "object", (1,), optional=True),
    *(TensorSpec(name, "bool", (1,), optional=True) for name in _FLAGS),
)
_OUTPUTS = (TensorSpec("text_output", "object", (-1,)), TensorSpec("logprobs", "object", (-1,)))
#: vLLM is compiled against its image's torch, and tested with its transformers and NumPy. The front model uses those.
_NO_PINS = "# NVIDIA's vLLM image has all that this model needs. Install nothing over it.\n"

_GPU_SHARE = 0.9  # vLLM's own default
_WORKING_BYTES = 3 << 30  # an estimate for its activations and CUDA graphs
_USUAL_CONTEXT = 2048  # what vLLM allows a model that states no limit
_SHORTEST_CONTEXT = 1024  # that is worth serving, unless the model's own is shorter


def _write_files(job: Job, generator: TextGenerator) -> list[str]:
    """The backend takes a path in model.json from the server's working directory, so the weights cannot go along."""
    if generator.facts.kind != "decoder" or not generator.origin:
        raise NotApplicable("it is tried only for a decoder-only model that is given as hf:NAME")
    if setting := engines.unsupported_setting(job, generator, _FOLLOWED):
        raise NotApplicable(f"vLLM is not known to apply {setting} as transformers does")
    name, _, revision = generator.origin.removeprefix("hf:").partition("@")
    dtype = engines.dtype_of(job, generator)
    share = _gpu_share(job)
    context = _context_that_fits(generator, dtype, share, job.server.gpu_memory_mb)
    arguments = {
        "model": name,
        "revision": revision,
        "tokenizer_revision": revision,
        "dtype": dtype,
        "gpu_memory_utilization": share,
        "max_model_len": context,
        "trust_remote_code": job.options.trust_code,
        "generation_config": "vllm",  # each request states its settings, so it must add none of the model's
    }
    (job.folder / _FOLDER).mkdir()
    (job.folder / _FOLDER / "model.json").write_text(json.dumps(arguments))
    (job.folder / HUB_FILE).write_text(json.dumps({"model": name, "revision": revision}))
    engines.write(job, generator, "vllm", _NO_PINS, dtype=dtype, max_model_len=context)
    notes = [f"The server fetches {generator.origin} from the Hub when it loads, and takes {share:.0%} of a GPU."]
    if context != generator.facts.limit:
        notes.append(f"It refuses a request whose prompt and max_tokens come to over {context:,} tokens.")
    return notes


def _gpu_share(job: Job) -> float:
    """The share of the GPU's memory that vLLM takes as it starts."""
    allowed_mb = job.options.max_gpu_memory_mb
    total_mb = job.server.gpu_memory_mb
    if allowed_mb and total_mb and allowed_mb < total_mb:
        return round(_GPU_SHARE * allowed_mb / total_mb, 3)
    return _GPU_SHARE


def _context_that_fits(generator: TextGenerator, dtype: str, share: float, gpu_memory_mb: int | None) -> int:
    """vLLM does not start unless its share holds the weights, and the keys and values of one whole context."""
    limit = generator.facts.limit or _USUAL_CONTEXT
    if not gpu_memory_mb:
        return limit
    config = generator.model.config
    value_bytes = 4 if dtype == "float32" else 2
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * head_size * value_bytes
    weight_bytes = generator.model.num_parameters() * value_bytes
    budget = int(share * gpu_memory_mb) << 20
    fitting = int((budget - weight_bytes - min(_WORKING_BYTES, budget // 4)) // token_bytes)
    if fitting < min(limit, _SHORTEST_CONTEXT):
        raise NotApplicable(
            f"its {weight_bytes >> 20:,} MiB of weights leave no room for a context in {budget >> 20:,} MiB of the GPU"
        )
    return min(limit, fitting)


def _served_as(model: ToServe) -> TritonModel:
    signature = Signature(_INPUTS, _OUTPUTS, {"generation": {}}, 0, "")
    config = Generated("vllm", ServingConfig(0), device="model")
    engine = TritonModel(signature, model.artifact.folder / _FOLDER, config)
    return model.as_one_model(calls=[Step("part1", engine)])


BACKEND = Backend(
    name="vllm",
    triton_name="python",
    takes="hub writer",
    served_as=_served_as,
    making=Making(
        write_files=_write_files,
        describe=lambda job: Artifact(
            job.folder, job.signature.inputs, job.signature.outputs, {"fetches_weights": True}
        ),
        key=lambda job: (job.server.gpu_memory_mb, job.options.max_gpu_memory_mb),
        listed=False,
    ),
    limits=Limits(
        unsupported="unable to find backend library for backend 'vllm'",
        dtypes=python.BACKEND.limits.dtypes,
        devices=("gpu",),
        takes_any_call=True,
    ),
    on_server=OnServer(fills_the_gpu=True),
    packaging=Packaging(runs_code=True),
)
