"""The task of a zero-shot pipeline, whose labels come with each request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input, LoadedModel, Title
from repo_builder.runtime import hub_calls as calls
from repo_builder.runtime import hub_networks as networks
from repo_builder.runtime.hub_zero_shot import AskPipeline, Defaults, PairWithLabels, RankLabels
from repo_builder.runtime.request_limits import Content
from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.sources.hub import contents, limits, padding, pipelines, probes
from repo_builder.sources.hub.service import TEXT, Service, Split

if TYPE_CHECKING:
    from transformers import Pipeline

_USUAL_TEMPLATE = "This example is {}."  # the pipeline's
_OTHER_TEMPLATE = "It is about {}"
_MADE_UP_LABELS = ("travel", "money and prices", "science")
_SETTINGS = (
    Input("candidate_labels", "str", (-1, -1), required=False, is_setting=True),
    Input("hypothesis_template", "str", (-1,), required=False, is_setting=True),
    Input("multi_label", "bool", (-1,), required=False, is_setting=True),
)
_Sample = tuple[object, Arrays, object]  # its title, its tensors and its label


def service_of(pipeline: Pipeline) -> Service:
    if pipeline.model.config.num_labels < 2:
        raise UsageError("zero-shot classification needs a model that tells entailment from contradiction. Choose one.")
    settings = pipelines.settings_of(pipeline)
    defaults = Defaults(
        list(settings.get("candidate_labels", ())),
        settings.get("hypothesis_template", _USUAL_TEMPLATE),
        bool(settings.get("multi_label")),
    )
    tokenizer = pipeline.tokenizer
    capacity = limits.capacity(pipeline.model)

    def split() -> Split:
        pipelines.allow_settings(pipeline, [spec.name for spec in _SETTINGS])
        rows = pipelines.row_tokeniser(pipeline, {"truncation": "only_first"}, capacity, {})
        before = PairWithLabels(rows, defaults)
        network = networks.Entail(pipeline.model)
        pipelines.check_padding(Split(partial(_with_made_up_labels, before), network), padding.TEXTS, pipeline.model)
        # Only the text is ever cut, and at its end, as a text with no pair is.
        long_texts = contents.long_texts(tokenizer, {"truncation": True}, capacity)
        return Split(before, network, RankLabels(pipeline.entailment_id), admit=before, long_texts=long_texts)

    text_probes = pipelines.text_probes(pipeline, capacity, tokenizer.model_max_length)
    notes = list(text_probes.notes)
    if pipeline.entailment_id == -1:
        notes.append("None of its labels is named entailment, so the last is taken for that, as in its pipeline.")
    return Service(
        (TEXT, *_SETTINGS),
        AskPipeline(calls.PipelineCall(pipeline), defaults),
        pipeline.model,
        split,
        partial(_probes, text_probes),
        ranks=True,
        notes=tuple(notes),
        contents={"candidate_labels": Content("text", is_labels=True)},
        complete=partial(_complete, defaults),
        sample_rows=1,  # each may have another number of labels
    )


def _with_made_up_labels(before: PairWithLabels, texts: list[str]) -> Arrays:
    return before(texts, np.array([_MADE_UP_LABELS] * len(texts), object))


def _probes(text_probes: probes.TextProbes, row: Arrays) -> Iterator[probes.Titled]:
    def asking(*labels: str, multi_label: bool = False) -> Arrays:
        names = np.array([[label.encode() for label in labels]], object)
        return {"text": row["text"], "candidate_labels": names, "multi_label": np.array([multi_label])}

    yield from text_probes(asking(*_MADE_UP_LABELS[:2]))
    yield "one label", asking("travel")
    yield "twelve labels", asking(*(f"topic {number}" for number in range(12)))
    yield (
        "a label that holds braces, a comma or a special token",
        asking("{0}", "a, b", text_probes.tokenizer.sep_token or ""),
    )
    yield "multi_label in one row of two", join([asking(*_MADE_UP_LABELS), asking(*_MADE_UP_LABELS, multi_label=True)])


def _complete(defaults: Defaults, loaded_model: LoadedModel) -> LoadedModel:
    """With labels in each sample that needs them, and with twins of the first that show what a request may vary."""

    def samples() -> Iterator[_Sample]:
        for number, (title, tensors, label) in enumerate(_in_shape(loaded_model.samples.loader, defaults)):
            yield title, tensors, label
            if number == 0:
                for words, twin in _twins(tensors, defaults):
                    yield Title(f"{title} {words}"), twin, label

    return loaded_model.with_loader(samples())


def _in_shape(samples: Iterable[_Sample], defaults: Defaults) -> Iterator[_Sample]:
    """A sample may give one value of a setting for all its rows."""
    for title, given, label in samples:
        tensors = dict(given)
        rows = len(given["text"])
        if "candidate_labels" in given:
            tensors["candidate_labels"] = _table(_lists_of_labels(given["candidate_labels"]), rows, title)
        elif not defaults.labels:
            tensors["candidate_labels"] = _table([list(_MADE_UP_LABELS)], rows, title)
        if "hypothesis_template" in given:
            tensors["hypothesis_template"] = np.resize(given["hypothesis_template"], rows)
        if "multi_label" in given:
            tensors["multi_label"] = np.resize(given["multi_label"], rows).astype(bool)
        yield title, tensors, label


def _lists_of_labels(given: Array) -> list[list[str]]:
    """As in a pipeline, a single string holds the labels between commas."""
    lists = given.tolist()
    if all(isinstance(item, str) for item in lists):
        lists = [lists]
    return [_between_commas(labels[0]) if len(labels) == 1 else labels for labels in lists]


def _between_commas(text: str) -> list[str]:
    return [label.strip() for label in text.split(",") if label.strip()]


def _table(lists: list[list[str]], rows: int, title: object) -> Array:
    if len(lists) == 1:
        lists = lists * rows
    if len(lists) != rows or len(set(map(len, lists))) > 1:
        raise UsageError(f"the rows of {title} have different numbers of labels. Give each as a sample of its own.")
    return np.array(lists, object)


def _twins(sample: Arrays, defaults: Defaults) -> Iterator[tuple[str, Arrays]]:
    text = sample["text"]
    labels = sample.get("candidate_labels", np.array([defaults.labels] * len(text), object))
    bare = {"text": text} if defaults.labels else {"text": text, "candidate_labels": labels}
    yield "with no settings", bare
    other_labels = labels[:, :-1] if labels.shape[1] > 2 else np.insert(labels, 0, "something else", axis=1)
    yield (
        "with other labels and settings",
        {
            "text": text,
            "candidate_labels": other_labels,
            "hypothesis_template": np.array([_OTHER_TEMPLATE] * len(text), object),
            "multi_label": np.full(len(text), not defaults.multi_label),
        },
    )
