"""Generation on Triton's vLLM backend, which by itself samples, stops at 16 tokens and repeats the prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .generation import Request, sampling_of
from .generation_facts import Facts, messages_in


class Engine:
    batches_by_itself = True

    def __init__(
        self,
        _: Path,
        stored: Mapping[str, Any],
        facts: Facts,
        tokenizer: Any,
        parameters: Mapping[str, str],
        __: int | None,
    ) -> None:
        (self._name,) = json.loads(parameters["build_repo.parts"])
        self._facts, self._config, self._tokenizer = facts, stored["config"], tokenizer

    def can_share(self, _: Sequence[Request]) -> bool:
        return False

    def _parameters(self, request: Request) -> dict[str, Any]:
        config, asked = self._config, request.asked
        parameters = {
            "max_tokens": request.max_tokens,
            "min_tokens": min(request.max_tokens, config.get("min_new_tokens", 0)),
            "repetition_penalty": config.get("repetition_penalty", 1),
            "stop_token_ids": self._facts.end_tokens,
            "temperature": 0,
        }
        if asked.sampling is not None:
            parameters |= sampling_of(request, config)
            parameters["top_k"] = parameters["top_k"] or -1
        if asked.seed is not None:
            parameters["seed"] = asked.seed
        return parameters

    def _prompt(self, request: Request) -> str:
        tokenizer = self._tokenizer
        if request.asked.chat:
            messages = messages_in(request.content)
            text = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
            if tokenizer("")["input_ids"] == [tokenizer.bos_token_id]:  # vLLM adds the start token itself
                return text.removeprefix(tokenizer.bos_token)
            return text
        if not tokenizer(request.content)["input_ids"]:
            return str(tokenizer.decode(request.prompt))
        return str(request.content)

    def run(self, requests: Sequence[Request]) -> None:
        (request,) = requests
        inputs = {
            "text_input": np.array([self._prompt(request).encode()], object),
            "sampling_parameters": np.array([json.dumps(self._parameters(request)).encode()], object),
            **dict.fromkeys(("stream", "exclude_input_in_output", "return_num_output_tokens"), np.array([True])),
        }
        tensors, wanted = (
            [pb_utils.Tensor(name, array) for name, array in inputs.items()],
            ["text_output", "num_output_tokens"],
        )
        call = pb_utils.InferenceRequest(model_name=self._name, inputs=tensors, requested_output_names=wanted)
        responses, text = call.exec(decoupled=True), ""
        for response in responses:
            if response.has_error():
                raise RuntimeError(response.error().message())
            if outputs := {tensor.name(): tensor.as_numpy()[0] for tensor in response.output_tensors()}:
                text += outputs["text_output"].decode()
                if request.add_text(text, int(outputs["num_output_tokens"])):
                    getattr(responses, "cancel", lambda: None)()  # from Triton 25.03
                    return
        request.finish(text)
