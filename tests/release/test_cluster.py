"""Manifests, validated by a real Kubernetes API server and by KServe's own schema."""

import ast
import contextlib
import json
import re
import ssl
import subprocess
import urllib.error
import urllib.request
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from helpers import cli, wait_for, write
from programs import free_ports, installed
from releases import factor_served, release, run, status, triton_in_mode, workspace

from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError
from repo_builder.release import cluster, history
from repo_builder.servers.container import DEFAULT_IMAGE
from repo_builder.system.processes import Guarded
from repo_builder.triton.client import Client

pytestmark = pytest.mark.xdist_group("manifests")
IMAGE = "registry.example:5000/triton:26.07-py3"
GPU = ServerInfo("container", "2.71.0", 8, "gpu", IMAGE, gpu="A10G", gpus=2, compute_capability="8.6")
PATHS = {
    "Deployment": "apis/apps/v1/namespaces/default/deployments",
    "Service": "api/v1/namespaces/default/services",
    "HorizontalPodAutoscaler": "apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers",
    "Pod": "api/v1/namespaces/default/pods",
}


@pytest.fixture(scope="module")
def objections(tmp_path_factory):
    """A function that says what Kubernetes has against an object."""
    etcd, server = (installed("kubernetes", f"bin/{name}") for name in ("etcd", "kube-apiserver"))
    folder, (clients, peers, port) = tmp_path_factory.mktemp("kubernetes"), free_ports(3)
    write(folder / "tokens.csv", "test-token,test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    database, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    commands = [
        f"--listen-client-urls={database} --advertise-client-urls={database} --listen-peer-urls={peer} "
        f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --unsafe-no-fsync",
        f"--etcd-servers={database} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} "
        "--endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens.csv --service-account-issuer=test "
        "--service-account-key-file=key --service-account-signing-key-file=key "
        "--service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount",
    ]

    def ask(document):
        context = ssl.create_default_context(cafile=folder / "apiserver.crt")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        url = f"https://127.0.0.1:{port}/{PATHS[document['kind']]}?dryRun=All&fieldValidation=Strict"
        headers = {"Authorization": "Bearer test-token", "Content-Type": "application/json"}
        try:
            opener.open(urllib.request.Request(url, json.dumps(document).encode(), headers), timeout=60).close()
        except urllib.error.HTTPError as error:
            return json.load(error)["message"]
        return None

    def accepts_a_service():
        with contextlib.suppress(OSError):
            return not ask({"kind": "Service", "metadata": {"name": "a"}, "spec": {"ports": [{"port": 1}]}})

    with (
        (folder / "log").open("wb") as log,
        Guarded([etcd, *commands[0].split()], output=log, cwd=folder),
        Guarded([server, *commands[1].split()], output=log, cwd=folder),
    ):
        wait_for(accepts_a_service, 300)
        yield ask


def manifests(capfd, kind, *flags, uri="s3://bucket/models"):
    done = run(capfd, "manifests", "--kind", kind, "--storage-uri", uri, *flags)
    assert done.code == 0, done.stderr
    return list(yaml.safe_load_all(done.json["yaml"]))


def kserve_objections(value, kind, path=""):
    """Against the classes that KServe generates from its schema. Kubernetes' own types are left to Kubernetes."""
    if plain := {"str": str, "int": int, "bool": bool}.get(kind):
        return [] if type(value) is plain else [f"{path} is not {kind}"]
    if match := re.fullmatch(r"list\[(.*)\]|dict\(str, (.*)\)", kind):
        items = value if match[1] else value.values()
        return [fault for item in items for fault in kserve_objections(item, match[1] or match[2], path)]
    if not kind.startswith("V1beta1"):
        return []
    with zipfile.ZipFile(installed("kserve", "kserve-0.21.0-py3-none-any.whl")) as wheel:
        source = wheel.read(f"kserve/models/{re.sub('(?<!^)(?=[A-Z])', '_', kind).lower()}.py").decode()
    types, names = (
        ast.literal_eval(re.search(rf"{table} = (\{{.*?\}})", source, re.DOTALL)[1])
        for table in ("openapi_types", "attribute_map")
    )
    fields = {names[attribute]: kind for attribute, kind in types.items()}
    return [
        fault
        for key, item in value.items()
        for fault in (kserve_objections(item, fields[key], f"{path}.{key}") if key in fields else [f"{path}.{key}?"])
    ]


@pytest.mark.parametrize(
    ("name", "uri"),
    [
        ("m", "s3://bucket/models"),
        ("0_My.Model", "pvc://claim/a b"),
        ("no", 'gs://bucket/a"b #c$(HOME)'),
        ("_" + "long_" * 25, "as://account/container"),
    ],
)
def test_both_kinds_are_valid(capfd, objections, name, uri):
    release(2, name=name, server=GPU)
    documents = manifests(capfd, "kubernetes", "--service-account", "reader", uri=uri)
    assert [document["kind"] for document in documents] == list(PATHS)[:3]
    assert [objections(document) for document in documents] == [None] * 3
    pod = documents[0]["spec"]["template"]["spec"]
    expected = "/models/a b" if uri.startswith("pvc") else uri.replace("$", "$$")
    assert pod["containers"][0]["args"][:2] == ["tritonserver", f"--model-repository={expected}"]
    assert "command" not in pod["containers"][0]  # it would skip NVIDIA's entry point

    [service] = manifests(capfd, "kserve", "--service-account", "reader", uri=uri)
    assert kserve_objections(service, "V1beta1InferenceService") == []
    model = service["spec"]["predictor"]["model"]
    assert model["storageUri"] == {"as": "https://account.blob.core.windows.net/container/", "pv": uri}.get(
        uri[:2], f"{uri}/"
    )
    own = ("modelFormat", "runtime", "runtimeVersion", "protocolVersion", "storageUri")
    container = {"name": "c", **{key: value for key, value in model.items() if key not in own}}
    spec = {"containers": [container], "volumes": service["spec"]["predictor"]["volumes"]}
    assert objections({"kind": "Pod", "metadata": service["metadata"], "spec": spec}) is None
    assert (spec["volumes"][0]["emptyDir"], container["volumeMounts"][0]["mountPath"]) == (
        {"medium": "Memory"},
        "/dev/shm",
    )

    # Both validators can fail.
    pod["containers"][0]["readynessProbe"] = model["storageURL"] = {}
    assert "readynessProbe" in objections(documents[0])
    assert kserve_objections(service, "V1beta1InferenceService") == [".spec.predictor.model.storageURL?"]


def test_the_image_hardware_and_rate_are_those_of_the_release(capfd):
    release(2, server=GPU)
    deployment, _, autoscaler = manifests(capfd, "kubernetes", "--target-throughput", "300")
    [service] = manifests(capfd, "kserve", "--target-throughput", "300")
    pod, predictor = deployment["spec"]["template"], service["spec"]["predictor"]
    # 100 samples a second were measured on two GPUs, and a replica with one is sized for 35 of them.
    assert [deployment["spec"]["replicas"], autoscaler["spec"]["minReplicas"], predictor["minReplicas"]] == [9] * 3
    for holder, container in [(pod, pod["spec"]["containers"][0]), (service, predictor["model"])]:
        assert (container["image"], holder["metadata"]["annotations"]["build-repo/image"]) == (IMAGE, "checked")
        assert container["resources"]["requests"] == container["resources"]["limits"]
        assert [container["resources"]["limits"][key] for key in ("cpu", "nvidia.com/gpu")] == ["1", "1"]
    assert predictor["model"]["runtimeVersion"] == "26.07-py3"
    [by_digest] = manifests(capfd, "kserve", "--image", f"triton@sha256:{'0' * 64}")
    assert "runtimeVersion" not in by_digest["spec"]["predictor"]["model"]


def test_flags_size_a_replica(capfd):
    release(2, server=GPU)
    deployment = manifests(capfd, "kubernetes", "--target-throughput", "300", "--gpus", "2", "--cpus", "6")[0]
    limits = deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (deployment["spec"]["replicas"], limits["cpu"], limits["nvidia.com/gpu"]) == (5, "6", "2")


def test_a_plan_is_held_to_its_kind_of_gpu(objections):
    release(2, server=GPU)
    promoted = history.promoted(workspace())
    plan = replace(promoted, manifest=replace(promoted.manifest, backend="tensorrt", files={"1/model.plan": ""}))
    deployment = next(yaml.safe_load_all(cluster.render("m", [plan], cluster.Request("kubernetes", "s3://b")).text))
    assert objections(deployment) is None
    assert list(deployment["spec"]["template"]["spec"]["nodeSelector"].values()) == ["8", "6"]
    assert "kubernetes.podspec-nodeselector" in cluster.render("m", [plan], cluster.Request("kserve", "s3://b")).text


def test_an_image_that_did_not_check_the_release_is_marked():
    release(2)
    done = cli("manifests", "--kind", "kserve", "--storage-uri", "s3://minio:9000/bucket/models")
    service = yaml.safe_load(done.stdout)
    model = service["spec"]["predictor"]["model"]
    assert (model["image"], model["storageUri"]) == (DEFAULT_IMAGE, "s3://bucket/models/")
    assert service["metadata"]["annotations"]["build-repo/image"] == "unchecked"
    assert "The image is unchecked" in done.stderr
    assert "nvidia.com/gpu" not in done.stdout


def test_triton_runs_with_the_deployments_arguments_and_answers_its_probes(capfd):
    release(6, steps=(2, 3))
    write("model_repository/other/config.pbtxt", "another team's, and broken")
    deployment = manifests(capfd, "kubernetes", "--name", "m")[0]
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    arguments = [argument.replace("$(POD_UID)", "1234") for argument in container["args"][2:]]
    with triton_in_mode(Path("model_repository").absolute(), *arguments) as (grpc, http):
        paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
        assert [status(http + path) for path in paths] == [200] * 3
        assert factor_served(Client(grpc)) == 6
        for url in (grpc, http):
            with pytest.raises(UnavailableError, match="refused access"):
                Client(url).unload("m")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--storage-uri", "model_repository"], "cannot read a local folder"),
        (["--storage-uri", "s3://b/a\nkind: Secret"], "printable ASCII"),
        (["--storage-uri", "s3://b", "--target-throughput", "nan"], "above 0"),
        (["--storage-uri", "s3://b", "--target-throughput", "1e12"], "replicas"),
        (["--storage-uri", "s3://b", "--gpus", "1"], "runs on the CPU"),
        (["--storage-uri", "s3://b", "--image", "a b"], "not an image"),
    ],
)
def test_wrong_flags_are_explained(capfd, flags, cause):
    release(2)
    done = run(capfd, "manifests", "--kind", "kubernetes", *flags)
    assert (done.code, cause in done.json["error"]) == (2, True)


def test_each_cloud_is_addressed_as_its_reader_needs(capfd):
    release(2)
    [service] = manifests(capfd, "kserve", uri="as://team.blob.core.windows.net/models/prod")
    assert service["spec"]["predictor"]["model"]["storageUri"] == "https://team.blob.core.windows.net/models/prod/"
    assert "whole bucket" in run(capfd, "manifests", "--kind=kserve", "--storage-uri=gs://models").json["error"]
    deployment = manifests(capfd, "kubernetes", "--service-account=reader", uri="as://team/models")[0]
    variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {"name": "AZURE_STORAGE_AUTH_TYPE", "value": "default"} in variables


@pytest.mark.parametrize("kind", ["kubernetes", "kserve"])
def test_a_pod_that_fetches_weights_gets_the_token_by_name_and_a_place_for_them(objections, monkeypatch, kind):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    release(2)
    promoted = history.promoted(workspace())
    fetching = replace(promoted, manifest=replace(promoted.manifest, fetched_bytes=14 << 30))
    text = cluster.render("m", [fetching], cluster.Request(kind, "s3://b/m")).text
    first = next(yaml.safe_load_all(text))
    if kind == "kserve":
        pod, container = first["spec"]["predictor"], first["spec"]["predictor"]["model"]
        assert kserve_objections(first, "V1beta1InferenceService") == []
    else:
        pod = first["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert objections(first) is None
    variables = {variable["name"]: variable for variable in container["env"]}
    assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"]
    assert "hf_dummy" not in text
    assert {"name": "hub", "mountPath": variables["HF_HUB_CACHE"]["value"]} in container["volumeMounts"]
    assert "hub" in [volume["name"] for volume in pod["volumes"]]


def test_a_pod_has_memory_for_the_weights_that_its_engine_fetches():
    release(2)
    promoted = history.promoted(workspace())
    fetching = replace(promoted, manifest=replace(promoted.manifest, fetched_bytes=14 << 30))
    text = cluster.render("m", [fetching], cluster.Request("kubernetes", "s3://b/m")).text
    assert int(re.search(r"memory: (\d+)Mi", text)[1]) > 2 * 14 * 1024


CPUS = ServerInfo("container", "2.71.0", 8, "cpu", IMAGE)


def limits_of(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]


def test_a_whole_repository_is_one_deployment_that_triton_runs(capfd, objections):
    for name, factor in [("a", 2), ("b", 3)]:
        release(factor, name=name)
    documents = manifests(capfd, "kubernetes")
    assert [objections(document) for document in documents] == [None] * 3
    assert documents[0]["metadata"]["name"] == "model-repository"
    [container] = documents[0]["spec"]["template"]["spec"]["containers"]
    arguments = [argument.replace("$(POD_UID)", "1234") for argument in container["args"][2:]]
    with triton_in_mode(Path("model_repository").absolute(), *arguments) as (grpc, http):
        assert status(http + container["readinessProbe"]["httpGet"]["path"]) == 200
        assert sorted(Client(grpc).loaded()) == ["a", "b"]

    release(4, name="b")  # any model's new release replaces the pods
    pods = [one["spec"]["template"]["metadata"] for one in (documents[0], manifests(capfd, "kubernetes")[0])]
    assert pods[0] != pods[1]
    assert len(manifests(capfd, "kubernetes", "--all")) == 6
    [service] = manifests(capfd, "kserve", "--together=search")
    assert (service["metadata"]["name"], kserve_objections(service, "V1beta1InferenceService")) == ("search", [])


def test_one_server_is_sized_from_all_its_models(capfd):
    for name in "abc":
        release(2, name=name, server=CPUS)  # each serves 100 samples a second on one core
    alone = limits_of(manifests(capfd, "kubernetes", "--name=a")[0])
    two = limits_of(manifests(capfd, "kubernetes", "--name=a", "--name=b", "--together=ab")[0])
    three = limits_of(manifests(capfd, "kubernetes")[0])
    assert [limits["cpu"] for limits in (alone, two, three)] == ["1", "2", "3"]
    assert [limits["memory"] for limits in (alone, two, three)] == ["2816Mi", "3328Mi", "3840Mi"]

    def replicas(*flags):
        return manifests(capfd, "kubernetes", *flags)[0]["spec"]["replicas"]

    assert replicas("--target-throughput=200") == 3  # each on its own core, at up to 70 a second
    assert replicas("--target-throughput=200", "--cpus=1") == 9
    assert replicas("--target-throughput=10", "--target-throughput=b=690") == 10  # b cannot use the others' cores
    done = run(capfd, "manifests", "--kind=kserve", "--storage-uri=s3://b/m", "--target-throughput=d=5")
    assert (done.code, "Choose from: a, b, c" in done.json["error"]) == (2, True)


def test_models_that_were_checked_on_two_images_need_one_to_be_chosen(capfd):
    release(2, name="a", server=CPUS)
    release(2, name="b", server=replace(CPUS, image="other:1"))
    done = run(capfd, "manifests", "--kind=kubernetes", "--storage-uri=s3://b/m")
    assert (done.code, "b on other:1" in done.json["error"]) == (2, True)
    pod = manifests(capfd, "kubernetes", "--image", IMAGE)[0]["spec"]["template"]
    assert pod["metadata"]["annotations"]["build-repo/image"] == "unchecked"


def test_the_api_runs_beside_triton_and_takes_its_key_from_a_secret(capfd, objections):
    release(2)
    documents = manifests(capfd, "kubernetes", "--api-image=team/api:1")
    assert [objections(document) for document in documents] == [None] * 4
    _, api = documents[0]["spec"]["template"]["spec"]["containers"]
    assert api["env"][0]["valueFrom"]["secretKeyRef"] == {"name": "m-api", "key": "BUILD_REPO_API_KEY"}
    assert [port["targetPort"] for port in documents[2]["spec"]["ports"]] == ["api"]
    guarded = manifests(capfd, "kubernetes", "--api-image=team/api:1", "--behind-gateway")[0]
    assert guarded["spec"]["template"]["spec"]["containers"][1]["args"] == ["--behind-gateway"]
