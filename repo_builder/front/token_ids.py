"""Texts that come as token ids, as LangChain sends them by default.

In OpenAI's API such ids are of its own vocabulary, which is never the served model's. So they become text again.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from repo_builder.front.refusals import bad_field

if TYPE_CHECKING:
    from tiktoken import Encoding

VOCABULARY = "cl100k_base"  # of all OpenAI's embedding models, and LangChain's choice for a model that it does not know
_LOADING_SECONDS = 20
#: LangChain cuts a long text into several inputs, even within a character. A few ids at each cut then encode otherwise.
_LONG, _AT_A_CUT = 256, 4
_ADVICE = "Send text. In LangChain, pass check_embedding_ctx_length=False."
_loading: concurrent.futures.Future[Encoding] | None = None


async def texts_of(items: Sequence[list[int]]) -> list[str]:
    try:
        encoding = await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(_started_loading())), _LOADING_SECONDS)
    except Exception:
        problem = f"has token ids, and the server cannot load tiktoken's {VOCABULARY} to read them."
        raise bad_field("input", f"{problem} {_ADVICE}") from None
    may_be_cut = any(len(ids) >= _LONG for ids in items)
    return await asyncio.to_thread(lambda: [_text_of(encoding, ids, may_be_cut) for ids in items])


def _started_loading() -> concurrent.futures.Future[Encoding]:
    """tiktoken downloads it once, with no time limit. So one thread does that, and no exit waits for it."""
    global _loading
    if _loading is None or (_loading.done() and _loading.exception()):
        _loading = concurrent.futures.Future()
        threading.Thread(target=_load, args=(_loading,), daemon=True).start()
    return _loading


def _load(result: concurrent.futures.Future[Encoding]) -> None:
    try:
        import tiktoken

        result.set_result(tiktoken.get_encoding(VOCABULARY))
    except Exception as error:
        result.set_exception(error)


def _text_of(encoding: Encoding, ids: list[int], may_be_cut: bool) -> str:
    """Another vocabulary's ids also decode, to nonsense. But then the text does not encode to the same ids."""
    with contextlib.suppress(KeyError, OverflowError, ValueError):
        text: str = encoding.decode(ids, errors="ignore")
        again = encoding.encode(text, allowed_special="all")
        if again == ids or (may_be_cut and _holds(again, ids[_AT_A_CUT:-_AT_A_CUT])):
            return text
    raise bad_field("input", f"has token ids that are not of tiktoken's {VOCABULARY}. {_ADVICE}")


def _holds(ids: list[int], middle: list[int]) -> bool:
    return any(ids[start : start + len(middle)] == middle for start in range(2 * _AT_A_CUT + 1))
