"""Which task a checkpoint's files say that it is for."""

import re

from repo_builder.errors import UsageError
from repo_builder.options.values import TASKS
from repo_builder.sources.hub.checkpoints import Checkpoint

ENCODERS = {"embeddings": "SentenceTransformer", "sparse-embeddings": "SparseEncoder", "reranking": "CrossEncoder"}
#: Of a model such as CLIP: both its towers, the one for text, and the one for images.
TOWER_TASKS = ("image-text-embeddings", "embeddings", "image-embeddings")
_HEADS = {
    "SequenceClassification": "text-classification",
    "ImageClassification": "image-classification",
    "TokenClassification": "token-classification",
    "ObjectDetection": "object-detection",
    "CTC": "speech",
    "(CausalLM|ConditionalGeneration)": "text-generation",
}


def chosen_task(checkpoint: Checkpoint, stated: str | None) -> str:
    saved = saved_task(checkpoint)
    if saved == "embeddings" and stated == "image-text-embeddings":  # it takes images too, if it can
        return saved
    if (stated, saved) == ("embeddings", "sparse-embeddings"):
        return "sparse-embeddings"
    if saved and stated in ENCODERS and stated != saved:
        raise UsageError(
            f"{checkpoint.given} was saved as a {ENCODERS[saved]}, whose task is {saved}. Leave --task out."
        )
    task = stated or saved or task_by_architecture(checkpoint)
    if not task:
        described = f"a {checkpoint.architecture}" if checkpoint.architecture else "of no stated architecture"
        raise UsageError(
            f"{checkpoint.given} is {described}, which is of none of these tasks: {', '.join(TASKS)}. Name one with "
            "--task, or write a Python file around it."
        )
    return task


def saved_task(checkpoint: Checkpoint) -> str | None:
    """That of the sentence-transformers class that saved it. Any other class would load it with other modules."""
    if kind := checkpoint.encoder_config.get("model_type"):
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


def task_by_architecture(checkpoint: Checkpoint) -> str | None:
    architecture = checkpoint.architecture
    if is_timm(checkpoint):
        return "image-embeddings" if checkpoint.config.get("num_classes") == 0 else "image-classification"
    if has_towers(checkpoint):
        return "image-text-embeddings"
    if architecture.endswith("LMHeadModel") or _generates_text(architecture):
        return "text-generation"
    task = next((task for head, task in _HEADS.items() if re.search(f"For{head}", architecture)), None)
    if task == "text-classification" and _is_reranker(checkpoint):
        return "reranking"
    if not task and re.fullmatch(r"\w+(?<!Head)Model", architecture) and "vocab_size" in checkpoint.config:
        return "embeddings"
    return task


def is_timm(checkpoint: Checkpoint) -> bool:
    return "architecture" in checkpoint.config and "pretrained_cfg" in checkpoint.config


def has_towers(checkpoint: Checkpoint) -> bool:
    """Whether it embeds texts and images alike, as CLIP does."""
    import transformers

    if not {"text_config", "vision_config"} <= checkpoint.config.keys():
        return False
    return embeds_both(getattr(transformers, checkpoint.architecture, None))


def embeds_both(model: object) -> bool:
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def _generates_text(architecture: str) -> bool:
    """Some, such as MarianMTModel, are named like a model with no head."""
    from transformers.models.auto import modeling_auto

    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    return any(architecture in table.values() for table in tables)


def _is_reranker(checkpoint: Checkpoint) -> bool:
    """A classifier with one score is taken for one, unless it states another problem."""
    config = checkpoint.config
    if len(config.get("id2label") or ()) != 1:
        return False
    is_cross_encoder = any(key.startswith(("sbert_ce", "sentence_transformers")) for key in config)
    return is_cross_encoder or not config.get("problem_type")
