"""Generation by transformers' own `generate`, on a padded batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .generation import Facts, Request

AUTO = {
    "decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}
#: Settings that read the prompt or count its length, and so would take padding for a part of it.
_READ_THE_PROMPT = (
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("min_length", "forced_bos_token_id", "bad_words_ids", "sequence_bias"),
)


def generate(model: Any, kind: str, prompts: Sequence[Any], max_tokens: int, **settings: Any) -> Any:
    """Greedily, under all else that the model's generation config says."""
    if kind == "speech":
        inputs = {"input_features": torch.tensor(np.stack(prompts), dtype=model.dtype, device=model.device)}
        settings["force_unique_generate_call"] = True
    else:
        side = "left" if kind == "decoder" else "right"
        rows = {"input_ids": list(map(torch.tensor, prompts))}
        rows["attention_mask"] = list(map(torch.ones_like, rows["input_ids"]))
        pad = torch.nn.utils.rnn.pad_sequence
        inputs = {name: pad(own, True, padding_side=side).to(model.device) for name, own in rows.items()}
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    with torch.no_grad():
        return model.generate(**inputs, max_new_tokens=max_tokens, **greedy, **settings)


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
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if threads := int(parameters.get("INTRA_OP_THREAD_COUNT", 0)):
            torch.set_num_threads(threads)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        settings = {"dtype": stored["dtype"], "trust_remote_code": stored["trust_code"]}
        self._model = getattr(transformers, AUTO[facts.kind]).from_pretrained(folder / "model", **settings).eval()
        self._model.to("cpu" if gpu is None else f"cuda:{gpu}")
        self._facts, self._threads, config = facts, threads, self._model.generation_config
        reading = _READ_THE_PROMPT if facts.kind == "decoder" else [n for n in _READ_THE_PROMPT if "encoder" in n]
        self._pads = not any(getattr(config, name, None) not in (None, 0, 1.0) for name in reading)

    def can_share(self, requests: Sequence[Request]) -> bool:
        return self._pads or len({len(request.prompt) for request in requests}) == 1

    def run(self, requests: Sequence[Request]) -> None:
        if self._threads:  # the count is by thread
            torch.set_num_threads(self._threads)
        generators = [torch.Generator() for _ in requests]
        for request, generator in zip(requests, generators, strict=True):
            generator.seed() if request.seed is None else generator.manual_seed(request.seed)

        def sample(_: Any, scores: Any) -> Any:
            """A row that samples gets its draw as the only choice, so that each has its own settings and seed."""
            for row, request in enumerate(requests):
                if request.temperature and not request.done:
                    own = (scores[row : row + 1].double().cpu() - scores[row].max().item()) / request.temperature
                    own = transformers.TopPLogitsWarper(request.top_p)(None, own) if request.top_p < 1 else own
                    drawn = torch.multinomial(own.softmax(-1), 1, generator=generators[row]).item()
                    scores[row], scores[row, drawn] = -torch.inf, 0
            return scores

        def hand_over(tokens: Any, *_: Any, **__: Any) -> Any:
            latest = zip(requests, tokens[:, -1].tolist(), strict=True)
            return torch.tensor([request.add(token) for request, token in latest], device=tokens.device)

        generate(
            self._model,
            self._facts.kind,
            [request.prompt for request in requests],
            max(request.max_tokens for request in requests) + self._facts.forces_end,
            logits_processor=transformers.LogitsProcessorList([sample]),
            stopping_criteria=transformers.StoppingCriteriaList([hand_over]),
        )
