"""State that the server keeps between the requests of a sequence."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest
import torch
from helpers import UNPROBED, UNTIMED, build_cli, cli, inspect, serve, wait_for, write
from streams import GRU, READER, READER_STATES, assert_bad_steps_fail_alone, assert_sequences_are_right

import repo_builder
from repo_builder import kinds
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.domain import Turn
from repo_builder.errors import BuildError, UsageError
from repo_builder.options import make_options
from repo_builder.triton.client import RequestError

HOME = os.environ.get("TRITON_DIR", "/opt/tritonserver")
BOTH = "--only=onnx-legacy-fp32,python-fp32"


@pytest.mark.slow
def test_interleaved_sequences_are_right_and_a_deploy_says_that_it_ends_them():
    run = build_cli(path := write("m.py", GRU), "--state", "h=h", BOTH, UNPROBED)
    assert [candidate["reason"] for candidate in run.json["candidates"]] == [None] * 2, run.stderr
    assert run.json["max_batch_size"] >= 8
    assert json.loads(Path("model_repository/m/manifest.json").read_text())["format_version"] == 2
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        for url in (server.grpc_url, server.http_url):
            assert_sequences_are_right(url, path)
        with pytest.raises(UsageError, match="keeps state"):
            served(torch.zeros(1, 2, 3))
        other = ["--seed=1", "--state=h=h_out", UNPROBED]
        assert "among other sequences" in cli("check", "--model=m.py", "--url", server.grpc_url, *other).stderr
        assert build_cli(path, *other, "--only=onnx-legacy-fp32").code == 0
        with served.sequence() as step:
            step(torch.zeros(1, 2, 3))
            deployed = cli("deploy", "--url", server.grpc_url)
            assert deployed.code == 0, deployed.stderr
            assert deployed.stderr.index("ends the sequences that are open") < deployed.stderr.index("as version 2")
            with pytest.raises(BuildError, match="START flag"):
                step(torch.zeros(1, 2, 3))


@pytest.mark.parametrize(
    "candidate",
    [pytest.param("onnx-legacy-fp32", marks=pytest.mark.builds), pytest.param("python-fp32", marks=pytest.mark.slow)],
)
def test_a_bad_step_fails_alone_and_leaves_its_sequence_as_it_was(candidate):
    run = build_cli(path := write("m.py", READER), *READER_STATES, "--only", candidate, *UNTIMED)
    assert run.json["max_batch_size"] >= 8, run.stderr
    with serve() as server:
        assert_bad_steps_fail_alone(server.client.model("m"), path)
        checked = cli("check", "--model", path, *READER_STATES, "--url", server.grpc_url, "--json")
        assert checked.json["passed"], checked.stderr


# A step of 7 waits for as long as the file `hold` is there.
HELD = """
import os, time
import numpy as np

def model(x, total):
    total += x
    if (x == -7).any():
        raise ValueError("not that one")
    while (x == 7).any() and os.path.exists({hold!r}):
        open({hold!r} + ".seen", "w").close()
        time.sleep(0.01)
    return total.copy(), total

def get_model(): return model
def get_dataloader(): return [(np.arange(n)[:, None] / 3, np.ones((n, 1))) for n in (1, 2, 3)]
"""


def test_python_code_goes_on_from_no_step_that_failed():
    hold = Path("hold").absolute()
    run = build_cli(write("m.py", HELD.format(hold=str(hold))), "--state=total=output__1", UNPROBED, *UNTIMED)
    assert run.code == 0, run.stderr
    one, bad, slow = (np.array([[value]]) for value in (1.0, -7.0, 7.0))
    with serve() as server, repo_builder.connect(server.grpc_url, "m", timeout=2) as served:
        with served.sequence() as step:
            for total in (1, 2):
                with pytest.raises(BuildError, match="not that one"):
                    step(bad)
                assert step(one) == total
        with served.sequence() as step:  # one row would be a step ahead of the other
            with pytest.raises(BuildError, match="not that one"):
                step(np.vstack([one, bad]))
            with pytest.raises(UsageError, match="leaves its state unknown"):
                step(np.vstack([one, one]))

        model = server.client.model("m")
        model.in_sequences([{"x": one}], [Turn(1, start=True, end=False)])
        hold.touch()
        with served.sequence() as step, ThreadPoolExecutor() as pool:
            impatient = server.client.with_timeout(1).model("m")
            timed_out = pool.submit(impatient.outcomes, [{"x": slow}], [Turn(1, start=False, end=False)])
            wait_for(Path("hold.seen").exists)
            with pytest.raises(BuildError, match="Deadline"):
                step(one)
            assert not timed_out.result()[0].is_refusal
            hold.unlink()
            with pytest.raises(UsageError, match="leaves its state unknown"):
                step(one)
        assert model.in_sequences([{"x": one}], [Turn(1, start=False, end=True)])[0]["output__0"] == 2


TALLY = """
import numpy as np
TABLE = np.arange(10.0)[:, None]
def get_model(): return lambda ids, total: (total + TABLE[ids], total + TABLE[ids])
def get_dataloader(): return [(np.arange(1, 1 + n), np.ones((n, 1))) for n in (1, 2, 3)]
"""


class FlawedServer:
    """It serves TALLY, and makes one mistake over a bad step."""

    def __init__(self, flaw):
        self.flaw, self.totals = flaw, {}

    def statistics(self):
        return SimpleNamespace(execution_count=0, inference_count=0)

    def outcomes(self, requests, turns):
        is_spoiled = self.flaw == "fails the batch" and not all(-10 <= one["ids"][0] < 10 for one in requests)
        return [self.step(one["ids"][0], turn, is_spoiled) for one, turn in zip(requests, turns, strict=True)]

    def step(self, number, turn, is_spoiled):
        is_bad = not -10 <= number < 10 and self.flaw != "takes any id"
        if turn.start and not (is_bad and self.flaw == "misses the start"):
            self.totals[turn.sequence] = 0.0
        if is_bad and self.flaw == "changes the state":
            self.totals[turn.sequence] += 1
        if is_bad or is_spoiled:
            return RequestError("refused")
        self.totals[turn.sequence] += number % 10
        return {"output__0": np.array([[self.totals[turn.sequence]]])}


def test_the_gate_finds_each_mistake_over_a_bad_step():
    reference, store = inspect(TALLY, state="total=output__1")
    gate = Gate.of(reference, store, make_options({"name": "m"}))

    def fault(flaw):
        return kinds.check_served(gate, FlawedServer(flaw), (), 8, lambda *_: Opinion()).fault

    assert fault(None) is None
    assert "beside a sequence with bad steps: a step failed" in fault("fails the batch")
    assert "after steps of its own that failed" in fault("misses the start")
    assert "after steps of its own that failed" in fault("changes the state")
    assert 'as a first step": it answers what the native model refuses' in fault("takes any id")


# It pairs a with z and b with y, and Triton pairs them the other way round.
CROSSED = """
backend: "onnxruntime" max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "seen" data_type: TYPE_FP32 dims: 2 }
instance_group { kind: KIND_CPU }
sequence_batching { oldest { max_candidate_sequences: 4 }
  state { input_name: "a" output_name: "z" data_type: TYPE_FP32 dims: 1
          initial_state { name: "five" data_type: TYPE_FP32 dims: 1 data_file: "five" } }
  state { input_name: "b" output_name: "y" data_type: TYPE_FP32 dims: 1
          initial_state { name: "zero" data_type: TYPE_FP32 dims: 1 zero_data: true } } }
"""


@pytest.mark.parametrize("home", [None, pytest.param(HOME, marks=pytest.mark.native)])
def test_the_stand_in_starts_and_pairs_states_as_triton_does(home):
    graph = """<ir_version: 8, opset_import: ["": 17]>
    crossed (float[n, 1] x, float[n, 1] a, float[n, 1] b) => (float[n, 2] seen, float[n, 1] z, float[n, 1] y) {
        seen = Concat <axis = 1> (a, b)
        z = Add (a, x)
        y = Sub (b, x)
    }"""
    write("models/m/config.pbtxt", CROSSED)
    write("models/m/initial_state/five", "").write_bytes(np.float32(5).tobytes())
    onnx.save(onnx.parser.parse_model(graph), write("models/m/1/model.onnx", ""))
    with serve("models", triton_dir=home) as server:
        model, step = server.client.model("m"), {"x": np.ones((1, 1), np.float32)}
        seen = [model.in_sequences([step], [Turn(1, start, not start)])[0]["seen"].tolist() for start in (True, False)]
    assert seen == [[[5, 0]], [[-1, 6]]]


SUM = """
import numpy as np
def get_model(): return lambda x, total: {}
def get_dataloader(): return [(np.ones((1, 2)), np.ones({}))]
"""


def test_a_state_with_no_batch_axis_is_kept_too():
    run = build_cli(write("m.py", SUM.format("(total.sum() + x, total + x[0, 0])", "3")), "--state", "total=output__1")
    assert run.json["max_batch_size"] == 0, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served, served.sequence() as step:
        assert [step(np.ones((1, 2)))[0, 0] for _ in range(3)] == [1, 4, 7]
    assert cli("compare", "--concurrency=2", "--json").json["error"] is None


@pytest.mark.parametrize(
    ("result", "state", "message"),
    [
        ("x, np.hstack([total, x])", "total=output__1", "a state that grows"),
        ("x, total", "h=output__1", "h, which is not an input.*choose from: x, total"),
        ("x, total", "total=total", "not an output.*choose from: output__0, output__1"),
        ("x, total", "total", "expected INPUT=OUTPUT"),
    ],
)
def test_a_state_that_cannot_be_kept_is_refused(result, state, message):
    with pytest.raises(UsageError, match=message):
        inspect(SUM.format(f"({result})", "(1, 2)"), state=state)


def test_state_in_an_attribute_is_refused_with_a_pointer_to_the_flag():
    text = """
    import numpy as np
    class Model:
        total = 0
        def __call__(self, x):
            self.total += 1
            return x + self.total
    get_model, get_dataloader = lambda: Model(), lambda: [np.ones((1, 2))]
    """
    with pytest.raises(BuildError, match=r"in `total`.*--state INPUT=OUTPUT"):
        inspect(text)
