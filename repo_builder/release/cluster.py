"""Kubernetes and KServe manifests for a release."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from repo_builder.backends import BACKENDS
from repo_builder.domain import count
from repo_builder.errors import UsageError
from repo_builder.release.address import AZURE_HOST, Address, parse_address
from repo_builder.release.history import Release
from repo_builder.release.interface import CACHE_ARGUMENT, CACHE_MIB
from repo_builder.release.manifest import Manifest
from repo_builder.servers.choice import holder_of
from repo_builder.servers.container import DEFAULT_IMAGE
from repo_builder.system import files, templating

#: The measured rate is a saturated server's. Replicas are sized, and scaled, to run at this share of it.
UTILISATION = 0.7
#: An engine that fetches its own weights, as vLLM does, has processes of its own. An estimate, in 512 MiB.
_ENGINE_RUNTIMES = 12
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_IMAGE = r"[A-Za-z0-9][\w.:/-]*(@sha256:[0-9a-f]{64})?"


@dataclass(frozen=True)
class Request:
    kind: str  # "kserve" or "kubernetes"
    storage_uri: str
    target_throughput: float | None = None
    image: str | None = None
    service_account: str | None = None
    cpus: int | None = None  # for each replica, as is the next
    gpus: int | None = None


@dataclass(frozen=True)
class Manifests:
    text: str
    image: str
    image_checked: bool
    replicas: int
    notes: tuple[str, ...]


def render(release: Release, request: Request) -> Manifests:
    record = release.manifest
    server = record.server
    image = request.image or server.image or DEFAULT_IMAGE
    _check_names(image, request.service_account)
    replica = _replica(release, request)
    replicas = math.ceil((request.target_throughput or 1e-9) / (UTILISATION * replica.throughput))
    if replicas > 10_000:
        raise UsageError(f"--target-throughput would take {replicas:,} replicas. Give it in samples a second.")
    uri, claim, storage_notes = _storage(request)
    capability, node_notes = _nodes(record, request)
    needs_command, command_notes = _entry_point(image, request)
    notes = [*_caveats(record, image, request, replicas, replica), *storage_notes, *node_notes, *command_notes]
    text = templating.render(
        f"{request.kind}.yaml.j2",
        name=_resource_name(record.model),
        model=record.model,
        parts=[step for step in record.steps if re.search(r"\.part\d+$", step)],  # Triton loads an ensemble's own steps
        cache=CACHE_ARGUMENT if release.config().response_cache.enable else None,
        release_id=record.release_id,
        image=image,
        image_checked=image == server.image,
        tag=_tag(image),
        uri=uri,
        claim=claim,
        cpus=replica.cpus,
        gpus=replica.gpus,
        needs_command=needs_command,
        capability=capability,
        fetches_weights=bool(record.fetched_bytes),
        memory=f"{_memory_mib(release)}Mi",
        replicas=replicas,
        max_replicas=max(2 * replicas, 4),
        utilisation=round(100 * UTILISATION),
        service_account=request.service_account,
        azure_identity=bool(request.service_account) and uri.lower().startswith("as://"),
        notes=notes,
    )
    return Manifests(text, image, image == server.image, replicas, tuple(notes))


def _check_names(image: str, service_account: str | None) -> None:
    if not re.fullmatch(_IMAGE, image, re.ASCII):
        raise UsageError(f"{image!r} is not an image's name. Pass --image REGISTRY/NAME:TAG.")
    if service_account is not None and not re.fullmatch(_DNS_NAME, service_account):
        raise UsageError(f"--service-account {service_account!r} is not a Kubernetes name. Check it.")


def _tag(image: str) -> str | None:
    match = re.search(r":([\w.-]+)$", image)
    if match and "@" not in image:
        return match[1]
    return None


def _nodes(record: Manifest, request: Request) -> tuple[list[str], list[str]]:
    """For a release that is locked to its hardware: the GPU's capability, as major and minor, and what to know."""
    if record.backend not in BACKENDS or BACKENDS[record.backend].packaging.portable:
        return [], []
    if not record.server.compute_capability:
        return [], [f"It is native code for {record.hardware.get('cpu')}. Keep its pods on nodes with such a CPU."]
    notes = []
    if request.kind == "kserve":
        notes.append(
            "Knative refuses the nodeSelector by default. Enable kubernetes.podspec-nodeselector in its "
            "config-features, or use KServe's Standard deployment mode."
        )
    return record.server.compute_capability.split("."), notes


def _entry_point(image: str, request: Request) -> tuple[bool, list[str]]:
    """Whether the pod must name its command, and a note where this machine has no such image to ask."""
    engine = holder_of(image)
    if engine and (facts := engine.image(image)):
        return not facts.runs_its_arguments, []
    if image.startswith("nvcr.io/") or request.kind != "kubernetes":
        return False, []
    return False, ["The image's entry point must run its arguments, as NVIDIA's does. If it does not, add a `command`."]


@dataclass(frozen=True)
class _Replica:
    cpus: int
    gpus: int
    throughput: float
    wanted_cpus: int  # what its config keeps busy


def _replica(release: Release, request: Request) -> _Replica:
    """Not all that the build's machine had: no node of that size could schedule it, let alone a second in a rollout."""
    record = release.manifest
    on_gpu = _runs_on_a_gpu(release)
    if request.gpus and not on_gpu:
        raise UsageError(f"{release} runs on the CPU, so --gpus does not apply. Leave it out, or build on a GPU.")
    gpus = (request.gpus or 1) if on_gpu else 0
    busy = record.serving.instances * max(1, record.serving.threads) * max(1, gpus) + _stage_instances(record)
    wanted = min(record.server.cpus, busy)
    cpus = request.cpus or wanted
    share = min(1.0, cpus / wanted)  # of the rate that was measured
    if on_gpu:
        share = gpus / max(1, record.server.gpus)
    return _Replica(cpus, gpus, share * (record.trial.throughput if record.trial else 1.0), wanted)


def _stage_instances(record: Manifest) -> int:
    if not record.serving.stages:
        return 0
    stages = [step for step in record.steps if step.endswith((".pre", ".post"))]
    return record.serving.stages.instances * len(stages)


def _runs_on_a_gpu(release: Release) -> bool:
    """A build on a GPU machine may still promote a model that is served on its CPU."""
    configs = [release.config(name) for name in (release.manifest.model, *release.manifest.steps)]
    return any(group.kind == group.KIND_GPU for config in configs for group in config.instance_group)


def refuse_clashing_names(models: Sequence[str]) -> None:
    """Applying the second's manifests would replace the first's."""
    owners: dict[str, str] = {}
    for model in models:
        name = _resource_name(model)
        if owners.setdefault(name, model) != model:
            raise UsageError(f"{owners[name]} and {model} would both be {name} in a cluster. Give one another --name.")


def _resource_name(model: str) -> str:
    """A Service's name is a DNS label, and KServe appends to it."""
    name = re.sub(r"[^a-z0-9]+", "-", model.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"model-{name}".rstrip("-")
    if len(name) > 40:
        return f"{name[:33].rstrip('-')}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"
    return name


def _storage(request: Request) -> tuple[str, str | None, list[str]]:
    """The repository's address as this kind reads it, the volume claim that it is on, and what else to set up."""
    uri = request.storage_uri.rstrip("/")
    kserve = request.kind == "kserve"
    if not re.fullmatch(r"[ -~]+", uri):
        raise UsageError("--storage-uri must be printable ASCII. Rename the folder.")
    if match := re.fullmatch(rf"pvc://(?P<claim>{_DNS_NAME})(?P<path>/[^@?]*)?", uri):
        if kserve:
            return uri, None, []
        return f"/models{match['path'] or ''}", match["claim"], []
    if "://" not in uri:
        raise UsageError(
            "pods cannot read a local folder. Pass --storage-uri with s3://, gs://, as:// or pvc://CLAIM/PATH."
        )
    address = parse_address(uri)
    if kserve:
        prefix, notes = _for_kserve(address)
        return prefix, None, notes
    if address.account and request.service_account:
        note = "The pod signs in to Azure by its identity. An image too old for that needs AZURE_STORAGE_KEY."
        return uri, None, [note]
    return uri, None, []


def _for_kserve(address: Address) -> tuple[str, list[str]]:
    """KServe fetches all that starts with the address. Without a last slash, `prod` would bring `prod-old` too."""
    is_folder = "/" in address.path
    if address.account:
        notes = ["KServe reads the key from AZURE_STORAGE_ACCESS_KEY, where Triton has AZURE_STORAGE_KEY."]
        if is_folder:
            notes.append(
                f"On Azure, KServe fetches every folder whose name starts as {address.path} does. Keep no other such "
                "folder beside it."
            )
        return f"https://{address.account}{AZURE_HOST}/{address.path}/", notes
    if address.scheme == "gs" and not is_folder:
        raise UsageError("KServe finds nothing in a whole bucket of Google's store. Publish to a folder within it.")
    notes = []
    if address.endpoint:
        notes.append(f"KServe takes the S3 endpoint, {address.endpoint}, from the secret of the pod's service account.")
    return f"{address.scheme}://{address.path}/", notes


def _memory_mib(release: Release) -> int:
    """An estimate: the server, and each instance's weights twice over, as a load needs them."""
    record = release.manifest
    size = record.fetched_bytes + sum(files.size_of(release.models / name) for name in (record.model, *record.steps))
    runtimes = record.serving.instances + _stage_instances(record)
    if record.fetched_bytes:
        runtimes += _ENGINE_RUNTIMES
    mib = 2048 + 512 * runtimes + 2 * record.serving.instances * size / 2**20
    if release.config().response_cache.enable:
        mib += CACHE_MIB
    return 256 * math.ceil(mib / 256)


def _caveats(record: Manifest, image: str, request: Request, replicas: int, replica: _Replica) -> list[str]:
    server = record.server
    gpus = replica.gpus
    notes = []
    if image != server.image:
        checker = server.image or f"the {server.kind} Triton {server.version}"
        notes.append(
            f"The image is unchecked: the release passed its gate on {checker}. "
            f"To check it, build with --server container --image {image}."
        )
    if record.fetched_bytes:
        notes.append(
            "Each pod downloads the weights from the Hugging Face Hub as it starts. For a gated or private model, put "
            "HF_TOKEN=... in a file, and run kubectl create secret generic hf-token --from-env-file=FILE."
        )
    elif record.runs_code and image == DEFAULT_IMAGE:
        notes.append("The model runs Python code. Pass --image with an image that has its requirements.txt installed.")
    if request.target_throughput and record.trial:
        hardware = f"{server.gpus} x {server.gpu}" if gpus else record.hardware.get("cpu")
        notes.append(
            f"{count(replicas, 'replica')} for {request.target_throughput:g} samples/s, each at up to "
            f"{UTILISATION:.0%} of {replica.throughput:,.1f}. That is its share of the {record.trial.throughput:,.1f} "
            f"measured on {hardware}, with {count(server.cpus, 'core')}."
        )
    if replica.cpus < replica.wanted_cpus:
        notes.append(
            f"The config keeps {replica.wanted_cpus} cores busy, and may run badly on {replica.cpus}. "
            "To tune it for those, build under that CPU limit."
        )
    if gpus:
        notes.append(
            "The autoscaler follows CPU use, which a busy GPU may not raise. Scale on Triton's queue time instead."
        )
    return notes
