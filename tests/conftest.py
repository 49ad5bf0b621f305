import os
import tempfile
from pathlib import Path
from unittest import mock

import forked
import pytest
import stand_ins
import temporary_files
from helpers import LINEAR, SEARCH, build_cli, write
from hypothesis import settings

import repo_builder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

#: No library may send usage data, or ask a cloud's metadata address for keys.
PRIVATE = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


def pytest_configure(config):
    os.environ.update(PRIVATE)
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # or each of thousands of imports of NumPy spins for 0.1 s
    if config.option.markexpr != "gpu":  # keep `--server auto` on the embedded Triton, whatever this machine has
        nowhere = f"unix://{config.rootpath}/no-daemon.sock"
        os.environ.update(DOCKER_HOST=nowhere, CONTAINER_HOST=nowhere, CUDA_VISIBLE_DEVICES="")
    if not hasattr(config, "workerinput"):  # the process that outlasts xdist's workers
        older = temporary_files.triton_folders()
        config.add_cleanup(lambda: temporary_files.remove_triton_folders(older))

    # torch makes this folder as it is imported, which is before any fixture runs.
    compiled = tempfile.TemporaryDirectory(prefix="torchinductor-")
    config.add_cleanup(compiled.cleanup)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compiled.name


@pytest.fixture(scope="session", autouse=True)
def temporary_folder(tmp_path_factory):
    """TMPDIR, for the tests and all that they start. The run fails if they leave anything there, or in /dev/shm."""
    tmp_path_factory.getbasetemp()  # these two keep their folders outside it, and remove them when pytest ends
    forked.start_server()
    older_regions = temporary_files.shared_memory()
    with (
        tempfile.TemporaryDirectory(prefix="tests-") as folder,  # short, since the paths of sockets must be
        mock.patch.dict(os.environ, TMPDIR=folder),
        mock.patch.object(tempfile, "tempdir", folder),
    ):
        watched = temporary_files.WatchedFolder(Path(folder))
        yield watched
        leftovers = [*watched.leftovers(), *map(str, temporary_files.abandoned_shared_memory(older_regions))]
    if leftovers:
        pytest.fail("\n  ".join(["Temporary files were left behind:", *leftovers]), pytrace=False)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(request, tmp_path, monkeypatch, temporary_folder):
    monkeypatch.chdir(tmp_path)
    yield
    temporary_folder.look_after(request.node.nodeid)


@pytest.fixture(scope="session")
def linear(tmp_path_factory):
    """One whole build of a small torch model, from an awkward path. Tests that use it must not change it."""
    folder = tmp_path_factory.mktemp("linear") / "modèles à tester"
    write(folder / "layers.py", "import torch\n\ndef head():\n    return torch.nn.Linear(4, 3)\n")
    model = write(folder / "linear.py", LINEAR)
    return build_cli(model, SEARCH, "--output", folder / "model repository", cwd=folder.parent, afresh=True)


@pytest.fixture(scope="session")
def linear_server(linear):
    with repo_builder.serve(linear.json["repository"]) as server:
        yield server


@pytest.fixture(scope="module")
def convert():
    with forked.converter() as function:
        yield function


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A local Triton."""
    folder = tmp_path / "my triton"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_ins.install_triton(folder)))
    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a costly fixture on one worker, and end on short ones, so that none waits idle."""
    items.sort(key=lambda item: item.get_closest_marker("unit") is not None)
    for item in items:
        if "linear" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("linear"))
        elif "convert" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
