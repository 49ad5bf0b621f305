"""Model control on a running Triton, with its traps."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from repo_builder.errors import RepoBuilderError, UnavailableError
from repo_builder.release import interface, manifest
from repo_builder.release.history import Content, Release
from repo_builder.release.interface import CONFIG
from repo_builder.triton import config as configs
from repo_builder.triton import warmup
from repo_builder.triton.client import Client, RequestError, TooLargeError


class LoadError(RequestError):
    """These versions of this model, which may be a step, did not load."""

    def __init__(self, message: str, name: str, versions: Sequence[int]) -> None:
        super().__init__(message)
        self.name = name
        self.versions = versions


@dataclass(frozen=True)
class Serving:
    version: int
    config: Any

    @property
    def release_id(self) -> str | None:
        return interface.release_id(self.config)


def serving(client: Client, name: str) -> Serving | None:
    """What answers requests for a model now."""
    try:
        version = client.loaded().get(name)
        if version is None:
            return None
        return Serving(version, client.model(name, str(version)).config)
    except RequestError as error:
        raise UnavailableError(
            f"{client.url} does not say what it serves ({error}). Check that it is Triton."
        ) from None


def calls_on(client: Client) -> dict[str, dict[str, str]]:
    """What each model that it serves requires."""
    return {name: configs.required_by(client.model(name).config) for name in client.loaded()}


def require_control(client: Client, unused_name: str) -> None:
    """Unloading a model that is not there does nothing, and only a server in explicit mode allows it."""
    try:
        client.unload(unused_name)
    except RequestError as error:
        raise UnavailableError(
            f"{client.url} does not take loads ({error}). Start it with --model-control-mode=explicit. Or leave out "
            "--url and publish to its repository with --to, which it reads when it polls or restarts."
        ) from None


def upload(client: Client, release: Release, name: str, version: int) -> None:
    """Send a release, under any name. Steps that are loaded already have this content, as their names show."""
    loaded = client.loaded()
    for step in release.manifest.steps:
        if step not in loaded:
            _upload(client, step, release.step_versions(step), release.config(step), release.step_content(step))
    _upload(client, name, release.manifest.served_as(version), release.config(), release.content(version))


def load(client: Client, release: Release, version: int) -> None:
    """Have the server read a release from its own repository."""
    name = release.manifest.model
    loaded = client.loaded()
    for step in release.manifest.steps:  # or one that fails would take down the ensemble that is serving
        if step not in loaded:
            step_versions = release.step_versions(step)
            with _loading(step, step_versions):
                client.load(step, warmup.left_out(release.config(step)))
            _warm_up(client, step, step_versions, release.config(step), release.step_content(step))
    config = release.config()
    versions = release.manifest.served_as(version)
    config.version_policy.specific.versions[:] = versions
    with _loading(name, versions):
        is_as_stored = not (config.model_warmup or release.manifest.unchecked)  # whose file lacks the id
        client.load(name, None if is_as_stored else warmup.left_out(config))
    if not _serves(client, name, versions[-1], release.manifest.release_id):
        raise RequestError(f"the server found no version {versions[-1]} of it in its repository")
    _warm_up(client, name, versions, config, release.content(version))


def _warm_up(client: Client, name: str, versions: Sequence[int], config: Any, content: Content) -> None:
    def read(path: str) -> bytes:
        file = content[path]
        return file if isinstance(file, bytes) else file.read_bytes()

    for version in versions:
        warmup.send(client.model(name, str(version)), config, read)


def _upload(client: Client, name: str, versions: Sequence[int], config: Any, content: Content) -> None:
    config.name = name
    config.version_policy.specific.versions[:] = versions
    try:
        with _loading(name, versions):
            files = {path: file for path, file in content.items() if path not in (CONFIG, manifest.FILE)}
            client.upload(name, warmup.left_out(config), files)
    except LoadError as error:
        # Triton looks for an ensemble's steps on disk, and reports missing ones even though it has loaded the ensemble.
        if not ("failed to poll" in str(error) and _serves(client, name, versions[-1], interface.release_id(config))):
            raise
    _warm_up(client, name, versions, config, content)


@contextlib.contextmanager
def _loading(name: str, versions: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise
    except RequestError as error:
        raise LoadError(str(error), name, versions) from None


def _serves(client: Client, name: str, version: int, release_id: str | None) -> bool:
    now = serving(client, name)
    return now is not None and (now.version, now.release_id) == (version, release_id)


def unload(client: Client, names: Iterable[str]) -> None:
    """Requests that are under way keep their models until they end."""
    for name in sorted(names):
        with contextlib.suppress(RepoBuilderError):
            client.unload(name)


def forget_failure(client: Client, name: str, versions: Sequence[int]) -> None:
    """For a model that is not serving. A version that failed to load keeps /v2/health/ready failing, even once it is
    unloaded, until that number loads. So load a graph that does nothing in its place."""
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(tensor, TensorProto.FLOAT, [1]) for tensor in ("unused", "nothing"))
    graph = helper.make_graph([helper.make_node("Identity", [x.name], [y.name])], "nothing", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    config = configs.parse(
        'backend: "onnxruntime" instance_group { kind: KIND_CPU count: 1 } '
        'input { name: "unused" data_type: TYPE_FP32 dims: 1 } output { name: "nothing" data_type: TYPE_FP32 dims: 1 }'
    )
    config.name = name
    config.version_policy.specific.versions[:] = versions
    with contextlib.suppress(RepoBuilderError):
        client.upload(name, config, {f"{version}/model.onnx": model.SerializeToString() for version in versions})
    unload(client, [name])
