"""What users stored with a release still opens and works, and the flags that they typed are still there."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import serve
from releases import factor_served, run
from rendering import CASES, config_text

import repo_builder
from repo_builder.cli import as_json
from repo_builder.cli.parsing import Parser
from repo_builder.folders import steps_of
from repo_builder.lab.lab import Lab
from repo_builder.release import history
from repo_builder.servers.embedded import Embedded
from repo_builder.system import files, stored
from repo_builder.workspace import Workspace, read_result

RELEASED = Path(__file__).with_name("5a611d4")
FLAGS = json.loads((RELEASED / "flags.json").read_text())
X, SHIFT = np.float32([[1, -2, 0.5]]), np.float32([10])
with_pickles = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickles hold Python 3.11's bytecode")


@pytest.fixture
def _project():
    subprocess.run(["tar", "-xJf", RELEASED / "project.tar.xz"], check=True)


in_the_project = pytest.mark.usefixtures("_project")


def factor_of(server):
    with repo_builder.connect(server.grpc_url, "scale") as served:
        answer = served(X, shift=SHIFT)
    np.testing.assert_allclose(answer["total"], answer["y"].sum(1))
    (factor,) = np.unique((answer["y"] - SHIFT) / X)
    return factor


def holds(now, then):
    """Whether all that was there still is, with the same values. Keys may have been added."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("command", FLAGS["commands"])
def test_every_flag_is_still_there_and_read_the_same_way(command):
    parser = Parser.of(command, importlib.import_module(f"repo_builder.cli.{command}"))
    now = {
        flag: "switch" if action.nargs == 0 else "repeated" if type(action).__name__ == "_AppendAction" else "value"
        for flag, action in parser._option_string_actions.items()
    }
    grown = {name: {"--name": "repeated"} for name in ("deploy", "manifests")}  # given once, it is read as it was
    grown["manifests"]["--target-throughput"] = "repeated"
    assert now.items() >= (FLAGS["commands"][command] | grown.get(command, {})).items()


@pytest.mark.parametrize("case", CASES)
def test_a_config_is_rendered_to_the_byte(case):
    """A release's id hashes this text, so any other byte would make an unchanged model a new release."""
    assert config_text(*CASES[case]) == (RELEASED / "configs" / f"{case}.pbtxt").read_text()


@pytest.mark.parametrize(("case", "merges"), [("stage", False), ("stage-merging", True)])
def test_a_stages_config_is_rendered_to_the_byte(case, merges):
    text = config_text(*CASES["python"], purpose="stage", merges=merges)
    assert text == (RELEASED / "configs" / f"{case}.pbtxt").read_text()


def test_a_result_opens_whole_and_prints_as_it_did():
    result, written = read_result(RELEASED), json.loads((RELEASED / "result.json").read_text())
    assert holds({"format_version": 1, **stored.plain(result)}, written)
    printed = json.loads((RELEASED / "build-output.json").read_text())
    assert holds({"schema_version": 1, **json.loads(json.dumps(as_json.of_build(result)))}, printed)


@in_the_project
def test_the_history_opens_whole_and_rolls_back(capfd):
    listed = run(capfd, "history", "--name", "scale").json
    manifests = sorted(Path().glob(".build-repo/*/scale/releases/*/manifest.json"))
    written = [json.loads(path.read_text()) for path in manifests]
    assert (listed["current"], [record["restored_from"] for record in written]) == (4, [None, None, 1, None])
    assert holds([{"format_version": 1, **record} for record in listed["releases"]], written)

    restored = run(capfd, "rollback", "--name", "scale", "--to-version", 2).json
    assert (restored["version"], restored["release_id"]) == (5, written[1]["release_id"])
    assert files.hashes(Path("model_repository/scale/5")) == files.hashes(manifests[1].parent / "models/scale/2")


@in_the_project
@with_pickles
def test_the_repository_is_served_and_its_releases_are_deployed(capfd):
    with serve() as server:
        assert factor_of(server) == 5
        with repo_builder.connect(server.http_url, "words") as served:
            assert served(["banana", "fig"]) == {"label": ["12/6", "6/0"]}
            assert served.profile()[1]["inputs"] == "saved sample"
        assert run(capfd, "check", "--model", "words.py", "--url", server.grpc_url).json["passed"]
        again = run(capfd, "deploy", "--name", "words", "--url", server.grpc_url).json
        assert (again["unchanged"], again["checked_cases"] > 0) == (True, True)
        back = run(capfd, "rollback", "--name", "scale", "--to-version", 2, "--url", server.grpc_url)
        assert (back.code, factor_of(server)) == (0, 3), back.stderr


@in_the_project
@pytest.mark.parametrize("name", ["scale", "words"])
def test_a_release_is_published_packed_and_given_manifests(capfd, name):
    assert run(capfd, "deploy", "--name", name, "--to", "out").code == 0
    published = files.hashes(Path("out"))
    stored = {path: digest for path, digest in files.hashes(Path("model_repository")).items() if path.startswith(name)}
    samples = {path for path in stored if "/warmup/" in path}
    assert samples
    assert published.keys() == stored.keys() - samples
    assert all(published[path] == stored[path] for path in published if path.count("/") > 1)
    assert not [path for path in Path(".build-repo/out").rglob("*") if "warmup" in path.parts]
    assert not any("model_warmup" in file.read_text() for file in Path("out").glob("*/config.pbtxt"))
    assert run(capfd, "deploy", "--name", name, "--to", "out").json["unchanged"]
    assert "python-fp32" in run(capfd, "pack", "--name", name, "--output-path", "m.zip").json["candidates"]
    made = run(capfd, "manifests", "--name", name, "--kind", "kserve", "--storage-uri", "s3://bucket").json
    assert history.promoted(Workspace(Path("model_repository"), name)).manifest.release_id in made["yaml"]


@in_the_project
@with_pickles
def test_the_same_ensemble_is_laid_out_as_the_same_release():
    workspace = Workspace(Path("model_repository"), "words")
    (build,) = (workspace.root / "builds").iterdir()
    recorded = (build / "result.json").read_text()
    (build / "result.json").write_text(recorded.replace("/srv/project", str(Path.cwd())))
    result, record = read_result(build), history.promoted(workspace).manifest
    with Lab(Embedded(), Path("lab").absolute(), result) as lab:
        lab.made_up = lab.samples  # as that release was warmed up
        with lab.serving(result.winner, record.serving, "words"):
            assert files.hashes(lab.repository / "words") == record.files
            assert {step.name: files.hashes(step) for step in steps_of(lab.repository / "words")} == record.steps


@in_the_project
def test_a_package_is_built_from_as_the_next_release(capfd):
    shutil.rmtree("model_repository/words")
    built = run(capfd, "--package", RELEASED / "scale.zip", "--backends", "onnx", "--time-budget=0.2")
    assert (built.json["promoted"], built.json["version"]) == ("onnx-fp32", 5), built.stderr
    assert json.loads(Path("model_repository/scale/manifest.json").read_text())["gate"]["rtol"] == 0.001
    assert run(capfd, "deploy", "--to", "out").code == 0
    with serve("out") as server:
        assert factor_of(server) == 5


@with_pickles
def test_an_ensembles_package_is_built_from(capfd):
    built = run(capfd, "--package", RELEASED / "words.zip", "--trust-code", "--time-budget=0.2")
    assert (built.code, built.json["promoted"]) == (0, "python-fp32"), built.stderr
    assert [path.suffix for path in sorted(Path("model_repository").glob("words.*"), key=lambda p: p.suffix)] == [
        ".model",
        ".post",
        ".pre",
    ]


def test_a_store_opens_whole_and_each_of_its_releases_is_restored_without_its_sample(capfd):
    shutil.unpack_archive(RELEASED.with_name("984b261") / "store.tar.xz", filter="data")
    written = [json.loads(path.read_text()) for path in sorted(Path("store").glob(".*/*/m/published/*/manifest.json"))]
    store = "--name=m", "--to=store/models"
    listed = run(capfd, "history", *store).json
    assert listed["current"] == 4
    assert holds([{"format_version": 1, **record} for record in listed["releases"]], written)
    for version, (record, factor) in enumerate(zip(written, (2, 15, 4, 15), strict=True), 5):
        restored = run(capfd, "rollback", *store, "--to-version", record["version"]).json
        assert (restored["version"], restored["release_id"]) == (version, record["release_id"])
        with serve("store/models") as server:
            assert factor_served(server.client) == factor
    assert not list(Path("store/models").rglob("warmup"))
