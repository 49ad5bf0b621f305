"""New weights: what the build repeats, what it says has changed, and what it refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import UNPROBED, UNTIMED, build_cli, cli, scaling_graph, serve, write

from repo_builder.system import files

QUICK = (UNPROBED, *UNTIMED)
#: The label of a row is the place of its largest value. `wrong` gives that many classes one another's scores.
CLASSIFIER = """
import time
import numpy as np

def get_model(wrong: int = 0, scale: float = 1, classes: int = 4, delay: float = 0):
    weights = scale * np.eye(4, classes, dtype=np.float32)
    weights[:wrong] = np.roll(weights[:wrong], 1, axis=0)
    return lambda x: time.sleep(delay) or {"logits": x @ weights}

def get_dataloader():
    rows = np.tile(np.eye(4, dtype=np.float32), (2, 1)) + np.random.default_rng(0).random((8, 4), np.float32) / 2
    return [(rows[start : start + 4], np.arange(4)) for start in (0, 4)]

def get_metric():
    return lambda answers, labels: np.mean([one["logits"].argmax(1) == label for one, label in zip(answers, labels)])
"""


def build(*words, **options):
    return build_cli(write(Path(options.get("cwd", "."), "m.py"), CLASSIFIER), *QUICK, *words, **options)


def repeats(run):
    return any("same network" in note for note in run.json["notes"])


def test_a_retrain_is_compared_and_stopped_by_either_limit():
    assert build().json["drift"] is None
    before = files.hashes(Path("model_repository"))
    for limit, cause in [
        ("--min-agreement=0.6", "only 50.0% of its"),
        ("--max-regression=0.4", "from 1 to 0.5"),
    ]:
        refused = build("--wrong=2", limit)
        assert (refused.code, cause in refused.json["error"]) == (1, True), refused.stderr
        assert files.hashes(Path("model_repository")) == before

    run = build("--wrong=2", "--min-agreement=0.5", "--max-regression=0.5")
    moved = run.json["drift"]
    assert (run.json["version"], moved["metric_before"], moved["metric_after"]) == (2, 1, 0.5)
    assert {row["change"] for row in moved["moved_most"]} == {"top-1 was 0, now 1", "top-1 was 1, now 0"}
    assert "Your metric goes from 1 to 0.5" in Path(run.json["report"]).read_text()


@pytest.mark.builds
def test_a_job_with_only_a_store_repeats_its_winner_and_compares_with_it():
    store = Path("shared/models").absolute()
    Path("first").mkdir()
    Path("second").mkdir()
    graph = ["--name=m", UNPROBED]
    first = build_cli(scaling_graph("first/m.onnx", 2), *graph, cwd="first")
    assert cli("deploy", "--to", store, cwd="first").code == 0
    searched = json.loads((store / "m/manifest.json").read_text())
    # Whatever else this machine is doing, the repeat is not clearly slower than this.
    (store / "m/manifest.json").write_text(json.dumps(searched | {"search": searched["search"] | {"throughput": 1.0}}))
    shutil.rmtree(store.parent / ".build-repo")

    again = build_cli(scaling_graph("second/m.onnx", -2), *graph, "--against", store, cwd="second")
    made = [name for name, candidate in again.candidates.items() if candidate["throughput"]]
    assert (repeats(again), made) == (True, [first.json["promoted"]]), again.stderr
    assert again.candidates[made[0]]["config"] == first.candidates[made[0]]["config"]
    assert again.json["drift"]["outputs"][0]["cosine"] == pytest.approx(-1)
    assert ("Timing each batch size" in first.stderr, "Timing each batch size" in again.stderr) == (True, False)

    retuned = build_cli(scaling_graph("second/m.onnx", 3), *graph, "--retune", cwd="second")
    assert (repeats(retuned), len(retuned.candidates)) == (False, len(first.candidates))


@pytest.mark.slow
def test_it_searches_again_where_the_last_winner_has_become_slow_or_wrong():
    build()
    slow = build("--delay=0.02")  # a longer call gets other probes, and then the search is another one
    assert any("of the rate that it won with" in note for note in slow.json["notes"]), slow.stderr

    branching = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self, clips):
            super().__init__()
            self.clips = clips

        def forward(self, x):
            return x * 3 if self.clips and float(x[0, 0]) > 0 else x * 2

    def get_model(clips: bool = False):
        return Net(clips)

    def get_dataloader():
        return [torch.tensor([[1.0, 2.0]]), torch.tensor([[-1.0, 2.0]])]
    """
    words = [*QUICK, "--only=onnx-legacy-fp32,python-fp32", "--config", write("c.pbtxt", "max_batch_size: 0")]
    build_cli(write("net.py", branching), *words)
    file = Path("model_repository/net/manifest.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"candidate": "onnx-legacy-fp32"}))
    run = build_cli("net.py", *words, "--clips")
    assert (run.json["promoted"], run.candidates["onnx-legacy-fp32"]["status"]) == ("python-fp32", "failed")
    assert any("so the build searched again" in note for note in run.json["notes"])


@pytest.mark.builds
def test_what_would_break_clients_is_refused_without_force():
    def labelled(labels):
        write("labels.txt", "\n".join(labels))
        return "--config", write("m.pbtxt", 'output { name: "logits" label_filename: "labels.txt" }')

    assert build(*labelled("abcd")).code == 0
    assert "label b has moved" in build(*labelled("acbd")).json["error"]
    wider = build("--classes=5", *labelled("abcde"))
    assert (wider.code, "logits had the sizes [4] and has [5]" in wider.json["error"]) == (1, True)
    assert build("--classes=5", *labelled("abcde"), "--force").json["version"] == 2


@pytest.mark.slow
def test_an_estimator_whose_classes_were_renamed_is_refused():
    import joblib
    from sklearn.linear_model import LogisticRegression

    rows = np.random.default_rng(0).standard_normal((40, 2))
    np.save("rows.npy", rows)
    for names, code in [(["no", "yes"], 0), (["false", "true"], 1)]:
        joblib.dump(LogisticRegression().fit(rows, np.array(names)[(rows[:, 0] > 0).astype(int)]), "m.joblib")
        run = build_cli("m.joblib", "--dataloader=rows.npy", "--trust-code", "--only=python-fp32", *QUICK)
        assert run.code == code, run.stderr
    assert "label no is gone" in run.json["error"]


@pytest.mark.builds
def test_deploy_compares_with_the_live_server():
    build()
    with serve() as server:
        build("--wrong=2")
        refused = cli("deploy", "--url", server.grpc_url, "--min-agreement=0.9", "--json")
        assert (refused.code, "only 50.0%" in refused.json["error"]) == (1, True)
        assert server.client.loaded()["m"] == 1
        done = cli("deploy", "--url", server.grpc_url, "--json").json
        assert (done["version"], done["drift"]["outputs"][0]["agreement"]) == (2, 0.5)
