"""Which tokens keep a text within a JSON schema, as llguidance works it out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from numpy.typing import NDArray
    from transformers import PreTrainedTokenizerBase


@functools.lru_cache(maxsize=1)  # it takes up to a second
def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> LLTokenizer:
    from llguidance import hf

    return hf.from_tokenizer(tokenizer)


def matcher_of(schema: Mapping[str, object], tokenizer: PreTrainedTokenizerBase) -> LLMatcher:
    """Raises ValueError if the schema cannot be enforced. The spacing is fixed, or a model could write only spaces."""
    try:
        from llguidance import LLMatcher

        vocabulary = _vocabulary(tokenizer)
    except ImportError:
        raise ValueError("json_schema needs llguidance. Install it, and build the model again.") from None
    except ValueError as error:
        raise ValueError(f"the model's tokenizer cannot be held to a json_schema ({error}). Leave it out.") from None
    grammar = LLMatcher.grammar_from_json_schema(
        {name: value for name, value in schema.items() if name != "x-guidance"},  # that could turn checks off
        overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    _raise_its_error(matcher)
    return matcher


def _raise_its_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0][:200]
        raise ValueError(f"json_schema cannot be enforced: {cause}. Simplify it.")


class SchemaMatcher:
    """Follows one answer, token by token."""

    def __init__(
        self, schema: Mapping[str, object], tokenizer: PreTrainedTokenizerBase, end_tokens: Sequence[int]
    ) -> None:
        self._matcher = matcher_of(schema, tokenizer)
        self._end_tokens = end_tokens
        self._its_end_token = _vocabulary(tokenizer).eos_token  # the model may go on after that one

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def allowed(self, width: int) -> NDArray[np.bool_]:
        """For each of the model's tokens, whether it may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _raise_its_error(self._matcher)
        allowed = np.unpackbits(bits, count=width, bitorder="little").astype(bool)
        allowed[self._its_end_token : self._its_end_token + 1] = False
        for token in self._end_tokens:
            allowed[token : token + 1] = self._matcher.is_accepting()
        return allowed

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        _raise_its_error(self._matcher)
