"""Around a running batch: each request has a thread, which gets its tokens from there or takes the slower path."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from .generation import Request

_POLL = 0.5  # seconds between asking whether a request that gets no tokens has been cancelled


class Feeds:
    """The engine's side never waits here, so a slow client cannot hold up the batch."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._queues: dict[int, queue.SimpleQueue[Sequence[int] | str]] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """The number by which the engine knows one request."""
        number = next(self._numbers)
        self._queues[number] = queue.SimpleQueue()
        try:
            yield number
        finally:
            del self._queues[number]

    def put(self, number: int, news: Sequence[int] | str) -> None:
        """`news` are all its tokens so far, or the words of an error. Those for a request that has left are dropped."""
        if feed := self._queues.get(number):
            feed.put(news)

    def fail_all(self, message: str) -> None:
        for number in list(self._queues):
            self.put(number, message)

    def follow(self, number: int, request: Request) -> None:
        """Give the request its tokens, until it ends."""
        while not request.done:
            try:
                news = self._queues[number].get(timeout=_POLL)
            except queue.Empty:
                if request.replies.is_cancelled():
                    request.finish()
                continue
            if isinstance(news, str):
                raise RuntimeError(news)
            request.add_all(news[len(request.tokens) :])


class SlowerPath:
    """Requests take it one at a time, since each has a cache of its own there."""

    def __init__(self, write: Callable[[Request], None]) -> None:
        self._write = write
        self._lock = threading.Lock()

    def run(self, request: Request) -> None:
        while not self._lock.acquire(timeout=_POLL):
            if request.replies.is_cancelled():
                return
        try:
            self._write(request)
        finally:
            self._lock.release()


def check_tokens(prompt: Sequence[int], vocabulary: int) -> None:
    """A tokenizer may have tokens that the model lacks. Looking one up gives nonsense, or fails the whole batch."""
    if max(prompt) >= vocabulary:
        raise IndexError(f"the prompt has the token {max(prompt)}, and the model has only {vocabulary} tokens")
