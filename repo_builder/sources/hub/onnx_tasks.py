"""The tasks of an ONNX graph that comes with its tokenizer. The judge is ONNX Runtime, on each text alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from repo_builder.errors import UsageError
from repo_builder.options import ModelOptions
from repo_builder.runtime import hub_graphs as graphs
from repo_builder.runtime import hub_stages as stages
from repo_builder.runtime.onnx_session import numpy_dtype
from repo_builder.sources.hub import contents, limits, padding, probes, task_choice
from repo_builder.sources.hub.checkpoints import Checkpoint
from repo_builder.sources.hub.objects import OnnxRepository
from repo_builder.sources.hub.service import SENTENCES, TEXT, TEXT_PAIR, TOKEN_TENSORS, Service, Split, Unconvertible

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TASKS = ("embeddings", "text-classification", "reranking")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
#: How sentence-transformers has saved each way of pooling as a switch, in the order in which it joins them.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_AS_TENSORS = "Give it samples of its tensors in an .npz file, and it is served on those."


@dataclass(frozen=True)
class _Ending:
    """What makes the task's outputs of the graph's."""

    after: Callable[..., object]
    notes: tuple[str, ...] = ()


def why_no_task(repository: OnnxRepository, stated: str | None) -> str | None:
    """Why it can be served only on the graph's own tensors."""
    inputs = {tensor.name for tensor in repository.graph.session.get_inputs()}
    if not repository.checkpoint.has_tokenizer:
        return "it has no tokenizer"
    if "input_ids" not in inputs:
        return "its graph takes no input_ids"
    if others := inputs - TOKEN_TENSORS:
        return f"its graph takes {min(others)}, which no tokenizer gives"
    if task_of(repository, stated) not in _TASKS:
        return f"its task is none of these: {', '.join(_TASKS)}"
    return None


def task_of(repository: OnnxRepository, stated: str | None) -> str | None:
    checkpoint = repository.checkpoint
    if task := stated or task_choice.saved_task(checkpoint):
        return task
    if "logits" not in _outputs(repository) and _outputs(repository).keys() & {"sentence_embedding", *_TOKEN_OUTPUTS}:
        return "embeddings"
    return task_choice.task_by_architecture(checkpoint)


def _outputs(repository: OnnxRepository) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in repository.graph.session.get_outputs()}


def service_of(repository: OnnxRepository, task: str, options: ModelOptions) -> Service:
    import transformers

    checkpoint = repository.checkpoint
    graph = repository.graph
    _check_no_prompts(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        checkpoint.name, revision=checkpoint.revision, trust_remote_code=options.trust_code
    )
    dtypes = {tensor.name: numpy_dtype(tensor.type) for tensor in graph.session.get_inputs()}
    longest = _longest_text(repository, tokenizer, dtypes)
    settings: dict[str, object] = {"return_token_type_ids": "token_type_ids" in dtypes}
    if longest:
        settings |= {"truncation": True, "max_length": longest}
    ending = _ENDINGS[task](repository)
    call = graphs.RunGraph(tokenizer, settings, graph, dtypes, ending.after)

    def split() -> Split:
        rows = stages.TokeniseRows(tokenizer, settings, tokenizer.pad_token_id or 0, None, {})
        before = graphs.TokeniseForGraph(rows, dtypes)
        if "attention_mask" not in dtypes:
            raise Unconvertible("its graph takes no attention mask")
        if padding.changes_answers(lambda texts: graph(**before(texts)), padding.TEXTS):
            raise Unconvertible("its graph does not answer a padded row as it does that row alone")
        return Split(before, graph, ending.after, long_texts=contents.long_texts(tokenizer, settings))

    sizes = {size: name for name, size in limits.windows(checkpoint.config) if not longest or size < longest}
    if longest:
        sizes[longest] = "its longest text"
    text_probes = probes.TextProbes(tokenizer, sizes, is_cut=bool(longest))
    inputs = {
        "embeddings": (TEXT,),
        "text-classification": (TEXT, replace(TEXT_PAIR, required=False)),
        "reranking": (TEXT, TEXT_PAIR),
    }
    ranks = isinstance(ending.after, stages.Rank) and ending.after.count > 1
    return Service(
        inputs[task], call, graph, split, text_probes, ranks=ranks, notes=(*ending.notes, *text_probes.notes)
    )


def _check_no_prompts(checkpoint: Checkpoint) -> None:
    """These change the text before the tokenizer sees it."""
    if checkpoint.encoder_config.get("default_prompt_name"):
        raise UsageError(
            f"{checkpoint.given} has a default prompt, which is not served without its weights. {_AS_TENSORS}"
        )
    if checkpoint.settings("sentence_bert_config.json").get("do_lower_case"):
        raise UsageError(
            f"{checkpoint.given} sets do_lower_case, which is not served without its weights. {_AS_TENSORS}"
        )


def _longest_text(repository: OnnxRepository, tokenizer: PreTrainedTokenizerBase, dtypes: dict[str, str]) -> int | None:
    """In tokens: the least that its files state, and no more than the graph takes."""
    checkpoint = repository.checkpoint
    stated = checkpoint.settings("sentence_bert_config.json").get("max_seq_length") or tokenizer.model_max_length
    positions = checkpoint.config.get("max_position_embeddings")
    if not isinstance(positions, int) or positions <= 0:
        return int(stated) if stated < 10**9 else None
    if stated <= positions - 2 or positions > probes.LONGEST:
        return int(min(stated, positions))
    # RoBERTa and its like reserve two positions, so the graph itself is asked.
    longest = int(min(stated, positions))
    text = " ".join(SENTENCES * longest)
    tokens = tokenizer(text, truncation=True, max_length=longest, return_token_type_ids=True, return_tensors="np")
    try:
        repository.graph(**graphs.for_graph(tokens, dtypes))
    except Exception:  # ONNX Runtime's classes share no base
        return positions - 2
    return longest


def _embedding(repository: OnnxRepository) -> _Ending:
    checkpoint = repository.checkpoint
    outputs = _outputs(repository)
    width = checkpoint.encoder_config.get("truncate_dim")
    if "sentence_embedding" in outputs:
        return _Ending(graphs.TakeEmbedding(width))
    output = next((name for name in _TOKEN_OUTPUTS if name in outputs), None)
    if not output:
        raise UsageError(
            f"{repository.file} gives {', '.join(outputs)}, and it is not clear which is the embedding. {_AS_TENSORS}"
        )
    if checkpoint.modules is None:
        note = "Its files name no pooling, so the embedding is the mean of the tokens, as in sentence-transformers."
        return _Ending(graphs.Pool(output, ["mean"], normalises=False, width=width), (note,))
    kinds = [kind.rpartition(".")[2] for kind in checkpoint.module_types]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UsageError(
            f"{checkpoint.given} has {', '.join(kinds[1:])} after its graph, which are not served. {_AS_TENSORS}"
        )
    modes = _pooling_modes(checkpoint, f"{checkpoint.modules[1]['path']}/config.json")
    return _Ending(graphs.Pool(output, modes, normalises="Normalize" in kinds, width=width))


def _pooling_modes(checkpoint: Checkpoint, file: str) -> list[str]:
    settings = checkpoint.settings(file)
    modes = settings.get("pooling_mode") or [mode for switch, mode in _POOLING_SWITCHES.items() if settings.get(switch)]
    if isinstance(modes, str):
        modes = [modes]
    if not modes or not set(modes) <= set(_POOLING_SWITCHES.values()):
        raise UsageError(f"{checkpoint.given} names no known pooling in {file}. {_AS_TENSORS}")
    return list(modes)


def _labels(repository: OnnxRepository) -> list[str]:
    logits = _outputs(repository).get("logits")
    if logits is None or len(logits.shape) != 2:
        raise UsageError(
            f"{repository.file} gives no logits for a whole text. Leave --task out, or name another graph."
        )
    names = repository.checkpoint.config.get("id2label") or {}
    count = logits.shape[1] if isinstance(logits.shape[1], int) else len(names) or 2
    return [names.get(str(number), f"LABEL_{number}") for number in range(count)]


def _classification(repository: OnnxRepository) -> _Ending:
    """As a pipeline ranks them."""
    labels = _labels(repository)
    problem = repository.checkpoint.config.get("problem_type")
    if problem == "regression":
        return _Ending(stages.Rank(labels, "none", len(labels)))
    if problem == "multi_label_classification" or len(labels) == 1:
        return _Ending(stages.Rank(labels, "sigmoid", len(labels)))
    return _Ending(stages.Rank(labels, "softmax", 1))


def _reranking(repository: OnnxRepository) -> _Ending:
    """With the activation that a CrossEncoder would take from these files."""
    checkpoint = repository.checkpoint
    usual = "Sigmoid" if len(_labels(repository)) == 1 else "Identity"
    stated = (
        checkpoint.encoder_config.get("activation_fn")
        or checkpoint.config.get("sentence_transformers", {}).get("activation_fn")
        or checkpoint.config.get("sbert_ce_default_activation_function")
    )
    activation = (stated or usual).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise UsageError(f"{checkpoint.given} has the activation {activation}, which is not served. {_AS_TENSORS}")
    return _Ending(graphs.Score(has_sigmoid=activation == "Sigmoid"))


_ENDINGS = {"embeddings": _embedding, "text-classification": _classification, "reranking": _reranking}
