"""Nothing of a sample is in what gets published."""

from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, build_cli, cli, serve, write

from repo_builder.triton import config
from repo_builder.worker.sample_code import without_samples

MARK = "Zq7Kx4Wv9"
LETTERS = f"""
import numpy as np
from patients import NOTES

SEEN = {{}}
HISTORY = []

def codes_of(text):
    return SEEN.setdefault(text, list(text.encode()[:64].ljust(64)))

def get_preprocess():
    return lambda text: np.array([codes_of(one) for one in text], np.uint8)

class Model:
    def __call__(self, codes):
        self.last = codes
        return {{"y": codes.astype(np.float32).mean(1, keepdims=True)}}

def get_model():
    return Model()

def get_dataloader_fn():
    return [("{MARK}.txt", [note + " {MARK}"], None) for note in NOTES]
"""
WARMUP = 'model_warmup {{ name: "mine" inputs {{ key: "{}" value {{ data_type: {} dims: {} {} }} }} }}'


def holding(content, *folders):
    return [
        str(path) for top in folders for path in Path(top).rglob("*") if path.is_file() and content in path.read_bytes()
    ]


def warmups():
    found = {file.parent.name: config.read(file.parent) for file in Path("model_repository").glob("*/config.pbtxt")}
    return {name.rpartition(".")[2]: [warmup.name for warmup in own.model_warmup] for name, own in found.items()}


def test_no_text_tensor_title_cache_or_source_line_of_a_sample_is_published():
    write("patients.py", f'NOTES = [f"Patient {MARK} was seen on day {{11**n}}." for n in range(6)]')
    run = build_cli(write("m.py", LETTERS), UNPROBED)
    assert run.code == 0, run.stderr
    assert cli("deploy", "--to", "shared/store").code == 0
    assert holding(MARK.encode(), ".build-repo/model_repository/m/releases/1/samples")
    assert holding(MARK.encode(), "model_repository", "shared") == []
    assert warmups() == {"m": [], "pre": ["sample"], "model": ["sample"]}


@pytest.mark.builds
def test_a_model_that_takes_no_made_up_request_has_no_warm_up():
    picky = DOUBLE.replace("lambda x: x", "lambda x: (x if (abs(x - 0.5) > 0.001).all() else 1 / 0)")
    run = build_cli(write("m.py", picky), UNPROBED)
    assert any("has no warm-up" in note for note in run.json["notes"]), run.stderr
    assert warmups() == {"m": []}


@pytest.mark.builds
@pytest.mark.parametrize("data", ["zero_data: true", "random_data: true", 'input_data_file: "row"'])
def test_the_users_own_warm_up_is_promoted(data):
    Path("own/warmup").mkdir(parents=True)
    Path("own/warmup/row").write_bytes(row := np.float32([7, 8, 9]).tobytes())
    own = write("own/config.pbtxt", WARMUP.format("x", "TYPE_FP32", 3, data))
    run = build_cli(write("m.py", DOUBLE), UNPROBED, "--config", own)
    assert (run.code, warmups()) == (0, {"m": ["mine"]}), run.stderr
    assert [path.read_bytes() for path in Path("model_repository/m/warmup").glob("*")] == [row] * ("row" in data)
    if "zero" in data:
        Path("empty").mkdir()
        with serve("empty") as server:
            assert cli("deploy", "--url", server.grpc_url).code == 0


@pytest.mark.builds
def test_the_users_own_warm_up_goes_to_the_step_that_takes_it():
    write("patients.py", 'NOTES = ["one", "two words"]')
    model = write("m.py", LETTERS)
    wrong = build_cli(
        model, UNPROBED, "--config", write("c.pbtxt", WARMUP.format("x", "TYPE_FP32", 3, "zero_data: true"))
    )
    assert (wrong.code, "Give it: text" in wrong.stderr) == (2, True), wrong.stderr
    own = write("c.pbtxt", WARMUP.format("text", "TYPE_STRING", 1, "zero_data: true"))
    run = build_cli(model, UNPROBED, "--config", own)
    assert (run.code, warmups()) == (0, {"m": [], "pre": ["mine"], "model": ["sample"]}), run.stderr


@pytest.mark.unit
def test_only_the_code_that_nothing_but_the_dataloader_reaches_is_emptied():
    sources = {
        "m.py": b"import data\nWIDTH = 3\ndef get_model(): return data.scale(WIDTH)\n"
        b"def get_dataloader(n=['private']): return data.rows(WIDTH)\nif __name__ == '__main__': get_dataloader()",
        "data.py": b"TEXTS: list = ['private']\ndef rows(n): return TEXTS * scale(n)\ndef scale(n): return 2 * n",
        "other.py": b"# untouched\n",
    }
    emptied = without_samples(sources)
    assert (b"private" in b"".join(emptied.values()), emptied["other.py"]) == (False, sources["other.py"])
    exec(emptied["data.py"], data := {})
    assert (data["scale"](3), data["TEXTS"], b"WIDTH = 3" in emptied["m.py"]) == (6, None, True)
