"""The fields of a request that work on each step's scores: a JSON schema, penalties, biases and log-probabilities.

It is all NumPy, so that every engine honours them in the same way.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .generation_fields import RequestOptions
from .generation_schema import SchemaMatcher

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from transformers import PreTrainedTokenizerBase

#: A token, in the OpenAI API's form: its `token`, `bytes` and `logprob`, and the likeliest ones as `top_logprobs`.
Logprob = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Steering:
    """For one request. At each step, `steered` gets the scores, and then `take` the token that was chosen."""

    def __init__(self, options: RequestOptions, tokenizer: PreTrainedTokenizerBase, end_tokens: Sequence[int]) -> None:
        """Raises ValueError for a field that cannot be honoured."""
        highest = max(options.logit_bias, default=0)
        if highest >= len(tokenizer):
            raise ValueError(f"logit_bias has the token {highest}, and the model has only {len(tokenizer)} tokens.")
        self.logprobs: list[Logprob] = []  # of each token so far, if they were asked for
        self._options = options
        self._tokenizer = tokenizer
        self._counts: collections.Counter[int] = collections.Counter()
        self._scores = np.zeros(0, np.float32)  # of the latest step, as the model gave them
        self._schema = None
        if options.json_schema is not None:
            self._schema = SchemaMatcher(options.json_schema, tokenizer, end_tokens)

    @property
    def is_complete(self) -> bool:
        """Whether the schema lets nothing follow."""
        return self._schema is not None and self._schema.is_complete

    def steered(self, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        options = self._options
        self._scores = scores.copy()  # an engine may use its array again
        steered = scores.copy()
        for token, bias in options.logit_bias.items():
            steered[token : token + 1] += bias  # a tokenizer may have tokens that the model lacks
        for token, count in self._counts.items():
            steered[token] -= options.presence_penalty + count * options.frequency_penalty
        if self._schema:
            steered[~self._schema.allowed(len(steered))] = -np.inf
            if not np.isfinite(steered).any():
                raise ValueError("the model's own settings ban every token that json_schema allows. Leave it out.")
        return steered

    def take(self, token: int) -> None:
        self._counts[token] += 1
        if self._schema:
            self._schema.take(token)
        if self._options.logprobs is not None:
            self.logprobs.append(self._logprob_of(token, self._options.logprobs))

    def _logprob_of(self, token: int, listed: int) -> Logprob:
        """As the model gave it, whatever the request did to the scores afterwards."""
        shifted = self._scores.astype(np.float64) - self._scores.max()
        logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _IMPOSSIBLE)

        def entry(one: int) -> Logprob:
            content = bytes_of(self._tokenizer, one)
            return {"token": content.decode(errors="replace"), "bytes": list(content), "logprob": float(logprobs[one])}

        listed = min(listed, len(logprobs) - 1)
        likeliest = np.argpartition(-logprobs, listed)[:listed].tolist()
        likeliest.sort(key=lambda one: (-logprobs[one], one))
        return entry(token) | {"top_logprobs": [entry(one) for one in likeliest]}


def bytes_of(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """What a token adds in the middle of a text. That may be only a part of a character."""
    name = tokenizer.convert_ids_to_tokens(token) or ""  # the rows that pad a model's table have none
    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(byte[1])
    plain = {"clean_up_tokenization_spaces": False}
    once = tokenizer.decode([token], **plain)
    alphabet = _byte_alphabet()
    if "\ufffd" in once and all(character in alphabet for character in name):
        return bytes(alphabet[character] for character in name)
    # At the start of a text, SentencePiece drops a token's space.
    return str(tokenizer.decode([token, token], **plain))[len(once) :].encode()


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """The characters that stand for bytes in the token names of a byte-level tokenizer."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}
