"""An ensemble of copies of promoted models: each as its own build tuned it, or with the cores shared out anew.

They are copies so that rebuilding or rolling back a member cannot change a pipeline that was checked.
"""

import copy
import json
import math
import re
from dataclasses import replace

from repo_builder.domain import Artifact, ServingConfig
from repo_builder.domain.graph import Fields, Graph, Servable, TritonModel, Written
from repo_builder.interfaces import Backend, Job, Limits, Making, OnServer, Packaging, ToServe
from repo_builder.interfaces.pipeline import Member, Pipeline
from repo_builder.runtime.structure import DTYPES
from repo_builder.system import files, stored

_FACTS = "pipeline.json"
_OWN_FOLDER = "+pipeline"  # within the artifact. No member can have this name.
_THREADS = ("intra_op_thread_count", "INTRA_OP_THREAD_COUNT", "cpu_nthread")
#: These are for the model that clients call. The pipeline has its own.
_NOT_FOR_A_STEP = ("response_cache", "metric_tags")


def _write_files(job: Job, content: tuple[Pipeline, bool]) -> None:
    pipeline, shares_cores = content
    configs: dict[str, Fields] = {}
    for member in pipeline.members.values():
        for name, config in member.configs.items():
            files.link_tree(member.repository / name, job.folder / name)
            configs[name] = {key: value for key, value in config.items() if key not in _NOT_FOR_A_STEP}
        (job.folder / member.name / "manifest.json").unlink()  # the pipeline's own covers these files

    steps = [
        {
            "model_name": pipeline.members[step.step.model].name,
            "model_version": "-1",
            "input_map": {port.spec.name: name for name, port in step.takes},
            "output_map": {port.spec.name: name for name, port in step.gives},
        }
        for step in pipeline.wiring.steps
    ]
    version_folder = job.folder / _OWN_FOLDER / "1"
    version_folder.mkdir(parents=True)
    releases = {member.name: member.release_id for member in pipeline.members.values()}
    (version_folder / "members.json").write_text(json.dumps(releases))

    facts: Fields = {"configs": configs, "steps": steps, "max_batch": job.options.max_batch}
    if shares_cores:
        facts["shares"] = _shares_of_the_work(pipeline)
    else:
        facts["serving"] = stored.plain(_serving_as_built(pipeline, job))
    (job.scratch / _FACTS).write_text(json.dumps(facts))


def _shares_of_the_work(pipeline: Pipeline) -> dict[str, float]:
    """For each model that does a member's work, the share of a request's time that is spent in that member."""
    members = [pipeline.members[step.step.model] for step in pipeline.wiring.steps]
    total = sum(member.seconds_a_row for member in members)
    shares: dict[str, float] = {}
    for member in members:
        for name in _working_models(member):
            shares[name] = shares.get(name, 0.0) + member.seconds_a_row / total
    return shares


def _working_models(member: Member) -> list[str]:
    """Not its stages, guards and parts, which keep the settings that they were built with."""
    names = []
    for name, config in member.configs.items():
        is_a_helper = name != member.name and re.search(r"\.(pre|post|guard|verdict|part\d+)$", name)
        if not (is_a_helper or "ensemble_scheduling" in config):
            names.append(name)
    return names


def _serving_as_built(pipeline: Pipeline, job: Job) -> ServingConfig:
    """That of the member which takes the longest stands for them all."""
    slowest = max(pipeline.members.values(), key=lambda member: member.seconds_a_row)
    max_batch_size = job.options.max_batch if job.signature.batched else 0
    return ServingConfig(max_batch_size, slowest.serving.instances, slowest.serving.threads)


def _describe(job: Job) -> Artifact:
    facts = json.loads((job.scratch / _FACTS).read_text())
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _served_as(model: ToServe) -> Servable:
    from repo_builder.triton import written  # it brings gRPC, which the worker must not have

    facts = model.artifact.facts
    configs = copy.deepcopy(facts["configs"])
    for name, share in facts.get("shares", {}).items():
        _give_its_share(configs[name], share, model.serving)
    for config in configs.values():
        if "dynamic_batching" in config and model.serving.queue_delay_us:
            config["dynamic_batching"]["max_queue_delay_microseconds"] = model.serving.queue_delay_us
    ensemble = _ensemble_config(model, facts["steps"])
    graph = written.servable_of(_OWN_FOLDER, {**configs, _OWN_FOLDER: ensemble}, model.artifact.folder)
    assert isinstance(graph, Graph)
    own_config = Written(ensemble, precision=model.precision)
    origin = TritonModel(model.signature, model.artifact.folder / _OWN_FOLDER, own_config)
    return replace(graph, signature=model.signature, origin=origin)


def _give_its_share(config: Fields, share: float, serving: ServingConfig) -> None:
    """The search's instances are for the whole pipeline. Each step gets its share, rounded up so that none is idle."""
    config["instance_group"][0]["count"] = math.ceil(round(share * serving.instances, 1)) or 1
    for key in config.get("parameters", {}).keys() & _THREADS:
        config["parameters"][key] = {"string_value": str(serving.threads)}


def _ensemble_config(model: ToServe, steps: list[Fields]) -> Fields:
    from repo_builder.triton.client import COLUMNS_PARAMETER
    from repo_builder.triton.config import LAYOUT_PARAMETER, PRECISION_PARAMETER, Tensor

    signature = model.signature
    max_batch_size = model.serving.max_batch_size
    inputs = [Tensor.of(spec, max_batch_size > 0) for spec in signature.inputs]
    outputs = [Tensor.of(spec, max_batch_size > 0) for spec in signature.outputs]
    columns = [tensor.name for tensor in (*inputs, *outputs) if tensor.per_row_scalar]
    for_connect = {
        PRECISION_PARAMETER: model.precision,
        LAYOUT_PARAMETER: json.dumps(signature.layout),
        COLUMNS_PARAMETER: json.dumps(columns),
    }

    def listed(tensor: Tensor) -> Fields:
        return {"name": tensor.name, "data_type": tensor.data_type, "dims": [str(size) for size in tensor.dims]}

    return {
        "platform": "ensemble",
        "max_batch_size": max_batch_size,
        "input": [listed(tensor) for tensor in inputs],
        "output": [listed(tensor) for tensor in outputs],
        "ensemble_scheduling": {"step": steps},
        "parameters": {key: {"string_value": text} for key, text in for_connect.items()},
    }


BACKEND = Backend(
    name="pipeline",
    triton_name="python",  # what a server must be equipped for, if a member has a requirements.txt
    takes="members",
    served_as=_served_as,
    making=Making(write_files=_write_files, describe=_describe, listed=False),
    limits=Limits(dtypes=DTYPES | {"object"}),
    on_server=OnServer(shares_threads=True),
    packaging=Packaging(portable=False),
)
