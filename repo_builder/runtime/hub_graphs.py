"""The stages around an ONNX graph that comes with its tokenizer, and their judge. These are pickled by value."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from .hub_stages import TokeniseRows
    from .structure import Array, Arrays


def for_graph(tokens: Mapping[str, Array], dtypes: Mapping[str, str]) -> Arrays:
    """Those of a tokenizer's tensors that the graph takes, in its own types."""
    return {name: tokens[name].astype(dtype) for name, dtype in dtypes.items()}


class TokeniseForGraph:
    def __init__(self, rows: TokeniseRows, dtypes: Mapping[str, str]) -> None:
        self.rows = rows
        self.dtypes = dict(dtypes)

    def __call__(self, text: Sequence[str], text_pair: Sequence[str] | None = None) -> Arrays:
        return for_graph(self.rows(text, text_pair), self.dtypes)


class RunGraph:
    """Each text goes through the tokenizer, ONNX Runtime and `after` alone, so no padding is in its answer."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        settings: Mapping[str, object],
        graph: Callable[..., Arrays],
        dtypes: Mapping[str, str],
        after: Callable[..., Any],
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = {**settings, "return_attention_mask": True, "return_tensors": "np"}
        self.graph = graph
        self.dtypes = dict(dtypes)
        self.after = after

    def __call__(self, text: Sequence[str], text_pair: Sequence[str] | None = None) -> dict[str, object]:
        pairs = [None] * len(text) if text_pair is None else text_pair
        rows = [self._answer(first, second) for first, second in zip(text, pairs, strict=True)]
        return {name: _joined([row[name] for row in rows]) for name in rows[0]}

    def _answer(self, text: str, text_pair: str | None) -> Any:
        tokens = self.tokenizer(text, text_pair, **self.settings)
        if not tokens["input_ids"].size:
            raise ValueError("the text has no tokens")
        known = {"attention_mask": tokens["attention_mask"], **self.graph(**for_graph(tokens, self.dtypes))}
        taken = inspect.signature(self.after).parameters
        return self.after(**{name: value for name, value in known.items() if name in taken})


def _joined(rows: Sequence[Any]) -> object:
    if isinstance(rows[0], list):  # of labels
        return [item for row in rows for item in row]
    return np.concatenate(rows)


class TakeEmbedding:
    """For a graph that pools by itself. It keeps the first `width` values."""

    def __init__(self, width: int | None) -> None:
        self.width = width

    def __call__(self, sentence_embedding: Array) -> Arrays:
        return {"embedding": sentence_embedding[:, : self.width].astype(np.float32)}


class Pool:
    """sentence-transformers' Pooling and Normalize, on rows that are padded on the right."""

    def __init__(self, output: str, modes: Sequence[str], normalises: bool, width: int | None) -> None:
        self.output = output
        self.modes = list(modes)
        self.normalises = normalises
        self.width = width

    def __call__(
        self, attention_mask: Array, last_hidden_state: Array | None = None, token_embeddings: Array | None = None
    ) -> Arrays:
        tokens = np.asarray(last_hidden_state if self.output == "last_hidden_state" else token_embeddings, np.float32)
        rows = []
        for vectors, length in zip(tokens, attention_mask.sum(1).astype(int), strict=True):
            rows.append(np.concatenate([_pooled(vectors[:length], mode) for mode in self.modes]))
        embedding = np.stack(rows).astype(np.float32)
        if self.normalises:
            embedding /= np.maximum(np.linalg.norm(embedding, axis=1, keepdims=True), 1e-12)
        return {"embedding": embedding[:, : self.width]}


def _pooled(vectors: Array, mode: str) -> Any:
    if mode == "cls":
        return vectors[0]
    if mode == "lasttoken":
        return vectors[-1]
    if mode == "max":
        return vectors.max(0)
    if mode == "mean_sqrt_len_tokens":
        return vectors.sum(0) / np.sqrt(len(vectors))
    if mode == "weightedmean":
        return np.average(vectors, 0, weights=np.arange(1, len(vectors) + 1))
    return vectors.mean(0)


class Score:
    """A reranker's, with a column for each label if there are several."""

    def __init__(self, has_sigmoid: bool) -> None:
        self.has_sigmoid = has_sigmoid

    def __call__(self, logits: Array) -> Arrays:
        scores = logits.astype(np.float32)
        if self.has_sigmoid:
            with np.errstate(over="ignore"):
                scores = 1 / (1 + np.exp(-scores))
        if scores.shape[1] == 1:
            return {"score": scores[:, 0]}
        return {"score": scores}
