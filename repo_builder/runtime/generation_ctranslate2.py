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

from .generation import Request, draw_alike, sampling_of
from .generation_facts import Facts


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
        """Beside a prompt of one token, it would take the rest of the others' prompts for new tokens."""
        lengths = {len(request.prompt) for request in requests}
        if self._facts.kind == "decoder" and 1 in lengths and len(lengths) > 1:
            return False
        return draw_alike(requests)

    def run(self, requests: Sequence[Request]) -> None:
        first = requests[0]
        options: dict[str, Any] = {"beam_size": 1}
        if first.asked.sampling is not None:
            sampling = sampling_of(first, self._config)
            options["sampling_temperature"] = max(sampling["temperature"], 1e-5)
            options["sampling_topk"] = min(sampling["top_k"], len(self._names))
            if sampling["top_p"] < 1:
                options["sampling_topp"] = sampling["top_p"]
        generate = self._transcribe if self._facts.kind == "speech" else self._write
        if first.asked.seed is None:
            generate(self._model, requests, options)
            return
        try:  # a thread reads the seed only once, so it takes a new one, and so a new model
            ctranslate2.set_random_seed(first.asked.seed % (2**32 - 1))
            generate(self._open(), requests, options)
        finally:
            ctranslate2.set_random_seed(secrets.randbits(31))

    def _named(self, tokens: Sequence[int]) -> list[str]:
        return [self._names[token] for token in tokens]

    def _banned(self) -> list[list[str]]:
        """As in transformers, an end token can be suppressed, but it is never a bad word."""
        ends = [[token] for token in self._facts.end_tokens]
        words = [word for word in self._config.get("bad_words_ids", ()) if word not in ends]
        words += [[token] for token in self._config.get("suppress_tokens", ()) if 0 <= token < len(self._names)]
        return [self._named(word) for word in words]

    def _write(self, model: Any, requests: Sequence[Request], options: dict[str, Any]) -> None:
        config = self._config

        def hand_over(step: Any) -> bool:
            request: Request = requests[step.batch_id]
            if "forced_eos_token_id" in config and len(request.tokens) == request.max_tokens - 1:
                return request.add(config["forced_eos_token_id"])
            return request.add(step.token_id)

        prompts = [self._named(request.prompt) for request in requests]
        # Only an encoder-decoder gets here with a min_length, which counts its start token.
        least = max(config.get("min_new_tokens", 0), config.get("min_length", 0) - 1)
        most = max(least, *(request.max_tokens for request in requests))
        options |= {
            "end_token": list(self._facts.end_tokens),
            "suppress_sequences": self._banned(),
            "repetition_penalty": config.get("repetition_penalty", 1),
            "no_repeat_ngram_size": config.get("no_repeat_ngram_size", 0),
            "callback": hand_over,
        }
        if self._facts.kind == "decoder":
            model.generate_batch(prompts, include_prompt_in_result=False, max_length=most, min_length=least, **options)
            return
        if "forced_bos_token_id" in config:
            options["target_prefix"] = [self._named([config["forced_bos_token_id"]])] * len(prompts)
        model.translate_batch(
            prompts, max_input_length=0, max_decoding_length=most, min_decoding_length=least, **options
        )

    def _transcribe(self, model: Any, requests: Sequence[Request], options: dict[str, Any]) -> None:
        """Its Whisper hands over no token until the batch has ended."""
        if "sampling_topp" in options:
            for request in requests:
                request.fail("CTranslate2's Whisper cannot apply top_p. Leave it out.", is_invalid=True)
            return
        heard = model.encode(ctranslate2.StorageView.from_array(np.stack([request.prompt for request in requests])))
        prompts = [list(self._facts.start_tokens) for _ in requests]
        if None in self._facts.start_tokens:
            known = self._config["lang_to_id"]
            for prompt, languages in zip(prompts, model.detect_language(heard), strict=True):
                prompt[prompt.index(None)] = known[next(name for name, _ in languages if name in known)]
        most = max(request.max_tokens for request in requests)
        options["max_length"] = max(2 * most, most + len(prompts[0]) - 1)  # it makes at most half of that
        options["suppress_tokens"] = self._config.get("suppress_tokens", [])
        for request, result in zip(requests, model.generate(heard, prompts, **options), strict=True):
            request.add_all([*result.sequences_ids[0], *self._facts.end_tokens])
