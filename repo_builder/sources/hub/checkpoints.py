"""The files of a Hugging Face name or folder: which it has, and what they say of the model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repo_builder.errors import UnavailableError, UsageError, describe
from repo_builder.options.values import HUB

ADAPTER_CONFIG = "adapter_config.json"
_DESCRIBING = ("config.json", "modules.json", "config_sentence_transformers.json", ADAPTER_CONFIG)


@dataclass(frozen=True)
class Checkpoint:
    given: Path | str  # as the user named it
    name: str  # for the libraries
    revision: str | None  # the commit, for a model on the Hub
    files: tuple[str, ...]  # by their paths within it
    # The files that describe it, or empty values for those that it lacks.
    config: dict[str, Any]
    modules: list[dict[str, Any]] | None  # of sentence-transformers
    encoder_config: dict[str, Any]  # of sentence-transformers too
    adapter: dict[str, Any]  # of PEFT

    @property
    def origin(self) -> str | None:
        if self.revision is None:
            return None
        return f"{HUB}{self.name}@{self.revision}"

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def module_types(self) -> list[str]:
        return [str(module.get("type")) for module in self.modules or ()]

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer_config.json" in self.files or "tokenizer.json" in self.files

    def path(self, file: str) -> Path:
        """Where one of its files is, once it has been fetched."""
        from huggingface_hub import hf_hub_download

        if self.revision is None:
            return Path(self.name, file)
        return Path(hf_hub_download(self.name, file, revision=self.revision))

    def settings(self, file: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is no such file."""
        if file not in self.files:
            return {}
        return dict(json.loads(self.path(file).read_bytes()))


def checkpoint_of(given: Path | str) -> Checkpoint:
    if isinstance(given, Path):
        return _described(given, str(given), None, given, files_in(given))
    name, _, revision = given.removeprefix(HUB).partition("@")
    snapshot = _snapshot(given, name, revision or None)
    if snapshot:
        revision = snapshot.name
    commit, files = _listing(name, revision or None)
    if snapshot:
        return _described(given, name, revision, snapshot, files or files_in(snapshot))
    if not any(file.endswith(".onnx") for file in files):
        raise UsageError(f"{given} has no config.json, so transformers cannot load it. Download its files instead.")
    return Checkpoint(given, name, commit, files, {}, None, {}, {})


def files_in(folder: Path) -> tuple[str, ...]:
    """Those at its top, and one folder down."""
    paths = sorted([*folder.glob("*"), *folder.glob("*/*")])
    return tuple(str(path.relative_to(folder)) for path in paths if path.is_file())


def _described(given: Path | str, name: str, revision: str | None, folder: Path, files: tuple[str, ...]) -> Checkpoint:
    read = {file: json.loads((folder / file).read_bytes()) for file in _DESCRIBING if (folder / file).exists()}
    return Checkpoint(
        given,
        name,
        revision,
        files,
        config=read.get("config.json", {}),
        modules=read.get("modules.json"),
        encoder_config=read.get("config_sentence_transformers.json", {}),
        adapter=read.get(ADAPTER_CONFIG, {}),
    )


def _snapshot(given: str, name: str, revision: str | None) -> Path | None:
    """A folder with the files that describe it, if it has any. It is named after its revision's commit."""
    from huggingface_hub import errors, hf_hub_download

    snapshot = None
    unreachable = None
    for file in _DESCRIBING:
        try:
            snapshot = Path(hf_hub_download(name, file, revision=revision)).parent
            revision = snapshot.name
        except errors.LocalEntryNotFoundError as error:
            unreachable = error
        except errors.EntryNotFoundError:
            continue
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise UsageError(
                f"the Hub does not give {given}: {describe(error, 160)}. Check the name and revision, and for a "
                "private model set HF_TOKEN."
            ) from error
    if unreachable and not snapshot:
        cause = describe(unreachable.__cause__ or unreachable, 160)
        raise UnavailableError(f"{given} cannot be fetched: {cause}. Check its name and the network.") from unreachable
    return snapshot


def _listing(name: str, revision: str | None) -> tuple[str | None, tuple[str, ...]]:
    """Its commit and its files. Nothing if the Hub cannot be asked, since a model in the cache loads without it."""
    from huggingface_hub import model_info

    try:
        info = model_info(name, revision=revision, timeout=10)
    except Exception:  # the classes are those of whichever HTTP library it uses
        return None, ()
    return info.sha, tuple(sorted(file.rfilename for file in info.siblings or ()))
