"""The user's own call to a model that generates text: its pipeline, or its tokenizer and its `generate`.

Nothing here goes through the code that serves the model, since that is what these answers judge. The call runs
wherever the model is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from unittest import mock

from repo_builder.inspection.services.generation_native_steering import steering_of
from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.generation_facts import messages_in, waveform
from repo_builder.worker.host import report

if TYPE_CHECKING:
    import torch

#: Gets each step's scores, after the config's penalties and before any sampling. It may change them in place.
Watcher = Callable[["torch.Tensor"], None]


class Refused(Exception):
    """The request is past what is served, so every engine must fail it."""


@dataclass(frozen=True)
class Call:
    content: bytes
    max_tokens: int | None = None
    chat: bool = False
    sampling: Mapping[str, float] | None = None  # arguments of `generate`, or None for do_sample=False
    seed: int | None = None
    #: The request's `sampling_parameters`. With any, even none, it also asks for its prompt's length and why it ended.
    parameters: Mapping[str, Any] | None = None

    @property
    def tools(self) -> Sequence[object]:
        tools: Sequence[object] = (self.parameters or {}).get("tools", ())
        return tools

    @property
    def language(self) -> str | None:
        language: str | None = (self.parameters or {}).get("language")
        return language


@dataclass(frozen=True)
class Written:
    text: str
    tokens: list[int]  # the new ones, with any end token
    scores: Sequence[torch.Tensor] = ()  # that each step drew from, if they were asked for


def written(generator: TextGenerator, call: Call, watcher: Watcher | None = None, *, scores: bool = False) -> Written:
    import transformers

    generator = replace(generator, facts=generator.facts.in_language(call.language))
    is_recording = generator.facts.is_recording(generator.extractor, call.content)
    steer = steering_of(generator, call.parameters or {})

    def watch(tokens: torch.Tensor, step_scores: torch.Tensor) -> torch.Tensor:
        report()
        steer(tokens[0], step_scores[0])
        # The ends of a recording's chunks are no tokens of its answer.
        is_between_chunks = is_recording and int(step_scores[0].argmax()) in generator.facts.end_tokens
        if watcher and not is_between_chunks:
            watcher(step_scores)
        return step_scores

    arguments = _arguments(generator, call)
    arguments["logits_processor"] = transformers.LogitsProcessorList([watch])
    if scores:
        arguments |= {"output_scores": True, "return_dict_in_generate": True}
    if is_recording:
        return _of_a_recording(generator, call, arguments)
    if generator.pipeline:
        answer = _by_the_pipeline(generator, call, arguments)
    else:
        answer = _by_the_model(generator, call, arguments)
    _refuse_a_second_pass(generator, answer.tokens)
    return answer


def _refuse_a_second_pass(generator: TextGenerator, tokens: Sequence[int]) -> None:
    try:
        generator.facts.refuse_a_second_pass(tokens)
    except ValueError as error:
        raise Refused(str(error)) from None


def prompt_length(generator: TextGenerator, call: Call) -> int:
    if call.tools:
        return len(generator.facts.encoded(generator.tokenizer, call.content.decode(), chat=True, tools=call.tools))
    return len(generator.prompt_of(call.content, chat=call.chat))


def _arguments(generator: TextGenerator, call: Call) -> dict[str, object]:
    """A length is stated only if the request states one, the model has none, or the context is too short for it."""
    facts = generator.facts
    try:
        length = prompt_length(generator, call)
        room = facts.room(length, call.max_tokens)
    except ValueError as error:
        raise Refused(str(error)) from None
    arguments: dict[str, object] = {"do_sample": call.sampling is not None, **(call.sampling or {})}
    has_a_length = facts.max_new_tokens or facts.max_length
    if call.max_tokens or not has_a_length or room < facts.wanted(length, None):
        arguments["max_new_tokens"] = room
    if call.language:
        arguments["language"] = call.language
    if "stop_strings" in generator.config:
        arguments["tokenizer"] = generator.tokenizer
    if generator.extractor:  # Whisper samples if it is given a temperature, whatever do_sample says
        temperature = generator.config.get("temperature", 1.0) if arguments["do_sample"] else 0.0
        arguments.setdefault("temperature", temperature)
        arguments["monitor_progress"] = _refuser_of_a_second_pass()
    return arguments


def _refuser_of_a_second_pass() -> Callable[[object], None]:
    """Whisper calls it before each pass. A second is not served, and may start where the first did, for ever."""
    has_started = False

    def before_a_pass(_progress: object) -> None:
        nonlocal has_started
        if has_started:
            raise Refused("Whisper would transcribe this audio in several passes, which is not served. Cut it.")
        has_started = True

    return before_a_pass


def _seed(call: Call) -> None:
    """Call it right before `generate`, since a speech pipeline first draws a number for its data loader."""
    import torch

    if call.seed is not None:
        torch.manual_seed(call.seed)


def _by_the_model(generator: TextGenerator, call: Call, arguments: Mapping[str, object]) -> Written:
    inputs = {name: tensor.to(generator.model.device) for name, tensor in _inputs(generator, call).items()}
    _seed(call)
    answer = _new_tokens(generator, inputs.get("input_ids"), generator.model.generate(**inputs, **arguments))
    return replace(answer, text=generator.tokenizer.decode(answer.tokens, skip_special_tokens=True))


def _inputs(generator: TextGenerator, call: Call) -> dict[str, torch.Tensor]:
    if extractor := generator.extractor:
        sound = waveform(extractor, call.content)
        features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]
        return {"input_features": features.to(generator.model.dtype)}
    text = call.content.decode()
    if call.chat:
        encoded = generator.tokenizer.apply_chat_template(
            messages_in(text), tools=call.tools or None, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        encoded = generator.tokenizer(text, return_tensors="pt")
    return {
        name: encoded[name] for name in ("input_ids", "attention_mask") if name in encoded and encoded[name].numel()
    }


def _by_the_pipeline(generator: TextGenerator, call: Call, arguments: dict[str, object]) -> Written:
    """It gives only text, so the tokens are read as they come back from `generate`."""
    pipeline = generator.pipeline
    assert pipeline
    generate = generator.model.generate
    answers: list[Written] = []

    def observed_generate(**given: Any) -> object:
        _seed(call)
        result = generate(**given)
        answers.append(_new_tokens(generator, given.get("input_ids"), result))
        return result

    with (
        mock.patch.object(generator.model, "generate", observed_generate),
        mock.patch.object(pipeline, "device", generator.model.device),  # it moves its inputs there
    ):
        if generator.extractor:
            text = pipeline(waveform(generator.extractor, call.content), **arguments)["text"]
        else:
            prompt = messages_in(call.content.decode()) if call.chat else call.content.decode()
            if call.chat or not generator.facts.echoes:
                arguments["return_full_text"] = False
            if call.tools:
                arguments["tools"] = call.tools
            text = pipeline(prompt, **arguments)[0]["generated_text"]
    return replace(answers[0], text=text)


def _of_a_recording(generator: TextGenerator, call: Call, arguments: dict[str, object]) -> Written:
    """By its pipeline. A model that came without one gets one here, under the model's own settings."""
    import transformers

    model, extractor, facts = generator.model, generator.extractor, generator.facts
    assert extractor
    pipeline = generator.pipeline
    if not pipeline:
        parts = {"feature_extractor": extractor, "tokenizer": generator.tokenizer, "device": model.device}
        pipeline = transformers.AutomaticSpeechRecognitionPipeline(model, **parts)
        arguments |= {
            "num_beams": generator.config.get("num_beams", 1),
            "max_new_tokens": facts.room(0, call.max_tokens),
        }
    if facts.chunking and not pipeline._preprocess_params.get("chunk_length_s"):
        arguments |= {"chunk_length_s": extractor.chunk_length, "ignore_warning": True}
    is_one_pass_a_chunk = bool(facts.chunking) and not facts.has_timestamps
    del arguments["monitor_progress"]
    generate = model.generate
    tokens: list[int] = []

    def observed_generate(**given: Any) -> object:
        _seed(call)
        result = generate(**given, monitor_progress=_refuser_of_a_second_pass() if is_one_pass_a_chunk else None)
        (row,) = result.tolist()
        if is_one_pass_a_chunk:
            _refuse_a_second_pass(generator, row)
        tokens.extend(row)
        return result

    with mock.patch.object(model, "generate", observed_generate), mock.patch.object(pipeline, "device", model.device):
        text = pipeline(waveform(extractor, call.content), batch_size=1, **arguments)["text"]
    return Written(text, tokens)


def _new_tokens(generator: TextGenerator, prompt: torch.Tensor | None, result: Any) -> Written:
    """`result` is what `generate` returned: a tensor of tokens, or a record with those as its `sequences`."""
    (sequence,) = getattr(result, "sequences", result).tolist()
    if generator.extractor:  # Whisper leaves out its start, unless it gives a record
        start = len(generator.facts.start_tokens) if hasattr(result, "sequences") else 0
    elif generator.facts.kind == "decoder" and prompt is not None:
        start = prompt.shape[1]
    else:
        start = 1
    return Written("", sequence[start:], getattr(result, "scores", None) or ())


def force(scores: torch.Tensor, token: int) -> None:
    """Change a step's scores so that this token is written."""
    scores[0] = -math.inf
    scores[0, token] = 0


def text_of(generator: TextGenerator, call: Call, tokens: Sequence[int]) -> str:
    """What the call would give, had the model written these."""
    text = generator.facts.decoded(generator.tokenizer, tokens)
    if generator.facts.echoes and not call.chat:
        return call.content.decode() + text
    return text


def chances(generator: TextGenerator, call: Call, start: tuple[int, ...] = ()) -> dict[tuple[int, ...], float]:
    """Every answer that a sampling call can give once it has drawn `start`, with its chance."""
    to_force = list(start)

    def force_the_start(scores: torch.Tensor) -> None:
        if to_force:
            force(scores, to_force.pop(0))

    steps = written(generator, call, force_the_start, scores=True).scores
    if len(steps) <= len(start):  # it has ended
        return {start: 1.0}
    answers = {}
    shares = steps[len(start)][0].cpu().double().softmax(-1)
    for token in shares.nonzero().flatten().tolist():
        tokens = (*start, token)
        share = shares[token].item()
        if len(tokens) == call.max_tokens or token in generator.facts.end_tokens:
            answers[tokens] = share
        else:
            answers |= {answer: share * rest for answer, rest in chances(generator, call, tokens).items()}
    return answers
