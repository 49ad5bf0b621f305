"""What the API front must know of a model that generates text. It goes into the config, so a server can tell it."""

import contextlib
import re
from typing import Any

from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.generation_facts import shows_tools

#: For a chat that states no length, where the model has none of its own. The context may bound it further.
_CHAT_TOKENS = 4096
_NAME = "look_up"
TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Finds it.",
        "parameters": {"type": "object", "properties": {"q": {"type": "string", "description": "What."}}},
    },
}
_QUESTION = {"role": "user", "content": "Hi"}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": {"q": "Oslo"}}}
_WRITTEN_CALL = re.compile(rf'(.*?){_NAME}(.*?)\{{\s*"q"\s*:\s*"Oslo"\s*\}}(.*)', re.DOTALL)


def of(generator: TextGenerator) -> dict[str, Any]:
    facts = generator.facts
    if generator.extractor:
        return {"language": _language(generator)}
    if not generator.tokenizer.chat_template:
        return {"chat": None}
    max_tokens = None
    if not facts.max_new_tokens and not facts.max_length:
        max_tokens = min(_CHAT_TOKENS, facts.max_output_tokens or _CHAT_TOKENS)
    has_tools = takes_tools(generator)
    tool_call = _form_of_a_call(generator) if has_tools else None
    return {"chat": {"max_tokens": max_tokens, "takes_tools": has_tools, "tool_call": tool_call}}


def _language(generator: TextGenerator) -> str | None:
    """The code of the one language that Whisper is set to hear. None if it detects the language."""
    for name, token in generator.config.get("lang_to_id", {}).items():
        if token in generator.facts.start_tokens:
            return str(name).strip("<|>")
    return None if generator.config.get("lang_to_id") else "en"


def takes_tools(generator: TextGenerator) -> bool:
    with contextlib.suppress(Exception):  # a template may raise anything, and there may be none
        return shows_tools(generator.tokenizer, [_QUESTION], [TOOL])
    return False


def _form_of_a_call(generator: TextGenerator) -> dict[str, str] | None:
    """The text before a call's name, between that and its JSON arguments, and after them. None for any other form.

    A model writes a call as its template does. So the template writes one here, and a plain answer to compare it with.
    """
    try:
        calling = _as_decoded(generator, {"role": "assistant", "content": "", "tool_calls": [_CALL]})
        answering = _as_decoded(generator, {"role": "assistant", "content": "0"})
    except Exception:  # a template may raise anything
        return None
    start = _shared_length(calling, answering)
    end = len(calling) - _shared_length(calling[::-1], answering[::-1])
    if parts := _WRITTEN_CALL.fullmatch(calling[start:end]):
        return dict(zip(("before", "between", "after"), parts.groups(), strict=True))
    return None


def _shared_length(first: str, second: str) -> int:
    """Of the start that both have."""
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _as_decoded(generator: TextGenerator, answer: dict[str, object]) -> str:
    """As clients get text, which is usually without special tokens."""
    encoded = generator.tokenizer.apply_chat_template([_QUESTION, answer], tools=[TOOL], return_dict=True)
    return generator.facts.decoded(generator.tokenizer, encoded["input_ids"])
