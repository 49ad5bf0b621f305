"""Hand-written repositories: models that call others, share them, stream, keep state, or cannot run here."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from hand_written import X, ensemble, graph, python, tensors
from helpers import UNPROBED, build_cli, cli, serve, write
from releases import triton_in_mode

from repo_builder.commands.adoption import memory
from repo_builder.commands.adoption.calls import Calls
from repo_builder.release import manifest
from repo_builder.system import files
from repo_builder.triton import talks
from repo_builder.triton.client import Client
from repo_builder.triton.talks import Talk

ONNX = f'backend: "onnxruntime" max_batch_size: 8\n{tensors([3])}'
AS_IT_IS = "--only=original-fp32"
DECOUPLED = "model_transaction_policy { decoupled: true }"
STREAM = """
    sender = request.get_response_sender()
    for value in x[x > 0]:
        sender.send(response({}))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
WORDS = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for word in pb.get_input_tensor_by_name(request, "x").as_numpy()[0].upper().split():
                sender.send(pb.InferenceResponse([pb.Tensor("y", np.array([word], object))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
START = 'control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }'
ID = 'control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }'
RUNNING_TOTAL = """
    which = pb.get_input_tensor_by_name(request, "id").as_numpy().item()
    if pb.get_input_tensor_by_name(request, "start").as_numpy().item():
        self.totals[which] = 0
    self.totals[which] = self.totals[which] + x
    return self.totals[which]
"""
ZEROS = 'initial_state { name: "zeros" data_type: TYPE_FP32 dims: 3 zero_data: true }'
IMPLICIT = (
    f'sequence_batching {{ state {{ input_name: "h" output_name: "h_out" data_type: TYPE_FP32 dims: 3 {ZEROS} }} }}'
)


def adopted(given, *words, code=0):
    before = files.hashes(Path("old"))
    run = build_cli(given, UNPROBED, *words)
    assert run.code == code, run.stderr
    assert files.hashes(Path("old")) == before
    assert not list(Path(".build-repo").glob("*/.adopting-*"))
    run.models = {model["model"]: model for model in run.json.get("models", ())}
    run.statuses = {name: model["status"] for name, model in run.models.items()}
    return run


def factor(client, name, x=X):
    y = client.response(name, "", {"x": x}, {})["y"]
    np.testing.assert_allclose(y, x * (y[0, 0] / x[0, 0]), rtol=1e-5)
    return round(float(y[0, 0] / x[0, 0]), 3)


def factors(*names, repository="model_repository"):
    with serve(repository) as server:
        return [factor(server.client, name) for name in names]


def said(client, name, *xs, **how):
    replies = talks.hold(client, name, Talk(tuple({"x": x} for x in xs), **how))
    assert not any(reply.error for reply in replies), replies
    return [[response["y"].tolist() for response in reply.responses] for reply in replies]


def test_callees_are_found_by_watching_and_by_name_and_a_stream_is_judged():
    for name, times in {"net7": 2, "rare": 5, "unused": 9}.items():
        graph(name, ONNX, factor=times)
    body = STREAM.format('call("rare" if value > 1e9 else "ten"[::-1] + str(3 + 4), x[None] * value)[0]')
    python("m", body, DECOUPLED)
    run = adopted("old/m", AS_IT_IS)
    assert run.statuses == {"net7": "promoted", "rare": "promoted", "m": "promoted"}
    assert sorted(run.json["requires"]) == ["net7", "rare"]
    shutil.rmtree("old")
    with serve() as server:
        asked = np.float32([[1, -1, 2], [-1, -1, -1]])
        assert said(server.client, "m", *asked, is_streamed=True) == [[[2, -2, 4], [4, -4, 8]], []]


@pytest.mark.slow
def test_a_python_model_that_calls_two_networks_outlives_its_original():
    graph("encoder", ONNX, factor=2)
    graph("head", ONNX, factor=5)
    python("m", 'return call("head", 3 * call("encoder", x) + x)')
    np.savez("samples.npz", x=np.tile(X, (8, 1)))
    run = adopted("old/m", "--dataloader=samples.npz")
    assert run.statuses == dict.fromkeys(("encoder", "head", "m"), "promoted")
    assert not any("kept as written" in note for model in run.models.values() for note in model["notes"])
    shutil.rmtree("old")
    with serve() as server:
        assert [factor(server.client, "m", np.tile(X, (4, 1))[:rows]) for rows in (1, 3, 8)] == [35, 35, 35]


@pytest.mark.builds
def test_a_stream_of_words_keeps_its_responses_and_their_order():
    write("old/m/config.pbtxt", f'backend: "python" {DECOUPLED}\n{tensors([1]).replace("FP32", "STRING")}')
    write("old/m/1/model.py", WORDS)
    write("texts.txt", "Two tickets to the coast\nPlease\n")
    assert adopted("old/m", "--dataloader=texts.txt").statuses == {"m": "promoted"}
    shutil.rmtree("old")
    texts = [b"one", b"", b" ".join(b"w%d" % number for number in range(12))]
    with serve() as server:
        heard = said(server.client, "m", *(np.array([text], object) for text in texts), is_streamed=True)
    assert heard == [[[word] for word in text.upper().split()] for text in texts]


@pytest.mark.slow
def test_a_model_that_calls_whichever_the_request_names():
    for name, times in {"double": 2, "triple": 3}.items():
        graph(name, f'backend: "onnxruntime"\n{tensors([1, 3])}', factor=times)
    python("other", "return x", more="", dims=(5,))
    which = 'pb.get_input_tensor_by_name(request, "which").as_numpy()[0]'
    python("m", f"return call({which}, x[None])[0]", 'input { name: "which" data_type: TYPE_STRING dims: 1 }')
    run = adopted("old/m", AS_IT_IS)
    assert run.statuses == dict.fromkeys(("double", "triple", "m"), "promoted")
    with serve() as server:
        y = server.client.response("m", "", {"x": X[0], "which": np.array([b"triple"], object)}, {})["y"]
    np.testing.assert_allclose(y, 3 * X[0], rtol=1e-6)


@pytest.mark.slow
def test_probes_leave_no_original_busy_or_changed():
    python("a_waits", '__import__("time").sleep(3600 * (np.abs(x) > 500).any())\nreturn x')
    python("counts", "return sum(x / 2 for _ in range(int(x.max()))) + x")
    stated = Path("old/counts/config.pbtxt")
    stated.write_text(stated.read_text().replace("FP32", "INT32", 1))
    python("learns", 'self.totals["most"] = max(self.totals.get("most", 99), x.max())\nreturn x * self.totals["most"]')
    run = build_cli("old", "--only=original-tuned-fp32")
    assert run.code == 0, run.stderr
    waits, counts, learns = run.json["models"]
    assert (waits["status"], counts["promoted"], learns["status"]) == ("promoted", "original-tuned-fp32", "promoted")
    assert "has not finished a probe" in " ".join(waits["notes"])


@pytest.mark.slow
def test_a_model_that_completes_its_own_config_still_loads():
    python("m", "return 2 * x", more="")
    with Path("old/m/1/model.py").open("a") as code:
        code.write("    @staticmethod\n    def auto_complete_config(config):\n")
        code.write("        config.set_max_batch_size(4)\n        return config\n")
    assert adopted("old/m", "--only=original-tuned-fp32").json["promoted"] == "original-tuned-fp32"
    assert factors("m") == [2]


@pytest.mark.slow
def test_a_model_that_remembers_keeps_its_one_instance():
    """No sample or probe is counted, and it sleeps, so that more instances would win."""
    body = """
        __import__("time").sleep(0.02)
        if (x == 2e9).all():
            self.totals["seen"] = self.totals.get("seen", 0) + 1
        return x * self.totals.get("seen", 1)
    """
    python("m", body, more="")
    run = adopted("old/m", "--time-budget=4")
    assert any("keeps one instance, since 1/model.py:" in note for note in run.json["notes"])
    large = np.full(3, 2e9, np.float32)
    with serve() as server:
        assert [group.count for group in server.client.model("m").config.instance_group] == [1]
        assert [said(server.client, "m", large)[0][0][0] / 2e9 for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("statement", "remembers"),
    [
        ("self.count += 1", True),
        ("self.seen[x].last = 1", True),
        ("self.seen.append(x)", True),
        ("del TABLE[x]", True),
        ("Model.count = 1", True),
        ("global count", True),
        ("Thread(target=self.load).start()", True),
        ("rows = []; rows.append(self.table[x])", False),
        ("TABLE = {}; TABLE[x] = np.add(x, 1)", False),
    ],
)
def test_what_counts_as_remembering(statement, remembers):
    code = f"""
        TABLE = {{}}
        class Model:
            def initialize(self, args):
                self.load()
            def load(self):
                self.table = TABLE
            def execute(self, requests):
                self.answer(requests)
            def answer(self, x):
                {statement}
    """
    write("m/1/model.py", code)
    write("m/1/python2.py", "print 'no'")
    assert bool(memory.first_write(Path("m"))) == remembers


@pytest.mark.slow
def test_steps_keep_their_names_and_any_number_of_rows():
    any_rows = tensors([-1, 3])
    python("scale", "return 3 * x", more="", dims=(-1, 3))
    graph("net", f'backend: "onnxruntime"\n{any_rows}')
    ensemble("m", "scale", "net", more="", dims=(-1, 3))
    np.savez("samples.npz", x=np.tile(X, (4, 1)))
    run = adopted("old/m", "--dataloader=samples.npz", "--only=original-tuned-fp32")
    assert [model["promoted"] for model in run.models.values()] == 2 * ["original-tuned-fp32"] + ["original-fp32"]
    with serve() as server:
        assert list(server.client.model("m").config.output[0].dims) == [-1, 3]
        assert server.client.model("net").config.HasField("dynamic_batching")
        assert list(server.client.model("m").config.input[0].dims) == [-1, 3]
        assert [factor(server.client, name, np.tile(X, (900, 1))) for name in ("scale", "net", "m")] == [3, 2, 6]
        checked = cli("check", "--model=old/net", "--url", server.grpc_url, UNPROBED)
        assert checked.code == 0, checked.stderr


@pytest.mark.slow
def test_a_whole_repository_with_state_and_with_what_cannot_run_here():
    python("total", RUNNING_TOTAL, f"max_batch_size: 2 sequence_batching {{ oldest {{ max_candidate_sequences: 4 }} {START} {ID} }}")  # fmt: skip  # noqa: E501
    python("implicit", "return x", f"max_batch_size: 2 {IMPLICIT}")
    python("noisy", STREAM.format("np.random.rand(3)"), DECOUPLED)
    write(
        "old/plan/config.pbtxt",
        f'# ours\nplatform: "tensorrt_plan" instance_group {{ kind: KIND_GPU }}\n{tensors([3])}',
    )
    write("old/plan/4/model.plan", "a plan")
    write("old/bare/1/model.plan", "a plan with no config")
    graph("sealed", ONNX + 'model_repository_agents { agents { name: "checksum" } }')
    graph("typo", "max_batch_sise: 8")
    ensemble("around", "plan", more="")
    write("old/README.md", "")
    write("old/weightless/config.pbtxt", ONNX)
    write("old/weightless/1/.gitkeep", "")
    run = adopted("old")
    unchecked = ["implicit", "noisy", "plan", "bare", "sealed", "typo", "around", "weightless"]
    assert run.statuses == {"total": "promoted"} | dict.fromkeys(unchecked, "unchecked")
    assert "implicit state" in run.models["implicit"]["unchecked"]
    assert "otherwise each time" in run.models["noisy"]["unchecked"]
    assert ".adopting-" not in run.models["weightless"]["unchecked"]
    assert "README.md" in run.json["notes"][0]
    assert "NOT CHECKED: " in run.stderr

    assert cli("deploy", "--all", "--to=store").code == 0
    assert all(model["unchanged"] for model in cli("deploy", "--all", "--to=store", "--json").json["models"])
    for name in unchecked:
        assert files.hashes(Path("old", name)).items() <= files.hashes(Path("store", name)).items()
    assert "unchecked" in cli("history", "--name=plan", "--to=store").stdout
    assert "no candidates to compare" in cli("compare", "--name=total").stderr
    with serve("store") as server:
        ones = np.ones((1, 3), np.float32)
        assert said(server.client, "total", ones, 2 * ones, sequence=9) == [[[[1, 1, 1]]], [[[3, 3, 3]]]]


@pytest.mark.slow
def test_a_shared_model_stays_one_through_rebuilds_rollbacks_and_deploys():
    def adopt_with(name, times, given):
        shutil.rmtree(f"old/{name}", ignore_errors=True)
        graph(name, ONNX, factor=times)
        return adopted(given, AS_IT_IS).statuses

    graph("shared", ONNX, factor=2)
    ensemble("a", "shared", "own")
    python("b", 'return 10 * call("shared", x)')
    adopt_with("own", 3, "old/a")
    assert adopted("old/b", AS_IT_IS).statuses == {"shared": "unchanged", "b": "promoted"}
    assert sorted(path.name for path in Path("model_repository").iterdir()) == ["a", "b", "own", "shared"]

    with (
        triton_in_mode(Path("live").absolute(), "--model-control-mode=explicit") as (grpc, _),
        contextlib.closing(Client(grpc)) as client,
    ):
        places = [("--url", grpc), ("--to", "store")]

        def everywhere(*words, also=()):
            for place in (*places, *also):
                done = cli(*words, *place)
                assert done.code == 0, done.stderr
            return [factor(client, name) for name in "ab"]

        assert everywhere("deploy", "--all") == [6, 20]
        assert adopt_with("own", 5, "old/a") == {"shared": "unchanged", "own": "promoted", "a": "promoted"}
        assert everywhere("deploy", "--name=a") == [10, 20]
        assert everywhere("rollback", "--name=a", also=[()]) == [6, 20]
        assert factors("a", "b") == factors("a", "b", repository="store") == [6, 20]

        assert adopt_with("shared", 7, "old/a")["b"] == "promoted"  # it is judged again, since its answers change
        assert everywhere("deploy", "--all") == [35, 70]
        for place in (*places, ()):
            refused = cli("rollback", "--name=a", *place)
            assert (refused.code, "b would get too" in " ".join(refused.stderr.split())) == (2, True)

        ensemble("a", "own")
        adopted("old/a", AS_IT_IS, "--keep=1")
        assert everywhere("deploy", "--name=a", "--force") == [5, 70]  # --keep has removed what is there
    assert cli("clean", "--builds").code == 0
    assert factors("b") == factors("b", repository="store") == [70]


@pytest.mark.slow
def test_a_model_that_needs_its_own_name_is_kept_and_deployed():
    python("m", 'return x * {"m": 4}.get(self.args["model_name"], 0)')
    run = adopted("old/m", AS_IT_IS)
    assert (run.json["promoted"], manifest.read(Path("model_repository/m")).needs_its_name) == ("original-fp32", True)
    python("m", 'return x * {"m": 5}.get(self.args["model_name"], 0)')
    with triton_in_mode(Path("live").absolute(), "--model-control-mode=explicit") as (grpc, http):
        assert cli("deploy", "--url", grpc).code == 0
        adopted("old/m", AS_IT_IS)
        done = cli("deploy", "--url", http, "--json")
        assert (done.code, done.json["checked_cases"] > 8) == (0, True), done.stderr
        with contextlib.closing(Client(grpc)) as client:
            assert factor(client, "m") == 5


@pytest.mark.slow
def test_a_stream_that_would_change_is_not_promoted_and_does_not_stop_the_rest():
    beside = 'Path(self.args["model_repository"]).with_name("twice").exists()'
    python("bad", STREAM.format(f"x * (2 if {beside} else 1)"), DECOUPLED)
    python("good", STREAM.format("x"), DECOUPLED)
    write("old/twice", "")
    Path("samples").mkdir()
    np.savez("samples/bad.npz", x=np.abs(X))
    run = adopted("old", "--dataloader=samples", code=1)
    assert run.statuses == {"bad": "failed", "good": "promoted"}
    assert "in response 0, y[" in run.models["bad"]["error"]
    assert [path.name for path in Path("model_repository").iterdir()] == ["good"]

    write("old/good/config.pbtxt", "a typo")
    assert "checked release stays" in adopted("old", code=1).models["good"]["error"]
    write("samples/god.npz", "")
    assert "named after no model" in adopted("old", "--dataloader=samples", code=2).stderr


@pytest.mark.slow
def test_a_caller_that_magnifies_its_callees_faults_keeps_them_as_written():
    """The callee passes by itself, since it misbehaves only under a tuned config and for what only its caller sends."""
    tuned = '"dynamic_batching" in json.loads(self.args["model_config"])'
    python("inner", f"return x * (3 if {tuned} and request.correlation_id() else 2)")
    python("m", 'return call("inner", x)')
    code = Path("old/m/1/model.py")
    code.write_text(code.read_text().replace("model_name=name,", "model_name=name, correlation_id=7,"))
    run = adopted("old/m", "--only=original-tuned-fp32")
    assert run.models["inner"]["promoted"] == "original-fp32"
    assert factors("m") == [2]


@pytest.mark.slow
def test_a_package_keeps_side_files_versions_and_callees():
    graph("net", ONNX, version=3)
    write("old/net/3/.notes", "kept")
    write("old/net/run", "#!/bin/sh\n").chmod(0o755)
    ensemble("m", "net", "net")
    np.savez("samples.npz", x=np.tile(X, (4, 1)))
    adopted("old/m", "--dataloader=samples.npz", "--only=onnx-fp32", "--atol=0.001")
    assert cli("pack", "--output-path=m.zip").code == 0
    shutil.rmtree("old")
    run = cli("--package=m.zip", "--output=target", "--only=onnx-fp32", "--time-budget=0.2", "--json")
    assert run.code == 0, run.stderr
    assert Path("target/net/3/.notes").read_text() == "kept"
    assert Path("target/net/run").stat().st_mode & 0o100
    assert manifest.read(Path("target/m")).gate.atol == 0.001
    assert "made up" not in " ".join(run.json["notes"])
    assert factors("m", repository="target") == [4]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["old", "--output=old"], "never written to"),
        (["old", "--output=old/new"], "never written to"),
        (["old", "--name=other"], "none is other"),
        (["old", "--config", '{"max_batch_size": 4}'], "is for one model"),
        (["old/m"], "it calls gone, which is not beside it"),
    ],
)
def test_refusals(words, message):
    ensemble("m", "gone")
    assert message in " ".join(adopted(*words, code=2).stderr.split())
    assert not Path("model_repository").exists()


@pytest.mark.unit
def test_a_name_that_code_only_mentions_gives_way_to_a_real_call():
    calls = Calls()
    calls.guess("step", ["whole", "helper"])
    calls.add("whole", ["step"])
    assert calls.required_by("whole") == ["helper", "step"]


@pytest.mark.slow
def test_ensembles_around_a_stream_and_around_an_onnx_models_implicit_state():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 3] x, float[N, 3] h) => (float[N, 3] y, float[N, 3] h_out) { y = Add(x, h) h_out = Identity(y) }'  # noqa: E501
    write("old/total/config.pbtxt", ONNX + IMPLICIT)
    Path("old/total/1").mkdir()
    onnx.save(onnx.parser.parse_model(text), "old/total/1/model.onnx")
    graph("twice", ONNX)
    python("each", STREAM.format("x * value"), f"max_batch_size: 8 {DECOUPLED}")
    ensemble("summed", "twice", "total")
    graph("before", ONNX, factor=1)
    ensemble("streamed", "before", "each", "twice")
    np.savez("samples.npz", x=np.tile(X, (4, 1)))
    run = adopted("old", "--dataloader=samples.npz", "--only=onnx-fp32")
    assert set(run.statuses.values()) == {"promoted"}
    assert [run.models[name]["promoted"] for name in ("before", "twice")] == ["onnx-fp32", "original-fp32"]
    with triton_in_mode(Path("live").absolute(), "--model-control-mode=explicit") as (grpc, _):
        done = cli("deploy", "--all", "--url", grpc)
        assert done.code == 0, done.stderr
        with contextlib.closing(Client(grpc)) as client:
            x = np.float32([[1, 0, 2]])
            assert said(client, "summed", x, x, sequence=1) == [[[[2, 0, 4]]], [[[4, 0, 8]]]]
            assert sorted(*said(client, "streamed", x, is_streamed=True)) == [[[2, 0, 4]], [[4, 0, 8]]]


@pytest.mark.slow
def test_a_shared_step_goes_back_to_its_original_once_a_stream_feeds_it():
    graph("twice", ONNX)
    ensemble("plain", "twice")
    np.savez("samples.npz", x=np.tile(X, (4, 1)))
    words = "--dataloader=samples.npz", "--only=onnx-fp32"
    assert adopted("old/plain", *words).models["twice"]["promoted"] == "onnx-fp32"
    python("each", STREAM.format("x * value"), f"max_batch_size: 8 {DECOUPLED}")
    ensemble("streamed", "each", "twice")
    assert adopted("old/streamed", *words).models["twice"]["promoted"] == "original-fp32"
    with serve() as server:
        np.testing.assert_allclose(server.client.model("plain")({"x": X})["y"], 2 * X)
