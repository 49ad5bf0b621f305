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
