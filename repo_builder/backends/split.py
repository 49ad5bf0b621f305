"""A model that cannot be converted whole: the user's own code on the `python` backend, around compiled parts."""

import copy
import json
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from repo_builder.backends import guards, onnx, python
from repo_builder.domain import Artifact, ServingConfig, Settings, Signature
from repo_builder.domain.graph import Generated, Step, TritonModel
from repo_builder.interfaces import Job, NotApplicable, ToServe
from repo_builder.system import files, stored
from repo_builder.worker import capture
from repo_builder.worker.portable import Sources

_FILE = "parts.json"
_Described = list[tuple[Signature, Artifact]]


def _write_files(job: Job, wanted: str) -> list[str]:
    """Each part is the `wanted` candidate of it or, if that failed its own gate, at full precision."""
    from repo_builder.runtime.parts import Host

    if wanted and not any(wanted in compiled.artifacts for compiled in job.parts):
        raise NotApplicable("no part passes its own gate in this precision")
    parts = []
    described = []
    names = []
    for number, compiled in enumerate(job.parts):
        artifact = guards.network_of(compiled.artifacts.get(wanted, compiled.artifacts[""]))
        role = f"part{number}"
        files.link_tree(artifact.folder, job.folder / role)
        part = copy.copy(compiled.part)
        part.optimise = artifact.optimise
        parts.append(part)
        within = Artifact(Path(role), artifact.inputs, artifact.outputs, optimise=artifact.optimise)
        described.append([stored.plain(replace(compiled.signature, layout={})), stored.plain(within)])
        names.append(compiled.name if wanted in compiled.artifacts else f"{compiled.name} (fp32)")
    (job.folder / _FILE).write_text(json.dumps(described))

    native = job.network.native
    sources = Sources()
    imported = capture.dump((Host(native.model, parts), native.classes), job.folder / "model.pkl", sources)
    python.write_pickled(
        job.folder,
        job.signature.layout,
        imported,
        sources.has_bytecode,
        uses_torch=True,
        has_parts=True,
        request_check=job.network.loaded_model.io.request_check,
    )
    return [f"Its compiled parts are {', '.join(names)}."]


def _describe(job: Job) -> Artifact:
    facts = {"parts": json.loads((job.folder / _FILE).read_text())}
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _served_as(model: ToServe) -> TritonModel:
    """Its parts run within its own process, unless they are "served" as models of their own."""
    calls = []
    if model.artifact.facts["served"]:
        described = TypeAdapter(_Described).validate_python(model.artifact.facts["parts"])
        calls = [_part(model, signature, artifact) for signature, artifact in described]
    return model.as_one_model(Settings({"INTRA_OP_THREAD_COUNT": str(model.serving.threads)}), calls)


def _part(host: ToServe, signature: Signature, artifact: Artifact) -> Step:
    """Fewer instances of a part than of the host, so that the hosts' calls meet in it.

    Each has one thread, since the idle threads of one part would spin while the next one works.
    """
    serving = ServingConfig(signature.batch_limit, (host.serving.instances + 1) // 2, threads=1)
    config = Generated(onnx.BACKEND.triton_name, serving, outputs=artifact.outputs)
    placed = replace(artifact, folder=host.artifact.folder / artifact.folder)
    return Step(artifact.folder.name, onnx.BACKEND.served_as(ToServe(placed, signature, config)))


BACKEND = replace(
    python.BACKEND,
    name="split",
    takes="parts",
    served_as=_served_as,
    making=replace(
        python.BACKEND.making,
        write_files=_write_files,
        describe=_describe,
        key=lambda job: [(part.name, [artifact.key for artifact in part.artifacts.values()]) for part in job.parts],
        of_parts=onnx.BACKEND.name,
        listed=False,
    ),
)
