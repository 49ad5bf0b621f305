"""Generation on Triton's vLLM backend, which by itself samples, stops at 16 tokens and repeats the prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .generation import Facts, Request, templated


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

    def run(self, requests: Sequence[Request]) -> None:
        (request,) = requests
        sampling = {"max_tokens": request.max_tokens, "temperature": request.temperature, "top_p": request.top_p}
        sampling |= {"seed": request.seed} if request.seed is not None else {}
        ours = {
            "repetition_penalty": self._config.get("repetition_penalty", 1),
            "stop_token_ids": self._facts.end_tokens,
        }
        ours["min_tokens"] = min(request.max_tokens, self._config.get("min_new_tokens", 0))
        text = request.given["text_input"]
        if request.given.get("chat"):  # vLLM adds the start token itself
            adds_start = self._tokenizer("")["input_ids"] == [self._tokenizer.bos_token_id]
            text = templated(self._tokenizer, text).removeprefix(self._tokenizer.bos_token if adds_start else "")
        elif not self._tokenizer(text)["input_ids"]:
            text = self._tokenizer.decode(request.prompt)
        inputs = {
            "text_input": np.array([text.encode()], object),
            "sampling_parameters": np.array([json.dumps(sampling | ours).encode()], object),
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
