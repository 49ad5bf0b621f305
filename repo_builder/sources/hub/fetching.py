"""Load a Hugging Face name or folder as its task's pipeline, or as the sentence-transformers class that saved it."""

import contextlib
import importlib.util
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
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
_DESCRIBING = ("config.json", "modules.json", "config_sentence_transformers.json")
_NOT_INCLUDED = r"(?i)\b(torchvision|timm|ffmpeg|torchaudio|torchcodec|kenlm|pyctcdecode|sentencepiece)\b"


@dataclass(frozen=True)
class _Checkpoint:
    given: Path | str  # as the user named it
    name: str  # for the libraries
    revision: str | None  # the commit, for a model on the Hub
    # The files that describe it, or empty values for those that it lacks.
    config: dict[str, Any]
    modules: list[dict[str, object]] | None  # of sentence-transformers
    saved_by: str | None  # the class of sentence-transformers

    @property
    def origin(self) -> str | None:
        if self.revision is None:
            return None
        return f"{HUB}{self.name}@{self.revision}"

    @property
    def module_types(self) -> list[str]:
        return [str(module.get("type")) for module in self.modules or ()]


def load(given: Path | str, options: ModelOptions) -> object:
    with required("hf", "a Hugging Face model"):
        import transformers

    transformers.logging.disable_progress_bar()
    with explained(given):
        checkpoint = _checkpoint(given)
        has_own_code = not all(kind.startswith("sentence_transformers.") for kind in checkpoint.module_types)
        if has_own_code and not options.trust_code:
            raise _untrusted(given)
        task = _chosen_task(checkpoint, options.task)
        if task == "text-generation" or (task == "speech" and checkpoint.config.get("model_type") == "whisper"):
            return _text_generator(checkpoint, options)
        settings = {"revision": checkpoint.revision, "trust_remote_code": options.trust_code, "device": "cpu"}
        if task in PIPELINES:
            _check_timm(checkpoint)
            model = transformers.pipeline(PIPELINES[task], checkpoint.name, dtype=_dtype(options), **settings)
        else:
            with required("hf", "a Hugging Face model"):
                import sentence_transformers
            encoder_class = getattr(sentence_transformers, ENCODERS[task])
            model = encoder_class(checkpoint.name, model_kwargs={"dtype": _dtype(options)}, **settings)
    _check_head(checkpoint, task, model)
    model.fetched_from = checkpoint.origin
    return model


def _dtype(options: ModelOptions) -> str:
    """A CPU is fastest in fp32. For a GPU the checkpoint keeps its own type, and so its size."""
    if options.for_gpu:
        return "auto"
    return "float32"


def _checkpoint(given: Path | str) -> _Checkpoint:
    if isinstance(given, Path):
        name, revision, folder = str(given), None, given
    else:
        name, revision, folder = _resolved(given)
    files = {file: json.loads((folder / file).read_bytes()) for file in _DESCRIBING if (folder / file).exists()}
    saved_by = files.get("config_sentence_transformers.json", {}).get("model_type")
    return _Checkpoint(given, name, revision, files.get("config.json", {}), files.get("modules.json"), saved_by)


def _saved_task(checkpoint: _Checkpoint) -> str | None:
    """That of the sentence-transformers class that saved it. Any other class would load it with other modules."""
    if kind := checkpoint.saved_by:
        if kind not in ENCODERS.values():
            raise UsageError(
                f"{checkpoint.given} is a {kind}, which is not served. Write a Python file whose function calls it."
            )
        return next(task for task, name in ENCODERS.items() if name == kind)
    if checkpoint.modules is None:
        return None
    if any(".sparse_encoder." in kind for kind in checkpoint.module_types):
        return "sparse-embeddings"
    return "embeddings"


def _chosen_task(checkpoint: _Checkpoint, stated: str | None) -> str:
    saved = _saved_task(checkpoint)
    if (stated, saved) == ("embeddings", "sparse-embeddings"):
        return "sparse-embeddings"
    if saved and stated in ENCODERS and stated != saved:
        raise UsageError(
            f"{checkpoint.given} was saved as a {ENCODERS[saved]}, whose task is {saved}. Leave --task out."
        )
    return stated or saved or _task_by_architecture(checkpoint)


def _check_head(checkpoint: _Checkpoint, task: str, model: Any) -> None:
    """The libraries give a model that lacks a task's head one with random weights."""
    if task == "embeddings" or (task in ENCODERS and checkpoint.modules is not None):
        return
    network = model.transformers_model if task in ENCODERS else model.model
    loaded_as = type(network).__name__
    saved_as = checkpoint.config.get("architectures") or [loaded_as]
    if loaded_as not in saved_as or (task == "sparse-embeddings" and not loaded_as.endswith("ForMaskedLM")):
        raise UsageError(
            f"{checkpoint.given} is a {saved_as[0]}, with no weights for {task}. Choose a model that was trained "
            "for it."
        )


def _is_timm(checkpoint: _Checkpoint) -> bool:
    return "architecture" in checkpoint.config and "pretrained_cfg" in checkpoint.config


def _check_timm(checkpoint: _Checkpoint) -> None:
    if not _is_timm(checkpoint):
        return
    needed = ("torchvision", "timm")
    if missing := [package for package in needed if not importlib.util.find_spec(package)]:
        raise UnavailableError(
            f"{checkpoint.given} needs {missing[-1]}, which the hf extra leaves out. Run `pip install "
            f"{' '.join(missing)}`, here and on the server."
        )
    for package in needed:
        try:
            importlib.import_module(package)
        except Exception as error:
            raise UnavailableError(
                f"{checkpoint.given} needs {package}, which is installed and cannot be imported: "
                f"{describe(error, 160)}. Install the torchvision that was built for your torch."
            ) from error


def _text_generator(checkpoint: _Checkpoint, options: ModelOptions) -> TextGenerator:
    import transformers

    from repo_builder.runtime.generation_transformers import AUTO
    from repo_builder.sources.hub.generation import writer_of

    name = checkpoint.name
    settings = {"revision": checkpoint.revision, "trust_remote_code": options.trust_code}
    config = transformers.AutoConfig.from_pretrained(name, **settings)
    if config.model_type == "whisper":
        kind = "speech"
    elif config.is_encoder_decoder:
        kind = "encoder-decoder"
    else:
        kind = "decoder"
    model_class = getattr(transformers, AUTO[kind])
    model, loading = model_class.from_pretrained(name, dtype=_dtype(options), output_loading_info=True, **settings)
    if missing := loading["missing_keys"]:
        raise UsageError(f"{name} has no weights for {min(missing)}. Choose a model that generates text.")
    processor_class = transformers.AutoProcessor if kind == "speech" else transformers.AutoTokenizer
    return writer_of(model, processor_class.from_pretrained(name, **settings), checkpoint.origin)


def _resolved(given: str) -> tuple[str, str, Path]:
    """Its name, the commit that its revision is now, and a folder with the files that describe it."""
    from huggingface_hub import errors, hf_hub_download

    name, _, revision = given.removeprefix(HUB).partition("@")
    snapshot: Path | None = None  # the folder is named after the commit
    for file in _DESCRIBING:
        try:
            snapshot = Path(hf_hub_download(name, file, revision=revision or None)).parent
            revision = snapshot.name
        except errors.LocalEntryNotFoundError as error:
            if not snapshot:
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
    if not snapshot:
        raise UsageError(f"{given} has no config.json, so transformers cannot load it. Download its files instead.")
    return name, revision, snapshot


def _generates_text(architecture: str) -> bool:
    """Some, such as MarianMTModel, are named like a model with no head."""
    from transformers.models.auto import modeling_auto

    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    return any(architecture in table.values() for table in tables)


def _task_by_architecture(checkpoint: _Checkpoint) -> str:
    config = checkpoint.config
    architecture = (config.get("architectures") or [""])[0]
    if _is_timm(checkpoint):
        return "image-classification"
    if architecture.endswith("LMHeadModel") or _generates_text(architecture):
        return "text-generation"
    task = next((task for head, task in _HEADS.items() if re.search(f"For{head}", architecture)), None)
    if task == "text-classification" and _is_reranker(checkpoint):
        return "reranking"
    if task:
        return task
    if re.fullmatch(r"\w+(?<!Head)Model", architecture) and "vocab_size" in config:
        return "embeddings"
    described = f"a {architecture}" if architecture else "of no stated architecture"
    raise UsageError(
        f"{checkpoint.given} is {described}, which is of none of these tasks: {', '.join(TASKS)}. Name one with "
        "--task, or write a Python file around it."
    )


def _is_reranker(checkpoint: _Checkpoint) -> bool:
    """A classifier with one score is taken for one, unless it states another problem."""
    config = checkpoint.config
    if len(config.get("id2label") or ()) != 1:
        return False
    is_cross_encoder = any(key.startswith(("sbert_ce", "sentence_transformers")) for key in config)
    return is_cross_encoder or not config.get("problem_type")


def _untrusted(given: object) -> UsageError:
    return UsageError(f"{given} comes with code of its own. If you trust it, pass --trust-code.")


@contextlib.contextmanager
def explained(given: object) -> Iterator[None]:
    try:
        yield
    except RepoBuilderError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _untrusted(given) from error
        if package := re.search(_NOT_INCLUDED, str(error)):
            raise UnavailableError(
                f"{given} needs {package[1].lower()}, which the hf extra leaves out. Install it, here and on the "
                "server."
            ) from error
        raise UsageError(f"{given} cannot be loaded: {describe(error, 200)}. Check its files, and --task.") from error
