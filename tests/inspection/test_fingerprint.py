"""The fingerprint follows all that decides a model's artifacts, and nothing else."""

import os
from pathlib import Path

import numpy as np
from helpers import write

from repo_builder.inspection.loading import loading
from repo_builder.inspection.loading.fingerprint import fingerprint
from repo_builder.options import make_options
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
        return worker.call(fingerprint, worker.hold(loading.load, Path(path).absolute(), make_options({"name": "m"})))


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


def test_it_follows_variables_and_installed_packages_even_where_no_sample_shows_them(monkeypatch):
    text = """
    import os, numpy as np, pricing

    def model(x):
        if x.max() > 100:
            return x * float(os.environ.get("RARE", 1)) * pricing.rate()
        return x * float(os.environ.get("LA" + "TE", 1)) if x.max() > 4 else x

    def get_model(): return model
    def get_dataloader(): return [np.full((1, 3), n) for n in (1.0, 2.0, 3.0, 5.0)]
    """
    package = "def rate():\n    from pricing import table\n    return table.RATE\n"
    write("site-packages/pricing/__init__.py", package)
    write("site-packages/pricing/table.py", "RATE = 1")
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()))
    seen = [fingerprint_of(write("m.py", text))]
    monkeypatch.setenv("UNRELATED", "1")
    assert fingerprint_of("m.py") == seen[0] is not None
    for change in (
        lambda: monkeypatch.setenv("LATE", "2"),
        lambda: monkeypatch.setenv("RARE", "2"),
        lambda: write("site-packages/pricing/table.py", "RATE = 2"),
    ):
        change()
        seen.append(fingerprint_of("m.py"))
    assert len(set(seen)) == 4
