"""Small models that several test files build: a text classifier with both stages, and an ONNX network."""

from pathlib import Path

import numpy as np
import onnx
from helpers import import_file, write

# Bytes as tokens. The model masks its padding, unless --leaky, and ends at 3,000 tokens.
TEXT = """
import json
from pathlib import Path
import numpy as np

def get_model(leaky: bool = False, per_token: bool = False, seed: int = 0):
    table = np.random.default_rng(seed).standard_normal((256, 3)).astype(np.float32)

    def model(ids, mask):
        assert ids.shape[1] <= 3000, "too long for the model"
        if per_token:
            return {"logits": table[ids].sum(-1)}
        weights = (mask | leaky)[..., None].astype(np.float32)
        return {"logits": (table[ids] * weights).sum(1) / weights.sum(1).clip(1)}

    return model

def get_dataloader():
    return [["good", "so-so"], ["a far longer sentence"], [f"row {n}" for n in range(11)]]

def get_preprocess():
    def preprocess(text):
        assert type(text) is list and type(text[0]) is str
        rows = [[2, *item.encode()] for item in text]
        width = max(map(len, rows))
        return {"ids": [row + [0] * (width - len(row)) for row in rows],
                "mask": np.array([[n < len(row) for n in range(width)] for row in rows])}
    return preprocess

def get_postprocess():
    def postprocess(logits):
        names = json.loads(Path(__file__).with_name("labels.json").read_text())
        return {"label": [names[best % 3] for best in logits.argmax(-1)], "score": logits.max(-1)}
    return postprocess
"""


ODD = ["", " ", "日本語 🙂 ünï", "nul\0inside", "x" * 2500, "plain"]


def text_model(folder="src"):
    write(Path(folder, "labels.json"), '["bad", "tiède", "good"]')
    return write(Path(folder, "m.py"), TEXT)


def native_chain(path, **arguments):
    module = import_file(path)
    pre, model, post = module.get_preprocess(), module.get_model(**arguments), module.get_postprocess()
    return lambda text: post(**model(**{name: np.array(value) for name, value in pre(text).items()}))


def assert_same(got, want):
    assert got["label"] == want["label"]
    np.testing.assert_allclose(got["score"], want["score"], rtol=1e-4, atol=1e-6)


MLP = """
import numpy as np

def get_model():
    return "net.onnx"

def get_dataloader():
    rng = np.random.default_rng(1)
    return [(rng.standard_normal((4, 32), dtype=np.float32), rng.integers(0, 2, 4)) for _ in range(16)]
"""


FEW_PROBES = ["--skip-probes", "outlier,scale"]


def mlp(trap=None):
    """Five layers. A trap puts a huge constant feature, one large feature, or huge values between layers 1 and 2."""
    rng, nodes, weights, value = np.random.default_rng(0), [], {}, "x"
    for n in range(5):
        weights[f"w{n}"] = rng.standard_normal((32, 32)) / 32**0.5
        weights[f"b{n}"] = np.zeros(32)
        nodes.append(onnx.helper.make_node("Gemm", [value, f"w{n}", f"b{n}"], [value := f"h{n}"], f"layer{n}"))
        if trap is None or n != 1:
            nodes.append(onnx.helper.make_node("Tanh", [value], [value := f"a{n}"], f"tanh{n}"))
    if trap == "outlier":
        weights["b1"][0], weights["w2"][0] = 1e6, 0
    if trap == "uneven":
        weights["w1"][:, 0] *= 60
        weights["w2"][0] /= 60
    if trap == "overflow":
        weights["w1"] *= 1e5
        weights["w2"] /= 1e5
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 32])] for name in ("x", value)]
    tensors = [onnx.numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, "mlp", *ends, tensors)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9), "net.onnx")
    return write("m.py", MLP)


# A preprocess function made of all that Pythons compile or store differently, around a table that is loaded once.
ORNATE = """
import collections, dataclasses, enum, functools, json, pathlib, re, typing
import numpy as np

class Case(enum.Enum):
    UPPER, LOWER = 1, 2

    def apply(self, text):
        return text.upper() if self is Case.UPPER else text.lower()

class Span(typing.NamedTuple):
    word: str
    weight: float = 1.5

    def doubled(self):
        return 2 * self.weight

Pair = collections.namedtuple("Pair", "left right", defaults=[7])

@dataclasses.dataclass(frozen=True)
class Settings:
    case: Case = Case.LOWER
    stop: list[str] = dataclasses.field(default_factory=lambda: ["the"])

class Base:
    def split(self, text):
        return re.findall(r"\\w+", text)

@dataclasses.dataclass
class Tokenizer(Base):
    table: dict
    settings: Settings | None = None
    home: pathlib.Path = pathlib.Path("vocabulary.json")

    def split(self, text):
        settings = dataclasses.replace(self.settings or Settings())
        return [Span(word) for word in super().split(settings.case.apply(text)) if word not in settings.stop]

    @functools.cached_property
    def unknown(self):
        return len(self.home.suffix)

def get_preprocess():
    tokenizer = Tokenizer(json.loads(pathlib.Path(__file__).with_name("vocabulary.json").read_text()))
    total, longest = lambda row: sum(s.doubled() for s in row), lambda row: max([0, *(len(s.word) for s in row)])

    def preprocess(text):
        rows = [tokenizer.split(line) for line in text]
        known = [sum(tokenizer.table.get(span.word, tokenizer.unknown) for span in row) for row in rows]
        return np.float32([[total(row), longest(row), Pair(n).left + Pair(n).right] for row, n in zip(rows, known)])
    return preprocess

def get_model():
    return lambda x: x * 2

def get_postprocess():
    return lambda y: {"said": [f"{row[0]:g} {row[1]:g} {row[2]:g}" for row in y]}

def get_dataloader():
    return [["The cat sat", "Dog"], ["a b c d"]]
"""
ORNATE_CALL, ORNATE_ANSWER = ["THE Cat meows"], {"said": ["12 10 224"]}


def ornate_model(folder="src"):
    write(Path(folder, "vocabulary.json"), '{"cat": 100}')
    return write(Path(folder, "m.py"), ORNATE)
