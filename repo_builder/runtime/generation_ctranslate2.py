"""Generation by CTranslate2."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence

import ctranslate2
import numpy as np
from numpy.typing import NDArray

from . import generation_stepwise
from .generation import EngineSetup, Request, draw_alike, hear_alike, sampling_of
from .generation_cuda import GPU_TOP_K, load_cublas

#: It multiplies the scores by 1 / temperature in their own type, which must not overflow.
_COLDEST, _COLDEST_IN_FLOAT16 = 1e-5, 1e-2


class Engine:
    batches_by_itself = False

    def __init__(self, setup: EngineSetup) -> None:
        self._setup = setup
        self._facts = setup.facts
        self._config = setup.stored["config"]
        if setup.gpu is not None:
            load_cublas()
        self._model: ctranslate2.Generator | None = self._open()
        # It takes tokens by name, and the tokenizer has none for the rows that pad a model's table.
        vocabulary = next((setup.folder / "model").glob("*vocabulary.json"))
        self._names: list[str] = json.loads(vocabulary.read_bytes())

    def _open(self) -> ctranslate2.Generator | ctranslate2.Translator | ctranslate2.models.Whisper:
        setup = self._setup
        classes = {
            "decoder": ctranslate2.Generator,
            "encoder-decoder": ctranslate2.Translator,
            "speech": ctranslate2.models.Whisper,
        }
        return classes[setup.facts.kind](
            str(setup.folder / "model"),
            "cpu" if setup.gpu is None else "cuda",
            device_index=setup.gpu or 0,
            compute_type=setup.stored["dtype"],
            intra_threads=setup.threads,
        )

    def _loaded(self) -> ctranslate2.Generator | ctranslate2.Translator | ctranslate2.models.Whisper:
        if self._model is None:
            self._model = self._open()
        return self._model

    def can_share(self, requests: Sequence[Request]) -> bool:
        """Beside a prompt of one token, it would take the rest of the others' prompts for new tokens."""
        lengths = {len(request.prompt) for request in requests}
        if self._facts.kind == "decoder" and 1 in lengths and len(lengths) > 1:
            return False
        return draw_alike(requests) and hear_alike(requests) and not any(request.needs_scores for request in requests)

    def run(self, requests: Sequence[Request]) -> None:
        if requests[0].needs_scores:
            generation_stepwise.write(requests[0], self._config, self._scores_after)
            return
        options = self._search_options(requests[0])
        generate = self._transcribe if self._facts.kind == "speech" else self._write
        seed = requests[0].options.seed
        if seed is None:
            generate(self._loaded(), requests, options)
            return
        # A model's thread reads the seed only once, so a seed needs a model of its own.
        if self._setup.gpu is not None:
            self._model = None  # a GPU may have no room for two
        try:
            ctranslate2.set_random_seed(seed % (2**32 - 1))
            generate(self._open(), requests, options)
        finally:
            ctranslate2.set_random_seed(secrets.randbits(31))

    def _scores_after(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """It cannot be steered between two steps, so each step reads the whole text again."""
        (result,) = self._loaded().generate_batch(
            [self._named(tokens)], max_length=1, include_prompt_in_result=False, end_token=[], return_logits_vocab=True
        )
        logits = result.logits[0][0].to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)
        return np.array(logits).ravel()

    def _search_options(self, request: Request) -> dict[str, object]:
        options: dict[str, object] = {"beam_size": 1}
        sampling = sampling_of(request, self._config)
        if sampling is None:
            return options
        if self._setup.stored["dtype"] in ("float16", "int8_float16") and sampling.temperature < _COLDEST_IN_FLOAT16:
            return options  # the best token has all but the whole chance
        options["sampling_temperature"] = max(sampling.temperature, _COLDEST)
        if sampling.top_p < 1:
            options["sampling_topp"] = sampling.top_p
        top_k = sampling.top_k if sampling.top_k < len(self._names) else 0  # 0 keeps every token
        ranks_tokens = top_k > 0 or sampling.top_p < 1
        if ranks_tokens and self._setup.gpu is not None and (top_k or len(self._names)) > GPU_TOP_K:
            top_k = GPU_TOP_K
        options["sampling_topk"] = top_k
        return options

    def _named(self, tokens: Sequence[int]) -> list[str]:
        return [self._names[token] for token in tokens]

    def _banned(self) -> list[list[str]]:
        """As in transformers, an end token can be suppressed, but it is never a bad word."""
        ends = [[token] for token in self._facts.end_tokens]
        words = [word for word in self._config.get("bad_words_ids", ()) if word not in ends]
        words += [[token] for token in self._config.get("suppress_tokens", ()) if 0 <= token < len(self._names)]
        return [self._named(word) for word in words]

    def _write(
        self,
        model: ctranslate2.Generator | ctranslate2.Translator,
        requests: Sequence[Request],
        options: dict[str, object],
    ) -> None:
        config = self._config

        def hand_over(step: ctranslate2.GenerationStepResult) -> bool:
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

    def _transcribe(
        self, model: ctranslate2.models.Whisper, requests: Sequence[Request], options: dict[str, object]
    ) -> None:
        """Its Whisper hands over no token until the batch has ended."""
        if "sampling_topp" in options:
            for request in requests:
                request.fail("CTranslate2's Whisper cannot apply top_p. Leave it out.", is_invalid=True)
            return
        features = np.stack([request.prompt for request in requests])
        encoded = model.encode(ctranslate2.StorageView.from_array(features))
        prompts = [list(request.facts.start_tokens) for request in requests]
        if None in prompts[0]:  # it stands for the language that is heard
            language_tokens = self._config["lang_to_id"]
            for prompt, ranking in zip(prompts, model.detect_language(encoded), strict=True):
                language = next(name for name, _ in ranking if name in language_tokens)
                prompt[prompt.index(None)] = language_tokens[language]
        most = max(request.max_tokens for request in requests)
        options["max_length"] = max(2 * most, most + len(prompts[0]) - 1)  # it makes at most half of that
        options["suppress_tokens"] = self._config.get("suppress_tokens", [])
        for request, result in zip(requests, model.generate(encoded, prompts, **options), strict=True):
            request.add_all([*result.sequences_ids[0], *self._facts.end_tokens])
