"""Whisper on a recording that is longer than it hears at once, as transformers' pipeline cuts and joins it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .generation import Engine, Piece, Request
from .generation_facts import waveform

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from transformers import WhisperFeatureExtractor

_MOST_AT_ONCE = 8  # chunks in one batch
_SECONDS_A_TIMESTAMP = 0.02


@dataclass(frozen=True)
class _Chunk:
    sound: NDArray[np.float32]
    #: In samples: its length, and how much of it the chunks before and after also have. None if it is the whole.
    stride: tuple[int, int, int] | None


class Recordings:
    """An engine that takes recordings too. It hands their chunks to `engine` as requests of their own."""

    batches_by_itself = False

    def __init__(self, engine: Engine, extractor: WhisperFeatureExtractor) -> None:
        self._engine = engine
        self._extractor = extractor

    def can_share(self, requests: Sequence[Request]) -> bool:
        return not any(request.is_recording for request in requests) and self._engine.can_share(requests)

    def run(self, requests: Sequence[Request]) -> None:
        if requests[0].is_recording:
            self._transcribe(requests[0])
        else:
            self._engine.run(requests)

    def _transcribe(self, recording: Request) -> None:
        """It is decoded only now, so that one which waits holds no more memory than its file."""
        chunks = _chunks(waveform(self._extractor, recording.content), recording.facts.chunking)
        replies = _ChunkReplies(recording)
        tokens: list[list[int]] = []
        for batch in self._batches(self._request(recording, chunk, replies) for chunk in chunks):
            self._engine.run(batch)
            if recording.done or replies.is_cancelled():
                return
            tokens += [request.tokens for request in batch]
        text = self._joined(recording, chunks, tokens)
        recording.end_with_text(text, [token for row in tokens for token in row], replies.finish_reason)

    def _request(self, recording: Request, chunk: _Chunk, replies: _ChunkReplies) -> Request:
        extractor = self._extractor
        is_long = len(chunk.sound) > extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = extractor(chunk.sound, sampling_rate=extractor.sampling_rate, return_tensors="np", **whole)
        return Request(
            b"",
            replace(recording.options, stops=(), stream=False),
            recording.facts,
            recording.tokenizer,
            replies,
            prompt=features["input_features"][0],
            max_tokens=recording.max_tokens,
            is_recording=is_long or recording.facts.has_timestamps,
        )

    def _batches(self, requests: Iterator[Request]) -> Iterator[list[Request]]:
        batch: list[Request] = []
        for request in requests:
            if batch and (len(batch) == _MOST_AT_ONCE or not self.can_share([*batch, request])):
                yield batch
                batch = []
            batch.append(request)
        yield batch

    def _joined(self, recording: Request, chunks: Sequence[_Chunk], tokens: Sequence[Sequence[int]]) -> str:
        """By the tokenizer's own method, which finds the words that two neighbours both heard."""
        outputs = []
        for chunk, row in zip(chunks, tokens, strict=True):
            output: dict[str, Any] = {"tokens": np.array([row], np.int64)}
            if chunk.stride:
                output["stride"] = tuple(samples / self._extractor.sampling_rate for samples in chunk.stride)
            outputs.append(output)
        text, _ = recording.tokenizer._decode_asr(
            outputs,
            return_timestamps=recording.facts.has_timestamps,
            return_language=False,
            time_precision=_SECONDS_A_TIMESTAMP,
        )
        return str(text)


def _chunks(sound: NDArray[np.float32], chunking: Sequence[int]) -> list[_Chunk]:
    if not chunking:
        return [_Chunk(sound, None)]
    length, left, right = chunking
    chunks = []
    for start in range(0, max(1, len(sound)), length - left - right):
        part = sound[start : start + length]
        is_last = start + length >= len(sound)
        chunks.append(_Chunk(part, (len(part), left if start else 0, 0 if is_last else right)))
        if is_last:
            break
    return chunks


class _ChunkReplies:
    """A chunk's text goes to no client. Its failure is the recording's."""

    def __init__(self, recording: Request) -> None:
        self._recording = recording
        self.finish_reason = "stop"

    def send(self, piece: Piece) -> None:
        if piece.finish_reason == "length":
            self.finish_reason = "length"

    def fail(self, message: str, *, is_invalid: bool) -> None:
        if not self._recording.done:
            self._recording.fail(message, is_invalid=is_invalid)

    def is_cancelled(self) -> bool:
        return self._recording.replies.is_cancelled()
