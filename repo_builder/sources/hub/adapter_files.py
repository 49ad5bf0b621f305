"""A PEFT adapter in a folder or on the Hub, and the base model that it names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repo_builder.errors import RepoBuilderError, UsageError
from repo_builder.options import ModelOptions
from repo_builder.options.values import HUB
from repo_builder.sources.hub import task_choice
from repo_builder.sources.hub.checkpoints import ADAPTER_CONFIG, Checkpoint, checkpoint_of

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "FEATURE_EXTRACTION": "embeddings",
}
_PREFIX = "base_model.model."  # of each saved weight's name
#: The last layer of a classifier, which has a row for each label.
_HEAD = re.compile(r"(classifier(\.1|\.out_proj)?|score|classification_head\.out_proj)\.weight")


@dataclass(frozen=True)
class Adapter:
    checkpoint: Checkpoint
    base: Checkpoint
    shapes: Mapping[str, tuple[int, ...]]  # of its weights, by their saved names

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Adapter:
        from peft.utils import load_peft_weights

        base = _base_of(checkpoint)
        weights = load_peft_weights(checkpoint.name, device="cpu", revision=checkpoint.revision)
        return cls(checkpoint, base, {name: tuple(weight.shape) for name, weight in weights.items()})

    def task(self, stated: str | None) -> str:
        """The one that it was trained for, or else its base model's."""
        trained = _TASKS.get(self.checkpoint.adapter.get("task_type") or "")
        if stated or not trained or task_choice.saved_task(self.base) or task_choice.has_towers(self.base):
            return task_choice.chosen_task(self.base, stated)
        is_regression = self.checkpoint.config.get("problem_type") == "regression"
        if trained == "text-classification" and self._label_count() == 1 and not is_regression:
            return "reranking"
        return trained

    def _label_count(self) -> int | None:
        heads = (shape for name, shape in self.shapes.items() if _HEAD.fullmatch(name.removeprefix(_PREFIX)))
        return next((shape[0] for shape in heads), None)

    def head_settings(self) -> dict[str, Any]:
        """What loads the base model with a head for the adapter's labels. PEFT itself saves no names for those."""
        count = self._label_count()
        if count is None:
            return {}
        settings: dict[str, Any] = {"ignore_mismatched_sizes": True}
        own = self.checkpoint.config
        if len(own.get("id2label") or ()) == count:
            names = {int(number): name for number, name in own["id2label"].items()}
            settings |= {"id2label": names, "label2id": {name: number for number, name in names.items()}}
        elif len(self.base.config.get("id2label") or ()) != count:
            settings["num_labels"] = count
        if own.get("problem_type"):
            settings["problem_type"] = own["problem_type"]
        return settings

    def holds(self, weight: str) -> bool:
        """Whether it has a value of its own for this weight of the base model."""
        return _PREFIX + weight in self.shapes

    def put_on(self, model: PreTrainedModel, options: ModelOptions) -> PeftModel:
        import peft

        checkpoint = self.checkpoint
        rows = self._embedding_rows(model, options)
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        adapted = peft.PeftModel.from_pretrained(
            model, checkpoint.name, revision=checkpoint.revision, torch_device="cpu"
        )
        # PEFT only warns of these, and leaves the layers as the base model has them.
        expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if missing := expected.keys() - self.shapes.keys():
            raise UsageError(
                f"{checkpoint.given} has no weights for {min(missing).removeprefix(_PREFIX)}, so it was not trained "
                f"on a {type(model).__name__}. Name its task with --task, or load it in get_model()."
            )
        return adapted

    def _embedding_rows(self, model: PreTrainedModel, options: ModelOptions) -> int | None:
        """The size of the vocabulary that it was trained with, if that is not the base model's."""
        import transformers

        if model.main_input_name not in ("input_ids", "input_features") or task_choice.embeds_both(model):
            return None
        table = model.get_input_embeddings()
        size: int = table.weight.shape[0]
        for place, module in model.named_modules(remove_duplicate=False):
            saved = self.shapes.get(f"{_PREFIX}{place}.weight") or self.shapes.get(
                f"{_PREFIX}{place}.base_layer.weight"
            )
            if module is table and saved:
                return saved[0] if saved[0] != size else None
        if not self.checkpoint.has_tokenizer:
            return None
        settings = {"revision": self.checkpoint.revision, "trust_remote_code": options.trust_code}
        tokens = len(transformers.AutoTokenizer.from_pretrained(self.checkpoint.name, **settings))
        if tokens > size:
            raise UsageError(
                f"{self.checkpoint.given} has {tokens} tokens, and embeddings for only {size} of them. Save it again "
                "with save_embedding_layers=True."
            )
        return None


def _base_of(checkpoint: Checkpoint) -> Checkpoint:
    name = checkpoint.adapter.get("base_model_name_or_path")
    advice = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}, or load it in get_model()."
    if not name:
        raise UsageError(f"{checkpoint.given} is an adapter that names no base model. {advice}")
    if Path(name).is_dir():
        return checkpoint_of(Path(name).absolute())
    if name.startswith(("/", ".")):
        raise UsageError(f"{checkpoint.given} adapts {name}, which does not exist. {advice}")
    revision = checkpoint.adapter.get("revision")
    try:
        return checkpoint_of(f"{HUB}{name}@{revision}" if revision else f"{HUB}{name}")
    except RepoBuilderError as error:
        raise type(error)(f"{checkpoint.given} is an adapter, and needs its base model: {error}") from error
