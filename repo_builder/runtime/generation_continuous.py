"""Generation by transformers' continuous batching, with a slower path for what that cannot honour."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import transformers

from . import generation_stepwise, generation_transformers
from .generation import EngineSetup, Request, Sampling, sampling_of
from .generation_feeds import Feeds, SlowerPath, check_tokens
from .generation_paged_orders import BLOCK, blocks_for

if TYPE_CHECKING:
    from transformers.generation.continuous_batching import ContinuousBatchingManager

#: The whole batch samples, so a greedy request draws from its one likeliest token.
_GREEDY = Sampling(temperature=1.0, top_p=1.0, top_k=1)
_STEP_TOKENS = 512  # that one step computes, at most: a longer prompt is read in pieces


class Engine(generation_transformers.Engine):
    batches_by_itself = True

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup)
        self._vocabulary: int = setup.stored["vocabulary"]
        self._blocks: int = setup.stored["cache_blocks"]
        self._feeds = Feeds()
        self._restarting = threading.Lock()
        self._slower_path = SlowerPath(self._write_alone)
        self._start()

    def _start(self) -> None:
        # A request can state only the settings that the whole batch has, at other than their neutral values.
        sampling = transformers.GenerationConfig(do_sample=True, temperature=0.5, top_p=0.5, top_k=1)
        batching = transformers.ContinuousBatchingConfig(
            page_size=BLOCK,
            num_blocks=self._blocks,
            max_batch_tokens=max(_STEP_TOKENS, self._setup.max_requests),
            max_requests_per_batch=self._setup.max_requests,
            per_request_processors=True,
            auto_switch_to_flash=False,  # it would fetch a kernel from the Hub, which the gate never saw
            use_cuda_graph=False,  # `generate` may be running in another thread while one is captured
        )
        # Each step changes the model's config and hooks for a while. So the batch has its own, around the same weights.
        weights = {id(tensor): tensor for tensor in (*self._model.parameters(), *self._model.buffers())}
        self._manager = copy.deepcopy(self._model, weights).init_continuous_batching(sampling, batching)
        self._manager.start()
        self._receiver = threading.Thread(target=self._receive, args=(self._manager,))
        self._receiver.start()

    def can_share(self, _: Sequence[Request]) -> bool:
        return False

    def run(self, requests: Sequence[Request]) -> None:
        (request,) = requests
        check_tokens(request.prompt, self._vocabulary)
        if self._must_run_alone(request):
            self._slower_path.run(request)
            return
        with self._feeds.opened() as number:
            try:
                self._join(number, request)
                self._feeds.follow(number, request)
            finally:
                self._manager.cancel_request(str(number))

    def close(self) -> None:
        self._manager.stop(hard_stop=True)
        self._receiver.join()

    def _must_run_alone(self, request: Request) -> bool:
        """The batch has one stream of random numbers, and gives no logits."""
        if request.needs_scores or request.options.seed is not None:
            return True
        return blocks_for(len(request.prompt) + request.max_tokens) > self._blocks

    def _write_alone(self, request: Request) -> None:
        """`generate` would draw from torch's one generator, as the batch does meanwhile, so no seed could repeat."""
        self._set_up_thread()
        generation_stepwise.write(request, self._config, _Reading(self._model).scores_after)

    def _join(self, number: int, request: Request) -> None:
        sampling = sampling_of(request, self._config) or _GREEDY
        with self._restarting:
            if not self._receiver.is_alive():
                self._start()
        name = self._manager.add_request(
            list(request.prompt),
            str(number),
            request.max_tokens,
            streaming=True,
            eos_token_id=list(self._facts.end_tokens) or -1,
            temperature=float(sampling.temperature),
            top_p=float(sampling.top_p),
            top_k=min(sampling.top_k or self._vocabulary, self._vocabulary),
        )
        if name is None:
            raise RuntimeError("transformers' batch has stopped")

    def _receive(self, manager: ContinuousBatchingManager) -> None:
        for result in manager:
            number = int(result.request_id)
            if result.error:
                self._feeds.put(number, result.error)
            else:
                self._feeds.put(number, result.generated_tokens)
        self._feeds.fail_all("transformers' batch has stopped")


class _Reading:
    """One text in the model, with the keys and values of what it has read."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self._model = model
        self._cache: transformers.Cache | None = None
        self._read = 0

    def scores_after(self, tokens: Sequence[int]) -> generation_stepwise.Scores:
        for start in range(self._read, len(tokens), _STEP_TOKENS):
            piece = torch.tensor([tokens[start : start + _STEP_TOKENS]], device=self._model.device)
            with torch.no_grad():
                result = self._model(piece, past_key_values=self._cache, use_cache=True)
            self._cache = result.past_key_values
        self._read = len(tokens)
        scores: generation_stepwise.Scores = result.logits[0, -1].float().cpu().numpy()
        return scores
