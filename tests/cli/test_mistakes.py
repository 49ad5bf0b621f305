"""A slip on the command line, or a file of the wrong kind, is called what it is."""

from pathlib import Path

import pytest
import torch
from helpers import DOUBLE, UNPROBED, build_cli, cli, write
from releases import release, run


@pytest.mark.unit
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("srve model_repository", "there is no command 'srve'. Did you mean build-repo serve"),
        ("Deploy --url localhost:1", "Did you mean build-repo deploy"),
        ("manifest --kind kserve", "Did you mean build-repo manifests"),
        ("publish", "The commands are init, build, serve"),
        ("-v serve", "the command goes before its flags"),
        ("net.onnx", "Did you mean --model net.onnx"),
        ("hf:team/net", "Did you mean --model hf:team/net"),
        ("--modle m.py", "there is no flag --modle"),
        ("--name m", "--model FILE is required"),
        ("--model a.py --model b.py", "--model is given twice"),
        ("history --name a --name b", "--name is given twice"),
        ("rollback --name a --name b", "--name is given twice"),
        ("deploy --to a --to b", "--to is given twice"),
        ("deploy --url localhost:1 --url localhost:2", "--url is given twice"),
    ],
)
def test_a_slip_is_named(capfd, words, message):
    done = run(capfd, *words.split())
    assert (done.code, message in done.json["error"]) == (2, True), done.stderr


@pytest.mark.unit
def test_manifests_are_written_for_every_name(capfd):
    yaml = pytest.importorskip("yaml")
    for name in ("a", "b_c"):
        release(2, name=name)
    words = "manifests", "--kind=kubernetes", "--storage-uri=s3://b/m"
    for choice in (["--name=a", "--name=b_c"], ["--all"]):
        made = run(capfd, *words, *choice).json
        assert [entry["model"] for entry in made["models"]] == ["a", "b_c"]
        assert [part["metadata"]["name"] for part in yaml.safe_load_all(made["yaml"])] == [*["a"] * 3, *["b-c"] * 3]
    release(2, name="b-c")
    assert "would both be b-c" in run(capfd, *words, "--all").json["error"]


@pytest.mark.parametrize(
    ("content", "settings", "words", "message"),
    [
        (lambda net: net.state_dict(), {}, [], "is a state_dict"),
        (lambda net: net.state_dict(), {"_use_new_zipfile_serialization": False}, [], "is a state_dict"),
        (lambda net: {"epoch": 3, "model": net.state_dict()}, {}, ["--trust-code"], "load_state_dict"),
        (lambda net: net, {}, [], "pass --trust-code"),
    ],
)
def test_a_healthy_file_from_torch_save_is_not_called_corrupted(content, settings, words, message):
    torch.save(content(torch.nn.Linear(2, 2)), "net.pth", **settings)
    done = cli("--model", "net.pth", *words)
    assert (done.code, message in done.stderr, "corrupt" in done.stderr) == (2, True, False), done.stderr


def test_a_model_file_of_no_known_kind_is_not_run():
    done = cli("--model", write("net.dat", "open('ran', 'w')"))
    assert (done.code, "must end in .py" in done.stderr, Path("ran").exists()) == (2, True, False)


def test_flags_with_nothing_to_apply_to_say_so():
    labelled = DOUBLE.replace("[rng.standard_normal((n, 3), dtype=np.float32)", "[(np.ones((n, 3), 'f'), np.ones(n))")
    model = write("m.py", labelled + "\ndef get_metric():\n    return lambda outputs, labels: 1.0\n")
    done = build_cli(model, UNPROBED, "--label=1", "--max-metric-drop=0.01", "--against=store", "--static-shapes")
    idle = [note.partition(" had no effect")[0] for note in done.json["notes"] if "had no effect" in note]
    assert idle == ["--max-metric-drop", "--static-shapes"], done.stderr
    assert "store has no release yet to compare with." in done.json["notes"]
