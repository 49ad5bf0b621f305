"""Read no more of a long text than its model will see. This is pickled by value, with the stage that tokenises."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from .structure import Arrays

#: One space between two letters or digits. The match ends before the space.
_BETWEEN_WORDS = re.compile(r"[^\W_](?= [^\W_])")
#: A tokenizer may read the two words at either end of a piece otherwise than within the whole text.
_UNSETTLED_WORDS = 4
#: In characters for each token that is kept: the pieces that are tried in turn, and the length that is worth cutting.
_PIECES, _WORTH_CUTTING = (8, 24), 32
_BLOCK = 8192  # characters that are tokenised at a time, to count a text's tokens


class LongTexts:
    """`kept` is the most tokens of a row that reach the network, or None if no text is too long for it.

    With `can_cut`, the tokenizer keeps the start of a text, and reads each word whatever comes after the next space.
    `settings` are its arguments that change the tokens, and `prompts` the texts that may go before a row's first.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        kept: int | None,
        can_cut: bool,
        settings: Mapping[str, object],
        prompts: Sequence[str],
    ) -> None:
        self.tokenizer = tokenizer
        self.kept = kept
        self.can_cut = can_cut
        self.settings = {**settings, "add_special_tokens": False, "truncation": False, "verbose": False}
        self.prompts = list(prompts)

    def cut(self, texts: Arrays, most_bytes: int) -> Arrays:
        """A request's `text`, and any `text_pair`, each long one cut to a start that gives the same tensors.

        No piece of more than `most_bytes` is tokenised to find that start.
        """
        if not self.can_cut or not self.kept:
            return texts
        threshold = min(_WORTH_CUTTING * self.kept, most_bytes)
        cut = {name: array.copy() for name, array in texts.items()}
        for name, other_name in (("text", "text_pair"), ("text_pair", "text")):
            if name not in texts:
                continue
            for row, text in enumerate(texts[name].flat):
                if len(text) <= threshold:
                    continue
                tokens = self.kept
                if other_name in texts:
                    # Which of a pair is the longer decides what is kept of each, so this one must stay the longer.
                    other = texts[other_name].flat[row]
                    if len(other) > threshold:
                        continue
                    tokens = max(tokens, self._most_tokens(other))
                cut[name].flat[row] = self._start_of(text, tokens + 1, most_bytes)
        return cut

    def _most_tokens(self, text: bytes) -> int:
        words = text.decode(errors="replace")
        return max(count_tokens(self.tokenizer, prompt + words, self.settings) for prompt in ("", *self.prompts))

    def _start_of(self, content: bytes, tokens: int, most_bytes: int) -> bytes:
        """A start whose first tokens, this many, are those of the whole. The whole, if none is found nearby."""
        try:
            text = content.decode()
        except UnicodeDecodeError:  # the stage refuses it, wherever the bad byte is
            return content
        for characters_a_token in _PIECES:
            size = characters_a_token * tokens
            first = _BETWEEN_WORDS.search(text, 0, size)  # a prompt may join the word before this one
            last = _BETWEEN_WORDS.search(text, size, min(2 * size, most_bytes))
            if not first or not last:
                continue
            words = set(self.tokenizer(text[first.end() : last.end()], **self.settings).word_ids())
            if len(words) >= tokens + _UNSETTLED_WORDS:  # each word is a token or more
                return text[: last.end()].encode()
        return content

    def gives_over(self, most: int, content: bytes) -> bool:
        """Whether a network that has no limit of its own would get more tokens than this."""
        if self.kept:
            return False
        return has_more_tokens(self.tokenizer, content.decode(errors="replace"), most, self.settings)


def count_tokens(tokenizer: PreTrainedTokenizerBase, text: str, settings: Mapping[str, object]) -> int:
    return len(tokenizer(text, **settings)["input_ids"])


def has_more_tokens(tokenizer: PreTrainedTokenizerBase, text: str, most: int, settings: Mapping[str, object]) -> bool:
    """It reads a block at a time, and stops as soon as it knows. A word between two blocks may count twice."""
    if len(text) * 4 <= most:  # a character has at most four bytes, and a byte is at most one token
        return False
    tokens = 0
    for start in range(0, len(text), _BLOCK):
        tokens += count_tokens(tokenizer, text[start : start + _BLOCK], settings)
        if tokens > most:
            return True
    return False
