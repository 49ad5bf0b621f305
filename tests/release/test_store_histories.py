"""A store's history is the truth about it, whoever writes, and wherever a writer stops."""

import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from helpers import ROOT, wait_for, write
from releases import release, run

from repo_builder.errors import BuildError
from repo_builder.release import bucket, lease, manifest, store_lock
from repo_builder.release.lease import Lease

pytestmark = pytest.mark.xdist_group("storage")
SEEDS = {"folder": 410, "s3": 90}


def histories(request, kind, seeds):
    """For each, the changes of the writer that was to be stopped: None if it was."""
    address = request.getfixturevalue("s3")[0] if kind == "s3" else str(Path("stores").absolute())
    command = [sys.executable, ROOT / "tests/support/store_histories.py", address, *map(str, seeds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=7200)
    assert done.returncode == 0, f"at seed {done.stdout.split()[-1:]}: {done.stderr}"
    return [line.split()[1] for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("kind", "seeds"), [("folder", range(1, 200, 15)), pytest.param("s3", (8, 29), marks=pytest.mark.builds)]
)
def test_a_few_histories(request, kind, seeds):
    assert "None" in histories(request, kind, seeds)


@pytest.mark.generated
@pytest.mark.parametrize("kind", SEEDS)
def test_500_histories_stop_a_publication_and_a_rollback_at_every_step(request, kind):
    changes = histories(request, kind, range(SEEDS[kind]))
    assert (changes[:2], "None" in changes[-20:]) == (["None", "None"], False)


def ids(listing):
    return {entry["version"]: entry["release_id"] for entry in listing.json["releases"]}


def live(store="store"):
    return manifest.read(Path(store, "m")).release_id


def test_a_rollback_goes_by_the_stores_own_history_and_numbers(capfd):
    write("store/m/5/model.py", "hand-written")
    first = release(2).manifest.release_id
    assert run(capfd, "deploy", "--to", "store", "--force").json["version"] == 6
    release(3)  # never published
    third = release(4).manifest.release_id
    run(capfd, "deploy", "--to", "store")
    assert (run(capfd, "rollback", "--to", "store").code, live()) == (0, first)
    listed = ids(run(capfd, "history", "--to", "store"))
    assert listed == {6: first, 7: third, 8: first}
    assert "no release 2" in run(capfd, "rollback", "--to", "store", "--to-version", 2).json["error"]
    for version, release_id in listed.items():
        assert (run(capfd, "rollback", "--to", "store", "--to-version", version).code, live()) == (0, release_id)


def test_a_deleted_model_folder_loses_no_release_and_no_number(capfd):
    made = []
    for factor in (2, 3):
        made.append(release(factor, adopted={"1/manifest.json": "{}"}).manifest.release_id)
        run(capfd, "deploy", "--to", "store")
    for folder in ("store/m", "model_repository", ".build-repo/model_repository"):
        shutil.rmtree(folder)
    assert run(capfd, "history", "--name=m", "--to", "store").json["current"] is None
    made.append(release(4).manifest.release_id)
    assert run(capfd, "deploy", "--to", "store").json["version"] == 3
    assert ids(run(capfd, "history", "--to", "store")) == dict(enumerate(made, 1))


def test_what_was_published_with_no_entry_gets_one_from_the_store_itself(capfd):
    old = release(2).manifest.release_id
    shutil.move("model_repository", "store")
    shutil.rmtree(".build-repo")
    assert ids(run(capfd, "history", "--name=m", "--to", "store")) == {1: old}
    release(3)
    assert run(capfd, "deploy", "--to", "store").json["version"] == 2
    assert (run(capfd, "rollback", "--to", "store").code, live()) == (0, old)


def test_a_whole_bucket_is_locked_within_and_has_no_history_to_go_back_by(capfd, s3, monkeypatch):
    monkeypatch.setattr(bucket, "TICK", 0)
    url, store, root = s3
    whole = url.removesuffix("/models")
    for factor in (2, 3):
        release(factor)
        assert "No history is kept" in run(capfd, "deploy", "--to", whole).json["notes"][-1]
    assert sorted(path.rpartition("/")[2] for path in store.ls(root.partition("/")[0])) == ["m", "models"]
    assert "keeps no history" in run(capfd, "rollback", "--to", whole).json["error"]
    assert run(capfd, "history", "--to", whole).json["current"] == 2


@pytest.fixture
def quick_lease(monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "LEASE", 0.5)
    return lambda: Lease(fsspec.filesystem("memory"), f"{tmp_path}/lock.")


def test_a_holder_that_stalls_is_taken_over_and_writes_no_more(quick_lease):
    stalled, successor = quick_lease(), quick_lease()
    assert stalled.take(0)
    assert not successor.take(0)
    assert successor.take(60)
    with pytest.raises(BuildError, match="taken the store over"):
        stalled.check()


def test_a_holder_renews_its_lease_and_frees_it_at_the_end(quick_lease, monkeypatch):
    holder, waiter = quick_lease(), quick_lease()
    assert holder.take(0)
    with holder.kept():
        wait_for(lambda: holder._number > 3)
        monkeypatch.setattr(lease, "LEASE", 60)
        assert not waiter.take(0)
    assert waiter.take(0)


def test_a_writer_that_waits_too_long_is_refused(capfd, monkeypatch):
    release(2)
    run(capfd, "deploy", "--to", "store")
    release(3)
    monkeypatch.setattr(store_lock, "PATIENCE", 0.1)
    with store_lock.held(store_lock.Folder(Path("store").absolute(), Path()), "m", force=False):
        assert "locked" in run(capfd, "deploy", "--to", "store").json["error"]
    assert run(capfd, "deploy", "--to", "store").json["version"] == 2
