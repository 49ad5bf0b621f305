"""Whole builds in real containers, under Podman, on an image made here around the real Triton binary."""

import http.server
import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import threading
import uuid
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
import stand_ins
from helpers import BUILD_REPO, DOUBLE, ROOT, build_cli, cli, scaling_graph, wait_for, write
from models import ORNATE_ANSWER, ORNATE_CALL, ornate_model
from programs import TOOLS
from stand_ins import fake_gpus, podman, require

import repo_builder
from repo_builder.backends.tensorrt import tools
from repo_builder.domain import ServerInfo
from repo_builder.interfaces import ConversionError
from repo_builder.options import make_options
from repo_builder.servers import choice, embedded, engines, gpu, wheels
from repo_builder.servers.container import DEFAULT_IMAGE, DERIVED
from repo_builder.servers.server import CannotHost, running
from repo_builder.triton.client import Client

# One worker, since the tests count containers.
pytestmark = [pytest.mark.container, pytest.mark.xdist_group("container")]
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
GRAPH = """
import numpy as np

def get_model():
    return {path!r}

def get_dataloader():
    return [np.random.default_rng(n).standard_normal((n, 3), dtype=np.float32) for n in (1, 2, 3)]
"""
# Right in the worker and in the server, until it is asked there.
IN_THE_SERVER = DOUBLE.replace(
    "return lambda x: x * np.float32(factor)",
    """def model(x):
        import os, time
        if os.path.exists("/models"):
            {action}
        return x * np.float32(factor)
    return model""",
)


@pytest.fixture(scope="module")
def image():
    require(shutil.which("podman") and os.geteuid() == 0, "needs Podman and root: see tests/servers/container/setup.sh")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CONTAINER_HOST", raising=False)
        for name, value in stand_ins.podman_settings().items():
            patch.setenv(name, value)
        yield stand_ins.triton_image()


@pytest.fixture(autouse=True)
def _leaves_no_container(image):
    yield
    left = containers()
    podman("rm", "--all", "--force")
    assert not left


def containers():
    return podman("ps", "--all", "--format={{.Names}}").split()


@pytest.fixture
def variant(image):
    """Makes an image from the usual one and some more lines of a Dockerfile."""
    names = []

    def make(lines, **files):
        names.append(f"localhost/variant:{uuid.uuid4().hex[:8]}")
        for name, text in {"Dockerfile": f"FROM {image}\n{lines}\n", **files}.items():
            write(Path("context", name), text).chmod(0o755)
        podman("build", "--network=none", "--tag", names[-1], "context")
        return names[-1]

    yield make
    podman("rmi", "--force", *names, check=False)


def graph_model(factor=3):
    return write("graph.py", GRAPH.format(path=str(scaling_graph("graph.onnx", factor))))


@pytest.fixture(scope="module")
def example(image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / 'a space: a colon, a "quote" and é'
    podman("rmi", "--force", *podman("images", "--quiet", DERIVED).split(), check=False)
    return build_cli(ROOT / "examples/numpy_function.py", "--server=container", "--image", image, "--output", folder)


def check_scores(url):
    readings = np.array([[1, 2, 3, 4, 50]], dtype=np.float32)
    answer = Client(url).model("numpy_function")({"readings": readings})
    np.testing.assert_allclose(answer["scores"], (readings - 3) / 1.4826, rtol=1e-5)
    assert answer["outliers"].tolist() == [1]


def test_an_example_is_promoted_from_a_container(example, image):
    assert example.code == 0, example.stderr
    assert (example.json["promoted"], example.json["server"]) == ("python-fp32", "container")
    assert "Adding cloudpickle==" in example.stderr
    server = json.loads(Path(example.json["repository"], "numpy_function/manifest.json").read_text())["server"]
    assert (server["image"], server["engine"], server["version"]) == (image, "podman", "2.51.0")
    assert server["image_id"] == podman("inspect", "--format={{.Id}}", image)


def test_serve_takes_the_image_that_checked_and_confines_it(example, caplog):
    with caplog.at_level("INFO"), repo_builder.serve(example.json["repository"], metrics_port=0) as server:
        check_scores(server.grpc_url)
        (facts,) = json.loads(podman("inspect", *containers()))
    assert "Adding" not in caplog.text
    assert facts["ImageName"].startswith(DERIVED) or facts["Image"][:12] in podman("images", "--quiet", DERIVED)
    assert [(mount["Destination"], mount["RW"]) for mount in facts["Mounts"]] == [("/models", False)]
    assert [binding["HostIp"] for (binding,) in facts["HostConfig"]["PortBindings"].values()] == ["127.0.0.1"] * 3
    assert facts["HostConfig"]["ShmSize"] >= 1 << 30
    assert engines.LABEL in facts["Config"]["Labels"]


def test_dockers_client_runs_the_same_build(image, monkeypatch):
    """There is no Docker daemon here, so its client talks to Podman's Docker-compatible service."""
    if not shutil.which("docker"):
        pytest.skip("needs Docker's command-line client")
    socket = stand_ins.STATE / "service.sock"
    socket.unlink(missing_ok=True)
    with subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{socket}"]) as service:
        try:
            wait_for(socket.exists)
            monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
            run = build_cli(graph_model(), "--image", image, "--backends=onnx", "--output=a: b")
        finally:
            service.terminate()
    assert run.code == 0, run.stderr
    assert json.loads(Path("a: b/graph/manifest.json").read_text())["server"]["engine"] == "docker"


def test_auto_takes_a_container_once_the_image_is_present(image):
    options = make_options({"name": "m"})
    assert choice.choose_kind(options, []) == "embedded"
    assert choice.choose_kind(options, gpu.parse(stand_ins.GPUS)) == "container"
    podman("tag", image, DEFAULT_IMAGE)
    try:
        assert choice.choose_launcher(options).info.image == DEFAULT_IMAGE
        report = cli("doctor", "--json").json
    finally:
        podman("untag", image, DEFAULT_IMAGE)
    findings = {finding["topic"]: finding for finding in report["findings"]}
    assert report["server"] == "container"
    assert "Triton 2.51.0 with onnxruntime, python" in findings["image"]["detail"]
    assert DEFAULT_IMAGE in findings["podman"]["detail"]


def stuck_build(image):
    """A build whose server is inside the model, and will stay there."""
    model = write("stuck.py", IN_THE_SERVER.format(action='print("asleep", flush=True); time.sleep(600)'))
    process = subprocess.Popen([BUILD_REPO, "--model", model, "--image", image], stderr=subprocess.DEVNULL)
    wait_for(lambda: any(b"asleep" in log.read_bytes() for log in Path().glob(".build-repo/**/triton.log")))
    return process


def test_ctrl_c_leaves_no_container(image):
    with stuck_build(image) as process:
        assert len(containers()) == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    assert containers() == []
    assert not Path("model_repository").exists()


def test_killing_the_build_leaves_no_container(image):
    with stuck_build(image) as process:
        process.kill()
    wait_for(lambda: not containers())


def test_the_next_build_removes_only_what_a_dead_one_left(image):
    options = make_options({"name": "m", "image": image})
    with stuck_build(image) as process:
        (name,) = containers()
        choice.choose_launcher(options)
        assert containers() == [name]
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):  # none may see another die, and tidy up
            for member in family:
                act(member)
    assert containers() == [name]
    podman("create", "--name=the-users-own", image, "sh")
    choice.choose_launcher(options)
    assert containers() == ["the-users-own"]
    podman("rm", "the-users-own")


def test_a_dead_server_costs_only_the_candidate_that_killed_it(variant):
    crash = "import os, time\nos.kill(os.getppid(), 11)\ntime.sleep(20)\n"
    image = variant("COPY crash /opt/tritonserver/backends/onnxruntime/model.py", crash=crash)
    run = build_cli(write("m.py", DOUBLE), "--image", image, "--candidate", scaling_graph("crash.onnx", 2))
    assert run.json["promoted"] == "python-fp32", run.stderr
    crashed = run.candidates["onnx-file-crash"]
    assert (crashed["status"], crashed["stage"]) == ("failed", "served")
    assert "Signal (11) received" in crashed["reason"]
    assert "CudaDriverHelper" not in crashed["reason"]


def test_a_candidate_whose_packages_cannot_be_added_is_skipped(variant):
    image = variant("RUN rm -r /opt/wheels")
    run = build_cli(graph_model(), "--image", image, "--backends=onnx,python")
    assert str(run.json["promoted"]).startswith("onnx-"), run.stderr
    python = run.candidates["python-fp32"]
    assert python["status"] == "skipped"
    assert "No matching distribution found for cloudpickle" in python["reason"]
    added = [line.partition("Adding ")[2] for line in run.stderr.splitlines() if "Adding " in line]
    assert len(added) == len(set(added)) > 0


def test_packages_are_not_added_just_to_time_the_baseline(variant):
    run = build_cli(graph_model(), "--image", variant("ENV UNSEEN=1"))
    assert str(run.json["promoted"]).startswith("onnx-"), run.stderr
    assert "Adding" not in run.stderr
    assert "name python in --backends" in run.candidates["python-fp32"]["reason"]
    assert any("no baseline" in note for note in run.json["notes"])


def test_a_cpu_build_takes_torch_from_its_cpu_index(variant):
    """This image's python3 only repeats what pip would be given."""
    script = '#!/bin/sh\ntest "$2" = pip && echo error: $(cat /tmp/requirements.txt)\nexit 1\n'
    launcher = choice.choose_launcher(
        make_options({"name": "m", "image": variant("COPY python3 /opt/tritonserver/bin/", python3=script)})
    )
    with pytest.raises(CannotHost, match=r"--extra-index-url \S+/whl/cpu torch==2"):
        launcher.install_requirements("python", [write("v/requirements.txt", "torch==2.13.0").parent])


def test_only_vllm_gets_the_unchanged_image_with_the_hubs_cache_and_token(image, variant, monkeypatch):
    token = "hf_dummy0123456789"
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("HF_HUB_CACHE", str(write("hub/models--team--net/refs/main", "abc").parents[2].absolute()))
    pinned = write("pinned/requirements.txt", f"cloudpickle=={metadata.version('cloudpickle')}").parent
    fetching = write("fetching/hub.json", "{}").parent
    with pytest.raises(CannotHost, match="has no vllm backend"):
        choice.choose_launcher(make_options({"name": "m", "image": image})).install_requirements("python", [fetching])
    with_vllm = variant("RUN mkdir /opt/tritonserver/backends/vllm")
    launcher = choice.choose_launcher(make_options({"name": "m", "image": with_vllm}))
    Path("models").mkdir()

    def seen_inside():
        script = 'echo "$HF_TOKEN"; cat "$HF_HUB_CACHE"/*/refs/main; python3 -c "import cloudpickle" && echo pinned'
        with running(launcher, Path("models").absolute(), Path("log"), arguments=[]):
            (name,) = containers()
            commands = [process.cmdline() for process in psutil.Process().children(recursive=True)]
            assert token not in f"{commands}{Path('log').read_text()}"
            assert podman("exec", name, "sh", "-c", "echo $VLLM_NO_USAGE_STATS") == "1"
            return podman("exec", name, "sh", "-c", script, check=False).split()

    assert launcher.install_requirements("python", [pinned])
    assert launcher.install_requirements("python", [fetching])
    assert seen_inside() == [token, "abc"]
    assert launcher.install_requirements("python", [pinned])
    assert seen_inside() == ["pinned"]
    with pytest.raises(CannotHost, match=r"vLLM needs .* unchanged, and another model needs cloudpickle"):
        launcher.install_requirements("python", [pinned, fetching])


def test_an_ensemble_is_served_by_another_python_than_built_it(variant):
    require((TOOLS / "python/ready").exists(), "needs a second Python: run tests/setup/python.sh")
    other = shutil.copytree(TOOLS / "python", "context/python", symlinks=True, ignore=shutil.ignore_patterns("*.a"))
    version = next(Path(other, "lib").glob("libpython3.*.so.1.0")).name[9:13]
    assert f"python{version}" != stand_ins.PYTHON
    stubs = wheels.unpacked(embedded.WHEEL) / "pytriton/tritonserver/python_backend_stubs"
    shutil.copy(stubs / version / "triton_python_backend_stub", "context")
    Path("context/host").mkdir()
    binaries = [f"{other}/bin/python3", *Path(other, "lib").glob("python3.*/lib-dynload/*.so")]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for library in set(re.findall(r"=> (/(?:usr/)?lib\S+)", linked)):
        shutil.copy(library, "context/host")
    image = variant(
        "COPY host /lib/host\n"
        "COPY python /opt/other\nCOPY triton_python_backend_stub /opt/tritonserver/backends/python/\n"
        f"RUN rm -r /opt/python /opt/venv && cp /opt/other/lib/libpython{version}.so.1.0 /opt/tritonserver/lib\n"
        "ENV PATH=/opt/tritonserver/bin:/opt/other/bin:/bin"
    )
    run = build_cli(ornate_model(), "--image", image, "--step-timeout=90")
    assert run.json["promoted"] == "python-source-fp32", run.stderr
    shutil.rmtree("src")
    with repo_builder.serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(ORNATE_CALL) == ORNATE_ANSWER


def test_a_gpu_that_nvidia_smi_sees_and_cuda_cannot_start_on_is_refused(variant, monkeypatch):
    """With NVIDIA's real CUDA runtime, which finds no driver here."""
    lines = "COPY nvidia-smi /bin/\nRUN cd /opt/tritonserver/lib && cp libcudart-* libcudart.so.12"
    name = variant(lines, **{"nvidia-smi": f"#!/bin/sh\nprintf '{stand_ins.GPUS}'"})
    monkeypatch.setattr(engines.Engine, "gpu_flags", lambda *_: [])
    fake_gpus(monkeypatch)
    with pytest.raises(repo_builder.UnavailableError, match=r"CUDA does not start in .*driver version is insufficient"):
        choice.choose_launcher(make_options({"name": "m", "image": name}))


def test_an_image_with_its_own_entry_point_user_and_no_version_file(variant):
    image = variant('RUN rm /opt/tritonserver/TRITON_VERSION\nUSER 1000\nENTRYPOINT ["tritonserver", "--help"]')
    run = build_cli(graph_model(), "--image", image, "--backends=onnx")
    assert (run.code, run.json["server_version"]) == (0, "2.51.0"), run.stderr
    assert 'command: ["tritonserver"]' in cli("manifests", "--kind=kubernetes", "--storage-uri=s3://b").stdout


def test_an_image_without_triton_is_refused(variant):
    run = build_cli(write("m.py", DOUBLE), "--image", variant("RUN rm -r /opt/tritonserver/bin"))
    assert run.code == 3
    assert "holds no tritonserver" in run.json["error"]


def test_a_failed_pull_names_the_cause(image):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as not_a_registry:
        threading.Thread(target=not_a_registry.serve_forever, daemon=True).start()
        name = f"127.0.0.1:{not_a_registry.server_port}/triton:1"
        run = build_cli(write("m.py", DOUBLE), "--image", name)
        not_a_registry.shutdown()
    assert run.code == 3
    assert f"Pulling {name}" in run.stderr
    assert f"podman cannot pull {name} (Error:" in run.json["error"]


def test_a_gpu_that_does_not_reach_the_container_stops_the_build(image, monkeypatch):
    fake_gpus(monkeypatch)
    run = build_cli(write("m.py", DOUBLE), "--image", image)
    assert run.code == 3
    assert "podman cannot give a container the GPU" in run.json["error"]
    assert "nvidia-ctk cdi generate" in run.json["error"]


def test_the_images_own_trtexec_builds_the_plan(variant, image, monkeypatch, tmp_path):
    """This trtexec is a stand-in. It shows what the real one would be given, and that its files come back."""
    trtexec = """#!/bin/sh
for word in "$@"; do case $word in
    --onnx=*) graph=${word#*=};; --saveEngine=*) plan=${word#*=};; --timingCacheFile=*) cache=${word#*=};;
esac; done
echo "[I] TensorRT version: 11.1.0"
cp "$graph" "$plan" && echo timed >>"$cache"
"""
    monkeypatch.setenv("BUILD_REPO_CACHE", str(tmp_path / "cache"))
    with_trtexec = variant("COPY trtexec /usr/src/tensorrt/bin/", trtexec=trtexec)
    order = tools.Order(scaling_graph("a: b.onnx", 2), {"x": ((1, 3), (4, 3), (8, 3))}, tf32=False)

    def build(name, version):
        server = ServerInfo("container", "2.71.0", 2, "gpu", name, "podman", gpu="L4", tensorrt=version)
        tools.build(order, server, tmp_path, tmp_path / "model.plan", reuse_timings=True)
        return tools.timing_cache(server).read_text()

    assert [build(with_trtexec, "11.1.0") for _ in range(2)] == ["timed\n", "timed\ntimed\n"]
    assert (tmp_path / "model.plan").read_bytes() == order.onnx.read_bytes()
    with pytest.raises(ConversionError, match=r"trtexec is 11\.1\.0, and the server's 10\.5\.0"):
        build(with_trtexec, "10.5.0")
    with pytest.raises(ConversionError, match="has no trtexec"):
        build(image, "11.1.0")


def test_the_serving_image_serves_by_itself(example, image):
    dockerfile, name = ROOT / "docker/serving.Dockerfile", "localhost/serving"
    context = shutil.copytree(example.json["repository"], Path("repository").absolute())
    podman("build", "--network=none", "--file", dockerfile, f"--build-arg=BASE_IMAGE={image}", "--tag", name, context)
    try:
        started = podman("run", "--detach", "--publish=127.0.0.1::8001", name)
        wait_for(lambda: "Started HTTPService" in subprocess.getoutput(f"podman logs {started}"))
        check_scores(podman("port", started, "8001"))
    finally:
        podman("rmi", "--force", name)


def test_the_builder_image_builds_on_its_own_triton(variant):
    """pip finds the dependencies in this environment's packages, which are mounted, so that nothing is downloaded."""
    packages = f"/opt/venv/lib/{stand_ins.PYTHON}/site-packages"
    base, name = variant(f"RUN echo /opt/more/site-packages >{packages}/more.pth"), "localhost/builder"
    more = [f"--volume={sysconfig.get_path('purelib')}:/opt/more/site-packages:ro", "--network=none"]
    files = [
        "--file",
        ROOT / "docker/builder.Dockerfile",
        "--ignorefile",
        ROOT / "docker/builder.Dockerfile.dockerignore",
    ]
    podman("build", *more, *files, f"--build-arg=BASE_IMAGE={base}", "--tag", name, ROOT)
    write("m.py", DOUBLE)
    os.chown(".", 1234, 2345)
    try:
        flags = ["--rm", *more, f"--volume={Path.cwd()}:/work"]
        result = json.loads(podman("run", *flags, name, "--model", "m.py", "--json", "--time-budget", "1"))
    finally:
        podman("rmi", "--force", name)
    assert (result["server"], result["promoted"]) == ("local", "python-fp32")
    assert Path("model_repository/m/config.pbtxt").is_file()
    written = [*Path("model_repository").rglob("*"), *Path(".build-repo").rglob("*")]
    assert {(path.stat().st_uid, path.stat().st_gid) for path in written} == {(1234, 2345)}
