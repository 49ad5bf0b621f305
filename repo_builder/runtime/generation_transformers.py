"""Generation by transformers' own `generate`. Requests share a batch only where that changes no answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from .generation import EngineSetup, Request, draw_alike, hear_alike, looks_ahead, sampling_of

AUTO = {
    "decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}
#: What Whisper reads from its call's arguments, and not from a generation config.
_WHISPERS_ARGUMENTS = ("language", "task", "prompt_ids")


def generation_config(config: Mapping[str, object]) -> transformers.GenerationConfig:
    stated = {name: value for name, value in config.items() if name not in _WHISPERS_ARGUMENTS}
    return transformers.GenerationConfig(**stated)


def generate(
    model: transformers.PreTrainedModel,
    kind: str,
    config: Mapping[str, object],
    prompts: Sequence[Sequence[int]],
    **settings: object,
) -> Any:
    """Run the prompts as one batch. `model` has the `generation_config` that is made of `config`."""
    if kind == "speech":
        inputs = {"input_features": torch.tensor(np.stack(prompts), dtype=model.dtype, device=model.device)}
        settings = {name: config[name] for name in _WHISPERS_ARGUMENTS if name in config} | settings
        if "prompt_ids" in settings:
            settings["prompt_ids"] = torch.tensor(settings["prompt_ids"], device=model.device)
        settings.setdefault("force_unique_generate_call", True)
    else:
        inputs = _padded(prompts, "left" if kind == "decoder" else "right", model.device)
        if len(prompts) > 1:  # a row that has ended goes on with this token, and a config's own may be -1
            settings["pad_token_id"] = 0
    with torch.no_grad():
        return model.generate(**inputs, **settings)


def _padded(prompts: Sequence[Sequence[int]], side: str, device: torch.device) -> dict[str, torch.Tensor]:
    def batch(rows: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)

    tokens = [torch.tensor(prompt) for prompt in prompts]
    return {"input_ids": batch(tokens), "attention_mask": batch([torch.ones_like(row) for row in tokens])}


def _steered(request: Request, scores: torch.Tensor) -> torch.Tensor:
    """One row of a step's scores. A request that leaves no token to choose fails alone."""
    if request.done or not request.needs_scores:
        return scores
    try:
        return torch.from_numpy(request.steered(scores.float().cpu().numpy())).to(scores)
    except ValueError as error:
        request.fail(str(error), is_invalid=True)
        return scores


class Engine:
    batches_by_itself = False

    def __init__(self, setup: EngineSetup) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        stored = setup.stored
        self._setup = setup
        self._facts = setup.facts
        self._config = stored["config"]
        self._batches = stored["batches"]
        self._set_up_thread()
        torch.backends.cuda.matmul.allow_tf32 = stored["tf32"]
        torch.backends.cudnn.allow_tf32 = stored["tf32"]
        model = getattr(transformers, AUTO[setup.facts.kind]).from_pretrained(
            setup.folder / "model",
            dtype=stored["dtype"],
            trust_remote_code=stored["trust_code"],
            attn_implementation=stored["attention"],
        )
        self._model = model.eval().to("cpu" if setup.gpu is None else f"cuda:{setup.gpu}")
        self._model.generation_config = generation_config(self._config)

    def _set_up_thread(self) -> None:
        """torch keeps both of these for each thread. With the wrong device, every instance takes memory on GPU 0."""
        if self._setup.threads:
            torch.set_num_threads(self._setup.threads)
        if self._setup.gpu is not None:
            torch.cuda.set_device(self._setup.gpu)

    def can_share(self, requests: Sequence[Request]) -> bool:
        if self._batches == "none" or not draw_alike(requests) or not hear_alike(requests):
            return False
        if self._batches == "equal lengths" and len({len(request.prompt) for request in requests}) > 1:
            return False
        # That token is forced at the end of the batch, and not of each row.
        return "forced_eos_token_id" not in self._config or len({request.max_tokens for request in requests}) == 1

    def run(self, requests: Sequence[Request]) -> None:
        self._set_up_thread()
        self._check_tokens(requests)
        first = requests[0]
        sampling = sampling_of(first, self._config)
        settings: dict[str, object] = {
            "max_new_tokens": max(request.max_tokens for request in requests),
            "do_sample": sampling is not None,
        }
        if sampling:
            settings |= sampling._asdict()
        if first.options.language:
            settings["language"] = first.options.language
        if "stop_strings" in self._config:
            settings["tokenizer"] = self._setup.tokenizer
        if first.options.seed is not None:
            torch.manual_seed(first.options.seed)
        try:
            if first.is_recording:
                self._in_sequence(first, settings)
            elif looks_ahead(self._config):
                self._at_once(first, settings)
            else:
                self._step_by_step(requests, settings)
        finally:
            if first.options.seed is not None:  # or it would decide what the next requests draw
                torch.seed()

    def _check_tokens(self, requests: Sequence[Request]) -> None:
        """A tokenizer may have tokens that the model lacks. On a GPU, looking one up fails every later request too."""
        if self._facts.kind == "speech":
            return
        rows = getattr(self._model.get_input_embeddings(), "num_embeddings", None)
        highest = max(max(request.prompt) for request in requests)
        if rows is not None and highest >= rows:
            raise IndexError(f"the prompt has the token {highest}, and the model has only {rows} tokens")

    def _generate(
        self, requests: Sequence[Request], has_ended: Callable[..., torch.Tensor], settings: dict[str, object]
    ) -> torch.Tensor:
        """After each step, `has_ended` gets all the tokens so far, and says which rows have ended."""
        prompts = [request.prompt for request in requests]
        criteria = transformers.StoppingCriteriaList([has_ended])
        sequences: torch.Tensor = generate(
            self._model, self._facts.kind, self._config, prompts, stopping_criteria=criteria, **settings
        )
        return sequences

    def _step_by_step(self, requests: Sequence[Request], settings: dict[str, object]) -> None:
        def hand_over(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            latest = zip(requests, tokens[:, -1].tolist(), strict=True)
            return torch.tensor([request.add(token) for request, token in latest], device=tokens.device)

        def steer(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return torch.stack([_steered(request, row) for request, row in zip(requests, scores, strict=True)])

        if any(request.needs_scores for request in requests):
            settings = {**settings, "logits_processor": transformers.LogitsProcessorList([steer])}
        self._generate(requests, hand_over, settings)

    def _in_sequence(self, request: Request, settings: dict[str, object]) -> None:
        """Whisper goes through the audio by its own timestamps, and gives the tokens of all its passes."""

        def before_a_pass(_progress: object) -> None:
            if request.replies.is_cancelled():
                raise RuntimeError("the request was cancelled")

        settings = {**settings, "force_unique_generate_call": False, "monitor_progress": before_a_pass}
        (request.tokens,) = generate(self._model, self._facts.kind, self._config, [request.prompt], **settings).tolist()

    def _at_once(self, request: Request, settings: dict[str, object]) -> None:
        """For a search, whose tokens are known only when it has ended."""
        if request.needs_scores:
            name = request.options.scored_fields[0]
            request.fail(f"the model searches ahead, so it cannot take {name}. Leave it out.", is_invalid=True)
            return

        def is_cancelled(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.full((len(tokens),), request.replies.is_cancelled(), device=tokens.device)

        (sequence,) = self._generate([request], is_cancelled, settings).tolist()
        request.add_all(sequence[request.facts.before(len(request.prompt)) :])
