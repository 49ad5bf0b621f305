"""Every way to write a model file: loaders, labels, names, flags and --shape. Mostly the first stage alone."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, build_cli, cli, inspect, serve, write

import repo_builder
from repo_builder import UsageError

HEAD = "import numpy as np\nX = np.arange(1, 7, dtype='f4').reshape(2, 3) / 7\n"


def file_with(model, sample):
    return f"{HEAD}def get_model(): return {model}\ndef get_dataloader(): return [{sample}]\n"


def names(specs):
    return [spec.name for spec in specs]


@pytest.mark.parametrize(
    ("model", "sample", "inputs", "outputs"),
    [
        ("lambda x: x", "X", ["x"], ["output__0"]),
        ("lambda x: (x, None, x)", "2.5", ["x"], ["output__0", "output__1"]),
        ("lambda a, b: {'z': a, 'a': b}", "[X, X]", ["a", "b"], ["z", "a_out"]),
        ("lambda a, *, b: a + b", "dict(b=X, a=X)", ["a", "b"], ["output__0"]),
        ("lambda x: {'y': [x[0]['mask']]}", "([dict(mask=X)],)", ["x.0.mask"], ["y.0"]),
        ("lambda batch: batch['ids']", "dict(ids=X, other=X)", ["batch.ids", "batch.other"], ["output__0"]),
        ("lambda *parts: sum(parts)", "(X, X)", ["parts.0", "parts.1"], ["output__0"]),
        ("lambda **named: named['p'] - named['q']", "dict(p=X, q=X)", ["p", "q"], ["output__0"]),
        ("lambda x, mask, k=2: x * k", "(X, None)", ["x"], ["output__0"]),
        ("(lambda x, y: x, {'inputs': ['L', 'R'], 'outputs': ['O']})", "(X, X)", ["L", "R"], ["O"]),
        ("(lambda x, y: x, {'inputs': ['L', 'R']})", "dict(R=X, L=X)", ["L", "R"], ["output__0"]),
    ],
)
def test_tensors_are_named_after_the_call(model, sample, inputs, outputs):
    signature = inspect(file_with(model, sample))[0].signature
    assert (names(signature.inputs), names(signature.outputs)) == (inputs, outputs)


@pytest.mark.parametrize(
    ("model", "sample", "label", "inputs", "note"),
    [
        ("lambda x: x", "(X, np.array([0, 1]))", None, ["x"], "item 1 is used as its label"),
        ("lambda x: x", "dict(x=X, target=[0, 1])", None, ["x"], "no 'target'"),
        ("lambda a, b: a", "(dict(a=X, b=X), 'cat')", None, ["a", "b"], "item 1 is used as its label"),
        ("lambda a, b, c: a", "((X, X, X), 1)", None, ["a", "b", "c"], "item 1 is used as its label"),
        ("lambda a, b: a", "((X, X), np.array([0, 1]))", "1", ["a", "b"], None),
        ("lambda x, y=None: x", "(X, X)", None, ["x", "y"], "might be a label. If it is a label, pass --label 1"),
        ("lambda x, labels=None: x", "dict(x=X, labels=X)", None, ["x", "labels"], "pass --label labels"),
        ("lambda x, y=None: x", "(X, X)", "none", ["x", "y"], None),
        ("lambda x, y=None: x", "(X, X)", "-1", ["x"], None),
        ("lambda x: x", "(7, X)", "0", ["x"], None),
        ("lambda x, labels=None: x", "dict(x=X, labels=X)", "labels", ["x"], None),
    ],
)
def test_labels(model, sample, label, inputs, note):
    reference, _ = inspect(file_with(model, sample), label=label)
    assert names(reference.signature.inputs) == inputs
    assert [note in text for text in reference.notes] == ([True] if note else [])


def test_a_label_that_is_not_there():
    with pytest.raises(UsageError, match="Choose from: 0, 1, none"):
        inspect(file_with("lambda x: x", "(X, 1)"), label="2")


def test_triples_from_a_second_file_with_flags_of_its_own():
    text = """
    import numpy as np

    def get_dataloader_fn(rows: int = 1):
        def samples():
            for key in "ab":
                yield [f"{key}{n}" for n in range(rows)], {"x": np.ones((rows, 3), "f4")}, None
        return samples
    """
    reference, _ = inspect(DOUBLE, dataloader=write("data/d.py", text), model_argv=["--rows", "2"])
    assert [case.title for case in reference.samples] == ["sample 0 (id a0, a1)", "sample 1 (id b0, b1)"]


def test_a_shuffling_torch_dataloader_with_labels_is_drawn_once_and_split_by_row():
    text = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    def get_model(): return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.ReLU())
    def get_dataloader():
        data = TensorDataset(torch.arange(24.0)[:, None] + torch.rand(24, 3) / 2, torch.arange(24))
        return DataLoader(data, batch_size=12, shuffle=True, num_workers=1)
    """
    reference, store = inspect(text)
    assert [case.rows for case in reference.samples] == [8, 4, 8, 4]
    assert "used as its label" in reference.notes[0]
    rows = np.concatenate([store.inputs(case)["input"] for case in reference.samples])
    assert sorted(rows[:, 0].astype(int)) == list(range(24))
    np.testing.assert_array_equal(np.concatenate([store.answer(c)["output__0"] for c in reference.samples]), rows)


def test_an_endless_loader_that_reuses_its_buffer():
    text = HEAD + "def get_model(): return lambda x: x + 1\ndef get_dataloader():\n  while 1: X[0, 0] += 1; yield X\n"
    reference, store = inspect(text, max_samples=3)
    assert [int(store.inputs(case)["x"][0, 0]) for case in reference.samples] == [1, 2, 3]
    assert "--max-samples" in reference.notes[0]


def test_a_default_that_only_some_samples_override():
    reference, store = inspect(file_with("lambda x, scale=2.0, k=1: x * scale", "dict(x=X), dict(x=X, scale=3.0), X"))
    assert [store.inputs(case)["scale"].item() for case in reference.samples] == [2.0, 3.0, 2.0]
    assert names(reference.signature.inputs) == ["x", "scale"]


@pytest.mark.parametrize("name", ["json.py", "onnx.py", "my model-v2.py"])
def test_a_file_may_be_named_like_a_library_and_still_import_its_neighbours(name):
    write("src/beside.py", "FACTOR = 3\n")
    model = write(f"src/{name}", "import json, beside\nprint(json.dumps([beside.FACTOR]))\n" + DOUBLE)
    run = cli("--model", model, "--help")
    assert (run.code, run.stderr) == (0, "[3]\n")


def test_a_file_saved_on_windows():
    text = "# modèle\r\n" + DOUBLE.replace("\n", "\r\n")
    Path("m.py").write_bytes(text.encode("utf-8-sig"))
    assert "passed to get_model" in cli("--model", "m.py", "--help").stdout
    Path("m.py").write_bytes(text.encode("utf-16"))
    assert "Save the file as UTF-8" in cli("--model", "m.py", "--help").stderr


FLAGGED = """
from __future__ import annotations
import enum, json, pathlib, typing
import numpy as np

class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"

def get_model(checkpoint: pathlib.Path, n_layers: int = 2, rate=0.5, fused: bool = True, widths: list[int] = (),
              pool: typing.Literal["mean", "max"] = "mean", limit: int | None = None, size: Size = Size.SMALL):
    pathlib.Path("given.json").write_text(json.dumps(locals(), default=repr))
    return lambda x: x

def get_dataloader(n_layers: int = 5):
    return [np.ones((1, n_layers), "f4")]
"""
DEFAULTS = {"checkpoint": "PosixPath('a b.pt')", "n_layers": 2, "rate": 0.5, "fused": True, "widths": []}
DEFAULTS |= {"pool": "mean", "limit": None, "size": "<Size.SMALL: 's'>"}


@pytest.mark.parametrize(
    ("words", "changed"),
    [
        ("", {}),
        ("--n-layers 3 --rate=-1e-3 --fused false", {"n_layers": 3, "rate": -0.001, "fused": False}),
        ("--n_layers 3 --widths 4 8 --fused", {"n_layers": 3, "widths": [4, 8]}),
        ("--widths 4,8 --no-fused", {"widths": [4, 8], "fused": False}),
        ("--pool max --limit 7 --size l", {"pool": "max", "limit": 7, "size": "<Size.LARGE: 'l'>"}),
    ],
)
def test_parameters_become_typed_flags(words, changed):
    reference, _ = inspect(FLAGGED, model_argv=["--checkpoint", "a b.pt", *words.split()])
    assert json.loads(Path("given.json").read_text()) == DEFAULTS | changed
    assert reference.signature.inputs[0].shape == (-1, changed.get("n_layers", 5))  # each keeps its own default


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "required: --checkpoint"),
        ("--checkpoint c --n-layers two", "invalid int value: 'two'"),
        ("--checkpoint c --pool sum", "invalid choice: 'sum'"),
        ("--checkpoint c --batch-size 4", "unknown arguments: --batch-size 4 .*--batch-sizes"),
    ],
)
def test_a_wrong_flag(words, cause):
    with pytest.raises(UsageError, match=cause):
        inspect(FLAGGED, model_argv=words.split())


def test_unknown_flags_can_be_ignored_aloud():
    reference, _ = inspect(DOUBLE, model_argv=["--other", "1"], ignore_unknown_parameters=True)
    assert reference.notes == ("Ignored unknown arguments: --other 1.",)


def test_a_parameter_named_like_one_of_our_flags():
    reference, _ = inspect(DOUBLE.replace("factor: float", "device='cpu', factor: float"))
    assert "--device is build-repo's own flag" in reference.notes[0]
    with pytest.raises(UsageError, match="Rename that parameter"):
        inspect(DOUBLE.replace("factor: float", "device, factor: float"))


@pytest.mark.parametrize("given", [{"model_argv": ["--device", "3"]}, {"model_args": {"device": 3}}])
def test_such_a_parameter_can_be_set_and_then_needs_no_note(given):
    text = DOUBLE.replace("factor: float = 2.0", "device: int").replace("(factor)", "(device)")
    reference, store = inspect(text, **given)
    assert (store.answer(reference.samples[0])["output__0"] == 3 * store.inputs(reference.samples[0])["x"]).all()
    assert not reference.notes


UPDATED = """
import numpy as np

def update_argparser(parser):
    parser.add_argument("--gain-db", dest="gain", type=lambda text: 10 ** (float(text) / 20), help="in decibels")

def get_model(**settings): return lambda x: x * settings["gain"]
def get_dataloader(): return [np.ones((1, 3))]
"""


def test_update_argparser_defines_the_flags():
    reference, store = inspect(UPDATED, model_argv=["--gain-db", "20"])
    assert store.answer(reference.samples[0])["output__0"].tolist() == [[10, 10, 10]]


@pytest.mark.parametrize(("text", "words"), [(FLAGGED, "--n-layers"), (UPDATED, "in decibels")], ids=["typed", "own"])
def test_help_lists_the_files_flags_without_loading_the_model(text, words):
    run = cli("--model", write("m.py", text), "--help")
    assert run.code == 0
    assert run.stdout.index("--batch-sizes") < run.stdout.index(words)
    assert not Path("given.json").exists()


MASKED = file_with("lambda x, mask: (x * mask).sum(1)", "(np.tile(X, 2), np.ones((2, 6), bool))")


def test_an_axis_is_fixed_unless_the_samples_or_shape_say_otherwise():
    assert [spec.shape for spec in inspect(MASKED)[0].signature.inputs] == [(-1, 6)] * 2
    reference, _ = inspect(MASKED, shape="x:4:6:20")
    for spec in reference.signature.inputs:  # the mask goes along
        assert (spec.shape, spec.min_shape[1], spec.opt_shape[1], spec.max_shape[1]) == ((-1, -1), 4, 6, 20)
    assert {case.shapes[0][1] for case in reference.cases} == {0, *range(4, 21)}


@pytest.mark.parametrize("shape", ["x:3x2x2:3x4x4:3x9x6", "x:1x3x2x2:2x3x4x4:8x3x9x6"])
def test_shape_takes_whole_shapes_with_or_without_the_batch(shape):
    reference, _ = inspect(file_with("lambda x: x.mean((2, 3))", "np.ones((1, 3, 4, 4))"), shape=shape)
    (spec,) = reference.signature.inputs
    assert (spec.shape, spec.max_shape[1:]) == ((-1, 3, -1, -1), (3, 9, 6))
    assert {(9, 6), (2, 2)} <= {case.shapes[0][2:] for case in reference.cases}


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("x:1:6", "three bounds"),
        ("y:1:6:9", "the inputs are x, mask"),
        ("x:9:6:1", "must rise"),
        ("x:1:2:3", "the samples have sizes from 6 to 6"),
        ("x:1x1x1:1x1x6:1x1x9", "x has 2 axes"),
    ],
)
def test_a_wrong_shape(shape, cause):
    with pytest.raises(UsageError, match=cause):
        inspect(MASKED, shape=shape)


def test_a_shape_that_the_model_rejects_is_pointed_out():
    reference, _ = inspect(file_with("lambda x: x @ np.ones((3, 2), 'f4')", "X"), shape="x:1:3:9")
    assert any("rejects every other size of axis 1 of x" in note for note in reference.notes)


@pytest.mark.builds
def test_one_call_with_every_structure_is_served_as_the_native_model_takes_it():
    text = """
    import collections, dataclasses
    import numpy as np

    Span = collections.namedtuple("Span", "start stop")

    @dataclasses.dataclass
    class Result:
        total: np.ndarray
        span: Span
        missing: None
        extras: dict

    def model(x, span, *rest, unused, scale=2.0, flip=False, bias=None, **named):
        x *= scale
        total = x[:, span.start : span.stop].sum(1) + rest[0]["a"][0] + named["zero_d"]
        return Result(-total if flip else total, span, None, {"pair": [len(x), (bool(flip), float(scale))]})

    def get_model(): return lambda call: model(call["x"], call["span"], *call["rest"], **call["named"])

    def get_dataloader():
        for n in (2, 3):
            named = dict(unused=np.int8(n), scale=n / 2, flip=n == 2, bias=None, zero_d=np.array(0.5))
            yield dict(x=np.ones((4, n)).T, span=Span(1, n), rest=({"a": [np.ones(n)]},), named=named)
    """
    run = build_cli(write("m.py", text))
    assert (run.code, run.json["max_batch_size"]) == (0, 0), run.stderr
    x = np.arange(20.0).reshape(4, 5).T
    span = collections.namedtuple("Mine", "start stop")(0, 3)
    named = {"unused": np.int8(0), "scale": 3, "flip": True, "bias": None, "zero_d": np.array(0.25)}
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        result = served({"x": x, "span": span, "rest": ({"a": [np.ones(5)]},), "named": named})
    np.testing.assert_array_equal(result.total, -(3 * x[:, :3].sum(1) + 1.25), strict=True)
    assert (result.span.stop, result.missing) == (3, None)
    assert repr(result.extras) == "{'pair': [5, (True, 3.0)]}"
