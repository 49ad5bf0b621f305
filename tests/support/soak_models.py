"""A tiny model of every kind, each with good requests, their native answers, and ways to misuse it."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import hand_written
import neighbours
import numpy as np
import pandas as pd
import texts
import tiny_hub
import torch
import transformers
from helpers import UNTIMED, build_cli, cli, import_file, write
from PIL import Image
from streams import READER, READER_STATES, NativeSequence, step_of
from writers import TINY, native_text

from repo_builder.errors import RepoBuilderError
from repo_builder.sources.hub.samples import as_file

QUICK = "--batch-sizes=1,2,8", "--batch-limit=8", *UNTIMED
REQUESTS = 24  # different good ones, for each model

TABLE = """
import numpy as np

def get_model(seed: int = 0):
    table = np.random.default_rng(seed).standard_normal((100, 3))
    return lambda ids: table[ids].sum(axis=1)

def get_dataloader():
    return list(np.random.default_rng(9).integers(100, size=(4, 2, 6)))
"""
PIPELINE = """
[models.member]
model = "table.py"

[models.twice]
model = "twice.py"

[pipelines.pipeline]
steps = [{ model = "member", outputs = { output__0 = "sums" } }, { model = "twice", inputs = { x = "sums" } }]
"""
TWICE = """
import numpy as np
def get_model(): return lambda x: 2 * x
def get_dataloader(): return list(np.random.default_rng(9).standard_normal((4, 2, 3)))
"""


@dataclass
class Subject:
    """Each function takes what `connect` gave, and a random generator. `good` raises unless the answer is right."""

    good: Callable
    bad: list[Callable] = field(default_factory=list)  # each must be refused
    oversized: Callable | None = None  # likewise
    cancelled: Callable | None = None  # by default, a good request whose client does not wait


def build(name, model, *words, repository="first"):
    """Unless an earlier run has left it in this folder."""
    if not Path(repository, name).exists():
        run = build_cli(model, "--name", name, "--output", repository, *words)
        assert run.code == 0, run.stderr


def assert_close(got, want):
    if isinstance(want, dict):
        for key, value in want.items():
            assert_close(got[key], value)
    else:
        np.testing.assert_allclose(np.ravel(got), np.ravel(want), atol=1e-4)


def answering(requests, *natives):
    """A `good` for these arguments. A model that is deployed anew has several natives, and any of them may answer."""
    with torch.no_grad():
        answers = [[native(*request) for native in natives] for request in requests]

    def good(served, rng):
        number = rng.integers(len(requests))
        got = served(*requests[number])
        for want in answers[number][1:]:
            with contextlib.suppress(AssertionError):
                return assert_close(got, want)
        return assert_close(got, answers[number][0])

    return good


def sending(*request, **settings):
    return lambda served, _: served(*request, **settings)


def sending_as_it_is(**tensors):
    """Past the client's own checks, and without its cutting a large call into batches."""
    return lambda served, _: served._model(tensors)


def of_ids(*natives, as_given=np.asarray):
    rng = np.random.default_rng(0)
    requests = [(as_given(rng.integers(90, size=(1 + number % 2, 6))),) for number in range(REQUESTS)]
    bad = [sending_as_it_is(ids=ids) for ids in (np.full((1, 6), 100), np.full((1, 6), -999), np.ones((1, 5), int))]
    return Subject(answering(requests, *natives), bad, sending_as_it_is(ids=np.ones((40_000, 6), int)))


def batched(name, text, candidate, as_given, *, is_deployed=False):
    path = write(f"{name}_model.py", text)
    natives = []
    for seed, repository in enumerate(["first", "second"] if is_deployed else ["first"]):
        build(name, path, "--only", candidate, f"--seed={seed}", *QUICK, repository=repository)
        natives.append(import_file(path).get_model(seed))
    return of_ids(*natives, as_given=as_given)


def split():
    build("split", path := write("split.py", neighbours.SPLIT), "--only=split-bls-fp32", *QUICK)
    return of_ids(import_file(path).get_model(), as_given=torch.from_numpy)


def ragged():
    build("ragged", path := write("ragged.py", texts.ENCODER), "--only=onnx-ragged-fp32", *QUICK)
    requests = [tuple(map(torch.from_numpy, texts.request(1 + n % 2, 3 + n).values())) for n in range(REQUESTS)]
    short = texts.request(1, 5)
    bad = [short | {"ids": short["ids"] + 50}, short | {"mask": short["mask"][:, :3]}, texts.request(1, 41)]
    good = answering(requests, import_file(path).get_model().eval())
    return Subject(good, [sending_as_it_is(**one) for one in bad], sending_as_it_is(**texts.request(1, 100_000)))


def estimator():
    build("estimator", path := write("estimator.py", neighbours.TABLE), "--only=onnx-fp32", *QUICK)
    module = import_file(path)
    requests = [(module.ROWS[number : number + 2],) for number in range(REQUESTS)]
    unknown, huge = (pd.DataFrame({"town": [town], "size": [0.5]}) for town in ("Lima", "x" * 2_000_000))
    forest = module.get_model()
    good = answering(requests, lambda rows: {"prediction": forest.predict(rows)})
    return Subject(good, [sending(unknown)], sending(huge))


def _scores_of(classifier, prepare=lambda item: item):
    return lambda items: {"score": [classifier(prepare(item))[0]["score"] for item in items]}


def text():
    if not Path("topics").exists():
        tiny_hub.save_text_model("topics", "ForSequenceClassification", initializer_range=0.5)
    write("texts.txt", "\n".join(tiny_hub.SENTENCES[:4]))
    build("text", "topics", "--dataloader=texts.txt", "--only=onnx-legacy-fp32", *QUICK)
    requests = [([" ".join(sentence.split()[:4])],) for sentence in tiny_hub.SENTENCES[:REQUESTS]]
    good = answering(requests, _scores_of(transformers.pipeline("text-classification", "topics")))
    return Subject(good, [sending_as_it_is(text=np.array([b"\xff\xfe"], object))], sending(["x" * 2_000_000]))


def image():
    if not Path("photos").exists():
        tiny_hub.save_image_classifier("photos", "resnet", "cropped")
    build("image", "photos", "--only=onnx-legacy-fp32", *QUICK)
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(10 * n + 9, size=(40, 40 + n, 3), dtype="u1")) for n in range(REQUESTS)]
    by_file = {as_file(picture): picture for picture in pictures}
    native = _scores_of(transformers.pipeline("image-classification", "photos"), by_file.get)
    cut_short = next(iter(by_file))[:200]
    bad = [sending([b"not an image"]), sending([cut_short])]
    good = answering([([file],) for file in by_file], native)
    return Subject(good, bad, sending([as_file(Image.new("L", (1, 60_000)))]))


def state(name, candidate):
    build(name, path := write(f"{name}_model.py", READER), *READER_STATES, "--only", candidate, *QUICK)
    native = import_file(path).get_model()

    def good(served, rng, bad_step=None):
        """Three steps, of which the bad one may be any. Its error is raised at the end."""
        expected = NativeSequence(native)
        place = rng.integers(4) if bad_step else None
        refusal = None
        with served.sequence() as step:
            for number in range(4):
                if number == place:
                    try:
                        step(**bad_step)
                    except RepoBuilderError as error:
                        refusal = error
                    continue
                request = step_of(rng.integers(100, size=2), 3)
                try:
                    assert_close(step(**request), expected(request))
                except RepoBuilderError as error:
                    if bad_step:  # which must not pass for its refusal
                        raise AssertionError(f"a good step beside a bad one failed: {error}") from error
                    raise
        if refusal:
            raise refusal

    bad = [functools.partial(good, bad_step=step) for step in (step_of(ids=(3, 100)), step_of(stride=400))]
    return Subject(good, bad, sending_as_it_is(ids=np.ones((40_000, 2), int), stride=np.ones((40_000, 1), int)))


def writer(name, candidate, *words):
    build(name, path := write(f"{name}_model.py", TINY), "--only", candidate, *words, *UNTIMED)
    model, tokenizer = import_file(path).get_model()
    expected = [(sentence[:20], native_text(model, tokenizer, sentence[:20], 6)) for sentence in tiny_hub.SENTENCES[:8]]

    def good(served, rng):
        prompt, want = expected[rng.integers(len(expected))]
        assert served(prompt, max_tokens=6) == want

    def cancelled(served, _):
        with contextlib.closing(served.stream("Once upon a time", max_tokens=70)) as pieces:
            next(pieces)

    bad = [sending("a" * 200), sending("Hi", temperature=-1)]
    return Subject(good, bad, sending("Hi", stop=["x" * 2_000_000]), cancelled)


def adopted():
    if not Path("old").exists():
        hand_written.graph("adopted", f'backend: "onnxruntime" max_batch_size: 8\n{hand_written.tensors([3])}')
    build("adopted", "old/adopted", "--backends=onnx", *UNTIMED)
    requests = [(row[None],) for row in np.random.default_rng(0).standard_normal((REQUESTS, 3), np.float32)]
    bad, oversized = (sending_as_it_is(x=np.ones(shape, np.float32)) for shape in ((1, 4), (100_000, 3)))
    return Subject(answering(requests, lambda x: {"y": 2 * x}), [bad], oversized)


def pipeline():
    folder = Path("project")
    table = import_file(write(folder / "table.py", TABLE)).get_model()
    write(folder / "twice.py", TWICE)
    write(folder / "build-repo.toml", PIPELINE)
    if not Path("first/pipeline").exists():
        run = cli("build", "--output", Path("first").absolute(), "--time-budget=0.2", *UNTIMED, cwd=folder)
        assert run.code == 0, run.stderr
    return of_ids(lambda ids: {"output__0": 2 * table(ids)})


#: Each builds its model into `first`, under this name.
SUBJECTS = {
    "onnx": lambda: batched("onnx", neighbours.BAG, "onnx-legacy-fp32", torch.from_numpy, is_deployed=True),
    "torchscript": lambda: batched("torchscript", neighbours.BAG, "torchscript-trace-fp32", torch.from_numpy),
    "verdict": lambda: batched("verdict", neighbours.ROUTED, "onnx-fp32", torch.from_numpy),
    "python": lambda: batched("python", TABLE, "python-fp32", np.asarray, is_deployed=True),
    "ragged": ragged,
    "text": text,
    "image": image,
    "estimator": estimator,
    "split": split,
    "onnx_state": lambda: state("onnx_state", "onnx-legacy-fp32"),
    "python_state": lambda: state("python_state", "python-fp32"),
    "transformers_writer": lambda: writer("transformers_writer", "python-fp32"),
    "ctranslate2_writer": lambda: writer("ctranslate2_writer", "ctranslate2-fp32"),
    "continuous_writer": lambda: writer("continuous_writer", "continuous-fp32", "--backends=continuous"),
    "openvino_writer": lambda: writer("openvino_writer", "openvino-fp32"),
    "adopted": adopted,
    "pipeline": pipeline,
}
DEPLOYED = ("onnx", "python")  # which have a release with other weights in `second`
