"""Choosing a server, the local one, finding GPUs, and `doctor`. Containers are in container/."""

import contextlib
import json
import os
import re
import shutil
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stand_ins
from hand_written import tensors
from helpers import DOUBLE, ROOT, UNPROBED, build_cli, cli, scaling_graph, serve, write
from models import text_model
from stand_ins import fake_gpus, on_path, program
from tritonclient.grpc import InferenceServerClient, InferInput, service_pb2
from tritonclient.utils import InferenceServerException

import repo_builder
from repo_builder.backends import BACKENDS
from repo_builder.commands.doctor import diagnose
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import make_options
from repo_builder.servers import choice, cuda_check, embedded, engines, gpu, inventory, leftovers, local
from repo_builder.servers.container import DEFAULT_IMAGE
from repo_builder.servers.server import CannotHost, running
from repo_builder.triton import config, streams

ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def _no_engine_and_no_gpu(monkeypatch, tmp_path):
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        monkeypatch.setenv(name, f"unix://{tmp_path}/no-daemon.sock")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def launcher(**options):
    return choice.choose_launcher(make_options({"name": "m", **options}))


def test_a_local_triton_checks_and_serves(home):
    """This one has no file with its version, and no ONNX Runtime backend."""
    (home / "backends/onnxruntime").rename(home / "elsewhere")
    flags = ["--triton-dir", home, "--candidate", scaling_graph("twice.onnx", 2), "--output", "my $repo's; models/here"]
    run = build_cli(write("m.py", DOUBLE), *flags)
    assert run.code == 0, run.stderr
    assert (run.json["server"], run.json["server_version"], run.json["promoted"]) == ("local", "2.51.0", "python-fp32")
    skipped = run.candidates["onnx-file-twice"]
    assert (skipped["status"], skipped["reason"]) == ("skipped", f"the Triton in {home} has no onnxruntime backend")
    with repo_builder.serve(run.json["repository"], server="local", triton_dir=home) as server:
        np.testing.assert_array_equal(repo_builder.connect(server.grpc_url, "m")(ROWS), 2 * ROWS)


@pytest.mark.builds
def test_the_embedded_python_backend_works_in_a_folder_with_a_space():
    run = build_cli(write("m.py", DOUBLE), "--output", "my models/here", "--step-timeout=120")
    assert (run.json["server"], run.json["promoted"]) == ("embedded", "python-fp32"), run.stderr


@pytest.mark.builds
def test_a_server_on_another_python_takes_the_source_route(home):
    stub = home / "backends/python/triton_python_backend_stub"
    stub.rename(f"{stub}.real")
    program(stub, f'# as if linked to libpython3.6.so\nPATH={Path(sys.executable).parent}:$PATH exec "$0.real" "$@"')
    run = build_cli(write("m.py", DOUBLE), "--triton-dir", home)
    assert run.json["promoted"] == "python-source-fp32", run.stderr
    assert run.candidates["python-fp32"]["status"] == "skipped"
    assert "runs Python 3.6" in run.candidates["python-fp32"]["reason"]


def test_the_embedded_server_survives_a_large_body_that_is_sent_as_a_form():
    Path("empty").mkdir()
    with serve("empty") as server:
        body = json.dumps({"text_input": "a" * 9_000_000}).encode()  # urllib calls it a form, as curl does
        with pytest.raises(urllib.error.HTTPError) as raised:
            urllib.request.urlopen(f"{server.http_url}/v2/models/absent/generate", body)
        assert "absent" in json.load(raised.value)["error"]
        assert server.death() is None


TALKER_CONFIG = 'backend: "python" model_transaction_policy { decoupled: true }\n' + tensors([1])
TALKER = """
import numpy as np, triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for _ in range(20):
                if not request.is_cancelled():
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.ones(1, np.float32))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def test_the_embedded_server_survives_streams_that_are_cancelled_as_it_writes():
    write("models/m/config.pbtxt", TALKER_CONFIG)
    write("models/m/1/model.py", TALKER)
    request = service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[bytes(4)])
    request.inputs.add(name="x", datatype="FP32", shape=[1])
    with serve("models") as server, InferenceServerClient(server.grpc_url) as client:

        def first_answer(_):
            with contextlib.closing(streams.answers_to(request, client, {}, 60)) as answers:
                return next(answers)["y"].item()

        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(first_answer, range(800))) == 800
        assert server.death() is None


AROUND_A_STEP = """
platform: "ensemble"
ensemble_scheduling {
  step { model_name: "step" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }
}
"""


def test_the_embedded_server_survives_requests_that_are_refused_at_once_and_cancelled(monkeypatch):
    """The step refuses a request that names no sequence, while Triton is still handing it over."""
    monkeypatch.setenv("TRITONSERVER_DELAY_GRPC_PROCESS", "30")  # milliseconds, in which the client gives up
    write("models/step/config.pbtxt", f'backend: "python" sequence_batching {{}} {tensors([1])}')
    write("models/step/1/model.py", "class TritonPythonModel:\n    def execute(self, requests): ...")
    write("models/m/config.pbtxt", AROUND_A_STEP + tensors([1]))
    Path("models/m/1").mkdir()
    x = InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
    with serve("models") as server, InferenceServerClient(server.grpc_url) as client:
        for _ in range(10):
            with contextlib.suppress(InferenceServerException):
                client.infer("m", [x], client_timeout=0.015)
            with pytest.raises(InferenceServerException, match="correlation ID"):
                client.infer("m", [x], client_timeout=30)
        assert server.death() is None


@pytest.mark.unit
@pytest.mark.parametrize("another_runs", [False, True])
def test_a_killed_servers_empty_folder_is_removed_unless_it_may_be_anothers(monkeypatch, another_runs):
    monkeypatch.setattr(leftovers, "_folders", lambda: set(Path().iterdir()))
    monkeypatch.setattr(leftovers, "_is_a_triton_running", lambda: another_runs)
    Path("older").mkdir()
    with leftovers.removed_afterwards():
        Path("empty").mkdir()
        write("filled/file", "")
    assert (Path("older").exists(), Path("filled").exists(), Path("empty").exists()) == (True, True, another_runs)


def test_auto_prefers_a_local_triton_and_finds_its_gpus(home, monkeypatch):
    assert launcher().info.kind == "embedded"
    monkeypatch.setattr(choice, "DEFAULT_HOME", home)
    write(home / "TRITON_VERSION", "2.99.0\n")
    fake_gpus(monkeypatch)
    info = launcher().info
    assert (info.kind, info.version, info.home) == ("local", "2.99.0", home)
    assert (info.device, info.gpu, info.gpus, info.compute_capability) == ("gpu", "NVIDIA L4", 2, "8.9")
    assert launcher(device="cpu").info.device == "cpu"


def test_a_gpu_build_on_a_server_without_one_promotes_nothing(home, monkeypatch):
    """The driver lists a GPU, and Triton finds none."""
    fake_gpus(monkeypatch)
    flags = ["--triton-dir", home, "--candidate", scaling_graph("g.onnx", 2), "--only=onnx-file-g"]
    run = build_cli(write("m.py", DOUBLE), *flags)
    assert (run.code, run.json["promoted"]) == (1, None), run.stderr
    assert "GPU" in run.candidates["onnx-file-g"]["reason"]


def test_auto_takes_a_container_where_the_embedded_server_cannot_run(monkeypatch):
    options = make_options({"name": "m"})
    monkeypatch.setattr(embedded, "obstacle", lambda: "this is a Mac")
    assert choice.choose_kind(options, []) == "embedded"  # whose error then says what is missing
    on_path(monkeypatch, "podman", 'test "$1" = ps')
    monkeypatch.delenv("CONTAINER_HOST")
    assert choice.choose_kind(options, []) == "container"


def frameworks_that_fail(monkeypatch, *backends):
    faults = {backend: f"{backend} cannot use the GPU: no CUDA" for backend in backends}
    monkeypatch.setattr(cuda_check, "faults", lambda visible: faults)


@pytest.mark.parametrize(
    ("failing", "options", "device", "missing"),
    [
        ([], {}, "gpu", {"tensorrt"}),
        ([], {"device": "cpu"}, "cpu", set()),
        (["onnxruntime"], {}, "gpu", {"tensorrt", "onnxruntime"}),
        (["pytorch"], {}, "cpu", set()),
        (["pytorch"], {"device": "gpu"}, "gpu", {"tensorrt", "pytorch"}),
        (["pytorch"], {"gpus": "1"}, "gpu", {"tensorrt", "pytorch"}),
        (["pytorch", "onnxruntime"], {}, "cpu", set()),
    ],
)
def test_the_embedded_server_takes_the_gpu_that_its_frameworks_can_use(
    monkeypatch, caplog, failing, options, device, missing
):
    fake_gpus(monkeypatch)
    frameworks_that_fail(monkeypatch, *failing)
    chosen = launcher(**options)
    assert (chosen.info.kind, chosen.info.device, set(chosen.info.missing_backends)) == ("embedded", device, missing)
    assert chosen.info.gpu == ("NVIDIA L4" if device == "gpu" else None)
    assert ("leaves the GPU (NVIDIA L4) unused" in caplog.text) == (device == "cpu" and not options)
    for backend in missing:
        with pytest.raises(CannotHost):
            chosen.install_requirements(backend, [])
    assert chosen.install_requirements("python", []) is False

    diagnosis = diagnose(make_options({"name": "m", **options}))
    assert (diagnosis.server, diagnosis.device) == ("embedded", device)
    gaps = [finding for finding in diagnosis.findings if finding.topic.endswith("on the GPU") and not finding.ok]
    assert [gap.detail.split()[0] for gap in gaps] == failing


def test_a_gpu_that_no_framework_can_use_is_refused_when_it_is_asked_for(monkeypatch):
    fake_gpus(monkeypatch)
    frameworks_that_fail(monkeypatch, "pytorch", "onnxruntime")
    with pytest.raises(UnavailableError, match=r"cannot use the GPU: no CUDA\. Install a build of torch"):
        launcher(device="gpu")
    assert diagnose(make_options({"name": "m", "device": "gpu"})).server is None


def test_the_real_frameworks_say_that_they_cannot_use_a_gpu_that_is_not_there():
    faults = cuda_check.faults("GPU-aaaa")
    assert re.fullmatch(r"torch cannot use the GPU: .*(CUDA|NVIDIA).*", faults["pytorch"])
    assert re.fullmatch(r"ONNX Runtime cannot use the GPU: .*CUDA.*", faults["onnxruntime"])


@pytest.mark.parametrize(
    ("torch", "fault"),
    [
        ("import os; os.abort()", "torch cannot use the GPU: it crashed, with status -6"),
        ("import os; raise OSError(os.environ['CUDA_VISIBLE_DEVICES'])", "torch cannot use the GPU: GPU-bbbb"),
        ("from unittest.mock import Mock; version = ones = Mock()", None),
    ],
)
def test_a_framework_is_tried_in_a_process_of_its_own(monkeypatch, torch, fault):
    write("site/onnxruntime.py", "raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(write("site/torch.py", torch).parent))
    assert cuda_check.faults("GPU-bbbb").get("pytorch") == fault


@pytest.mark.parametrize(("chosen", "seen"), [(slice(1, 2), "GPU-bbbb"), (slice(0), "")])
def test_the_embedded_servers_models_see_only_the_chosen_gpus(monkeypatch, chosen, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    model = f"""
    import os, pathlib

    class TritonPythonModel:
        def initialize(self, args):
            pathlib.Path({str(Path("seen").absolute())!r}).write_text(os.environ["CUDA_VISIBLE_DEVICES"])

        def execute(self, requests):
            pass
    """
    write("models/m/1/model.py", model)
    tensors = 'input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }'
    write("models/m/config.pbtxt", f'backend: "python" {tensors}')
    server = embedded.Embedded(gpu.parse(stand_ins.GPUS)[chosen])
    with running(server, Path("models").absolute(), Path("triton.log"), arguments=["--load-model=m"]):
        assert Path("seen").read_text() == seen


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"device": "gpu"}, UnavailableError, "needs an NVIDIA GPU"),
        ({"server": "container"}, UnavailableError, "no container can run: docker .*, and podman "),
        ({"triton_dir": "."}, UnavailableError, "holds no bin/tritonserver"),
        ({"server": "embedded", "image": "a"}, UsageError, "--image is for --server container"),
        ({"triton_dir": ".", "image": "a"}, UsageError, "--triton-dir is for --server local"),
        ({"image": "--help"}, UsageError, "not an image's name"),
        ({"image": ""}, UsageError, "not an image's name"),
    ],
)
def test_what_cannot_be_had_is_refused(options, kind, words):
    with pytest.raises(kind, match=words):
        launcher(**options)


def test_a_local_triton_that_cannot_start_shows_why(tmp_path):
    program(
        "t/bin/tritonserver", "echo 'tritonserver: error while loading shared libraries: libdcgm.so.4' >&2; exit 127"
    )
    Path("t/backends").mkdir()
    with pytest.raises(UnavailableError, match=r"exited with status 127: .*libdcgm\.so\.4"):
        launcher(triton_dir="t")


def test_an_engine_on_another_machine_is_never_asked(monkeypatch):
    on_path(monkeypatch, "docker", 'echo "$1" >>asked')
    monkeypatch.setenv("DOCKER_HOST", "ssh://builder.invalid")
    assert "another machine" in engines.Engine("docker").obstacle().reason
    assert set(Path("asked").read_text().split()) <= {"context"}


@pytest.mark.parametrize(
    ("setting", "uuids"),
    [
        (None, "GPU-aaaa,GPU-bbbb"),
        ("", ""),
        ("-1", ""),
        ("2,0", "GPU-cccc"),
        ("1, 0", "GPU-bbbb,GPU-aaaa"),
        ("GPU-bb", "GPU-bbbb"),
        ("0,7,1", "GPU-aaaa"),
        ("MIG-1234", "MIG-1234"),
    ],
)
def test_gpus_follow_cuda_visible_devices(monkeypatch, setting, uuids):
    fake_gpus(monkeypatch)
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gpu.visible(gpu.detect()) == uuids


@pytest.mark.parametrize(
    ("visible", "chosen", "outcome"),
    [
        (None, "1", "GPU-bbbb"),
        (None, "GPU-cc", "GPU-cccc"),
        (None, "1, 0", "GPU-bbbb,GPU-aaaa"),
        ("1,2", "1", "GPU-bbbb"),
        ("1,2", "0", r"--gpus 0 is not a GPU that may be used here. Choose from 1 \(NVIDIA L4\), 2"),
        (None, "0,2", "different compute capabilities"),
        ("", "0", "There is none"),
    ],
)
def test_gpus_are_chosen_by_flag(monkeypatch, visible, chosen, outcome):
    fake_gpus(monkeypatch)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    options = make_options({"name": "m", "gpus": chosen})
    if outcome.startswith("GPU-"):
        assert gpu.visible(choice.choose_gpus(options)) == outcome
    else:
        with pytest.raises(repo_builder.RepoBuilderError, match=outcome):
            choice.choose_gpus(options)


def test_the_driver_and_the_memory_are_read_where_they_are_stated():
    text = "0, GPU-a, NVIDIA A10G, 8.6, 550.54.15, 23028 MiB, 22500 MiB\n1, GPU-b, GB10, 12.1, 580.95.05, [N/A], [N/A]"
    assert [(g.driver, g.memory_mb, g.free_mb) for g in gpu.parse(text)] == [(550, 23028, 22500), (580, None, None)]


@pytest.mark.parametrize(
    ("listing", "words", "pulls"),
    [
        ("0, GPU-a, Tesla V100, 7.0, 580.1, 1 MiB, 1 MiB", "needs 7.5. Pass an older --image", False),
        ("0, GPU-a, NVIDIA L4, 8.9, 550.54.15, 1 MiB, 1 MiB", "driver is 550", True),
    ],
)
def test_an_old_gpu_is_refused_before_the_pull_and_an_old_driver_is_warned_of(monkeypatch, listing, words, pulls):
    """This Podman has no image, and pulls none."""
    fake_gpus(monkeypatch, listing)
    on_path(monkeypatch, "podman", 'echo "$1" >>asked; test "$1" = ps')
    monkeypatch.delenv("CONTAINER_HOST")
    run, report = build_cli(write("m.py", DOUBLE)), cli("doctor", "--json").json
    assert (run.code, "pull" in Path("asked").read_text().split()) == (3, pulls)
    assert words in " ".join(run.stderr.split())
    assert any(words in f"{finding['detail']}. {finding['fix']}" for finding in report["findings"])
    assert report["server"] == ("container" if pulls else None)


@pytest.mark.builds
def test_a_stage_that_the_server_cannot_run_is_refused_before_any_conversion(home):
    shutil.rmtree(home / "backends/python")
    run = build_cli(text_model(), "--triton-dir", home, UNPROBED)
    assert (run.code, run.json["candidates"]) == (3, [])
    assert "cannot run the pre- and post-processing" in run.json["error"]


@pytest.mark.builds
def test_strings_work_on_nvidias_own_old_stub(home):
    run = build_cli(text_model(), "--triton-dir", home, UNPROBED)
    assert run.json["promoted"] == "python-fp32", run.stderr


def test_a_broken_driver_is_no_gpu(monkeypatch):
    fake_gpus(monkeypatch, "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.")
    assert gpu.detect() == []


def test_each_engine_passes_gpus_its_own_way():
    gpus = gpu.parse(stand_ins.GPUS)[:1]
    docker, podman = (engine.gpu_flags(gpus) for engine in engines.ENGINES)
    assert docker == ["--gpus=all", "--env=CUDA_VISIBLE_DEVICES=GPU-aaaa"]
    assert podman == ["--device=nvidia.com/gpu=all", "--env=CUDA_VISIBLE_DEVICES=GPU-aaaa"]


@pytest.mark.parametrize(
    ("backend", "kind", "log", "fault"),
    [
        ("onnx", "GPU", "[W:onnxruntime] Some nodes were not assigned to the preferred providers", None),
        ("onnx", "CPU", "", "put it on the CPU"),
        ("python", "CPU", "", None),
        ("onnx", "GPU", "[W:onnxruntime] Failed to create CUDAExecutionProvider. Require", "CUDAExecution"),
        ("onnx", "GPU", "[TensorRT EP] No graph will run on TensorRT execution provider", "No graph will"),
    ],
)
def test_a_fall_back_from_the_gpu_is_a_fault(backend, kind, log, fault):
    found = gpu.fall_back(
        config.parse(f"instance_group {{ kind: KIND_{kind} }}"), log, BACKENDS[backend].packaging.runs_code
    )
    assert found is None if fault is None else fault in found


def test_the_servers_tensorrt_is_the_library_that_its_backend_loads(monkeypatch, tmp_path):
    program("t/bin/tritonserver", "")
    write("t/backends/tensorrt/libtriton_tensorrt.so", "")
    link = tmp_path / "libnvinfer.so.10"
    link.symlink_to(write("libnvinfer.so.10.5.0", ""))
    monkeypatch.setenv("TRT_VERSION", "10.9.0.34")
    assert local.survey(tmp_path / "t").tensorrt == "10.9.0"
    on_path(monkeypatch, "ldd", f"echo '\tlibnvinfer.so.10 => {link} (0x00007f)'")
    assert local.survey(tmp_path / "t").tensorrt == "10.5.0"


def test_an_inventory_is_read_past_the_banner():
    found = inventory.parse(
        "== Triton ==\nfact version=\nfact backend=python\nfact package=Typing_Extensions==4.1+cpu\n"
    )
    assert (found.version, found.packages) == (None, {"typing-extensions==4.1"})
    with pytest.raises(CannotHost, match="the image has no pytorch backend"):
        found.check_can_host("the image", "pytorch", [])


def test_doctor_gives_a_fix_for_each_gap():
    run = cli("doctor", "--json")
    findings = {finding["topic"]: finding for finding in run.json["findings"]}
    assert (run.code, run.json["server"], run.json["device"]) == (0, "embedded", "cpu")
    assert {"docker", "podman", "image", "GPU", "TensorRT", "perf_analyzer", "local Triton"} <= findings.keys()
    assert not any(findings[topic]["ok"] for topic in ("docker", "podman", "image", "GPU", "TensorRT"))
    assert all(bool(finding["fix"]) != finding["ok"] for finding in findings.values())
    assert run.json["versions"]["numpy"] == np.__version__
    assert "A build would use the embedded server, on the CPU." in run.stderr


def test_doctor_exits_3_for_a_server_that_cannot_start():
    run = cli("doctor", "--server=container")
    assert run.code == 3
    assert "podman" in run.stdout


def test_doctor_finds_a_tensorrt_package_that_the_server_would_refuse(home, monkeypatch, tmp_path):
    fake_gpus(monkeypatch)
    (home / "backends/tensorrt").mkdir()
    monkeypatch.setenv("TRT_VERSION", "10.5.0.18")
    write("site/tensorrt-11.1.0.106.dist-info/METADATA", "Name: tensorrt\nVersion: 11.1.0.106\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site{os.pathsep}{ROOT}")
    report = json.loads(cli("doctor", "--json", "--triton-dir", home).stdout)
    (finding,) = (finding for finding in report["findings"] if finding["topic"] == "TensorRT")
    assert (report["server"], report["device"], finding["ok"]) == ("local", "gpu", False)
    assert finding["fix"] == "Run pip install 'tensorrt==10.5.0.*'."


def test_the_docker_files_name_the_default_image():
    named = {word for file in (ROOT / "docker").iterdir() for word in file.read_text().split() if "nvcr.io" in word}
    assert {word[word.index("nvcr.io") :].rstrip("}") for word in named} == {DEFAULT_IMAGE}
