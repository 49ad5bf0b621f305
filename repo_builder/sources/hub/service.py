"""What a task makes of a Hugging Face model: its tensors, the library's own call, and its network between stages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from repo_builder.interfaces import Input, LoadedModel
from repo_builder.runtime.hub_texts import LongTexts
from repo_builder.runtime.request_limits import Content
from repo_builder.runtime.structure import Arrays

if TYPE_CHECKING:
    import torch

    from repo_builder.runtime.model_files import OnnxFunction

SENTENCES = (
    "The train left an hour late.",
    "Thanks!",
    "Is there a cheaper plan for small teams?",
    "I would not buy this again, although the delivery was quick and the box was intact.",
    "Water boils at 100 degrees at sea level.",
    "What a wonderful evening",
)
TEXT = Input("text", "str", (-1,), examples=SENTENCES)
TEXT_PAIR = Input("text_pair", "str", (-1,), examples=SENTENCES)
#: What the networks take, and the arguments of a tokenizer that only change the values of those.
TOKEN_TENSORS = frozenset({"input_ids", "attention_mask", "token_type_ids"})
TOKENIZER_ARGUMENTS = frozenset(
    {
        "add_special_tokens",
        "max_length",
        "pad_to_multiple_of",
        "padding",
        "padding_side",
        "return_token_type_ids",
        "split_special_tokens",
        "truncation",
        "verbose",
    }
)


class Unconvertible(Exception):
    """Why the stages and the network are not known to answer as the library does. The library itself is then served."""


@dataclass(frozen=True)
class Split:
    """A network, with the stage before it and the one after."""

    before: Callable[..., Arrays]
    network: torch.nn.Module | OnnxFunction
    after: Callable[..., object] | None = None
    #: Raises for a request that the library takes and the stages do not. It is then no request of this service.
    admit: Callable[..., object] | None = None
    by_row: bool = False  # rows can share a request only if they are alike, so each sample has one
    long_texts: LongTexts | None = None  # if `before` tokenises


@dataclass(frozen=True)
class Service:
    inputs: tuple[Input, ...]
    call: Callable[..., object]  # the library's own, on those inputs
    weights: torch.nn.Module | OnnxFunction  # what holds them all
    split: Callable[[], Split]  # may raise Unconvertible
    probes: Callable[[Arrays], Iterable[tuple[str, Arrays]]]
    #: Makes the call to serve in that case, where `call` itself would let one request change another's answer.
    unconverted: Callable[[], Callable[..., object]] | None = None
    as_json: bool = False
    ranks: bool = False  # its outputs `labels` and `scores` are a ranking
    notes: tuple[str, ...] = ()
    contents: Mapping[str, Content] = field(default_factory=dict)  # of each input that is not plain text
    #: Adds to the user's samples whatever they must show, so that every input is served.
    complete: Callable[[LoadedModel], LoadedModel] | None = None
    sample_rows: int = 2  # in each sample that is read from a file


def allow_only(stated: Iterable[str], allowed: Iterable[str], owner: str) -> None:
    """Give the conversion up if a setting is one that it does not follow."""
    if unknown := sorted(set(stated) - set(allowed)):
        raise Unconvertible(f"{owner} sets {', '.join(unknown)}")


def replaced_methods(instance: object, stock: type) -> Iterator[str]:
    """The methods of the library's class that a subclass, or an assignment to the object, has replaced."""
    subclasses = [base for base in type(instance).__mro__ if base not in stock.__mro__]
    for holder in (instance, *subclasses):
        for name in vars(holder):
            is_method = inspect.isfunction(inspect.getattr_static(stock, name, None))
            if is_method and name not in ("__init__", "__repr__"):
                yield name
