"""One case of a model that generates text: a request, and what `kinds.generation` holds the reply to."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.inspection.services import generation_native
from repo_builder.inspection.services.generation_native import Call, Refused
from repo_builder.inspection.services.generation_probes import Probe
from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.generation import UNFINISHED
from repo_builder.runtime.generation_fields import FIELDS
from repo_builder.runtime.structure import Array, Arrays

if TYPE_CHECKING:
    import torch

#: As a share of the largest logit: how far another runtime's rounding may move the gap between two tokens.
_ROUNDING = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_RIVALS_IN_16_BITS = 8
_NO_RIVAL = -1
_BANNED = 1e30  # the score of a banned token is beyond this


@dataclass(frozen=True)
class CaseMaker:
    generator: TextGenerator
    atol: float | None
    for_gpu: bool

    def __call__(self, probe: Probe) -> tuple[Arrays, Arrays]:
        call = probe.call
        if probe.next_turn:
            call = self._after_its_answer(call, probe.next_turn)
        fields = probe.fields or _fields_of(call)
        request = {self.generator.facts.takes: np.array([call.content], object)}
        request |= {name: np.array([value], FIELDS.get(name)) for name, value in fields.items()}
        if call.chat:
            request["chat"] = np.array([True])
        if probe.is_bad:
            (name,) = fields
            return request, {"refusal": _strings(f"it cannot honour {probe.title}"), "field": _strings(name)}
        try:
            if probe.draws:
                return request, self._chances(call) | {"draws": np.array([probe.draws])}
            answer = self._answer(call)
        except Refused as error:
            return request, {"refusal": _strings(str(error))}
        if probe.shares_a_start:
            answer["shares_a_start"] = np.array([True])
        if probe.stops:
            return self._with_a_stop(call, request, answer)
        return request, answer

    def _after_its_answer(self, call: Call, next_turn: bytes) -> Call:
        tokens = generation_native.written(self.generator, call).tokens
        answer = self.generator.facts.decoded(self.generator.tokenizer, tokens)
        return replace(call, content=call.content + answer.encode() + next_turn)

    def _answer(self, call: Call) -> Arrays:
        generator = self.generator
        rivals: list[list[int]] = []
        if call.sampling is None and not generator.looks_ahead:
            written = generation_native.written(generator, call, lambda scores: rivals.append(self._rivals(scores[0])))
        else:
            written = generation_native.written(generator, call)
        end_tokens = generator.facts.end_tokens
        answer = {
            "text_output": _strings(written.text),
            "token_ids": np.array([token for token in written.tokens if token not in end_tokens], np.int32),
            "ties": self._ties(rivals or [[] for _ in written.tokens]),
            "end_tokens": np.array(end_tokens, np.int32),
        }
        if call.seed is not None:
            answer["is_drawn"] = np.array([True])
        return answer

    @property
    def _most_rivals(self) -> int:
        """On a GPU a 16-bit model meets other kernels and batches, and its logits are coarse enough for several."""
        if self.for_gpu and self.generator.dtype in ("float16", "bfloat16"):
            return _RIVALS_IN_16_BITS
        return 1

    def _rivals(self, scores: torch.Tensor) -> list[int]:
        """The other tokens that rounding could have put first at this step, from the likeliest down."""
        scores = scores.float().cpu()
        chosen = int(scores.argmax())
        largest = scores[scores.abs() < _BANNED].abs().max().item()
        rounding = max(_ROUNDING.get(self.generator.dtype, 0) * largest, self.atol or 0)
        best = scores.topk(min(self._most_rivals + 1, len(scores))).indices.tolist()
        rivals = [token for token in best if token != chosen and scores[chosen] - scores[token] <= rounding]
        return rivals[: self._most_rivals]

    def _ties(self, rivals: Sequence[Sequence[int]]) -> Array:
        """A row for each step, filled up with -1. Where a step has room for one rival only, that is the whole row."""
        ties = np.full((len(rivals), self._most_rivals), _NO_RIVAL, np.int32)
        for step, tokens in enumerate(rivals):
            ties[step, : len(tokens)] = tokens
        if self._most_rivals == 1:
            return ties[:, 0]
        return ties

    def _with_a_stop(self, call: Call, request: Arrays, answer: Arrays) -> tuple[Arrays, Arrays]:
        """The answer ends with the token that completes the stop, and its text ends before the stop."""
        facts = self.generator.facts
        tokens = answer["token_ids"].tolist()
        texts_so_far = [facts.decoded(self.generator.tokenizer, tokens[: step + 1]) for step in range(len(tokens))]
        stops = ["a stop that never comes"]
        if texts_so_far and (stop := _stop_within(texts_so_far[-1])):
            last_step = next(step for step, text in enumerate(texts_so_far) if stop in text)
            echo = generation_native.text_of(self.generator, call, [])
            answer["text_output"] = _strings(echo + texts_so_far[last_step].partition(stop)[0])
            answer["token_ids"] = answer["token_ids"][: last_step + 1]
            stops.append(stop)
        return request | {"stop": _strings(*stops)}, answer

    def _chances(self, call: Call) -> Arrays:
        """Of each text that the call can give, from the likeliest down."""
        chances: dict[str, float] = collections.defaultdict(float)
        for tokens, chance in generation_native.chances(self.generator, call).items():
            chances[generation_native.text_of(self.generator, call, tokens)] += chance
        texts = sorted(chances, key=chances.__getitem__, reverse=True)
        return {"texts": _strings(*texts), "chances": np.array([chances[text] for text in texts])}


def _stop_within(text: str) -> str | None:
    """Two whole characters from its second half."""
    pairs = (text[start : start + 2] for start in range(len(text) // 2, len(text) - 1))
    return next((pair for pair in pairs if UNFINISHED not in pair), None)


def _strings(*texts: str) -> Array:
    return np.array([text.encode() for text in texts], object)


def _fields_of(call: Call) -> dict[str, float]:
    fields = {"max_tokens": call.max_tokens, "seed": call.seed, **(call.sampling or {})}
    if call.sampling is not None and "temperature" not in fields:
        fields["do_sample"] = True
    return {name: value for name, value in fields.items() if value is not None}
