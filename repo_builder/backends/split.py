"""A model that cannot be converted whole: the user's own code on the `python` backend, around compiled parts."""

import copy
import json
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from repo_builder.backends import onnx, python
from repo_builder.domain import Artifact, ServingConfig, Signature, Step
from repo_builder.interfaces import Job, NotApplicable, Part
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
    parts, described = [], []
    for number, compiled in enumerate(job.parts):
        artifact = compiled.artifacts.get(wanted, compiled.artifacts[""])
        files.link_tree(artifact.folder, job.folder / f"part{number}")
        parts.append(part := copy.copy(compiled.part))
        part.optimise = artifact.optimise
        own = Artifact(Path(f"part{number}"), artifact.inputs, artifact.outputs, optimise=artifact.optimise)
        described.append([stored.plain(replace(compiled.signature, layout={})), stored.plain(own)])
    (job.folder / _FILE).write_text(json.dumps(described))
    native, sources = job.network.native, Sources()
    imported = capture.dump((Host(native.model, parts), native.classes), job.folder / "model.pkl", sources)
    python.write_pickled(
        job.folder, job.signature.layout, imported, sources.has_bytecode, uses_torch=True, has_parts=True
    )
    names = [compiled.name + " (fp32)" * (wanted not in compiled.artifacts) for compiled in job.parts]
    return [f"Its compiled parts are {', '.join(names)}."]


def _describe(job: Job) -> Artifact:
    facts = {"parts": json.loads((job.folder / _FILE).read_text())}
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _callees(artifact: Artifact, serving: ServingConfig) -> list[Part]:
    """Fewer instances of a part than of the host, so that the hosts' calls meet in it.

    Each has one thread, since the idle threads of one part would spin while the next one works.
    """
    parts = []
    for signature, own in (
        TypeAdapter(_Described).validate_python(artifact.facts["parts"]) if artifact.facts["served"] else ()
    ):
        config = ServingConfig(signature.batch_limit, (serving.instances + 1) // 2, threads=1)
        step = Step(own.folder.name, signature, {}, {}, replace(own, folder=artifact.folder / own.folder))
        parts.append(Part(onnx.BACKEND.triton_name, step, onnx.BACKEND.settings(own, "fp32", config), config))
    return parts


BACKEND = replace(
    python.BACKEND,
    name="split",
    takes="parts",
    callees=_callees,
    making=replace(
        python.BACKEND.making,
        write_files=_write_files,
        describe=_describe,
        key=lambda job: [(part.name, [artifact.key for artifact in part.artifacts.values()]) for part in job.parts],
        of_parts=onnx.BACKEND.name,
        listed=False,
    ),
)
