"""Generation on Triton's vLLM backend, which runs as a second model.

That backend's text is not the native model's: it decodes new tokens after the prompt, which keeps a first space that
SentencePiece would drop, and it leaves out an end token. So only its tokens are used, and they are decoded here as
for every engine. It has no output for them, but each step's log-probabilities name the token that was chosen.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import triton_python_backend_utils as pb_utils

from .generation import EngineSetup, Request, sampling_of
from .generation_facts import messages_in
from .generation_stepwise import NO_SCORES


class Engine:
    batches_by_itself = True

    def __init__(self, setup: EngineSetup) -> None:
        (self._model_name,) = json.loads(setup.parameters["build_repo.parts"])
        self._facts = setup.facts
        self._config = setup.stored["config"]
        self._context: int = setup.stored["max_model_len"]
        self._tokenizer = setup.tokenizer

    def can_share(self, _: Sequence[Request]) -> bool:
        return False

    def run(self, requests: Sequence[Request]) -> None:
        (request,) = requests
        try:
            _check_fields(request)
            self._check_length(request)
            prompt = self._prompt_text(request)
        except ValueError as error:
            request.fail(str(error), is_invalid=True)
            return
        responses = self._call(prompt, self._sampling_parameters(request)).exec(decoupled=True)
        for response in responses:
            if response.has_error():
                raise RuntimeError(response.error().message())
            tokens = _tokens_in(response)
            request.add_all(tokens)
            if tokens and request.done and self._would_go_on(request, tokens[-1]):
                if hasattr(responses, "cancel"):  # from Triton 25.03
                    responses.cancel()
                return

    def _would_go_on(self, request: Request, latest: int) -> bool:
        """vLLM knows nothing of a request's stops, or that its client has gone."""
        return latest not in self._facts.end_tokens and len(request.tokens) < request.max_tokens

    def _check_length(self, request: Request) -> None:
        """The GPU may hold a shorter context than the model has. vLLM would end the text there without a word."""
        if len(request.prompt) + request.max_tokens > self._context:
            raise ValueError(
                f"the prompt has {len(request.prompt)} tokens and up to {request.max_tokens} would follow, but on this "
                f"GPU the context limit is {self._context}. Shorten it, or lower max_tokens."
            )

    def _prompt_text(self, request: Request) -> str:
        """The backend takes only text, and adds the tokenizer's special tokens. This text gives the native tokens."""
        tokenizer = self._tokenizer
        text = request.content
        if request.options.chat:
            text = tokenizer.apply_chat_template(messages_in(text), tokenize=False, add_generation_prompt=True)
        without_start = text.removeprefix(tokenizer.bos_token or "")
        for spelling in (without_start, text):
            if tokenizer(spelling, verbose=False)["input_ids"] == request.prompt:
                return str(spelling)
        spelt_out = tokenizer.decode(request.prompt)  # for an empty prompt, this is the start token
        if tokenizer(spelt_out, verbose=False)["input_ids"] == request.prompt:
            return str(spelt_out)
        raise ValueError("vLLM would read this prompt as other tokens than the model does. Serve another candidate.")

    def _sampling_parameters(self, request: Request) -> dict[str, object]:
        """By itself it would sample, stop at 16 tokens, and also end at its tokenizer's end token."""
        parameters = {
            "max_tokens": request.max_tokens,
            "min_tokens": min(request.max_tokens, self._config.get("min_new_tokens", 0)),
            "repetition_penalty": self._config.get("repetition_penalty", 1),
            "stop_token_ids": self._facts.end_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": 0,  # of the chosen token, and of no others
            "detokenize": False,
        }
        if sampling := sampling_of(request, self._config):
            parameters["temperature"] = sampling.temperature
            parameters["top_p"] = sampling.top_p
            parameters["top_k"] = sampling.top_k or -1
        if request.options.seed is not None:
            parameters["seed"] = request.options.seed % 2**63  # it takes -1 for no seed
        return parameters

    def _call(self, prompt: str, parameters: dict[str, object]) -> pb_utils.InferenceRequest:
        inputs = {
            "text_input": np.array([prompt.encode()], object),
            "sampling_parameters": np.array([json.dumps(parameters).encode()], object),
            "stream": np.array([True]),
            "exclude_input_in_output": np.array([True]),
            "return_logprobs": np.array([True]),
        }
        tensors = [pb_utils.Tensor(name, array) for name, array in inputs.items()]
        return pb_utils.InferenceRequest(
            model_name=self._model_name, inputs=tensors, requested_output_names=["logprobs"]
        )


def _check_fields(request: Request) -> None:
    if request.needs_scores:
        raise ValueError(f"{NO_SCORES}, so it cannot take {request.options.scored_fields[0]}. Leave it out.")


def _tokens_in(response: pb_utils.InferenceResponse) -> list[int]:
    """`logprobs` is JSON: for each new token, an object whose one key is its id. A last response may be empty."""
    tensor = pb_utils.get_output_tensor_by_name(response, "logprobs")
    if tensor is None:
        return []
    steps = json.loads(tensor.as_numpy()[0])
    return [int(token) for (token,) in steps]
