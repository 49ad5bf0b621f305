"""Deploys and rollbacks on the real Triton."""

import contextlib
import http.client
import http.server
import shutil
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from helpers import DOUBLE, scaling_graph, wait_for, write
from releases import factor_served, release, run, status, steady_load, triton_in_mode, workspace

from repo_builder.domain import ServerInfo
from repo_builder.release import history, live, samples
from repo_builder.servers.embedded import Embedded
from repo_builder.servers.server import running
from repo_builder.system import files
from repo_builder.triton import client as triton_client
from repo_builder.triton.access import Access
from repo_builder.triton.client import Client, RequestError


@contextlib.contextmanager
def triton(*arguments, repository="served"):
    Path(repository).mkdir(exist_ok=True)
    with running(Embedded(), Path(repository).absolute(), Path("triton.log"), arguments=list(arguments)) as server:
        yield server
        server.process.stop(at_once=True)  # unloading takes seconds


@pytest.fixture
def server():
    with triton() as server:
        yield server


@pytest.fixture
def deploy(capfd, server):
    def command(*words, verb="deploy", url=server.grpc_url):
        return run(capfd, verb, "--url", url, *words)

    return command


def becomes_ready(server):
    return wait_for(lambda: status(f"{server.http_url}/v2/health/ready") == 200)


@pytest.mark.parametrize("swaps", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_swaps_between_onnx_and_torchscript_lose_no_request(server, deploy, swaps):
    release(2)
    assert "restart" in deploy().json["notes"][0]
    release(3, kind="torchscript")
    with steady_load(server.grpc_url, pause=0.005) as outcomes:
        for turn in range(swaps):
            verb, factor = [("deploy", 3), ("rollback", 2)][turn % 2]
            done = deploy(verb=verb, url=[server.grpc_url, server.http_url][turn // 2 % 2])
            assert (done.code, done.json["version"], done.json["checked_cases"]) == (0, turn + 2, 2), done.stderr
            assert factor_served(server.client) == factor
    assert outcomes.keys() == {2.0, 3.0}
    assert [release.manifest.version for release in history.releases(workspace())] == [1, 2]
    assert server.client.loaded() == {"m": swaps + 1}


def test_bad_releases_leave_the_old_one_serving_and_no_client_meets_them(server, deploy):
    release(2)
    deploy()
    with steady_load(server.grpc_url) as outcomes:
        release(None)
        unloadable = deploy()
        release(5, native=4)
        wrong = deploy()
        release(6)
        scaling_graph("model_repository/m/4/model.onnx", 7)
        edited = deploy("--force")
    assert (unloadable.code, wrong.code, edited.code) == (1, 1, 1)
    assert "cannot load release 2" in unloadable.json["error"]
    assert "y[0, 2] is 15, expected 12" in wrong.json["error"]
    assert wrong.json["error"].endswith("Version 1 is still serving.")
    assert "4/model.onnx has changed" in edited.json["error"]
    assert outcomes.keys() == {2.0}
    assert server.client.loaded() == {"m": 1}
    assert becomes_ready(server)


@pytest.mark.builds
@pytest.mark.parametrize("to", [(), ("--to", "served")])
def test_what_fails_only_after_the_swap_is_replaced_by_the_old_release(server, deploy, monkeypatch, to):
    release(2)
    deploy(*to)
    release(3, kind="python")
    wrong = deploy(*to)
    assert (wrong.code, factor_served(server.client)) == (1, 2)
    assert wrong.json["error"].endswith("m serves release 1 (onnx-fp32) again.")

    monkeypatch.setattr("repo_builder.release.hot_swap.HotSwap._try_aside", lambda *_: None)
    release(None)
    with steady_load(server.grpc_url) as outcomes:
        assert deploy(*to).code == 1
    assert outcomes.keys() == {2.0}
    assert becomes_ready(server)
    if to:
        with triton("--load-model=*") as restarted:
            assert factor_served(restarted.client) == 2


@pytest.mark.builds
def test_an_interrupted_check_puts_the_old_release_back(server, deploy, monkeypatch):
    release(2)
    deploy()
    release(3)
    replay = samples.Replay.__call__

    def interrupted(self, model):
        if model.name == "m":
            raise KeyboardInterrupt
        return replay(self, model)

    monkeypatch.setattr(samples.Replay, "__call__", interrupted)
    assert (deploy().code, factor_served(server.client)) == (130, 2)


@pytest.mark.builds
@pytest.mark.parametrize("to", [(), ("--to", "served")])
def test_a_warm_up_goes_as_requests_since_one_that_fails_can_crash_triton(server, deploy, to):
    release(2)
    assert deploy(*to).code == 0
    assert not server.client.model("m").config.model_warmup
    assert server.client.statistics("m").inference_count >= 4  # beyond the 2 saved samples
    release(3, kind="failing")
    done = deploy(*to)
    assert (done.code, "it fails its warm-up" in done.json["error"]) == (1, True)
    assert "failed to run warmup" not in server.logged()
    assert factor_served(server.client) == 2


def test_a_failed_first_deploy_leaves_nothing_behind(server, deploy):
    for factor in (None, 5):
        release(factor, native=4)
        assert deploy("--to", "served").code == 1
        assert (server.client.loaded(), list(Path("served").iterdir())) == ({}, [])
        assert becomes_ready(server)


def test_strangers_and_changed_tensors_need_force(server, deploy):
    Path("served/m/7").mkdir(parents=True)
    scaling_graph("served/m/7/model.onnx", 9)
    write(
        "served/m/config.pbtxt",
        """backend: "onnxruntime" max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: 3 } output { name: "y" data_type: TYPE_FP32 dims: 3 }""",
    )
    server.client.load("m")
    release(3, kind="python")
    refused = deploy()
    assert (refused.code, server.client.loaded()) == (1, {"m": 7})
    assert "no copy here" in refused.json["error"]
    assert "--to-version" in deploy(verb="rollback").json["error"]
    forced = deploy("--force")
    assert "no copy here" in forced.stderr
    assert (forced.code, factor_served(server.client)) == (1, 9)

    release(2)
    assert deploy("--force").json["version"] == 8
    assert (deploy().json["unchanged"], server.client.loaded()) == (True, {"m": 8})
    assert "output y is gone; output z is new" in release(4, output="z").notes[0]
    assert "output y is gone" in deploy().json["error"]
    assert (deploy("--force").code, factor_served(server.client)) == (0, 4)


@pytest.mark.builds
@pytest.mark.parametrize("to", [(), pytest.param(("--to", "served"), marks=pytest.mark.slow)])
def test_an_ensemble_is_swapped_as_one_unit(server, deploy, to):
    """A mix of the two would multiply by 14 or 15."""
    release(11)
    deploy(*to)
    with steady_load(server.grpc_url) as outcomes:
        for factor, steps in [(6, (2, 3)), (35, (5, 7))]:
            release(factor, steps=steps)
            assert (deploy(*to).code, factor_served(server.client)) == (0, factor)
        assert (deploy(*to, verb="rollback").code, factor_served(server.client)) == (0, 6)
        release(26, steps=(2, 13))
        assert (deploy(*to).code, factor_served(server.client)) == (0, 26)
        for steps in [(2, None), (2, 17)]:
            release(26, steps=steps)
            assert deploy(*to).code == 1
    assert outcomes.keys() == {11.0, 6.0, 35.0, 26.0}
    left = {"m", "m.00000002.pre", "m.0000000d.model"}
    assert server.client.loaded().keys() == left
    assert {path.name for path in Path("served").iterdir()} == (left if to else set())
    assert becomes_ready(server)


@pytest.mark.builds
def test_a_server_on_the_repository_itself_or_on_another_one(capfd):
    release(2)
    with triton("--load-model=*", repository="model_repository") as server:
        release(3)
        before = files.hashes(Path("model_repository"))
        done = run(capfd, "deploy", "--url", server.grpc_url, "--to", "model_repository")
        assert (done.json["version"], done.json["notes"], factor_served(server.client)) == (2, [], 3)
        assert files.hashes(Path("model_repository")) == before

        unknown = run(capfd, "rollback", "--url", server.grpc_url, "--to", "elsewhere")
        assert (unknown.code, "has had no release" in unknown.json["error"]) == (2, True)
        shutil.copytree(".build-repo/model_repository/m", ".build-repo/second/m")
        assert run(capfd, "rollback", "second", "--name=m", "--to-version=1").code == 0
        missed = run(capfd, "deploy", "second", "--url", server.grpc_url, "--to", "elsewhere")
        assert "--model-repository is" in missed.json["error"]
        assert (missed.code, factor_served(server.client), list(Path("elsewhere").iterdir())) == (1, 3, [])


def test_a_server_that_is_not_in_explicit_mode_gets_nothing_published(capfd):
    release(2)
    with triton_in_mode(Path("served").absolute()) as (grpc, http):
        for url in (grpc, http):
            refused = run(capfd, "deploy", "--url", url, "--to", "served")
            assert (refused.code, list(Path("served").iterdir())) == (3, [])
            assert "--model-control-mode=explicit" in refused.json["error"]
    assert run(capfd, "deploy", "--url", grpc).code == 3


def test_a_model_over_the_upload_limit_goes_by_the_repository(server, deploy, monkeypatch):
    release(2)
    deploy()
    release(3)
    monkeypatch.setattr(triton_client, "UPLOAD_LIMIT", 50)
    refused = deploy()
    assert (refused.code, factor_served(server.client)) == (1, 2)
    assert "too large to upload" in refused.json["error"]
    assert (deploy("--to", "served").code, factor_served(server.client)) == (0, 3)


def test_external_weights_and_empty_files_are_uploaded(server, deploy):
    for factor, url in [(2, server.http_url), (3, server.grpc_url)]:
        release(factor, kind="onnx with data")
        assert (deploy(url=url).code, factor_served(server.client)) == (0, factor)


def test_a_plan_for_another_gpu_names_the_way_out(deploy, monkeypatch):
    """No GPU is at hand, so the server's refusal is played back."""

    def refuse(*_):
        raise RequestError("load failed for model 'm': unable to create TensorRT engine")

    release(
        2, server=ServerInfo("container", "2.72.0", 8, "gpu", gpu="A10G", compute_capability="8.6", tensorrt="11.1")
    )
    monkeypatch.setattr(Client, "upload", refuse)
    error = deploy().json["error"]
    assert "built for A10G (compute capability 8.6) and TensorRT 11.1" in error
    assert "--package" in error


def test_a_lower_precision_is_replayed_under_its_own_gate(deploy):
    release(2.02, native=2, precision="int8", min_cosine=0.99)
    assert deploy().code == 0
    release(-2, native=2, precision="int8", min_cosine=0.99)
    assert deploy().code == 1


def test_a_repository_without_its_history_can_only_be_published(capfd, deploy):
    release(2)
    shutil.rmtree(".build-repo")
    assert "saved samples" in deploy().json["error"]
    assert run(capfd, "deploy", "--to", "copy").code == 0
    assert files.hashes(Path("copy")) == files.hashes(Path("model_repository"))


def certificate(name):
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name}"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    return Path(f"{name}.pem").absolute(), Path(f"{name}.key").absolute()


@pytest.mark.builds
def test_mutual_tls_and_restricted_apis(capfd):
    (ours, our_key), (theirs, their_key) = certificate("client"), certificate("server")
    release(2)
    locked = "model-repository,inference,statistics:admin=s3cret"
    with triton_in_mode(
        Path.cwd() / "served",
        "--model-control-mode=explicit",
        f"--http-restricted-api={locked}",
        f"--grpc-restricted-protocol={locked}",
        *("--grpc-use-ssl=1", "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={ours}"),
        *(f"--grpc-server-cert={theirs}", f"--grpc-server-key={their_key}"),
    ) as (grpc, http):
        mine, key = ("--client-cert", ours, "--client-key", our_key), "--header=Triton-Grpc-Protocol-Admin: s3cret"
        runs = [
            run(capfd, "deploy", "-v", "--url", grpc, *flags)
            for flags in [
                (key,),
                ("--ca-cert", ours, *mine, key),
                ("--ca-cert", theirs, key),
                ("--ca-cert", theirs, *mine),
            ]
        ]
        runs.append(run(capfd, "deploy", "-v", "--url", http, "--header", "admin: not-s3cret"))
        assert [done.code for done in runs] == [3] * 5
        assert ["refused access" in done.json["error"] for done in runs] == [False, False, False, True, True]

        runs.append(run(capfd, "deploy", "-v", "--url", grpc, "--ca-cert", theirs, *mine, key))
        release(3)
        Path("headers").write_bytes("# the key\r\nadmin: s3cret\r\n".encode("utf-16"))
        runs.append(run(capfd, "deploy", "-v", "--url", http, "--header", "@headers"))
        model = write("m.py", DOUBLE)
        runs.append(run(capfd, "check", "--model", model, "--factor=3", "--url", grpc, "--ca-cert", theirs, *mine, key))
        runs.append(run(capfd, "check", "--model", model, "--factor=3", "--url", http, "--header", "@headers"))
        assert [done.code for done in runs[5:]] == [0] * 4, [done.stderr for done in runs[5:]]
    assert not any("s3cret" in done.stdout + done.stderr for done in runs)
    assert not any(b"s3cret" in file.read_bytes() for file in files.files_in(Path(".build-repo")))


@contextlib.contextmanager
def https_proxy(server, limit):
    """As an ingress would be: it ends TLS, wants a token, quotes a wrong one, and limits the size of a request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers["content-length"] or 0))
            if self.headers["authorization"] != "Bearer good-token":
                code, headers, reply = 401, [], f"<p>bad token {self.headers['authorization'].split()[1]}</p>".encode()
            elif len(body) > limit[0]:
                code, headers, reply = 413, [], b"<h1>Request Entity Too Large</h1>"
            else:
                with contextlib.closing(http.client.HTTPConnection(server.http_url[7:])) as triton:
                    triton.request(self.command, self.path, body, dict(self.headers))
                    answer = triton.getresponse()
                    code, headers, reply = answer.status, answer.getheaders(), answer.read()
            self.send_response(code)
            for header in headers or [("Content-Length", len(reply))]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate("proxy"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"https://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_https_through_a_proxy(server, deploy):
    release(2)
    limit, good = [600], ("--header", "Authorization: Bearer good-token")
    with https_proxy(server, limit) as url:
        assert "CERTIFICATE_VERIFY_FAILED" in deploy(*good, url=url).json["error"]
        wrong = deploy("--ca-cert", "proxy.pem", "--header", "Authorization: Bearer old-token", "-v", url=url)
        assert "bad token ***" in wrong.json["error"]
        assert "old-token" not in wrong.stdout + wrong.stderr
        assert "--http-max-input-size" in deploy("--ca-cert", "proxy.pem", *good, url=url).json["error"]
        limit[0] = 1 << 20
        assert deploy("--ca-cert", "proxy.pem", *good, url=url).code == 0
        access = Access(ca_cert=Path("proxy.pem"), headers={"authorization": "Bearer good-token"})
        assert live.serving(Client(url, access=access), "m").version == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give --url, --to or both"),
        (["--url", "https://me:s3cret@127.0.0.1:1"], "cannot hold a password"),
        (["--to", "s3://key:s3cret@bucket/models"], "cannot hold a key"),
        (["--url", "127.0.0.1:1", "--header", "Authorization:", "Bearer", "s3cret"], "number 1 is not a header"),
        (["--url", "127.0.0.1:1", "--header", "a: s3cret\nb: c"], "number 1 is not a header"),
        (["--url", "127.0.0.1:1", "--header", "@absent"], "cannot read the headers"),
        (["--url", "127.0.0.1:1", "--header", "@/dev/null"], "holds no header"),
        (["--url", "127.0.0.1:1", "--ca-cert", "absent.pem"], "--ca-cert cannot be used"),
        (["--url", "http://127.0.0.1:1", "--tls"], "Write https://"),
        (["--to", "folder", "--tls"], "--tls needs --url"),
        (["--to", "model_repository/m"], "one model, not a repository"),
        (["--to", "ftp://host/models"], "not a storage address"),
        (["--to", "folder", "--name", "other"], "has no model other"),
    ],
)
def test_wrong_usage_is_explained_without_repeating_a_secret(capfd, words, cause):
    release(2)
    done = run(capfd, "deploy", "-v", *words)
    assert (done.code, cause in done.json["error"]) == (2, True), done.stderr
    assert "s3cret" not in done.stdout + done.stderr
