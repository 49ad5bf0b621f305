"""Publishing to folders and object stores. S3 is a real server, SeaweedFS, and the real Triton loads from it."""

import contextlib
import re
import sys
import uuid
from pathlib import Path

import fsspec
import pytest
from helpers import wait_for, write
from releases import factor_served, release, run, steady_load, triton_in_mode, workspace

from repo_builder.errors import BuildError, RepoBuilderError
from repo_builder.release import bucket, history, interface, storage
from repo_builder.release.address import Address, parse_address
from repo_builder.release.bucket import Bucket
from repo_builder.system import files
from repo_builder.triton.client import Client

pytestmark = pytest.mark.xdist_group("storage")
SECRET = "test-secret"


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(bucket, "TICK", 0)
    return Bucket("gs://b/models", fsspec.filesystem("memory"), f"{uuid.uuid4().hex}/models", Path.cwd())


def test_a_folder_gets_an_exact_copy_and_never_a_number_twice(capfd):
    write("out/other/config.pbtxt", "another team's")
    write("out/m/7/model.py", "hand-written")
    release(2)
    assert "--force" in run(capfd, "deploy", "--to", "out").json["error"]
    assert run(capfd, "deploy", "--to", "out", "--force").json["version"] == 8
    assert [path.read_text() for path in Path(".build-repo").rglob("7/model.py")] == ["hand-written"]
    assert run(capfd, "deploy", "--to", "out").json["unchanged"]
    release(3, output="z")
    assert run(capfd, "deploy", "--to", "out").code == 1
    assert run(capfd, "deploy", "--to", "out", "--force").json["version"] == 9
    assert run(capfd, "rollback", "--to", "out", "--force").json["release"] == 1
    assert files.hashes(Path("out/m/10")) == files.hashes(workspace().releases / "1/models/m/1")
    assert sorted(path.name for path in Path("out").iterdir()) == ["m", "other"]
    run(capfd, "deploy", "--to", "new/place")
    assert files.hashes(Path("new/place")) == files.hashes(Path("model_repository"))


def test_a_clean_checkout_rolls_back_in_s3(capfd, s3, monkeypatch):
    url, store, root = s3
    for factor in (2, 3):
        release(factor)
        assert run(capfd, "deploy", "--to", url).code == 0
    first = (workspace().releases / "1/models/m/1/model.onnx").read_bytes()
    Path("clean").mkdir()
    monkeypatch.chdir("clean")
    back = run(capfd, "rollback", "--name=m", "--to", url)
    assert back.json["version"] == 3, back.stderr
    assert store.cat_file(f"{root}/m/3/model.onnx") == first
    assert {path.removeprefix(f"{root}/").partition("/")[0] for path in store.find(root)} == {"README", "m"}


@pytest.mark.slow
def test_an_adopted_folder_keeps_its_number_in_s3_and_nothing_of_an_earlier_release(capfd, s3):
    url, store, root = s3

    def stored():
        return {path.removeprefix(f"{root}/m/") for path in store.find(f"{root}/m")}

    release(2, adopted={"1000_classes.txt": "a", "1/.old": "b", "1/note": "c"})
    assert run(capfd, "deploy", "--to", url).json["served_versions"] == [1]
    assert run(capfd, "deploy", "--to", url).json["unchanged"]
    with triton_in_mode(url, "--model-control-mode=explicit", "--load-model=*") as (grpc, _):
        client = Client(grpc)
        release(3, adopted={"1000_classes.txt": "a", "1/note": "c"})
        with steady_load(grpc) as outcomes:
            done = run(capfd, "deploy", "--to", url, "--url", grpc)
        assert (done.json["version"], factor_served(client), client.loaded()) == (2, 3, {"m": 1}), done.stderr
        assert outcomes.keys() <= {2.0, 3.0}
        always = {"config.pbtxt", "manifest.json", "1/model.onnx"}
        assert stored() == {*always, "1000_classes.txt", "1/note", "warmup/v2.input_0"}

        release(4, adopted={"1/note": "changed with the weights"})
        assert "would mix two releases" in run(capfd, "deploy", "--to", url).json["error"]
        release(5, adopted={"1/note": "c"}, native=6)
        assert (run(capfd, "deploy", "--to", url, "--url", grpc).code, factor_served(client)) == (1, 3)
        assert run(capfd, "rollback", "--to", url, "--url", grpc).code == 0
        assert (factor_served(client), "1/.old" in stored()) == (2, True)
    assert run(capfd, "history", "--to", url).json["current"] == 3


@pytest.mark.slow
def test_triton_serves_from_s3_and_is_swapped_through_it(capfd, s3):
    url, store, root = s3
    release(2, kind="onnx with data")
    published = run(capfd, "deploy", "--to", url, "-v")
    assert (published.code, SECRET in published.stderr) == (0, False), published.stderr
    assert run(capfd, "deploy", "--to", url).json["unchanged"]
    with triton_in_mode(url, "--model-control-mode=explicit", "--load-model=*") as (grpc, _):
        client = Client(grpc)
        assert factor_served(client) == 2
        with steady_load(grpc) as outcomes:
            release(15, steps=(3, 5))
            done = run(capfd, "deploy", "--to", url, "--url", grpc)
            assert (done.code, factor_served(client)) == (0, 15), done.stderr
            assert run(capfd, "rollback", "--to", url, "--url", grpc).json["version"] == 3
        assert outcomes.keys() == {2.0, 15.0}
        release(3, kind="python")
        assert (run(capfd, "deploy", "--to", url, "--url", grpc).code, factor_served(client)) == (1, 2)
    left = ["README", "m/5/empty", "m/5/model.onnx/model.onnx", "m/5/model.onnx/weights.data"]
    left += ["m/config.pbtxt", "m/manifest.json", "m/warmup/v5.input_0"]
    assert [path.removeprefix(f"{root}/") for path in store.find(root)] == left


@pytest.mark.builds
@pytest.mark.parametrize("kind", [pytest.param("s3", marks=pytest.mark.slow), "folder"])
def test_a_polling_triton_follows_without_losing_a_request(capfd, request, kind):
    url = request.getfixturevalue("s3")[0] if kind == "s3" else str(Path("out").absolute())
    release(2)
    run(capfd, "deploy", "--to", url)
    with triton_in_mode(url, "--model-control-mode=poll", "--repository-poll-secs=1") as (grpc, _):
        with steady_load(grpc) as outcomes, contextlib.closing(Client(grpc)) as client:
            for factor, steps in [(15, (3, 5)), (77, (7, 11)), (4, None)]:
                release(factor, steps=steps)
                assert run(capfd, "deploy", "--to", url).code == 0
                wait_for(lambda factor=factor: factor_served(client) == factor)
        assert {15.0, 77.0} <= outcomes.keys() <= {2.0, 15.0, 77.0, 4.0}


def test_the_endpoint_may_come_from_the_environment_and_wrong_keys_are_explained(capfd, s3, seaweed, monkeypatch):
    release(2)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{seaweed}")
    assert run(capfd, "deploy", "--to", f"s3://{s3[2]}").code == 0
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    refused = run(capfd, "deploy", "--to", s3[0], "-v")
    assert (refused.code, "credentials" in refused.json["error"], "wrong-secret" in refused.stderr) == (3, True, False)


def servable(store):
    """What a server that read the store now would serve: a release's id, or None. It must never be half of one."""
    whole = {release.manifest.release_id: release for release in history.releases(workspace())}
    config = interface.parse(store.read("m/config.pbtxt"))
    loadable = [path for path in store._paths("m") if re.fullmatch(r"\d+/(model.onnx|ensemble.txt)", path)]
    if config is None or not loadable:
        assert not any(path.endswith(".onnx") for path in loadable)
        return None
    [version] = config.version_policy.specific.versions
    assert store.holds(whole[interface.release_id(config)], version)
    return interface.release_id(config)


def test_a_store_is_whole_after_every_write_and_an_interrupted_publication_is_finished(memory, monkeypatch):
    budget = [0]

    def watched(method):
        def call(*args, **kwargs):
            if not budget[0]:
                raise ConnectionError("cut")
            budget[0] -= 1
            return method(*args, **kwargs)

        return call

    for name in ("put_file", "pipe_file", "cp_file", "rm_file"):
        monkeypatch.setattr(memory.store, name, watched(getattr(memory.store, name)))
    old = None
    for factor, steps in [(2, None), (15, (3, 5)), (21, (3, 7)), (4, None), (8, None)]:
        new = release(factor, steps=steps).manifest
        for allowed in range(100):
            budget[0], there = allowed, storage.look(memory, "m")
            storage.refuse_harm(memory, there, history.promoted(workspace()))
            with contextlib.suppress(RepoBuilderError):
                storage.publish(memory, history.promoted(workspace()), there.version + 1)
                break
            assert servable(memory) in (old, new.release_id)
        assert (allowed > 2, servable(memory)) == (True, new.release_id)
        old = new.release_id
    assert {path.split("/")[3] for path in memory.store.find(memory.root)} == {"m"}
    assert len([name for name in memory.names("m") if name.isdigit()]) == 2


def test_ctrl_c_leaves_a_store_as_it_was(memory, monkeypatch):
    def interrupted(path, data):
        if path.endswith("/m/config.pbtxt"):
            raise KeyboardInterrupt
        return pipe_file(path, data)

    def objects():
        return {path: memory.store.cat_file(path) for path in memory.store.find(memory.root)}

    pipe_file = memory.store.pipe_file
    for version, steps in enumerate([(2, 3), (2, 5)], 1):
        release(6, steps=steps)
        before = objects()
        with monkeypatch.context() as patch:
            patch.setattr(memory.store, "pipe_file", interrupted)
            with pytest.raises(KeyboardInterrupt):
                storage.publish(memory, history.promoted(workspace()), version)
        assert objects() == before
        storage.publish(memory, history.promoted(workspace()), version)


def test_what_reads_back_differently_is_never_committed(memory, monkeypatch):
    first = release(2).manifest
    storage.publish(memory, history.promoted(workspace()), 1)
    release(3)
    monkeypatch.setattr(memory.store, "put_file", lambda _, target: memory.store.pipe_file(target, b"cut short"))
    with pytest.raises(BuildError, match="reads back differently"):
        storage.publish(memory, history.promoted(workspace()), 2)
    assert servable(memory) == first.release_id


def test_a_strangers_model_in_a_bucket_is_saved_and_held_on_its_version_meanwhile(memory, monkeypatch):
    memory.store.pipe({f"{memory.root}/m/7/model.py": b"hand-written", f"{memory.root}/m/config.pbtxt": b'name: "m"'})
    release(2)
    with pytest.raises(RepoBuilderError, match="--force"):
        storage.refuse_harm(memory, storage.look(memory, "m"), history.promoted(workspace()))
    monkeypatch.setattr(Bucket, "_write", lambda *_, **__: None)
    storage.publish(memory, history.promoted(workspace()), 8)
    assert interface.parse(memory.read("m/config.pbtxt")).version_policy.specific.versions == [7]
    assert [path.read_text() for path in Path("replaced").glob("*/7/model.py")] == ["hand-written"]


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("s3://bucket", Address("s3", "bucket")),
        ("S3://bucket//a/b/", Address("s3", "bucket/a/b")),
        ("s3://minio:9000/bucket/a", Address("s3", "bucket/a", "http://minio:9000")),
        ("s3://https://minio.example:443/bucket", Address("s3", "bucket", "https://minio.example:443")),
        ("gs://bucket/a", Address("gs", "bucket/a")),
        ("as://account/container/a", Address("as", "container/a", account="account")),
        ("as://account.blob.core.windows.net/container", Address("as", "container", account="account")),
    ],
)
def test_addresses_are_read_as_triton_reads_them(url, address):
    assert parse_address(url) == address


@pytest.mark.parametrize("url", ["s3://", "s3://host:9000", "as://account", "gs://b/../c", "s3://https://host/b"])
def test_incomplete_addresses_are_refused(url):
    with pytest.raises(RepoBuilderError, match="not a storage address"):
        parse_address(url)


@pytest.mark.parametrize(("url", "package", "extra"), [("gs://b/m", "gcsfs", "gcs"), ("as://a/c/m", "adlfs", "azure")])
def test_a_missing_cloud_package_is_named(capfd, monkeypatch, url, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    release(2)
    done = run(capfd, "deploy", "--to", url)
    assert (done.code, f"triton-repo-builder[{extra}]" in done.json["error"]) == (3, True)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("AZURE_STORAGE_ACCOUNT", "other"), ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=other;AccountKey=dummy")],
)
def test_an_azure_account_that_would_override_the_address_is_refused(capfd, monkeypatch, variable, value):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    monkeypatch.setenv(variable, value)
    release(2)
    done = run(capfd, "deploy", "--to", "as://account/container/models")
    assert (done.code, variable in done.stderr, "dummy" in done.stderr) == (2, True, False)
