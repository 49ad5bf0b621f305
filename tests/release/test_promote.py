"""Releases on disk: history, rollback, pruning and crashes."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import DOUBLE, ROOT, build_cli, cli, write
from releases import EMBEDDED, release, run, workspace

from repo_builder.release import history, install, swap
from repo_builder.system import files

MODEL = Path("model_repository/m")


def lineage():
    return [(release.manifest.version, release.manifest.restored_from) for release in history.releases(workspace())]


def content(folder):
    """A model's files, whatever its version number."""
    return {
        path.lstrip("0123456789"): digest for path, digest in files.hashes(folder).items() if path != "manifest.json"
    }


def test_a_build_leaves_a_whole_manifest():
    built = build_cli(write("m.py", DOUBLE), "--atol", "0.001")
    [record] = cli("history", "--json").json["releases"]
    assert json.loads((MODEL / "manifest.json").read_text()) == {"format_version": 1, **record}
    assert {**record["files"], "manifest.json": files.sha256(MODEL / "manifest.json")} == files.hashes(MODEL)
    assert record["release_id"] in (MODEL / "config.pbtxt").read_text()
    assert (record["gate"]["atol"], record["checks"][-1]["stage"], record["checks"][-1]["fault"]) == (
        0.001,
        "served",
        None,
    )
    assert record["trial"]["throughput"] == built.candidates["python-fp32"]["throughput"]
    assert record["server"]["version"] == built.json["server_version"]
    assert {"python", "torch", "triton-repo-builder"} <= record["tools"].keys()
    version, _, _, *rest = cli("history").stdout.splitlines()[-1].split()
    figures = [f"{record['trial'][name]:,.1f}" for name in ("throughput", "p99_ms")]
    assert [version, *rest] == ["1", "python-fp32", *figures, "promoted"]


def test_the_same_content_makes_no_new_version_unless_the_promoted_copy_is_damaged():
    assert [(done.version, done.unchanged) for done in (release(2), release(2))] == [(1, False), (1, True)]
    write(MODEL / "notes.txt", "mine")
    assert (release(2).version, (MODEL / "notes.txt").exists()) == (2, False)
    assert [path.read_text() for path in workspace().root.glob("replaced/*/notes.txt")] == ["mine"]


def test_a_check_on_another_image_is_recorded():
    container = replace(EMBEDDED, kind="container", image="triton:1")
    assert [release(2, server=server).version for server in (EMBEDDED, container, container, EMBEDDED)] == [1, 2, 2, 2]


def test_rollbacks_walk_back_under_fresh_numbers_with_the_old_files(capfd):
    write("model_repository/other/config.pbtxt", "another team's")
    contents = [content(MODEL) for _ in map(release, (2, 3))]
    release(4, output="z")
    first = run(capfd, "rollback")
    assert (first.json["version"], first.json["release"], content(MODEL)) == (4, 2, contents[1])
    assert "output z is gone" in first.json["notes"][0]
    assert (run(capfd, "rollback").json["version"], content(MODEL)) == (5, contents[0])
    assert sorted(path.name for path in MODEL.iterdir()) == ["5", "config.pbtxt", "manifest.json", "warmup"]
    assert "no release before 1" in run(capfd, "rollback").json["error"]
    assert run(capfd, "rollback", "--to-version", 1).json["unchanged"]
    assert run(capfd, "rollback", "--to-version", 4).json["version"] == 6
    release(9)
    run(capfd, "rollback")
    assert lineage() == [(1, None), (2, None), (3, None), (4, 2), (5, 1), (6, 2), (7, None), (8, 2)]
    assert run(capfd, "history").json["current"] == 8
    assert not any(release.damage() for release in history.releases(workspace()))
    assert Path("model_repository/other/config.pbtxt").read_text() == "another team's"


def test_keep_prunes_the_oldest_and_numbers_never_come_again(capfd):
    for factor in (2, 3, 4):
        release(factor, keep=2)
    assert lineage() == [(2, None), (3, None)]
    assert "one of: 2, 3" in run(capfd, "rollback", "--to-version", 1).json["error"]
    run(capfd, "rollback", "--keep", 1)
    assert (lineage(), history.releases(workspace())[0].damage()) == ([(4, 2)], None)
    shutil.rmtree(MODEL)
    assert run(capfd, "rollback", "--name", "m", "--to-version", 4).json["version"] == 5


def test_rollback_refuses_a_damaged_release_and_a_folder_that_is_not_ours(capfd):
    for factor in (2, 3, 4):
        release(factor)
    (workspace().releases / "2/models/m/warmup/input_0").unlink()
    before, damaged = files.hashes(MODEL), run(capfd, "rollback")
    assert (damaged.code, files.hashes(MODEL)) == (1, before)
    assert "input_0 is missing" in damaged.json["error"]
    (MODEL / "manifest.json").unlink()
    assert "--force" in run(capfd, "rollback", "--name", "m", "--to-version", 1).json["error"]
    assert run(capfd, "rollback", "--name", "m", "--to-version", 1, "--force").code == 0


def test_an_ensemble_comes_and_goes_with_its_steps(capfd):
    def models():
        return {path.name for path in MODEL.parent.iterdir()} - {"m", "m.ffffffff.pre"}

    write("model_repository/m.ffffffff.pre/config.pbtxt", "named like a step, but not ours")
    release(6, steps=(2, 3))
    release(10, steps=(2, 5))
    assert models() == {"m.00000002.pre", "m.00000005.model"}
    run(capfd, "rollback")
    assert models() == {"m.00000002.pre", "m.00000003.model"}
    release(4)
    assert models() == set()
    assert Path("model_repository/m.ffffffff.pre/config.pbtxt").exists()


@pytest.mark.parametrize("lacking", ["_can_rename", "_exchange"])
def test_file_systems_that_cannot_rename_across_or_exchange(monkeypatch, lacking):
    monkeypatch.setattr(install.Folder if lacking == "_can_rename" else swap, lacking, lambda *_: False)
    release(6, steps=(2, 3))
    release(3)
    assert [path.name for path in MODEL.parent.iterdir()] == ["m"]
    assert history.promoted(workspace()).manifest.version == 2


@pytest.mark.parametrize("how", ["kill", "full disk"])
@pytest.mark.parametrize("operation", ["promote", "rollback", "publish"])
def test_a_crash_or_a_full_disk_at_any_step_leaves_one_whole_release(operation, how):
    done = subprocess.run(
        [sys.executable, ROOT / "tests/support/crashes.py", operation, how], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    left_old, left_new = map(int, done.stdout.split())
    assert left_old > 10
    assert left_new > (how == "kill")


@pytest.mark.parametrize("words", [["history"], ["rollback"], ["deploy", "--to=x"], ["pack", "--output-path=x"]])
def test_a_wrong_repository_or_name_is_explained_and_nothing_is_made(capfd, words):
    assert (run(capfd, *words).code, run(capfd, *words, "--name", "m").code, list(Path().iterdir())) == (2, 2, [])
    release(2), release(2, name="n")
    assert "one of: m, n" in run(capfd, *words).json["error"]


def test_a_manifest_from_a_newer_tool_is_not_misread(capfd):
    release(2)
    record = json.loads((MODEL / "manifest.json").read_text())
    (MODEL / "manifest.json").write_text(json.dumps({**record, "format_version": 99}))
    assert "newer build-repo" in run(capfd, "deploy", "--to", "x").json["error"]
    (MODEL / "manifest.json").write_text(json.dumps({**record, "steps": {"other": {}}}))
    assert "cannot be read" in run(capfd, "deploy", "--to", "x").json["error"]
