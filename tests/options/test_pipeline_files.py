"""A pipeline as the project file states it, and how its steps are fitted together."""

import pytest
from helpers import write

from repo_builder.domain import Signature, TensorSpec
from repo_builder.domain.pipeline import wire
from repo_builder.errors import UsageError
from repo_builder.options import project
from repo_builder.options.pipeline import PipelineStep

pytestmark = pytest.mark.unit
MODELS = '[models]\nencode.model = "a.py"\nscore.model = "b.py"\n'
ENCODE = '{ model = "encode", inputs = { x = "query" }, outputs = { y = "vector" } }'
SCORE = '{ model = "score", inputs = { x = "vector" }, outputs = { y = "score" } }'
BACK = '{ model = "score", inputs = { x = "vector" }, outputs = { y = "query" } }'


def load(text, environment=None):
    return project.load(write("build-repo.toml", MODELS + text), environment)


def test_every_spelling_of_the_steps_gives_the_same_pipeline():
    inline = load(f"[pipelines.search]\nsteps = [{ENCODE}, {SCORE},]").models["search"]
    as_tables = """
[[Pipelines.search.Steps]]
Model = "encode"
Inputs.x = "query"
outputs = { "y" = "vector" }
[[Pipelines.search.Steps]]
model = "score"
[Pipelines.search.Steps.inputs]
x = "vector"
[Pipelines.search.Steps.outputs]
y = "score"
"""
    assert load(as_tables).models["search"] == inline
    assert inline.steps[1] == PipelineStep(2, "score", {"x": "vector"}, {"y": "score"})


def test_a_tensor_with_a_dot_in_its_name_needs_no_quotes():
    entry = load('[pipelines.p]\nsteps = [{ model = "encode", inputs = { batch.ids = "a", "batch.mask" = "b" } }]')
    assert entry.models["p"].steps[0].inputs == {"batch.ids": "a", "batch.mask": "b"}


def test_a_pipeline_takes_the_defaults_that_apply_to_it_and_its_environment():
    text = f"""
[defaults]
backends = "onnx"
args = {{ width = 3 }}
time_budget = 5
[pipelines.search]
steps = [{ENCODE}, {SCORE}]
[env.prod.pipelines.search]
min_cosine = 0.99
"""
    entry = load(text, "prod").models["search"]
    assert (entry.options["time_budget"], entry.options["min_cosine"], len(entry.steps)) == (5, 0.99, 2)
    assert ("backends" in entry.options, entry.options["model_args"]) == (False, {})


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("dataloader = 'q.npz'", "has no `steps`"),
        ("steps = []", "has no `steps`"),
        ("steps = ['encode']", "must be a list of tables"),
        ("steps = [{ inputs = { x = 'a' } }]", "step 1 of pipelines.search.steps names no model"),
        ("steps = [{ model = 'encod' }]", r"step 1 \(encod\) is not under \[models\]. Did you mean encode"),
        ("steps = [{ model = 'search' }]", r"step 1 \(search\) is not under \[models\]"),
        ("steps = [{ model = 'encode', input = { x = 'a' } }]", "unknown key input .* Did you mean inputs"),
        ("steps = [{ model = 'encode', inputs = ['x'] }]", "`inputs` must give the pipeline's name"),
        ("steps = [{ model = 'encode', outputs = { y = '' } }]", "`outputs` must give the pipeline's name"),
        (f"steps = [{ENCODE}]\nbackends = 'onnx'", "It is for one model"),
        (f"steps = [{ENCODE}, {ENCODE}]", r"step 1 \(encode\) and step 2 \(encode\) both give vector"),
        (f"steps = [{', '.join([ENCODE] * 65)}]", "over 64 steps"),
        (
            f"steps = [{ENCODE}, {BACK}]",
            r"cycle: step 1 \(encode\) gives vector to step 2 \(score\), and step 2 \(score\) gives query to step 1",
        ),
        (f"steps = [{ENCODE}]\n[pipelines.score]\nsteps = [{ENCODE}]", "has the name of a model"),
    ],
)
def test_a_wrong_pipeline_is_refused_as_the_file_is_read(table, cause):
    with pytest.raises(UsageError, match=cause):
        load(f"[pipelines.search]\n{table}")


def signature(inputs, outputs, batched=True):
    """Each tensor is (name, dtype, shape), and then its form if that is not NumPy's."""

    def tree(specs):
        nodes = [{"type": "tensor", "name": name, "form": (*form, "numpy")[0]} for name, _, _, *form in specs]
        return {"type": "dict", "keys": [node["name"] for node in nodes], "items": nodes}

    specs = [tuple(TensorSpec(*spec[:3]) for spec in side) for side in (inputs, outputs)]
    return Signature(*specs, {"call": tree(inputs), "result": tree(outputs)}, 8 if batched else 0, "")


ENCODER = signature([("x", "float32", (-1, -1))], [("y", "float32", (-1, 6)), ("n", "int64", (-1,))])
FIRST = PipelineStep(1, "encode", {"x": "query"}, {"y": "vector"})
SECOND = PipelineStep(2, "score", {"x": "vector"}, {"y": "score"})


def scorer(dtype="float32", shape=(-1, 6), **settings):
    return signature([("x", dtype, shape)], [("y", "float32", (-1,))], **settings)


def test_it_takes_what_no_step_gives_and_gives_what_no_step_takes_in_any_order():
    both = PipelineStep(1, "encode", {"x": "query"}, {"y": "vector", "n": "length"})
    wiring = wire([SECOND, both], {"encode": ENCODER, "score": scorer()})
    assert [step.step.model for step in wiring.steps] == ["encode", "score"]
    assert (list(wiring.inputs), list(wiring.outputs)) == (["query"], ["length", "score"])


def test_an_input_of_two_steps_has_the_sizes_that_either_fixes():
    beside = PipelineStep(2, "score", {"x": "query"}, {"y": "score"})
    wiring = wire([FIRST, beside], {"encode": ENCODER, "score": scorer()})
    assert wiring.inputs["query"].wire_shape == (-1, 6)


@pytest.mark.parametrize(
    ("second", "taker", "cause"),
    [
        (SECOND, scorer("float64"), r"step 1 \(encode\) gives it as y, float32 \[-1, 6\], and step 2 \(score\) takes"),
        (SECOND, scorer(shape=(-1, 5)), r"vector does not fit: step 1 .* step 2 \(score\) takes it as x, .*\[-1, 5\]"),
        (SECOND, scorer(shape=(-1, 6, 1)), "vector does not fit"),
        (PipelineStep(2, "score", {"x": "vectr"}), scorer(), r"step 2 \(score\) takes vectr, but step 1 \(encode\)"),
        (PipelineStep(2, "score", {"vector": "x"}), scorer(), r"step 2 \(score\) has no input vector, only x"),
        (PipelineStep(2, "score", {"x": "query"}), scorer("int64"), r"step 1 \(encode\) takes it as .* step 2"),
        (
            SECOND,
            signature([("x", "float32", (-1, 6)), ("k", "int64", (-1,))], [("y", "float32", (-1,))]),
            r"step 2 \(score\) also needs k",
        ),
        (
            PipelineStep(2, "score", {"x": "query"}, {"y": "tags"}),
            signature([("x", "float32", (-1, 6))], [("y", "object", (-1,), "json")]),
            r"step 2 \(score\) gives tags as JSON, .* step 1 \(encode\) gives vector",
        ),
    ],
)
def test_steps_that_do_not_fit_are_named(second, taker, cause):
    with pytest.raises(UsageError, match=cause):
        wire([FIRST, second], {"encode": ENCODER, "score": taker})
