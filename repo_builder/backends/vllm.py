"""Triton's `vllm` backend, behind a Python model that gives it the interface of the other engines."""

import json
from dataclasses import replace

from repo_builder.backends import engines, generation_exactness, python
from repo_builder.domain import Artifact, ServingConfig, Settings, Signature, Step, TensorSpec
from repo_builder.interfaces import Backend, Job, Limits, Making, NotApplicable, Packaging, Part, TextGenerator

_FOLDER = "engine"
_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_FOLLOWED = {"repetition_penalty", "min_new_tokens", "top_p"}
# Those of the backend's tensors that are used. It would add the rest itself, if the server completed configs.
_FLAGS = ("stream", "exclude_input_in_output", "return_num_output_tokens")
_INPUTS = (
    TensorSpec("text_input", "object", (1,)),
    TensorSpec("sampling_parameters", "object", (1,), optional=True),
    *(TensorSpec(name, "bool", (1,), optional=True) for name in _FLAGS),
)
_OUTPUTS = TensorSpec("text_output", "object", (-1,)), TensorSpec("num_output_tokens", "uint32", (-1,))


def _write_files(job: Job, writer: TextGenerator) -> list[str]:
    """The backend takes a path in model.json from the server's working directory, so the weights cannot go along."""
    if writer.facts.kind != "decoder" or not writer.origin:
        raise NotApplicable("it is tried only for a decoder-only model that is given as hf:NAME")
    if setting := generation_exactness.unsupported(writer, _FOLLOWED, job.precision):
        raise NotApplicable(f"vLLM is not known to apply {setting} as transformers does")
    name, _, revision = writer.origin.removeprefix("hf:").partition("@")
    arguments = {"model": name, "revision": revision, "tokenizer_revision": revision, "dtype": _TYPES[job.precision]}
    more: dict[str, object] = {
        "gpu_memory_utilization": 0.4,
        "trust_remote_code": job.gate.options.trust_code,
    }  # it is not alone there
    more["generation_config"] = "vllm"  # each request states its settings, so it must add none of the model's
    (job.folder / _FOLDER).mkdir()
    (job.folder / _FOLDER / "model.json").write_text(json.dumps(arguments | more))
    engines.write(job, writer, "vllm", _TYPES[job.precision], set())
    return [f"The server fetches {writer.origin} from the Hub when it loads."]


def _callees(artifact: Artifact, _: ServingConfig) -> list[Part]:
    signature = Signature(_INPUTS, _OUTPUTS, {"generation": {}}, 0, "")
    own = replace(artifact, folder=artifact.folder / _FOLDER, inputs=_INPUTS, outputs=_OUTPUTS, device="model")
    return [Part("vllm", Step("part1", signature, {}, {}, own), Settings(), ServingConfig(0))]


BACKEND = Backend(
    name="vllm",
    triton_name="python",
    takes="hub writer",
    callees=_callees,
    making=Making(
        write_files=_write_files,
        describe=lambda job: Artifact(
            job.folder, job.signature.inputs, job.signature.outputs, {"fetches_weights": True}
        ),
        listed=False,
    ),
    limits=Limits(
        unsupported="unable to find backend library for backend 'vllm'",
        dtypes=python.BACKEND.limits.dtypes,
        devices=("gpu",),
        takes_any_call=True,
    ),
    packaging=Packaging(runs_code=True),
)
