"""An estimator in the "onnx" and "trees" forms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import INDEXES_SAFELY, Exported, Job, NotApplicable, Trees
from repo_builder.runtime import frames
from repo_builder.runtime.estimator import Estimator
from repo_builder.runtime.frames import Form
from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators import allowed, parts
from repo_builder.sources.estimators.answers import Answers
from repo_builder.sources.estimators.columns import Column, columns_of, matrix, refuse_odd_numbers, unless_refused
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.sketch import Sketch
from repo_builder.system import extras

with extras.required("sklearn", "converting an estimator"):
    from repo_builder.sources.estimators import forests, predictors, trees

Inputs = Mapping[str, TensorSpec]  # by the names of their values
Outputs = list[tuple[str, str]]  # each value with its type
_FACTS: dict[str, object] = {INDEXES_SAFELY: True}  # these graphs fail only where they refuse


def exact(job: Job) -> Exported:
    g = Sketch()
    inputs, given = _inputs(g, job)
    answers = predictors.answers_of(g, parts.fitted(job.network.loaded_model.model), given, is_inner=False)
    return Exported(_finished(g, inputs, _outputs(g, job, answers)), facts=_FACTS)


def as_trees(job: Job) -> Exported:
    before = Sketch()
    after = Sketch()
    model = parts.fitted(job.network.loaded_model.model)
    if not trees.are_trees(parts.steps_of(model)[-1]):
        raise NotApplicable("it does not end in a tree ensemble")
    inputs, given = _inputs(before, job)
    last, given = predictors.last_step(before, model, given)
    forest = trees.read(last)
    if not trees.compares_in_float32(last):
        raise allowed.unknown(f"{parts.kind_of(last)} on FIL, which takes float32 where it compares in float64")
    if not trees.is_as_treelite_ends(last, forest):
        raise allowed.unknown(f"{parts.kind_of(last)} on FIL, which would give a class and no probabilities")
    features = trees.features(before, last, forest, given.columns, given.example)
    count = forests.score_count(forest)
    scores = after.name()
    outputs = _outputs(after, job, trees.from_scores(after, last, after.cast(scores, np.float64), count))
    first = _finished(before, inputs, [(features, "float32")])
    second = _finished(after, {scores: TensorSpec(scores, "float32", (-1, count))}, outputs)
    return Exported(Trees(first, forest.serialize_bytes(), second, forest.num_feature, count))


def by_library(job: Job) -> Exported:
    """By onnxmltools, for when Treelite cannot read the model."""
    with extras.required("sklearn", "converting an estimator"):
        import onnxmltools

    g = Sketch()
    inputs, given = _inputs(g, job)
    model = _plain_xgboost(parts.fitted(job.network.loaded_model.model), given)
    declared = [("X", onnxmltools.convert.common.data_types.FloatTensorType([None, len(given.columns)]))]
    graph = onnxmltools.convert_xgboost(model, initial_types=declared)
    if parts.booster_of(model) is model:
        refuse_odd_numbers(g, given.columns, np.float32, "XGBoost", takes_nan=True)
    values = g.include(graph, [matrix(g, given.columns, np.float32)])
    outputs = _as_outputs(g, job, [values[-1] if name == "probabilities" else values[0] for name in _wanted(job)])
    return Exported(_finished(g, inputs, outputs), facts=_FACTS)


def _plain_xgboost(model: Step, given: predictors.Given) -> Step:
    """The libraries' converters compute in float32, as only XGBoost does. skl2onnx also sends NaN the wrong way."""
    first, *others = allowed.steps_of(model)
    kind = parts.kind_of(first)
    booster = parts.booster_of(first)
    if others or parts.library_of(first) != "xgboost":
        raise allowed.unknown(f"{kind} by skl2onnx or onnxmltools")
    has_categories = "c" in (booster.feature_types or ()) or any(column.dtype == object for column in given.columns)
    if has_categories or booster.attr("best_iteration") or not frames.gap_name(getattr(first, "missing", None)):
        raise allowed.unknown(f"{kind} with categories, best_iteration or missing by onnxmltools")
    return first


def _finished(g: Sketch, inputs: Inputs, outputs: Outputs) -> ir.Model:
    """Each predictor has been given all its methods, and most go unused."""
    (first, dtype), *others = outputs
    return RemoveUnusedNodesPass()(g.model(inputs, [(unless_refused(g, first), dtype), *others])).model


def _inputs(g: Sketch, job: Job) -> tuple[Inputs, predictors.Given]:
    served = job.network.loaded_model.model
    inputs = {g.name(): spec for spec in job.signature.inputs}
    arrays = replace(job.network.native, model=lambda *args, **kwargs: [*args, *kwargs.values()]).call(job.example())
    if isinstance(served, Estimator):
        forms = list(served.forms.values())
        example = served.table(dict(zip(served.names, arrays, strict=True)))
    elif len(inputs) == 1:
        forms = [Form(job.signature.inputs[0].dtype)]
        example = arrays[0]
    else:
        raise NotApplicable("the method is given more than its table")
    columns = []
    for (value, spec), form in zip(inputs.items(), forms, strict=True):
        columns += _columns(g, value, spec, form)
    return inputs, predictors.Given(columns, example)


def _columns(g: Sketch, value: str, spec: TensorSpec, form: Form) -> list[Column]:
    if len(spec.shape) > 2 or -1 in spec.shape[1:]:
        raise NotApplicable(f"{spec.name} is not a table")
    if len(spec.shape) == 2:
        return columns_of(value, spec.shape[1], spec.dtype, form)
    value = g.Unsqueeze(value, [1])
    dtype = np.dtype(spec.dtype)
    if form.gap == frames.LOWEST and dtype.kind == "i":
        is_gap = g.Equal(g.cast(value, np.int64), int(np.iinfo(dtype).min))
        return columns_of(g.Where(is_gap, np.nan, g.cast(value, np.float64)), 1, np.float64, form)
    return columns_of(value, 1, dtype, form)


def _wanted(job: Job) -> list[str]:
    """What each output is."""
    served = job.network.loaded_model.model
    if isinstance(served, Estimator):
        return {"prediction": ["prediction"], "labels": ["label"]}.get(served.task, ["label", "probabilities"])
    if served.__name__ == "predict_proba":
        return ["probabilities"]
    if hasattr(served.__self__, "classes_"):
        return ["label"]
    return ["prediction"]


def _outputs(g: Sketch, job: Job, answers: Answers) -> Outputs:
    model = parts.fitted(job.network.loaded_model.model)
    values = []
    for name, spec in zip(_wanted(job), job.signature.outputs, strict=True):
        if name == "label":
            values.append(_labels(g, getattr(model, "classes_", None), answers.prediction, spec))
        elif name == "prediction":
            values.append(_prediction(g, answers, spec, model))
        elif answers.probabilities:
            values.append(answers.probabilities)
        else:
            raise allowed.unknown(f"the probabilities of {parts.kind_of(model)}")
    return _as_outputs(g, job, values)


def _prediction(g: Sketch, answers: Answers, spec: TensorSpec, model: Step) -> str:
    """A bare booster's own `predict` gives its scores, whatever its task."""
    if parts.booster_of(model) is not model or not answers.probabilities:
        return answers.prediction
    if len(spec.shape) > 1:
        return answers.probabilities
    return g.Gather(answers.probabilities, [1], axis=1)


def _labels(g: Sketch, classes: Array | list[Array] | None, positions: str, spec: TensorSpec) -> str:
    positions = g.cast(positions, np.int64)
    if classes is None:
        return positions
    if isinstance(classes, list):  # one set for each of several outputs
        starts = np.cumsum([0, *map(len, classes[:-1])])
        return g.Gather(np.array(np.concatenate(classes).tolist(), spec.dtype), g.Add(positions, starts))
    return g.Gather(np.array(classes.tolist(), spec.dtype), positions)


def _as_outputs(g: Sketch, job: Job, values: Sequence[str]) -> Outputs:
    outputs = []
    for value, spec in zip(values, job.signature.outputs, strict=True):
        if spec.dtype != "object":
            value = g.cast(value, spec.dtype)
        outputs.append((g.Reshape(value, [-1, *spec.shape[1:]]), spec.dtype))
    return outputs
