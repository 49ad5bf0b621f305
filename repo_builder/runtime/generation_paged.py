"""OpenVINO GenAI's running batch, and the rules for joining it. As a program, it serves one socket.

The scheduler and the paged cache are the engine's. It has three faults that the order of joining must keep it from:

- It files a block under its tokens before it has computed them all. A request that joins while another's prompt is
  half read, or after that one was stopped there, may take such a block for a whole one.
- Two prompts that go on from one cached, part-filled block in the same step both write into it.
- When its cache is full, it ends requests, or takes their blocks and reads them again in pieces.

So one prompt is read at a time, and to its end, and a request joins only once there are blocks for it.
"""

from __future__ import annotations

import collections
import random
import signal
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import numpy as np

from .generation_openvino_import import openvino, openvino_genai
from .generation_paged_orders import BatchSetup, Order, blocks_for

#: A request has blocks set aside for this many new tokens. It then joins again, with its text so far in the cache.
#: So a large max_tokens, which few answers reach, keeps no other request waiting.
_STRETCH = 256
_STEP_TOKENS = 256  # that one step computes, at most: a longer prompt is read in pieces
_LEAST_TOP_P = 1e-30  # it keeps top_p in 32 bits, and refuses 0


@dataclass
class _Member:
    number: int
    order: Order
    tokens: list[int] = field(default_factory=list)
    is_wanted: bool = True

    @property
    def stretch(self) -> int:
        return min(_STRETCH, self.order.max_tokens - len(self.tokens))

    @property
    def blocks(self) -> int:
        """That its next stretch needs."""
        return blocks_for(len(self.order.prompt) + len(self.tokens) + self.stretch)


class _Running:
    """A member's stretch in the engine."""

    def __init__(self, member: _Member, handle: openvino_genai.GenerationHandle) -> None:
        self.member = member
        self.handle = handle
        self.blocks = member.blocks
        self.tokens_left = member.stretch
        self.is_reading = True  # its prompt


class PagedBatch:
    """Requests wait here in order, and `step` moves them through the engine."""

    def __init__(self, setup: BatchSetup) -> None:
        self._setup = setup
        self._ends = {token for token in setup.end_tokens if 0 <= token < setup.vocabulary}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.num_kv_blocks = setup.blocks
        scheduler.enable_prefix_caching = True
        scheduler.dynamic_split_fuse = True
        scheduler.max_num_batched_tokens = max(_STEP_TOKENS, 2 * setup.max_requests)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(setup.folder, scheduler, "CPU", setup.properties)
        self._waiting: collections.deque[_Member] = collections.deque()
        self._running: dict[int, _Running] = {}

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, number: int, order: Order) -> None:
        """Its prompt and all its tokens must fit in the cache."""
        self._waiting.append(_Member(number, order))

    def drop(self, number: int) -> None:
        if running := self._running.get(number):
            running.member.is_wanted = False
        self._waiting = collections.deque(member for member in self._waiting if member.number != number)

    def step(self) -> dict[int, list[int]]:
        """All the tokens so far of each request that has a new one."""
        self._let_one_join()
        for running in self._running.values():
            if not running.member.is_wanted and not running.is_reading:
                running.handle.stop()
        self._pipeline.step()
        news = {}
        for number, running in list(self._running.items()):
            if self._read(running):
                news[number] = running.member.tokens
            if running.handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                self._leave(running)
        return news

    def _let_one_join(self) -> None:
        running = self._running.values()
        if not self._waiting or len(running) >= self._setup.max_requests or any(one.is_reading for one in running):
            return
        if self._waiting[0].blocks + sum(one.blocks for one in running) > self._setup.blocks:
            return
        member = self._waiting.popleft()
        tokens = openvino.Tensor(np.array([[*member.order.prompt, *member.tokens]], np.int64))
        handle = self._pipeline.add_request(member.number, tokens, self._settings(member))
        self._running[member.number] = _Running(member, handle)

    def _settings(self, member: _Member) -> openvino_genai.GenerationConfig:
        setup = self._setup
        settings = openvino_genai.GenerationConfig()
        settings.max_new_tokens = member.stretch
        settings.repetition_penalty = setup.repetition_penalty
        settings.set_eos_token_id(min(self._ends, default=0))  # it must have one, even to ignore
        if self._ends:
            settings.stop_token_ids = self._ends
            settings.min_new_tokens = min(member.stretch, max(0, setup.min_new_tokens - len(member.tokens)))
        else:
            settings.ignore_eos = True
        if sampling := member.order.sampling:
            settings.do_sample = True
            settings.rng_seed = random.getrandbits(32)
            settings.temperature = sampling.temperature
            settings.top_p = max(sampling.top_p, _LEAST_TOP_P)
            if 0 < sampling.top_k < setup.vocabulary:
                settings.top_k = sampling.top_k
        return settings

    def _read(self, running: _Running) -> bool:
        """Whether it has a new token."""
        tokens: list[int] = []
        while running.handle.can_read():
            for output in running.handle.read().values():
                tokens += output.generated_ids
        if tokens:
            running.is_reading = False
            running.tokens_left -= len(tokens)
            running.member.tokens += tokens
        return bool(tokens)

    def _leave(self, running: _Running) -> None:
        """One that has only come to the end of a stretch is the next to join."""
        member = running.member
        del self._running[member.number]
        if not member.is_wanted or self._ends.intersection(member.tokens[-1:]):
            return
        if running.tokens_left:
            raise RuntimeError(f"OpenVINO ended a request early, as {running.handle.get_status()}")
        if member.stretch:
            self._waiting.appendleft(member)


def serve(connection: Connection) -> None:
    """It gets a `BatchSetup`, and then each request's number with its `Order`, or with None once it has ended."""
    batch = PagedBatch(connection.recv())
    batch.add(0, Order([0, 0], max_tokens=2))  # the first steps lay out the weights
    while not batch.is_idle:
        batch.step()
    connection.send({})
    while True:
        while batch.is_idle or connection.poll():
            number, order = connection.recv()
            if order:
                batch.add(number, order)
            else:
                batch.drop(number)
        if news := batch.step():
            connection.send(news)


def main() -> None:
    """The model ends this process by closing the socket, once its last request has its answer."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    try:
        serve(connection)
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")
        raise
