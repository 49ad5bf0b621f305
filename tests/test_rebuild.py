"""The cache: what has not changed is not done again, and what has is never served from it."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, build_cli, scaling_graph, write

import repo_builder
from repo_builder.inspection import inspection
from repo_builder.inspection.fingerprint import fingerprint
from repo_builder.options import make_options
from repo_builder.system.cache import LIMIT_VARIABLE, Cache
from repo_builder.worker.parent import Worker

MODEL = """
import os
import numpy as np
import parts

class Model:
    def __init__(self):
        self.weights = np.load("weights.npy")

    def __call__(self, x):
        if x.max() > 100:
            import rare
            return rare.answer(x)
        open("settings.txt").read()
        return parts.shift(x * self.weights)

def get_model(): return Model()
def get_dataloader(): return [np.full((1, 3), n) for n in (1.0, 2.0, 3.0, float(os.environ.get("LAST", 4)))]
"""
PARTS = "import numpy as np\nTABLE = np.load('table.npy')\ndef shift(y): return y if y.max() < 50 else TABLE\n"


def fingerprint_of(path):
    with Worker(120) as worker:
        worker.call(inspection.load, Path(path).absolute(), make_options({"name": "m"}))
        return worker.call(fingerprint)


def test_each_kind_of_change_changes_the_fingerprint_and_nothing_else_does(monkeypatch):
    for name, text in {"m.py": MODEL, "parts.py": PARTS, "rare.py": "answer = abs", "settings.txt": "a"}.items():
        write(name, text)
    for name in ("weights", "table"):
        np.save(name, np.ones(3))
    seen = [fingerprint_of("m.py")]
    write("notes.txt", "nothing reads this")
    os.utime("m.py")
    assert fingerprint_of("m.py") == seen[0] is not None
    for change in (
        lambda: np.save("weights", np.float64([1, 1, 2])),
        lambda: np.save("table", np.zeros(3)),
        lambda: write("parts.py", PARTS.replace("50", "60")),
        lambda: write("rare.py", "answer = max"),
        lambda: write("settings.txt", "b"),
        lambda: monkeypatch.setenv("LAST", "5"),
        lambda: Path("some_tool-2.0.dist-info").mkdir(),
    ):
        change()
        seen.append(fingerprint_of("m.py"))
    assert len(set(seen)) == 8


def test_a_torch_models_fingerprint_follows_its_weights(monkeypatch):
    text = """
    import os, torch

    class Model(torch.nn.Linear):
        def forward(self, x): return x if x.max() < 9 else super().forward(x)

    def get_model():
        torch.manual_seed(int(os.environ.get("SEED", 0)))
        return Model(3, 3)

    def get_dataloader(): return [torch.ones(1, 3)]
    """
    first = fingerprint_of(write("m.py", text))
    assert fingerprint_of("m.py") == first is not None
    monkeypatch.setenv("SEED", "1")
    assert fingerprint_of("m.py") != first


def test_an_unchanged_rebuild_does_nothing_and_a_changed_one_reuses_only_what_still_holds():
    scaling_graph("net.onnx", 2.0)
    model = write("m.py", DOUBLE.replace("lambda x: x * np.float32(factor)", "'net.onnx'"))

    def build(*flags):
        run = build_cli(model, "--only", "onnx-fp32", *flags)
        cached = "from the cache" in Path(run.candidates["onnx-fp32"]["log"]).read_text()
        return run.json["version"], "Converting" in run.stderr, cached

    assert build() == (1, True, False)
    assert build() == (1, False, False)
    assert build("--atol", "0.1")[1:] == (True, True)
    assert build("--atol", "0.1", "--no-cache")[1:] == (True, False)

    Path("model_repository/m/config.pbtxt").write_text("edited")
    version, converted, _ = build("--atol", "0.1")
    assert converted
    scaling_graph("net.onnx", 3.0)
    assert build("--atol", "0.1") == (version + 1, True, False)
    with repo_builder.serve() as server:
        assert repo_builder.connect(server.grpc_url, "m")(np.ones((1, 3), np.float32))["y"].tolist() == [[3, 3, 3]]


@pytest.fixture
def cache():
    cache = Cache(Path("cache").absolute(), "a model")
    for key in "abc":
        cache.store(key, {"key": key}, write(f"{key}/file", key * 600_000).parent)
        os.utime(cache._entry(key), (ord(key), ord(key)))
    Path("out").mkdir()
    return cache


def test_a_damaged_entry_or_another_models_is_a_miss(cache):
    assert Cache(cache.folder, "another model").fetch("a") is None
    (cache._entry("a") / "files/file").write_text("damaged")
    assert (cache.fetch("a", Path("out")), list(Path("out").iterdir())) == (None, [])
    assert (cache.fetch("b", Path("out")), Path("out/file").read_text()[0]) == ({"key": "b"}, "b")


def test_the_cache_keeps_what_was_used_last_within_its_limit(cache, monkeypatch):
    cache.fetch("a", Path("out"))
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    cache.trim()
    assert [key for key in "abc" if cache.fetch(key)] == ["a"]
