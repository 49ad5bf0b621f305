import os

import forked
import pytest
import stand_ins
from helpers import LINEAR, SEARCH, build_cli, write
from hypothesis import settings

import repo_builder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep `--server auto` on the embedded Triton, whatever engines and GPUs this machine has."""
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # or each of thousands of imports of NumPy spins for 0.1 s
    if config.option.markexpr != "gpu":
        nowhere = f"unix://{config.rootpath}/no-daemon.sock"
        os.environ.update(DOCKER_HOST=nowhere, CONTAINER_HOST=nowhere, CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    forked.start_server()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    """Keep the tests that share a costly fixture on one worker."""
    for item in items:
        if "linear" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("linear"))
        elif "convert" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
