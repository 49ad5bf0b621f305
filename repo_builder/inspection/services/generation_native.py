"""The user's own call to a model that generates text: its pipeline, or its tokenizer and its `generate`.

Nothing here goes through the code that serves the model, since that is what these answers judge.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.generation_facts import messages_in, waveform
from repo_builder.worker.host import report

#: Gets each step's scores, after the config's penalties and before any sampling. It may change them in place.
Watcher = Callable[[Any], None]


class Refused(Exception):
    """The request is past what is served, so every engine must fail it."""


@dataclass(frozen=True)
class Call:
    content: bytes
    max_tokens: int | None = None
    chat: bool = False
    sampling: Mapping[str, Any] | None = None  # arguments of `generate`, or None for do_sample=False
    seed: int | None = None


@dataclass(frozen=True)
class Written:
    text: str
    tokens: list[int]  # the new ones, with any end token
    scores: Sequence[Any] = field(default=())  # that each step drew from, if they were asked for


def written(writer: TextGenerator, call: Call, watcher: Watcher | None = None, *, scores: bool = False) -> Written:
    import transformers

    def watch(_: Any, step: Any) -> Any:
        report()
        if watcher:
            watcher(step)
        return step

    arguments = _arguments(writer, call) | {"logits_processor": transformers.LogitsProcessorList([watch])}
    if scores:
        arguments |= {"output_scores": True, "return_dict_in_generate": True}
    ask = _of_pipeline if writer.pipeline else _of_model
    made = ask(writer, call, arguments)
    try:
        writer.facts.refuse_a_second_pass(made.tokens)
    except ValueError as error:
        raise Refused(str(error)) from None
    return made


def _arguments(writer: TextGenerator, call: Call) -> dict[str, Any]:
    """A length is stated only if the request states one, the model has none, or the context is too short for it."""
    facts = writer.facts
    try:
        length = len(writer.prompt_of(call.content, chat=call.chat))
        room = facts.room(length, call.max_tokens)
    except ValueError as error:
        raise Refused(str(error)) from None
    arguments = {"do_sample": call.sampling is not None, **(call.sampling or {})}
    if call.max_tokens or not (facts.max_new_tokens or facts.max_length) or room < facts.wanted(length, None):
        arguments["max_new_tokens"] = room
    if "stop_strings" in writer.config:
        arguments["tokenizer"] = writer.tokenizer
    if writer.extractor:  # Whisper samples if it is given a temperature, whatever do_sample says
        arguments.setdefault("temperature", writer.config.get("temperature", 1.0) if arguments["do_sample"] else 0.0)
        arguments["monitor_progress"] = _one_pass(writer)
    return arguments


def _one_pass(writer: TextGenerator) -> Callable[[Any], None]:
    """A second pass is not served, and may start where the first did, for ever."""
    passes: list[Any] = []

    def count(progress: Any) -> None:
        passes.append(progress)
        if len(passes) > 1:
            raise Refused("Whisper would transcribe this audio in several passes, which is not served. Cut it.")

    return count


def _seeded(generate: Callable[..., Any], seed: int | None, arguments: Mapping[str, Any]) -> Any:
    """The seed is set this late since a speech pipeline first draws a number for its data loader."""
    import torch

    if seed is not None:
        torch.manual_seed(seed)
    return generate(**arguments)


def _of_model(writer: TextGenerator, call: Call, arguments: dict[str, Any]) -> Written:
    tokenizer, extractor, as_torch = writer.tokenizer, writer.extractor, {"return_tensors": "pt"}
    if extractor:
        given = extractor(waveform(extractor, call.content), sampling_rate=extractor.sampling_rate, **as_torch)
        inputs = {"input_features": given["input_features"].to(writer.model.dtype)}
    else:
        text = call.content.decode()
        if call.chat:
            given = tokenizer.apply_chat_template(messages_in(text), add_generation_prompt=True, **as_torch)
        else:
            given = tokenizer(text, **as_torch)
        inputs = {
            name: given[name] for name in ("input_ids", "attention_mask") if name in given and given[name].numel()
        }
    made = _new_in(writer, inputs, _seeded(writer.model.generate, call.seed, inputs | arguments))
    return replace(made, text=tokenizer.decode(made.tokens, skip_special_tokens=True))


def _of_pipeline(writer: TextGenerator, call: Call, arguments: dict[str, Any]) -> Written:
    """It gives only text, so the tokens are read as they come back from `generate`."""
    generate, seen = writer.model.generate, []

    def observed(**given: Any) -> Any:
        result = _seeded(generate, call.seed, given)
        seen.append(_new_in(writer, given, result))
        return result

    assert writer.pipeline
    with mock.patch.object(writer.model, "generate", observed):
        if writer.extractor:
            text = writer.pipeline(waveform(writer.extractor, call.content), **arguments)["text"]
        else:
            prompt = messages_in(call.content.decode()) if call.chat else call.content.decode()
            if call.chat or not writer.facts.echoes:
                arguments["return_full_text"] = False
            text = writer.pipeline(prompt, **arguments)[0]["generated_text"]
    return replace(seen[0], text=text)


def _new_in(writer: TextGenerator, inputs: Mapping[str, Any], result: Any) -> Written:
    (sequence,) = getattr(result, "sequences", result).tolist()
    if writer.extractor:  # Whisper leaves out its start, unless it gives a whole record
        given = len(writer.facts.start_tokens) if hasattr(result, "sequences") else 0
    elif writer.facts.kind == "decoder" and inputs.get("input_ids") is not None:
        given = inputs["input_ids"].shape[1]
    else:
        given = 1
    return Written("", sequence[given:], getattr(result, "scores", None) or ())


def force(scores: Any, token: int) -> None:
    scores[0], scores[0, token] = -math.inf, 0


def text_of(writer: TextGenerator, call: Call, tokens: Sequence[int]) -> str:
    """What the call would give, had the model written these."""
    echoed = call.content.decode() if writer.facts.echoes and not call.chat else ""
    return echoed + writer.facts.decoded(writer.tokenizer, tokens)


def chances(writer: TextGenerator, call: Call, start: tuple[int, ...] = ()) -> dict[tuple[int, ...], float]:
    """Every answer that a sampling call can give once it has drawn `start`, with its chance."""
    waiting = list(start)

    def lead(scores: Any) -> None:
        if waiting:
            force(scores, waiting.pop(0))

    steps = written(writer, call, lead, scores=True).scores
    if len(steps) <= len(start):  # it has ended
        return {start: 1.0}
    found = {}
    shares = steps[len(start)][0].double().softmax(-1)
    for token in shares.nonzero().flatten().tolist():
        tokens, share = (*start, token), shares[token].item()
        if len(tokens) == call.max_tokens or token in writer.facts.end_tokens:
            found[tokens] = share
        else:
            found |= {answer: share * rest for answer, rest in chances(writer, call, tokens).items()}
    return found
