"""Generation by transformers' own `generate`. Requests share a batch only where that changes no answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .generation import Request, draw_alike, looks_ahead, sampling_of
from .generation_facts import Facts

AUTO = {
    "decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}
#: What Whisper reads from its call's arguments, and not from a generation config.
_WHISPERS_ARGUMENTS = ("language", "task", "prompt_ids")


def generation_config(config: Mapping[str, Any]) -> Any:
    stated = {name: value for name, value in config.items() if name not in _WHISPERS_ARGUMENTS}
    return transformers.GenerationConfig(**stated)


def generate(model: Any, kind: str, config: Mapping[str, Any], prompts: Sequence[Any], **settings: Any) -> Any:
    """`model` has the `generation_config` that is made of `config`."""
    if kind == "speech":
        inputs = {"input_features": torch.tensor(np.stack(prompts), dtype=model.dtype, device=model.device)}
        settings |= {name: config[name] for name in _WHISPERS_ARGUMENTS if name in config}
        if "prompt_ids" in settings:
            settings["prompt_ids"] = torch.tensor(settings["prompt_ids"], device=model.device)
        settings["force_unique_generate_call"] = True
    else:
        side = "left" if kind == "decoder" else "right"
        rows = {"input_ids": list(map(torch.tensor, prompts))}
        rows["attention_mask"] = list(map(torch.ones_like, rows["input_ids"]))
        pad = torch.nn.utils.rnn.pad_sequence
        inputs = {name: pad(own, True, padding_side=side).to(model.device) for name, own in rows.items()}
        if len(prompts) > 1:  # a row that has ended goes on with this token, and a config's own may be -1
            settings["pad_token_id"] = 0
    with torch.no_grad():
        return model.generate(**inputs, **settings)


class Engine:
    batches_by_itself = False

    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, Any],
        facts: Facts,
        tokenizer: Any,
        parameters: Mapping[str, str],
        gpu: int | None,
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._threads = int(parameters.get("INTRA_OP_THREAD_COUNT", 0))
        if self._threads:
            torch.set_num_threads(self._threads)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._facts, self._tokenizer = facts, tokenizer
        self._config, self._batches = stored["config"], stored["batches"]
        settings = {"dtype": stored["dtype"], "trust_remote_code": stored["trust_code"]}
        settings["attn_implementation"] = stored["attention"]
        self._model = getattr(transformers, AUTO[facts.kind]).from_pretrained(folder / "model", **settings).eval()
        self._model.to("cpu" if gpu is None else f"cuda:{gpu}")
        self._model.generation_config = generation_config(self._config)

    def can_share(self, requests: Sequence[Request]) -> bool:
        if self._batches == "none" or not draw_alike(requests):
            return False
        if self._batches == "equal lengths" and len({len(request.prompt) for request in requests}) > 1:
            return False
        # That token is forced at the end of the batch, and not of each row.
        return "forced_eos_token_id" not in self._config or len({request.max_tokens for request in requests}) == 1

    def run(self, requests: Sequence[Request]) -> None:
        if self._threads:  # the count is by thread
            torch.set_num_threads(self._threads)
        first = requests[0]
        settings: dict[str, Any] = {"max_new_tokens": max(request.max_tokens for request in requests)}
        settings["do_sample"] = first.asked.sampling is not None
        if settings["do_sample"]:
            settings |= sampling_of(first, self._config)
        if "stop_strings" in self._config:
            settings["tokenizer"] = self._tokenizer
        if first.asked.seed is not None:
            torch.manual_seed(first.asked.seed)
        try:
            if looks_ahead(self._config):
                self._at_once(first, settings)
            else:
                self._step_by_step(requests, settings)
        finally:
            if first.asked.seed is not None:  # or it would decide what the next requests draw
                torch.seed()

    def _generate(self, requests: Sequence[Request], criterion: Any, settings: dict[str, Any]) -> Any:
        prompts, criteria = [request.prompt for request in requests], transformers.StoppingCriteriaList([criterion])
        return generate(self._model, self._facts.kind, self._config, prompts, stopping_criteria=criteria, **settings)

    def _step_by_step(self, requests: Sequence[Request], settings: dict[str, Any]) -> None:
        def hand_over(tokens: Any, *_: Any, **__: Any) -> Any:
            latest = zip(requests, tokens[:, -1].tolist(), strict=True)
            return torch.tensor([request.add(token) for request, token in latest], device=tokens.device)

        self._generate(requests, hand_over, settings)

    def _at_once(self, request: Request, settings: dict[str, Any]) -> None:
        def is_cancelled(tokens: Any, *_: Any, **__: Any) -> Any:
            return torch.full((len(tokens),), request.replies.is_cancelled(), device=tokens.device)

        (sequence,) = self._generate([request], is_cancelled, settings).tolist()
        request.add_all(sequence[self._facts.before(len(request.prompt)) :])
