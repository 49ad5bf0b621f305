"""A model repository in an object store, where nothing can be renamed and only one object at a time is atomic.

So the config is the commit. It pins one version and names that version's own warm-up files, and is written once all
of those are there and verified. A server that reads at any moment finds a config whose files are whole.

An adopted folder keeps its version numbers, so a file of its may have to be replaced where it lies. That goes last.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fsspec
from google.protobuf import text_format

from repo_builder.errors import BuildError, RepoBuilderError, UnavailableError, UsageError, describe
from repo_builder.release import interface, manifest, privacy
from repo_builder.release.address import STORES, parse_address
from repo_builder.release.history import Content, Release
from repo_builder.release.install import highest_version, keeping
from repo_builder.release.interface import CONFIG
from repo_builder.release.manifest import Manifest
from repo_builder.system import files

#: Triton serves one of these even with no config.
_MODEL_FILE = re.compile(r"[0-9]+/(model\.onnx/)?model\.(onnx|pt|pt2|plan|py)")
#: Triton notices a change by a later timestamp, and stores keep those in whole seconds.
TICK = 1.1


def open_bucket(url: str, scratch: Path) -> Bucket:
    address = parse_address(url)
    protocol, extra = STORES[address.scheme]
    options: dict[str, object] = {}
    if address.endpoint:
        options = {"endpoint_url": address.endpoint}
    if address.account:  # the key goes by the name that Triton reads it under
        _refuse_another_account(address.account)
        options = {"account_name": address.account, "account_key": os.environ.get("AZURE_STORAGE_KEY"), "anon": False}
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except ImportError:
        raise UnavailableError(
            f"{address.scheme}:// needs another package. Run pip install 'triton-repo-builder[{extra}]'."
        ) from None
    with explained(url):
        return Bucket(url, kind(skip_instance_cache=True, use_listings_cache=False, **options), address.path, scratch)


def _refuse_another_account(account: str) -> None:
    """Triton lets the first variable override an address, and adlfs the second. Nobody would serve what we publish."""
    connection = re.search(r"(?:^|;)\s*AccountName=([^;]*)", os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    stated = {
        "AZURE_STORAGE_ACCOUNT": os.environ.get("AZURE_STORAGE_ACCOUNT"),
        "AZURE_STORAGE_CONNECTION_STRING": connection[1] if connection else None,
    }
    for variable, other in stated.items():
        if other and other.lower() != account.lower():
            raise UsageError(f"the address is of the account {account}, and {variable} of {other}. Make them agree.")


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except RepoBuilderError:
        raise
    except Exception as error:  # each store's package has errors of its own
        raise UnavailableError(
            f"cannot use {url} ({describe(error, 200)}). Check the address, that the bucket exists, and the "
            "credentials in the environment."
        ) from error


@dataclass(frozen=True)
class Bucket:
    url: str
    store: Any  # an fsspec file system
    root: str
    scratch: Path
    check_lock: Callable[[], None] = lambda: None  # before each write

    def __str__(self) -> str:
        return self.url

    def models(self) -> list[str]:
        """Those that have a manifest."""
        with explained(self.url):
            return sorted(path.split("/")[-2] for path in self.store.glob(f"{self.root}/*/{manifest.FILE}"))

    def names(self, model: str) -> list[str]:
        return sorted({path.partition("/")[0] for path in self._paths(model)})

    def read(self, path: str) -> bytes | None:
        with explained(self.url), contextlib.suppress(FileNotFoundError):
            return bytes(self.store.cat_file(f"{self.root}/{path}"))
        return None

    def holds(self, release: Release, version: int) -> bool:
        record = release.manifest
        expected = {step: release.step_content(step) for step in record.steps}
        expected[record.model] = {k: v for k, v in _pinned(release, version).items() if k != manifest.FILE}
        return all(self._matches(model, content) for model, content in expected.items())

    def has_files(self, model: str, hashes: dict[str, str]) -> bool:
        present = hashes.keys() <= set(self._paths(model))
        return present and all(self._digest(f"{model}/{path}") == digest for path, digest in hashes.items())

    def put(self, release: Release, version: int) -> None:
        """Steps go first. Their names are new, so nothing uses them until the model's own config is written."""
        name = release.manifest.model
        content = _pinned(release, version)
        with explained(self.url):
            self._make_way(name, version)
            for step in release.manifest.steps:
                if not self._matches(step, release.step_content(step)):
                    self._write(step, release.step_content(step), first=True)
                    self._remove(step, set(self._paths(step)) - release.step_content(step).keys())
            before = set(self._paths(name))
            replaced = self._manifest(name)
            new_files_first = dict(sorted(content.items(), key=lambda item: item[0] in before))
            self._write_or_take_back(name, new_files_first, before)
            self._remove(name, _must_go(before - content.keys(), release.manifest, replaced))

    def _write_or_take_back(self, name: str, content: Content, before: set[str]) -> None:
        old_config = self.read(f"{name}/{CONFIG}")
        old_manifest = self.read(f"{name}/{manifest.FILE}")
        try:
            self._write(name, content, first=not old_config)
        except BaseException:
            with contextlib.suppress(Exception):
                if old_config and self.read(f"{name}/{CONFIG}") == old_config:  # nothing was committed
                    self._remove(name, set(self._paths(name)) - before)
                    if old_manifest:
                        self._upload(f"{name}/{manifest.FILE}", old_manifest)
                    else:
                        self._remove(name, [manifest.FILE])
            raise

    def retire(self, steps: Iterable[str]) -> None:
        for step in steps:
            self._remove(step, self._paths(step))

    def tidy(self, published: Manifest) -> None:
        """Remove the other versions. Triton downloads a model's whole folder at every load."""
        others = set(self._paths(published.model)) - published.files.keys()
        self._remove(published.model, [path for path in others if _version_of(path) is not None])

    def _make_way(self, name: str, version: int) -> None:
        """Keep what the present config uses, since a server may be reading it, and see that it stays on that."""
        paths = self._paths(name)
        present = interface.parse(self.read(f"{name}/{CONFIG}"))
        is_ours = interface.release_id(present) if present else manifest.FILE in paths
        record = self._manifest(name)
        if record and record.unchecked and self.has_files(name, record.files):
            return  # its config is the user's own, and pins nothing
        if paths and not is_ours:
            self._keep_a_copy(name, paths)
        latest = highest_version(path for path in paths if "/" in path)
        if present and not present.version_policy.specific.versions and latest:
            present.version_policy.specific.versions.append(latest)  # it was copied here by other means
            self._upload(f"{name}/{CONFIG}", text_format.MessageToBytes(present))
        used = set(present.version_policy.specific.versions) - {version} if present else set()
        unused = {path for path in paths if _version_of(path) not in (None, *used)}
        if record and record.kept_versions:  # its code may read a version that is not served
            unused -= record.files.keys()
        self._remove(name, unused - _warmup_files(present))

    def _keep_a_copy(self, name: str, paths: list[str]) -> None:
        with keeping(f"{self.url}/{name}", self.scratch) as kept:
            for path in paths:
                if ".." not in path.split("/"):
                    target = kept / path.lstrip("/")
                    target.parent.mkdir(parents=True, exist_ok=True)
                    self.store.get_file(f"{self.root}/{name}/{path}", str(target))

    def _manifest(self, name: str) -> Manifest | None:
        with contextlib.suppress(UsageError):
            if data := self.read(f"{name}/{manifest.FILE}"):
                return manifest.decode(data)
        return None

    def _write(self, name: str, content: Content, *, first: bool) -> None:
        """With no config yet, a model's file would be served under a guessed one. So then it takes its name last."""
        held = [path for path in content if first and _MODEL_FILE.fullmatch(path)]
        bulk = [path for path in content if path not in (CONFIG, manifest.FILE)]
        record = [path for path in content if path == manifest.FILE]
        in_order = [*record, *bulk] if first else [*bulk, *record]  # even half a first upload is known as ours
        for path in in_order:
            suffix = ".part" if path in held else ""
            self._upload(f"{name}/{path}{suffix}", content[path])
        if not first:
            time.sleep(TICK)
        if CONFIG in content:  # an unchecked model may have none
            self._upload(f"{name}/{CONFIG}", content[CONFIG])
        for path in held:
            self.check_lock()
            self.store.cp_file(f"{self.root}/{name}/{path}.part", f"{self.root}/{name}/{path}")
            self._verify(f"{name}/{path}", content[path])
        self._remove(name, [f"{path}.part" for path in held])

    def _upload(self, path: str, source: Path | bytes) -> None:
        target = f"{self.root}/{path}"
        self.check_lock()
        if isinstance(source, bytes):
            self.store.pipe_file(target, source)
        else:
            self.store.put_file(str(source), target)
        self._verify(path, source)

    def _verify(self, path: str, source: Path | bytes) -> None:
        if self._digest(path) != _digest(source):
            raise BuildError(f"{self.url}/{path} reads back differently from what was written. Try again.")

    def _digest(self, path: str) -> str:
        with explained(self.url), self.store.open(f"{self.root}/{path}", "rb") as file:
            return files.digest(file)

    def _matches(self, model: str, content: Content) -> bool:
        return content.keys() <= set(self._paths(model)) and all(
            self._digest(f"{model}/{path}") == _digest(source) for path, source in content.items()
        )

    def _paths(self, model: str) -> list[str]:
        with explained(self.url):
            found = self.store.find(f"{self.root}/{model}")
        # A server that has folders may go on listing one that was emptied.
        start = f"{self.root}/{model}/"
        paths = [path.lstrip("/") for path in found]
        return [path.removeprefix(start) for path in paths if path.startswith(start) and not path.endswith("/")]

    def _remove(self, model: str, paths: Iterable[str]) -> None:
        with explained(self.url):
            # A model's file goes before its config, for the same reason that it came after. The manifest goes last,
            # so that what is left is known as ours.
            for path in sorted(paths, key=lambda path: (path == manifest.FILE, not _MODEL_FILE.fullmatch(path))):
                self.check_lock()
                self.store.rm_file(f"{self.root}/{model}/{path}")


def rewritten(published: Manifest, new: Manifest) -> list[str]:
    """The files that publishing `new` would replace with others, while the present config still uses them."""
    if not new.kept_versions:
        return []
    served = published.served_as(published.version)
    shared = (published.files.keys() & new.files.keys()) - {CONFIG}
    in_use = [path for path in shared if _version_of(path) in (None, *served) and not path.startswith("warmup/")]
    return sorted(path for path in in_use if published.files[path] != new.files[path])


def _must_go(left: set[str], new: Manifest, replaced: Manifest | None) -> set[str]:
    """Of what the last release left, those that cannot wait for the next publication."""
    samples = {path for path in left if replaced and privacy.is_sample(replaced, path)}
    if not new.kept_versions:
        return samples
    if new.unchecked:  # its config pins no version, so Triton would serve one that is left
        return left
    in_reach_of_its_code = {path for path in left if _version_of(path) in (None, *new.kept_versions)}
    return samples | in_reach_of_its_code


def _warmup_files(config: Any | None) -> set[str]:
    samples = config.model_warmup if config else ()
    return {f"warmup/{tensor.input_data_file}" for sample in samples for tensor in sample.inputs.values()}


def _pinned(release: Release, version: int) -> Content:
    """The model's folder, under a config that uses no file which another version's config could."""
    content = release.content(version)
    if release.manifest.unchecked:  # nothing of it is rewritten
        return content
    config = release.config()
    config.version_policy.specific.versions[:] = release.manifest.served_as(version)
    for tensor in (tensor for sample in config.model_warmup for tensor in sample.inputs.values()):
        if tensor.input_data_file:
            tensor.input_data_file = f"v{version}.{tensor.input_data_file}"
    content[CONFIG] = text_format.MessageToBytes(config)
    record = release.manifest.numbered(version)
    hashes = {**record.files, CONFIG: _digest(content[CONFIG])}

    def renamed(path: str) -> str:
        return re.sub("^warmup/", f"warmup/v{version}.", path)

    content[manifest.FILE] = manifest.encode(replace(record, files={renamed(k): v for k, v in hashes.items()}))
    return {renamed(path): source for path, source in content.items()}


def _version_of(path: str) -> int | None:
    match = re.match(r"warmup/v([0-9]+)", path) or re.match(r"([0-9]+)[^/]*/", path)
    return int(match[1]) if match else None


def _digest(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    return files.sha256(source)
