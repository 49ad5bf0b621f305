"""Tree ensembles, for Triton's `fil` backend.

FIL takes one float32 matrix and gives another, under names of its own. So a candidate is an ensemble: an ONNX graph
makes the matrix from the model's inputs, and another makes its outputs from FIL's scores. If the first can refuse
a request, it sees each one alone, and so is the guard too.
"""

from repo_builder.backends import guards, onnx
from repo_builder.domain import Artifact, ServerInfo, Settings, Signature, TensorSpec
from repo_builder.domain.graph import Generated, Graph, Step, TritonModel, same_names
from repo_builder.interfaces import Backend, Job, Limits, Making, NotApplicable, OnServer, Packaging, ToServe, Trees

_FIL_INPUT, _FIL_OUTPUT = "input__0", "output__0"
_FEATURES, _SCORES = "trees.features", "trees.scores"
_CAN_FAIL = "can_fail"  # a fact, and while that is learned, a file in the job's scratch folder


def _matrix(name: str, width: int) -> tuple[TensorSpec]:
    return (TensorSpec(name, "float32", (-1, width)),)


def _write_files(job: Job, trees: Trees) -> None:
    from repo_builder.backends.guards import of_onnx
    from repo_builder.backends.onnx import graphs

    has_stages = job.network.loaded_model.code.hooks.keys() & {"get_preprocess", "get_postprocess"}
    if has_stages or not job.signature.batched:
        raise NotApplicable("it is tried only for a batched model with no pre- or postprocess function")
    if _target_count(trees) > 1:
        raise NotApplicable("FIL refuses a model with several targets")
    for role in ("features", "trees", "answers"):
        (job.folder / role).mkdir()
    before = Signature.of_part(job.signature.inputs, _matrix(_FEATURES, trees.features))
    after = Signature.of_part(_matrix(_SCORES, trees.scores), job.signature.outputs)
    graphs.save_as(trees.before, before, job.folder / "features" / onnx.FILE)
    graphs.save_as(trees.after, after, job.folder / "answers" / onnx.FILE)
    if of_onnx.with_checks_inside(job, job.folder / "features" / onnx.FILE):
        (job.scratch / _CAN_FAIL).touch()
    (job.folder / "trees/checkpoint.tl").write_bytes(trees.checkpoint)
    (job.folder / "widths.txt").write_text(f"{trees.features} {trees.scores}")


def _target_count(trees: Trees) -> int:
    import treelite

    header = treelite.Model.deserialize_bytes(trees.checkpoint).get_header_accessor()
    return int(header.get_field("num_target")[0])


def _describe(job: Job) -> Artifact:
    widths = [int(word) for word in (job.folder / "widths.txt").read_text().split()]
    facts = {"widths": widths, _CAN_FAIL: (job.scratch / _CAN_FAIL).exists()}
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _served_as(model: ToServe) -> Graph:
    features, scores = model.artifact.facts["widths"]
    inputs = model.artifact.inputs
    matrix = _matrix(_FEATURES, features)
    if model.artifact.facts.get(_CAN_FAIL):
        first = guards.checking_step("features", model.artifact, inputs, matrix, guards.serving_beside(model.serving))
    else:
        first = _onnx_step("features", model, inputs, matrix)
    return model.as_steps(
        first,
        _trees_step(model, features, scores),
        _onnx_step("answers", model, _matrix(_SCORES, scores), model.artifact.outputs),
    )


def _onnx_step(role: str, model: ToServe, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> Step:
    config = Generated(onnx.BACKEND.triton_name, model.serving, Settings({"intra_op_thread_count": "1"}))
    graph = TritonModel(Signature.of_part(inputs, outputs), model.artifact.folder / role, config)
    return Step(role, graph, same_names(inputs), same_names(outputs))


def _trees_step(model: ToServe, features: int, scores: int) -> Step:
    parameters = {
        "model_type": "treelite_checkpoint",
        # Scores as the model ends, with no class chosen. Before 25.09, is_classifier was called output_class.
        "is_classifier": "false",
        "output_class": "false",
        "predict_proba": "false",  # or FIL would put a softmax in place of a one-against-all model's sigmoids
        "cpu_nthread": str(model.serving.threads),
    }
    settings = Settings(parameters, squeezed=(_FIL_OUTPUT,) if scores == 1 else ())
    signature = Signature.of_part(_matrix(_FIL_INPUT, features), _matrix(_FIL_OUTPUT, scores))
    config = Generated(BACKEND.triton_name, model.serving, settings, device=model.artifact.device)
    trees = TritonModel(signature, model.artifact.folder / "trees", config)
    return Step("trees", trees, {_FIL_INPUT: _FEATURES}, {_FIL_OUTPUT: _SCORES}, tuned=True)


def _obstacle(server: ServerInfo) -> str | None:
    if server.kind == "embedded":
        return "the embedded server has no FIL backend; NVIDIA's image has"
    return None


BACKEND = Backend(
    name="fil",
    triton_name="fil",
    takes="trees",
    served_as=_served_as,
    making=Making(write_files=_write_files, describe=_describe, listed=False),
    limits=Limits(obstacle=_obstacle, dtypes=onnx.BACKEND.limits.dtypes),
    on_server=OnServer(instance_bytes=100 << 20),
    packaging=Packaging(data_files=r"widths\.txt|trees/checkpoint\.tl|(features|answers)/model\.onnx"),
)
