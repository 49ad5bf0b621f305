"""Zero-shot classification, in which a text is paired with a hypothesis for each label. These are pickled by value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .hub_calls import PipelineCall
    from .hub_stages import TokeniseRows
    from .structure import Array, Arrays


@dataclass(frozen=True)
class Question:
    """One row of a request."""

    text: str
    labels: list[str]
    template: str
    multi_label: bool


@dataclass(frozen=True)
class Defaults:
    """The pipeline's own settings, for a request that leaves one out."""

    labels: list[str]
    template: str
    multi_label: bool

    def questions(
        self, text: Sequence[str], labels: Array | None, templates: Sequence[str] | None, multi_label: Array | None
    ) -> list[Question]:
        questions = []
        for row, words in enumerate(text):
            question = Question(
                words,
                self.labels if labels is None else list(labels[row]),
                self.template if templates is None else _checked(templates[row]),
                self.multi_label if multi_label is None else bool(multi_label[row]),
            )
            if not question.text or not question.labels:
                raise ValueError("each row needs a text, and at least one of candidate_labels")
            questions.append(question)
        return questions


def _checked(template: str) -> str:
    """Python's formatting could do far more with a client's template, such as pad a label to a gigabyte."""
    around = template.replace("{}", "", 1)
    if around == template or "{" in around or "}" in around:
        raise ValueError("hypothesis_template must have one {} where the label goes, and no other braces")
    return template


def _columns(labels: Sequence[Sequence[str]], scores: Sequence[Any]) -> Arrays:
    """From each row's labels and scores, best first."""
    names = np.array(labels, object)
    values = np.array(scores, np.float32)
    return {"label": names[:, 0], "score": values[:, 0], "labels": names, "scores": values}


class AskPipeline:
    """The pipeline's own call, for each row alone."""

    def __init__(self, call: PipelineCall, defaults: Defaults) -> None:
        self.call = call
        self.defaults = defaults

    def __call__(
        self,
        text: Sequence[str],
        candidate_labels: Array | None = None,
        hypothesis_template: Sequence[str] | None = None,
        multi_label: Array | None = None,
    ) -> Arrays:
        answers = [
            self.call.answer(
                row.text, candidate_labels=row.labels, hypothesis_template=row.template, multi_label=row.multi_label
            )
            for row in self.defaults.questions(text, candidate_labels, hypothesis_template, multi_label)
        ]
        return _columns([answer["labels"] for answer in answers], [answer["scores"] for answer in answers])


class PairWithLabels:
    """Its tensors have the axes row, label and token. `names` and `is_multi_label` are for `RankLabels`."""

    def __init__(self, rows: TokeniseRows, defaults: Defaults) -> None:
        self.rows = rows
        self.defaults = defaults

    def __call__(
        self,
        text: Sequence[str],
        candidate_labels: Array | None = None,
        hypothesis_template: Sequence[str] | None = None,
        multi_label: Array | None = None,
    ) -> Arrays:
        questions = self.defaults.questions(text, candidate_labels, hypothesis_template, multi_label)
        premises = [row.text for row in questions for _ in row.labels]
        hypotheses = [row.template.format(label) for row in questions for label in row.labels]
        tokens = self.rows(premises, hypotheses)
        return {
            **{name: tensor.reshape(len(questions), -1, tensor.shape[1]) for name, tensor in tokens.items()},
            "names": np.array([row.labels for row in questions], object),
            "is_multi_label": np.array([row.multi_label for row in questions]),
        }


class RankLabels:
    """`entailment` is the column of the logits that says a text bears its hypothesis out."""

    def __init__(self, entailment: int) -> None:
        self.entailment = entailment
        self.contradiction = -1 if entailment == 0 else 0

    def __call__(self, logits: Array, names: Array, is_multi_label: Array) -> Arrays:
        labels = []
        scores = []
        for row, row_names, is_multi in zip(logits, names, is_multi_label, strict=True):
            chances = self._chances(row, each_alone=is_multi or len(row) == 1)
            order = chances.argsort()[::-1]
            labels.append([row_names[place] for place in order])
            scores.append(chances[order])
        return _columns(labels, scores)

    def _chances(self, logits: Array, *, each_alone: bool) -> Array:
        """A label competes with its own contradiction, or else with the other labels."""
        entailed = logits[:, self.entailment]
        rivals = np.logaddexp.reduce(entailed)
        if each_alone:
            rivals = np.logaddexp(entailed, logits[:, self.contradiction])
        chances: Array = np.exp(entailed - rivals)
        return chances
