"""Load a Hugging Face name or folder as the object that its library makes of it."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repo_builder.errors import RepoBuilderError, UnavailableError, UsageError, describe
from repo_builder.interfaces import TextGenerator
from repo_builder.options import ModelOptions
from repo_builder.options.values import TASKS
from repo_builder.sources.hub import onnx_repositories, task_choice
from repo_builder.sources.hub.adapter_files import Adapter
from repo_builder.sources.hub.checkpoints import Checkpoint, checkpoint_of
from repo_builder.sources.hub.objects import Towers
from repo_builder.sources.hub.task_choice import ENCODERS
from repo_builder.system.extras import required

PIPELINES = {task: task for task in TASKS if task.endswith(("classification", "detection"))} | {
    "speech": TASKS["speech"][0]
}
#: transformers' class that loads the network of each pipeline.
_AUTO = {
    "text-classification": "AutoModelForSequenceClassification",
    "zero-shot-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
    "token-classification": "AutoModelForTokenClassification",
    "object-detection": "AutoModelForObjectDetection",
    "speech": "AutoModelForCTC",
}
_NOT_INCLUDED = r"(?i)\b(torchvision|timm|ffmpeg|torchaudio|torchcodec|kenlm|pyctcdecode|sentencepiece)\b"


def load(given: Path | str, options: ModelOptions) -> object:
    with required("hf", "a Hugging Face model"):
        import transformers

    transformers.logging.disable_progress_bar()
    with explained(given):
        repository, graph = onnx_repositories.named(given)
        checkpoint = checkpoint_of(repository)
        if graph or onnx_repositories.holds_only_onnx(checkpoint):
            return onnx_repositories.load(checkpoint, graph)
        if checkpoint.adapter:
            with required("peft", "a PEFT adapter"):
                import peft  # noqa: F401
        if checkpoint.adapter and checkpoint.modules is None:  # sentence-transformers loads those that it saved
            adapter = Adapter.of(checkpoint)
            return _load(adapter.base, adapter.task(options.task), adapter, options)
        return _load(checkpoint, task_choice.chosen_task(checkpoint, options.task), None, options)


def _load(checkpoint: Checkpoint, task: str, adapter: Adapter | None, options: ModelOptions) -> object:
    """With an adapter, `checkpoint` is its base model."""
    has_own_code = not all(kind.startswith("sentence_transformers.") for kind in checkpoint.module_types)
    if has_own_code and not options.trust_code:
        raise _untrusted(checkpoint.given)
    origin = adapter.checkpoint.origin if adapter else checkpoint.origin
    if task == "text-generation" or (task == "speech" and checkpoint.config.get("model_type") == "whisper"):
        return _text_generator(checkpoint, adapter, options, origin)
    if task in task_choice.TOWER_TASKS and task_choice.has_towers(checkpoint) and checkpoint.modules is None:
        model = _network("AutoModel", checkpoint, adapter, options, task)
        return Towers(model, _reader("AutoProcessor", checkpoint, adapter, options), origin)
    if task_choice.is_timm(checkpoint):
        _check_timm(checkpoint)
    if task_choice.is_timm(checkpoint) and "model_type" not in checkpoint.config:  # or transformers has saved it
        model = _timm_model(checkpoint, adapter)
    elif task in PIPELINES:
        model = _pipeline(checkpoint, task, adapter, options)
    elif task in ENCODERS:
        model = _encoder(checkpoint, task, adapter, options)
    else:
        raise UsageError(f"{checkpoint.given} is not a model for {task}. Give one such as CLIP, or leave --task out.")
    model.fetched_from = origin
    return model


def _dtype(options: ModelOptions) -> str:
    """A CPU is fastest in fp32. For a GPU the checkpoint keeps its own type, and so its size."""
    if options.for_gpu:
        return "auto"
    return "float32"


def _settings(checkpoint: Checkpoint, options: ModelOptions) -> dict[str, Any]:
    return {"revision": checkpoint.revision, "trust_remote_code": options.trust_code}


def _network(auto: str, checkpoint: Checkpoint, adapter: Adapter | None, options: ModelOptions, task: str) -> Any:
    """By transformers' class of this name, which would give random values to any weight that the files lack."""
    import transformers

    settings = {**_settings(checkpoint, options), "dtype": _dtype(options), "output_loading_info": True}
    if adapter:
        settings |= adapter.head_settings()
    model, loading = getattr(transformers, auto).from_pretrained(checkpoint.name, **settings)
    missing = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    if adapter:
        missing = {name for name in missing if not adapter.holds(name)}
    if missing:
        given = adapter.checkpoint.given if adapter else checkpoint.given
        raise UsageError(f"{given} has no weights for {min(missing)}. Choose a model that was trained for {task}.")
    if adapter:
        return adapter.put_on(model, options)
    return model


def _reader(auto: str, checkpoint: Checkpoint, adapter: Adapter | None, options: ModelOptions) -> Any:
    """Its tokenizer or processor. One that was saved with an adapter may have tokens that the base model's lacks."""
    import transformers

    if adapter:
        has_processor = not {"preprocessor_config.json", "processor_config.json"}.isdisjoint(adapter.checkpoint.files)
        has_its_own = adapter.checkpoint.has_tokenizer if auto == "AutoTokenizer" else has_processor
        if has_its_own:
            checkpoint = adapter.checkpoint
    return getattr(transformers, auto).from_pretrained(checkpoint.name, **_settings(checkpoint, options))


def _text_generator(
    checkpoint: Checkpoint, adapter: Adapter | None, options: ModelOptions, origin: str | None
) -> TextGenerator:
    import transformers

    from repo_builder.runtime.generation_transformers import AUTO
    from repo_builder.sources.hub.generation import writer_of

    config = transformers.AutoConfig.from_pretrained(checkpoint.name, **_settings(checkpoint, options))
    if config.model_type == "whisper":
        kind = "speech"
    elif config.is_encoder_decoder:
        kind = "encoder-decoder"
    else:
        kind = "decoder"
    model = _network(AUTO[kind], checkpoint, adapter, options, "text generation")
    reader = "AutoProcessor" if kind == "speech" else "AutoTokenizer"
    return writer_of(model, _reader(reader, checkpoint, adapter, options), origin)


def _pipeline(checkpoint: Checkpoint, task: str, adapter: Adapter | None, options: ModelOptions) -> Any:
    import transformers

    if not adapter:
        settings = _settings(checkpoint, options)
        pipeline = transformers.pipeline(
            PIPELINES[task], checkpoint.name, dtype=_dtype(options), device="cpu", **settings
        )
        _check_head(checkpoint, task, pipeline.model)
        return pipeline
    if task in ("image-classification", "object-detection"):
        readers = {"image_processor": "AutoImageProcessor"}
    elif task == "speech":
        readers = {"tokenizer": "AutoTokenizer", "feature_extractor": "AutoFeatureExtractor"}
    else:
        readers = {"tokenizer": "AutoTokenizer"}
    parts = {name: _reader(auto, checkpoint, adapter, options) for name, auto in readers.items()}
    network = _network(_AUTO[task], checkpoint, adapter, options, task)
    return transformers.pipeline(PIPELINES[task], network, device="cpu", **parts)


def _encoder(checkpoint: Checkpoint, task: str, adapter: Adapter | None, options: ModelOptions) -> Any:
    with required("hf", "a Hugging Face model"):
        import sentence_transformers

    encoder_class = getattr(sentence_transformers, ENCODERS[task])
    settings = {**_settings(checkpoint, options), "model_kwargs": {"dtype": _dtype(options)}, "device": "cpu"}
    encoder = encoder_class(checkpoint.name, **settings)
    has_new_head = adapter is not None and task == "reranking"
    if task != "embeddings" and checkpoint.modules is None and not has_new_head:
        _check_head(checkpoint, task, encoder.transformers_model)
    if not adapter:
        return encoder
    first = encoder[0]
    if has_new_head:
        first.model = _network(_AUTO["text-classification"], checkpoint, adapter, options, task)
    else:
        first.model = adapter.put_on(first.model, options)
    if adapter.checkpoint.has_tokenizer:
        longest = first.max_seq_length
        first.processor = _reader("AutoTokenizer", checkpoint, adapter, options)
        first.max_seq_length = longest
    return encoder


def _check_head(checkpoint: Checkpoint, task: str, network: object) -> None:
    """The libraries give a model that lacks a task's head one with random weights."""
    loaded_as = type(network).__name__
    saved_as = checkpoint.config.get("architectures") or [loaded_as]
    if loaded_as not in saved_as or (task == "sparse-embeddings" and not loaded_as.endswith("ForMaskedLM")):
        raise UsageError(
            f"{checkpoint.given} is a {saved_as[0]}, with no weights for {task}. Choose a model that was trained "
            "for it."
        )


def _timm_model(checkpoint: Checkpoint, adapter: Adapter | None) -> Any:
    import timm

    if adapter:
        raise UsageError(f"{adapter.checkpoint.given} adapts a timm model. Return its PeftModel from get_model().")
    if checkpoint.revision is None:
        return timm.create_model(f"local-dir:{checkpoint.name}", pretrained=True)
    return timm.create_model(f"hf-hub:{checkpoint.name}@{checkpoint.revision}", pretrained=True)


def _check_timm(checkpoint: Checkpoint) -> None:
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
