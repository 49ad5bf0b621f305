"""Tree ensembles, for Triton's `fil` backend.

FIL takes one float32 matrix and gives another, under names of its own. So a candidate is an ensemble: an ONNX graph
makes the matrix from the model's inputs, and another makes its outputs from FIL's scores.
"""

from dataclasses import replace

from repo_builder.backends import onnx
from repo_builder.domain import Artifact, ServerInfo, ServingConfig, Settings, Signature, Step, TensorSpec
from repo_builder.interfaces import Backend, Job, Limits, Making, NotApplicable, OnServer, Packaging, Part, Trees

_INPUT, _OUTPUT = "input__0", "output__0"
_FEATURES, _SCORES = "trees.features", "trees.scores"


def _sides(inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...], widths: list[int]) -> dict[str, Signature]:
    features, scores = (TensorSpec(n, "float32", (-1, w)) for n, w in zip((_FEATURES, _SCORES), widths, strict=True))
    sides = {
        "features": (inputs, (features,)),
        "trees": ((replace(features, name=_INPUT),), (replace(scores, name=_OUTPUT),)),
        "answers": ((scores,), outputs),
    }
    return {name: Signature(*tensors, {}, 1, "") for name, tensors in sides.items()}


def _write_files(job: Job, trees: Trees) -> None:
    from repo_builder.backends.onnx import graphs

    if not job.signature.batched or (
        job.network.loaded_model.code.hooks.keys() & {"get_preprocess", "get_postprocess"}
    ):
        raise NotApplicable("it is tried only for a batched model with no pre- or postprocess function")
    sides = _sides(job.signature.inputs, job.signature.outputs, [trees.features, trees.scores])
    for name in sides:
        (job.folder / name).mkdir()
    for name, graph in (("features", trees.before), ("answers", trees.after)):
        graphs.save_as(graph, sides[name], job.folder / name / onnx.FILE)
    (job.folder / "trees/checkpoint.tl").write_bytes(trees.checkpoint)
    (job.folder / "widths.txt").write_text(f"{trees.features} {trees.scores}")


def _describe(job: Job) -> Artifact:
    widths = list(map(int, (job.folder / "widths.txt").read_text().split()))
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, {"widths": widths})


def _ensemble(artifact: Artifact, _: str, serving: ServingConfig) -> list[Part]:
    widths, parts = artifact.facts["widths"], []
    parameters = {
        "model_type": "treelite_checkpoint",
        # Scores as the model ends, with no class chosen. Before 25.09, is_classifier was called output_class.
        "is_classifier": "false",
        "output_class": "false",
        "predict_proba": "true" if widths[1] > 1 else "false",
        "cpu_nthread": str(serving.threads),
    }
    shared = {_INPUT: _FEATURES, _OUTPUT: _SCORES}
    for name, signature in _sides(artifact.inputs, artifact.outputs, widths).items():
        is_trees = signature.inputs[0].name == _INPUT and name == "trees"
        own = Artifact(artifact.folder / name, signature.inputs, signature.outputs)
        takes, gives = (
            {s.name: shared[s.name] if is_trees else s.name for s in side} for side in (own.inputs, own.outputs)
        )
        step = Step(name, signature, takes, gives, replace(own, device=artifact.device) if is_trees else own)
        settings = Settings(parameters if is_trees else {"intra_op_thread_count": "1"})
        parts.append(Part("fil" if is_trees else onnx.BACKEND.triton_name, step, settings))
    return parts


def _obstacle(server: ServerInfo) -> str | None:
    return "the embedded server has no FIL backend; NVIDIA's image has" if server.kind == "embedded" else None


BACKEND = Backend(
    name="fil",
    triton_name="fil",
    takes="trees",
    ensemble=_ensemble,
    making=Making(write_files=_write_files, describe=_describe, listed=False),
    limits=Limits(obstacle=_obstacle, dtypes=onnx.BACKEND.limits.dtypes),
    on_server=OnServer(instance_bytes=100 << 20),
    packaging=Packaging(data_files=r"widths\.txt|trees/checkpoint\.tl|(features|answers)/model\.onnx"),
)
