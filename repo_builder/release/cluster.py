"""Kubernetes and KServe manifests for a server of one or more releases."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from repo_builder.domain import count
from repo_builder.errors import UsageError
from repo_builder.release import sizing
from repo_builder.release.cluster_storage import DNS_NAME, address_for
from repo_builder.release.history import Release
from repo_builder.release.interface import CACHE_ARGUMENT
from repo_builder.release.manifest import Manifest
from repo_builder.release.sizing import UTILISATION, Replica
from repo_builder.servers.choice import holder_of
from repo_builder.servers.container import DEFAULT_IMAGE
from repo_builder.system import templating

_IMAGE = r"[A-Za-z0-9][\w.:/-]*(@sha256:[0-9a-f]{64})?"
EVERY_MODEL = ""  # in the place of a model's name, for a rate that is stated without one


@dataclass(frozen=True)
class Request:
    kind: str  # "kserve" or "kubernetes"
    storage_uri: str
    target_throughput: Mapping[str, float] = field(default_factory=dict)  # by model
    image: str | None = None
    service_account: str | None = None
    cpus: int | None = None  # for each replica, as is the next
    gpus: int | None = None
    api_image: str | None = None  # for the OpenAI API, beside Triton
    behind_gateway: bool = False  # so that API needs no key


@dataclass(frozen=True)
class Manifests:
    text: str
    image: str
    image_checked: bool
    replicas: int
    notes: tuple[str, ...]


def render(name: str, releases: Sequence[Release], request: Request) -> Manifests:
    """One server, of this name, for all these releases. They include every model that one of them requires."""
    records = [release.manifest for release in releases]
    image = request.image or _common_image(records)
    _check_request(image, request)
    image_checked = all(record.server.image == image and not record.unchecked for record in records)
    replica = sizing.replica_for(releases, request.cpus, request.gpus)
    targets = _targets(records, request.target_throughput)
    replicas = sizing.replicas_for(releases, targets, replica)
    uri, claim, storage_notes = address_for(
        request.kind, request.storage_uri, has_account=bool(request.service_account)
    )
    capability, node_notes = _nodes(records, request)
    needs_command, command_notes = _entry_point(image, request)
    notes = [
        *_notes_on_the_image(records, image),
        *_notes_on_the_size(releases, targets, replica, replicas, request),
        *storage_notes,
        *node_notes,
        *command_notes,
        *_notes_on_the_api(_resource_name(name), request),
    ]
    text = templating.render(
        f"{request.kind}.yaml.j2",
        name=_resource_name(name),
        models=[record.model for record in records],
        # Triton loads an ensemble's own steps, but not the parts that a model's code calls.
        parts=[step for record in records for step in record.steps if re.search(r"\.part\d+$", step)],
        cache=CACHE_ARGUMENT if any(release.config().response_cache.enable for release in releases) else None,
        release_ids=[record.release_id for record in records],
        image=image,
        image_checked=image_checked,
        tag=_tag(image),
        uri=uri,
        claim=claim,
        cpus=replica.cpus,
        gpus=replica.gpus,
        needs_command=needs_command,
        capability=capability,
        fetches_weights=any(record.fetched_bytes for record in records),
        memory=f"{replica.memory_mib}Mi",
        replicas=replicas,
        max_replicas=max(2 * replicas, 4),
        utilisation=round(100 * UTILISATION),
        service_account=request.service_account,
        azure_identity=bool(request.service_account) and uri.lower().startswith("as://"),
        api_image=request.api_image,
        behind_gateway=request.behind_gateway,
        notes=notes,
    )
    return Manifests(text, image, image_checked, replicas, tuple(notes))


def _common_image(records: Sequence[Manifest]) -> str:
    checked_on = {record.server.image: record.model for record in records if record.server.image}
    if len(checked_on) > 1:
        pairs = " and ".join(f"{model} on {image}" for image, model in checked_on.items())
        raise UsageError(f"one server has one image, but the build checked {pairs}. Choose one with --image.")
    return next(iter(checked_on), DEFAULT_IMAGE)


def _check_request(image: str, request: Request) -> None:
    for flag, name in (("--image", image), ("--api-image", request.api_image)):
        if name is not None and not re.fullmatch(_IMAGE, name, re.ASCII):
            raise UsageError(f"{name!r} is not an image's name. Pass {flag} REGISTRY/NAME:TAG.")
    if request.service_account is not None and not re.fullmatch(DNS_NAME, request.service_account):
        raise UsageError(f"--service-account {request.service_account!r} is not a Kubernetes name. Check it.")
    if request.api_image and request.kind == "kserve":
        raise UsageError("an InferenceService has one port, which is Triton's. For --api-image, use --kind kubernetes.")
    if request.behind_gateway and not request.api_image:
        raise UsageError("--behind-gateway is for the OpenAI API. Add that with --api-image.")


def _targets(records: Sequence[Manifest], stated: Mapping[str, float]) -> dict[str, float]:
    """A caller's measured rate includes the work of the models that it calls, so they get no rate unless named."""
    called = {name for record in records for name in record.requires}
    targets = {}
    for record in records:
        if record.model in stated:
            if not record.trial:
                raise UsageError(
                    f"{record.model} was never timed, so no rate can size it. Leave it out, and use --cpus."
                )
            targets[record.model] = stated[record.model]
        elif EVERY_MODEL in stated and record.trial and record.model not in called:
            targets[record.model] = stated[EVERY_MODEL]
    if EVERY_MODEL in stated and not targets:
        raise UsageError(f"{records[-1].model} was never timed, so --target-throughput cannot size it. Use --cpus.")
    return targets


def _tag(image: str) -> str | None:
    match = re.search(r":([\w.-]+)$", image)
    if match and "@" not in image:
        return match[1]
    return None


def _nodes(records: Sequence[Manifest], request: Request) -> tuple[list[str], list[str]]:
    """For releases that are locked to their hardware: the GPU's capability, as major and minor, and what to know."""
    capabilities: dict[str, str] = {}
    notes = []
    for record in filter(_is_locked_to_its_hardware, records):
        if record.server.compute_capability:
            capabilities[record.server.compute_capability] = record.model
        else:
            cpu = record.hardware.get("cpu")
            notes.append(f"{record.model} is native code for {cpu}. Keep its pods on nodes with such a CPU.")
    if len(capabilities) > 1:
        pairs = " and ".join(f"{model} {capability}" for capability, model in capabilities.items())
        raise UsageError(f"the models need GPUs of different capabilities: {pairs}. Build them on one kind of GPU.")
    if not capabilities:
        return [], notes
    if request.kind == "kserve":
        notes.append(
            "Knative refuses the nodeSelector by default. Enable kubernetes.podspec-nodeselector in its "
            "config-features, or use KServe's Standard deployment mode."
        )
    return next(iter(capabilities)).split("."), notes


def _is_locked_to_its_hardware(record: Manifest) -> bool:
    """Whether it holds a TensorRT plan or an AOTInductor package, as a pipeline's step or an adopted folder may."""
    if record.unchecked:  # nothing is known of the hardware that it was made for
        return False
    paths = [*record.files, *(path for step in record.steps.values() for path in step)]
    return any(path.endswith((".plan", ".pt2")) for path in paths)


def _entry_point(image: str, request: Request) -> tuple[bool, list[str]]:
    """Whether the pod must name its command, and a note where this machine has no such image to ask."""
    engine = holder_of(image)
    if engine and (facts := engine.image(image)):
        return not facts.runs_its_arguments, []
    if image.startswith("nvcr.io/") or request.kind != "kubernetes":
        return False, []
    return False, ["The image's entry point must run its arguments, as NVIDIA's does. If it does not, add a `command`."]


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


def _notes_on_the_image(records: Sequence[Manifest], image: str) -> Iterator[str]:
    others = [record.server for record in records if record.server.image != image]
    if others:
        checkers = dict.fromkeys(server.image or f"the {server.kind} Triton {server.version}" for server in others)
        what = "the release passed its gate" if len(records) == 1 else "releases passed their gates"
        yield (
            f"The image is unchecked: {what} on {' and '.join(checkers)}. "
            f"To check it, build with --server container --image {image}."
        )
    if unchecked := [record.model for record in records if record.unchecked]:
        yield f"A pod is ready only if all its models load, and no build has checked {', '.join(unchecked)}."
    if any(record.fetched_bytes for record in records):
        yield (
            "Each pod downloads the weights from the Hugging Face Hub as it starts. For a gated or private model, put "
            "HF_TOKEN=... in a file, and run kubectl create secret generic hf-token --from-env-file=FILE."
        )
    elif image == DEFAULT_IMAGE:
        with_code = [record.model for record in records if record.runs_code or record.requirements]
        if with_code:
            yield (
                f"There is Python code in {', '.join(with_code)}. Pass --image with an image that has the packages of "
                "each requirements.txt installed."
            )


def _notes_on_the_size(
    releases: Sequence[Release], targets: Mapping[str, float], replica: Replica, replicas: int, request: Request
) -> Iterator[str]:
    sized = [release for release in releases if release.manifest.model in targets]
    if sized:
        rates = ", and ".join(_rate_in_words(release, targets[release.manifest.model], replica) for release in sized)
        yield f"{count(replicas, 'replica')}, each up to {UTILISATION:.0%} busy, for {rates}."
    untimed = [release.manifest.model for release in releases if not release.manifest.trial]
    if untimed and request.target_throughput:
        yield f"The count of replicas leaves out {', '.join(untimed)}, which no build has timed."
    if replica.cpus < replica.wanted_cpus:
        yield (
            f"The config keeps {replica.wanted_cpus} cores busy, and may run badly on {replica.cpus}. "
            "To tune it for those, build under that CPU limit."
        )
    if replica.gpus:
        yield "The autoscaler follows CPU use, which a busy GPU may not raise. Scale on Triton's queue time instead."


def _rate_in_words(release: Release, target: float, replica: Replica) -> str:
    record = release.manifest
    server = record.server
    assert record.trial
    hardware = f"{server.gpus} x {server.gpu}" if sizing.runs_on_a_gpu(release) else record.hardware.get("cpu")
    return (
        f"{target:g} {record.signature.kind.rate_unit} of {record.model} (a replica can serve "
        f"{sizing.rate_alone(release, replica):,.1f}, its share of the {record.trial.throughput:,.1f} measured on "
        f"{hardware}, with {count(server.cpus, 'core')})"
    )


def _notes_on_the_api(name: str, request: Request) -> Iterator[str]:
    if not request.api_image:
        return
    yield f"The OpenAI API is the Service {name}-api. Expose only that, since Triton's own Service takes no key."
    if not request.behind_gateway:
        yield (
            "Pods wait for its key. Put BUILD_REPO_API_KEY=... in a file, and run kubectl create secret generic "
            f"{name}-api --from-env-file=FILE."
        )
