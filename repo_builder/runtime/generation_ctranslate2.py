"""Generation by CTranslate2."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from .generation import Facts, Request


class Engine:
    batches_by_itself = False

    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, Any],
        facts: Facts,
        _: Any,
        parameters: Mapping[str, str],
        gpu: int | None,
    ) -> None:
        kinds = {"decoder": ctranslate2.Generator, "encoder-decoder": ctranslate2.Translator}
        self._open = partial(
            kinds.get(facts.kind, ctranslate2.models.Whisper),
            str(folder / "model"),
            "cpu" if gpu is None else "cuda",
            device_index=gpu or 0,
            compute_type=stored["dtype"],
            intra_threads=int(parameters.get("INTRA_OP_THREAD_COUNT", 0)),
        )
        self._facts, self._config, self._model = facts, stored["config"], self._open()
        # It takes tokens by name, and the tokenizer has none for the rows that pad a model's table.
        self._names = json.loads(next((folder / "model").glob("*vocabulary.json")).read_bytes())

    def can_share(self, requests: Sequence[Request]) -> bool:
        """A batch has one temperature and one stream of random numbers."""
        alike = len({(request.temperature, request.temperature and request.top_p) for request in requests}) == 1
        return alike and all(request.seed is None for request in requests)

    def run(self, requests: Sequence[Request]) -> None:
        first, config, model = requests[0], self._config, self._model
        options = {"beam_size": 1, "repetition_penalty": config.get("repetition_penalty", 1)}
        options["no_repeat_ngram_size"] = config.get("no_repeat_ngram_size", 0)
        if first.temperature:
            options |= {"sampling_topk": 0, "sampling_temperature": max(first.temperature, 1e-5)}
        try:
            if first.seed is not None:  # a thread reads the seed only once, so it takes a new one, and so a new model
                ctranslate2.set_random_seed(first.seed % (2**32 - 1))
                model = self._open()
            (self._transcribe if self._facts.kind == "speech" else self._write)(model, requests, options)
        finally:
            if first.seed is not None:
                ctranslate2.set_random_seed(secrets.randbits(31))

    def _named(self, tokens: Sequence[int]) -> list[str]:
        return [self._names[token] for token in tokens]

    def _write(self, model: Any, requests: Sequence[Request], options: dict[str, Any]) -> None:
        config, prompts = self._config, [self._named(request.prompt) for request in requests]
        banned = [*([token] for token in config.get("suppress_tokens", ())), *config.get("bad_words_ids", ())]
        most, least = max(request.max_tokens for request in requests), config.get("min_new_tokens", 0)
        # Where a prompt of one token leaves nothing to read ahead, the others' prompts come back too.
        echoes = self._facts.kind == "decoder" and min(map(len, prompts)) == 1
        echoed = [(len(prompt) - 1) * echoes for prompt in prompts]
        options |= {
            "end_token": list(self._facts.end_tokens) or [len(self._names)],
            "suppress_sequences": [
                self._named(tokens) for tokens in banned if tokens not in ([t] for t in self._facts.end_tokens)
            ],
            "sampling_topp": requests[0].top_p if requests[0].temperature else 1,
            "callback": lambda step: step.step >= echoed[step.batch_id] and requests[step.batch_id].add(step.token_id),
        }
        if self._facts.kind == "decoder":
            lengths = {"max_length": most + max(echoed), "min_length": least}
            model.generate_batch(prompts, include_prompt_in_result=False, **lengths, **options)
            return
        forced = self._named([config["forced_bos_token_id"]] if "forced_bos_token_id" in config else [])
        least = max(least, config.get("min_length", 0) - 1)
        lengths = {"max_input_length": 0, "max_decoding_length": max(most, least), "min_decoding_length": least}
        model.translate_batch(prompts, [forced] * len(prompts) if forced else None, **lengths, **options)

    def _transcribe(self, model: Any, requests: Sequence[Request], options: dict[str, Any]) -> None:
        """Its Whisper hands over no token until the batch has ended."""
        config = self._config
        heard = model.encode(ctranslate2.StorageView.from_array(np.stack([request.prompt for request in requests])))
        start, end = config["decoder_start_token_id"], config["no_timestamps_token_id"]
        prompts = [[start, *config["language_and_task"], end] for _ in requests]
        if None in config["language_and_task"]:
            for prompt, languages in zip(prompts, model.detect_language(heard), strict=True):
                prompt[1] = config["lang_to_id"][next(name for name, _ in languages if name in config["lang_to_id"])]
        most = max(request.max_tokens for request in requests)  # it makes at most half of its max_length
        options |= {"suppress_tokens": config.get("suppress_tokens", []), "max_length": 2 * most + len(prompts[0])}
        for request, result in zip(requests, model.generate(heard, prompts, **options), strict=True):
            any(map(request.add, result.sequences_ids[0]))
