"""Load a Hugging Face name or folder as its task's pipeline, or as the sentence-transformers class that saved it."""

import contextlib
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repo_builder.errors import RepoBuilderError, UnavailableError, UsageError, describe
from repo_builder.interfaces import TextGenerator
from repo_builder.options import ModelOptions
from repo_builder.options.values import HUB, TASKS
from repo_builder.system.extras import required

PIPELINES = {task: task for task in TASKS if task.endswith(("classification", "detection"))} | {
    "speech": TASKS["speech"][0]
}
ENCODERS = {"embeddings": "SentenceTransformer", "sparse-embeddings": "SparseEncoder", "reranking": "CrossEncoder"}
_HEADS = {
    "SequenceClassification": "text-classification",
    "ImageClassification": "image-classification",
    "TokenClassification": "token-classification",
    "ObjectDetection": "object-detection",
    "CTC": "speech",
    "(CausalLM|ConditionalGeneration)": "text-generation",
}
_NOT_INCLUDED = r"(?i)\b(torchvision|timm|ffmpeg|torchaudio|torchcodec|kenlm|pyctcdecode|sentencepiece)\b"


def load(given: Path | str, options: ModelOptions) -> Any:
    with required("hf", "a Hugging Face model"):
        import transformers

    transformers.logging.disable_progress_bar()
    with explained(given):
        name, revision, folder = (str(given), None, given) if isinstance(given, Path) else _resolved(given)
        files = {file.name: json.loads(file.read_bytes()) for file in folder.glob("*.json") if file.name in _DESCRIBING}
        types = [str(module.get("type")) for module in files.get("modules.json", ())]
        if not options.trust_code and not all(kind.startswith("sentence_transformers.") for kind in types):
            raise ValueError("trust_remote_code")
        task = _chosen_task(given, files, options.task)
        settings = {"revision": revision, "trust_remote_code": options.trust_code, "device": "cpu"}
        if task == "text-generation" or (task == "speech" and files["config.json"].get("model_type") == "whisper"):
            return _writer(name, revision, options)
        if task in PIPELINES:
            _check_timm(given, files)
            model = transformers.pipeline(PIPELINES[task], name, dtype="float32", **settings)
        else:
            with required("hf", "a Hugging Face model"):
                import sentence_transformers
            model = getattr(sentence_transformers, ENCODERS[task])(name, model_kwargs={"dtype": "float32"}, **settings)
    _check_head(given, files, task, model)
    model.fetched_from = f"{HUB}{name}@{revision}" if revision else None
    return model


def _saved_task(given: Path | str, files: dict[str, Any]) -> str | None:
    """That of the sentence-transformers class that saved it. Any other class would load it with other modules."""
    kind = files.get("config_sentence_transformers.json", {}).get("model_type")
    if kind:
        if kind not in ENCODERS.values():
            raise UsageError(f"{given} is a {kind}, which is not served. Write a Python file whose function calls it.")
        return next(task for task, name in ENCODERS.items() if name == kind)
    if any(".sparse_encoder." in str(module.get("type")) for module in files.get("modules.json", ())):
        return "sparse-embeddings"
    return "embeddings" if "modules.json" in files else None


def _chosen_task(given: Path | str, files: dict[str, Any], stated: str | None) -> str:
    saved = _saved_task(given, files)
    if (stated, saved) == ("embeddings", "sparse-embeddings"):
        return "sparse-embeddings"
    if saved and stated in ENCODERS and stated != saved:
        raise UsageError(f"{given} was saved as a {ENCODERS[saved]}, whose task is {saved}. Leave --task out.")
    return stated or saved or _task(given, files)


def _check_head(given: Path | str, files: dict[str, Any], task: str, model: Any) -> None:
    """The libraries give a model that lacks a task's head one with random weights."""
    if task == "embeddings" or (task in ENCODERS and "modules.json" in files):
        return
    network = model.transformers_model if task in ENCODERS else model.model
    head = type(network).__name__
    saved = files.get("config.json", {}).get("architectures") or [head]
    if head not in saved or (task == "sparse-embeddings" and not head.endswith("ForMaskedLM")):
        raise UsageError(
            f"{given} is a {saved[0]}, with no weights for {task}. Choose a model that was trained for it."
        )


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and "pretrained_cfg" in config


def _check_timm(given: Path | str, files: dict[str, Any]) -> None:
    if not _is_timm(files.get("config.json", {})):
        return
    needed = ("torchvision", "timm")
    if missing := [package for package in needed if not importlib.util.find_spec(package)]:
        raise UnavailableError(
            f"{given} needs {missing[-1]}, which the hf extra leaves out. Run `pip install "
            f"{' '.join(missing)}`, here and on the server."
        )
    for package in needed:
        try:
            importlib.import_module(package)
        except Exception as error:
            raise UnavailableError(
                f"{given} needs {package}, which is installed and cannot be imported: {describe(error, 160)}. "
                "Install the torchvision that was built for your torch."
            ) from error


def _writer(name: str, revision: str | None, options: ModelOptions) -> TextGenerator:
    import transformers

    from repo_builder.runtime.generation_transformers import AUTO
    from repo_builder.sources.hub.generation import writer_of

    settings = {"revision": revision, "trust_remote_code": options.trust_code}
    config = transformers.AutoConfig.from_pretrained(name, **settings)
    kind = "speech" if config.model_type == "whisper" else "encoder-decoder" if config.is_encoder_decoder else "decoder"
    model, found = getattr(transformers, AUTO[kind]).from_pretrained(
        name, dtype="float32", output_loading_info=True, **settings
    )
    if found["missing_keys"]:
        raise UsageError(f"{name} has no weights for {min(found['missing_keys'])}. Choose a model that generates text.")
    processor = (transformers.AutoProcessor if kind == "speech" else transformers.AutoTokenizer).from_pretrained(
        name, **settings
    )
    return writer_of(model, processor, f"{HUB}{name}@{revision}" if revision else None)


_DESCRIBING = ("config.json", "modules.json", "config_sentence_transformers.json")


def _resolved(given: str) -> tuple[str, str, Path]:
    """Its name, the commit that its revision is now, and a folder with the files that describe it."""
    from huggingface_hub import errors, hf_hub_download

    name, _, revision = given.removeprefix(HUB).partition("@")
    paths: list[Path] = []
    for file in _DESCRIBING:
        try:
            paths.append(
                Path(hf_hub_download(name, file, revision=paths[0].parent.name if paths else revision or None))
            )
        except errors.LocalEntryNotFoundError as error:
            if not paths:
                cause = describe(error.__cause__ or error, 160)
                raise UnavailableError(
                    f"{given} cannot be fetched: {cause}. Check its name and the network."
                ) from error
        except errors.EntryNotFoundError:
            continue
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise UsageError(
                f"the Hub does not give {given}: {describe(error, 160)}. Check the name and revision, and for a "
                "private model set HF_TOKEN."
            ) from error
    if not paths:
        raise UsageError(f"{given} has no config.json, so transformers cannot load it. Download its files instead.")
    return name, paths[0].parent.name, paths[0].parent


def _generates_text(architecture: str) -> bool:
    """Some, such as MarianMTModel, are named like a model with no head."""
    from transformers.models.auto import modeling_auto

    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    return any(architecture in table.values() for table in tables)


def _task(given: Path | str, files: dict[str, Any]) -> str:
    config = files.get("config.json", {})
    architecture = (config.get("architectures") or [""])[0]
    if _is_timm(config):
        return "image-classification"
    if architecture.endswith("LMHeadModel") or _generates_text(architecture):
        return "text-generation"
    task = next((task for head, task in _HEADS.items() if re.search(f"For{head}", architecture)), None)
    if task == "text-classification" and len(config.get("id2label") or "ab") == 1:
        is_cross_encoder = any(key.startswith(("sbert_ce", "sentence_transformers")) for key in config)
        return "reranking" if is_cross_encoder or not config.get("problem_type") else task
    if task or (re.fullmatch(r"\w+(?<!Head)Model", architecture) and "vocab_size" in config):
        return task or "embeddings"
    raise UsageError(
        f"{given} is {f'a {architecture}' if architecture else 'of no stated architecture'}, which is of none of these "
        f"tasks: {', '.join(TASKS)}. Name one with --task, or write a Python file around it."
    )


@contextlib.contextmanager
def explained(given: object) -> Iterator[None]:
    try:
        yield
    except RepoBuilderError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{given} comes with code of its own. If you trust it, pass --trust-code.") from error
        if found := re.search(_NOT_INCLUDED, str(error)):
            raise UnavailableError(
                f"{given} needs {found[1].lower()}, which the hf extra leaves out. Install it, here and on the server."
            ) from error
        raise UsageError(f"{given} cannot be loaded: {describe(error, 200)}. Check its files, and --task.") from error
