"""Models that fail on some values, and the check that a request with such a value harms no other."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from helpers import UNTIMED, build_cli, serve, write

from repo_builder.triton.client import RequestError

MARK = 7_654_000  # a bad request holds this plus its own number

BAG = """
import numpy as np, torch

class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(100, 16), torch.nn.Linear(16, 3)

    def forward(self, ids):
        return {"y": self.head(self.words(ids).mean(1))}

def get_model(seed: int = 0):
    torch.manual_seed(seed)
    return Bag()

def get_dataloader():
    return list(torch.randint(1, 90, (8, 2, 6), generator=torch.Generator().manual_seed(0)))
"""
_WORDS = "self.words(ids)"
#: The index is known only once a layer has run.
ROUTED = BAG.replace(_WORDS, "self.words(ids + self.head(self.words(ids % 100)).argmax(2))")
#: NumPy in the middle keeps every exporter from the whole.
SPLIT = BAG.replace(
    "    return Bag()", '    bag = Bag()\n    return lambda ids: {"y": np.sort(bag(ids.clone())["y"].detach().numpy())}'
)
STAGED = f"""{BAG}
def get_dataloader():
    rows = np.random.default_rng(0).integers(1, 90, (8, 2, 6))
    return [[" ".join(map(str, row)) for row in batch] for batch in rows]

def get_preprocess():
    return lambda text: {{"ids": np.array([line.split() for line in text], np.int64)}}

def get_postprocess():
    return lambda y: {{"y": y * 2}}
"""
TABLE = """
import numpy as np, pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"town": RNG.choice(["a", "b", "c"], 64), "size": RNG.normal(size=64)})

def get_model():
    columns = make_column_transformer((OneHotEncoder(), ["town"]), (StandardScaler(), ["size"]))
    return make_pipeline(columns, RandomForestRegressor(4, random_state=0)).fit(ROWS, ROWS["size"] ** 2)

def get_dataloader():
    return [ROWS[start : start + 2] for start in range(0, 16, 2)]
"""


def ids(number, is_bad):
    row = np.random.default_rng(number).integers(1, 90, (1, 6))
    if is_bad:
        row[0, 2] = MARK + number
    return {"ids": row}


def text(number, is_bad):
    return {"text": np.array([" ".join(map(str, ids(number, is_bad)["ids"][0])).encode()], object)}


def table_row(number, is_bad):
    """In turn: an unknown town, a size that is too large, a town of 2 MB, and one that is not UTF-8."""
    town, size = "abc"[number % 3].encode(), number / 50
    if is_bad:
        ways = [(b"%d" % (MARK + number), size), (town, np.inf), (b"a" * (2 << 20), size), (b"\xff", size)]
        town, size = ways[number // 8 % len(ways)]
    return {"town": np.array([town], object), "size": np.array([size])}


@dataclass(frozen=True)
class Failing:
    text: str  # of the model file
    candidate: str
    request: object  # a function of its number, and of whether it is bad
    roles: str  # of the steps that it is served as
    words: str  # a pattern that each error holds


_RANGE = "the indices in ids must be from 0 to 99"
_OF_A_COLUMN = "refused: .*(town|size)|utf-8"  # the embedded server decodes a string before the graph sees it
MODELS = {
    "onnx": Failing(BAG, "onnx-fp32", ids, "guard network", _RANGE),
    "torchscript": Failing(BAG, "torchscript-fp32", ids, "guard network", _RANGE),
    "aoti": Failing(BAG, "aoti-fp32", ids, "guard package", _RANGE),
    "verdict": Failing(ROUTED, "onnx-fp32", ids, "network verdict", "computes from ids must be from 0 to 99"),
    "alone": Failing(ROUTED, "torchscript-fp32", ids, "", "index out of range"),
    "staged": Failing(STAGED, "onnx-fp32", text, "guard model network post pre", _RANGE),
    "split": Failing(SPLIT, "split-bls-fp32", ids, "part0", "index out of range"),
    "estimator": Failing(TABLE, "onnx-fp32", table_row, "guard network", _OF_A_COLUMN),
    "unmerged": Failing(TABLE, "onnx-unmerged-fp32", table_row, "", _OF_A_COLUMN),
    "fil": Failing(TABLE, "fil-fp32", table_row, "answers features trees", _OF_A_COLUMN),
}


def built(failing, *words):
    run = build_cli(write("m.py", failing.text), "--only", failing.candidate, "--batch-sizes=1,8", *UNTIMED, *words)
    assert run.code == 0, run.stderr
    assert " ".join(sorted(path.suffix[1:] for path in Path("model_repository").glob("m.*"))) == failing.roles
    return run


def assert_bad_requests_fail_alone(model, failing):
    """Returns whether the server merged any requests."""
    numbers = range(160)
    bad = numbers[3::8]
    requests = [failing.request(number, number in bad) for number in numbers]
    alone = {number: model(requests[number]) for number in numbers if number not in bad}
    for number, outcome in enumerate(model.outcomes(requests)):
        if number in bad:
            assert isinstance(outcome, RequestError), f"the bad request {number} got an answer"
            assert re.search(failing.words, str(outcome)), outcome
            assert set(re.findall(r"7654\d{3}", str(outcome))) <= {str(MARK + number)}
        else:
            assert not isinstance(outcome, RequestError), f"the good request {number} failed: {outcome}"
            for name, answer in alone[number].items():
                np.testing.assert_allclose(outcome[name], answer, atol=1e-5)
    return any(_has_merged(model.client.statistics(one.name)) for one in (model, *model.steps()))


def _has_merged(statistics):
    return any(batches.batch_size > 1 for batches in statistics.batch_stats)


def build_and_send_bad_requests(which, triton_dir=None):
    failing = MODELS[which]
    built(failing, *(["--triton-dir", triton_dir] if triton_dir else ["--server=embedded"]))
    with serve(**({"triton_dir": triton_dir} if triton_dir else {})) as server:
        assert assert_bad_requests_fail_alone(server.client.model("m"), failing) == bool(failing.roles)
