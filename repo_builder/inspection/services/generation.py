"""The reference of a model that generates text: what its own call gives for each sample and probe, one at a time."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.domain import Case, Reference, Signature, TensorSpec
from repo_builder.errors import UsageError, describe
from repo_builder.inspection.loading.samples import Samples, label_rows
from repo_builder.inspection.services import generation_native
from repo_builder.inspection.services.generation_native import Call, Refused
from repo_builder.inspection.services.generation_probes import Probe, probes
from repo_builder.interfaces import LoadedModel, Network, TextGenerator
from repo_builder.options import BuildOptions
from repo_builder.runtime.generation import UNFINISHED
from repo_builder.runtime.generation_facts import messages_in
from repo_builder.runtime.generation_fields import FIELDS, TENSORS
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.worker.user_code import running

_TOKENS = 32  # that are compared for a sample
_MOST_SAMPLES = 32
_ROUNDING = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest logit


def inspect(
    loaded_model: LoadedModel, drawn: Samples, options: BuildOptions, store: CaseStore
) -> tuple[Network, Reference]:
    writer, notes = loaded_model.model, [*loaded_model.notes, *drawn.notes]
    store.folder.mkdir(parents=True)
    samples = _samples(writer, drawn)
    if len(samples) > _MOST_SAMPLES and "max_samples" not in options.stated:
        used = f"{_MOST_SAMPLES} of {len(samples)} prompts"
        notes.append(f"Only {used} are used, evenly spaced; --max-samples raises that.")
        samples = [samples[step * len(samples) // _MOST_SAMPLES] for step in range(_MOST_SAMPLES)]
    signature, cases, labels, dropped = _signature(writer), list[Case](), {}, {}

    def keep(probe: Probe, inputs: Arrays, answer: Arrays) -> None:
        shapes = tuple(inputs[spec.name].shape if spec.name in inputs else () for spec in signature.inputs)
        case = Case(f"{probe.kind}-{len(cases)}", probe.kind, probe.title, 1, shapes)
        cases.append(case)
        store.save(case, inputs, answer)
        labels[case.id] = probe.label

    for sample in samples:
        with running(f"the model rejects {sample.title}", "Make the samples match what the model takes."):
            inputs, answer = _case(writer, sample, options)
        if "refusal" in answer:
            raise UsageError(f"{sample.title} cannot be used: {answer['refusal'][0].decode()}")
        keep(sample, inputs, answer)
    for probe in probes(writer, [sample.call for sample in samples]):
        if probe.kind in options.skip_probes:
            continue
        try:
            inputs, answer = _case(writer, probe, options)
        except Exception as error:
            dropped[probe.title] = f"the model raised {describe(error, 120)}"
        else:
            keep(probe, inputs, answer)
    reference = Reference(
        source=loaded_model.source.name,
        signature=signature,
        cases=tuple(cases),
        scales={},
        coarsest_float=writer.dtype,
        weight_bytes=loaded_model.weights.size or 0,
        has_verify="get_verify_function" in loaded_model.code.hooks,
        dropped_probes=dropped,
        notes=tuple(notes),
        made_up=loaded_model.samples.made_up,
        origin=loaded_model.origin,
    )
    native = NativeModel(writer, signature.layout, {})
    return Network(loaded_model, native, (), True, labels, lambda inputs: [None] * len(inputs)), reference


def _samples(writer: TextGenerator, drawn: Samples) -> list[Probe]:
    samples = []
    for item in drawn.items:
        rows = next(iter(item.inputs.values())).ravel()
        for number, row in enumerate(rows):
            title = item.title if len(rows) == 1 else f"row {number} of {item.title}"
            label = label_rows(item.label, len(rows), number, number + 1)
            samples.append(Probe("sample", title, Call(row, _TOKENS, chat=_is_chat(writer, row)), label=label))
    return samples


def _is_chat(writer: TextGenerator, content: bytes) -> bool:
    """A sample that is a JSON list of messages is sent with `chat`."""
    if writer.extractor or not writer.tokenizer.chat_template:
        return False
    text = content.decode()
    return messages_in(text) != [{"role": "user", "content": text}]


def _signature(writer: TextGenerator) -> Signature:
    def tree(name: str) -> dict[str, Any]:
        item = {
            "type": "tensor",
            "name": name,
            "form": "bytes" if name == "audio" else "str",
            "rank": 1,
            "holder": "list",
        }
        return {"type": "dict", "keys": [name], "items": [item]}

    takes = writer.facts.takes
    settings = (
        TensorSpec(name, dtype, (-1 if name == "stop" else 1,), optional=True) for name, dtype in TENSORS.items()
    )
    outputs = {"text_output": ("object", (1,)), "num_output_tokens": ("uint32", (1,)), "token_ids": ("int32", (-1,))}
    parameters: dict[str, Any] = {"positional": [takes], "rest": None, "defaults": {}}
    layout = {"version": 4, "generation": {"takes": takes}, "parameters": parameters, "call": tree(takes)}
    return Signature(
        (TensorSpec(takes, "object", (1,)), *settings),
        tuple(TensorSpec(name, *form) for name, form in outputs.items()),
        layout | {"result": tree("text_output")},
        0,
        "the engine forms its own batches",
    )


def _strings(*texts: str) -> Array:
    return np.array([text.encode() for text in texts], object)


def _fields_of(call: Call) -> dict[str, Any]:
    fields = {"max_tokens": call.max_tokens, "seed": call.seed, **(call.sampling or {})}
    if call.sampling is not None and "temperature" not in fields:
        fields["do_sample"] = True
    return {name: value for name, value in fields.items() if value is not None}


def _case(writer: TextGenerator, probe: Probe, options: BuildOptions) -> tuple[Arrays, Arrays]:
    """The request, and what `kinds.generation` holds the reply to."""
    call = probe.call
    fields = probe.fields or _fields_of(call)
    inputs = {writer.facts.takes: np.array([call.content], object)}
    inputs |= {name: np.array([value], FIELDS.get(name)) for name, value in fields.items()}
    if call.chat:
        inputs["chat"] = np.array([True])
    if probe.is_bad:
        (name,) = fields
        return inputs, {"refusal": _strings(f"it cannot honour {probe.title}"), "field": _strings(name)}
    try:
        if probe.draws:
            return inputs, _chances(writer, call) | {"draws": np.array([probe.draws])}
        answer = _answer(writer, call, options)
    except Refused as error:
        return inputs, {"refusal": _strings(str(error))}
    if probe.stops:
        return _with_a_stop(writer, call, inputs, answer)
    return inputs, answer


def _answer(writer: TextGenerator, call: Call, options: BuildOptions) -> Arrays:
    """`ties` has, for each step, the token that rounding could have put first, or else -1."""
    ties: list[int] = []

    def note_tie(scores: Any) -> None:
        (best, second), (_, runner_up) = (side.tolist() for side in scores[0].float().topk(2))
        largest = scores[scores.abs() < 1e30].abs().max().item()  # a banned token's score is past that
        rounding = max(_ROUNDING.get(writer.dtype, 0) * largest, options.atol or 0)
        ties.append(runner_up if best - second <= rounding else -1)

    is_greedy = call.sampling is None and not writer.looks_ahead
    made = generation_native.written(writer, call, note_tie if is_greedy else None)
    answer = {
        "text_output": _strings(made.text),
        "token_ids": np.array([token for token in made.tokens if token not in writer.facts.end_tokens], np.int32),
        "ties": np.array(ties or [-1] * len(made.tokens), np.int32),
        "end_tokens": np.array(writer.facts.end_tokens, np.int32),
    }
    if call.seed is not None:
        answer["is_drawn"] = np.array([True])
    return answer


def _with_a_stop(writer: TextGenerator, call: Call, inputs: Arrays, answer: Arrays) -> tuple[Arrays, Arrays]:
    """The answer ends with the token that completes the stop, and its text ends before the stop."""
    tokens, stops = answer["token_ids"].tolist(), ["a stop that never comes"]
    texts = [writer.facts.decoded(writer.tokenizer, tokens[: count + 1]) for count in range(len(tokens))]
    whole = texts[-1] if texts else ""
    pairs = (whole[start : start + 2] for start in range(len(whole) // 2, len(whole) - 1))
    if stop := next((pair for pair in pairs if UNFINISHED not in pair), None):
        count, text = next((number + 1, text) for number, text in enumerate(texts) if stop in text)
        stops.append(stop)
        answer["text_output"] = _strings(generation_native.text_of(writer, call, []) + text.partition(stop)[0])
        answer["token_ids"] = answer["token_ids"][:count]
    return inputs | {"stop": _strings(*stops)}, answer


def _chances(writer: TextGenerator, call: Call) -> Arrays:
    """Of each text that the call can give, from the likeliest down."""
    shares: dict[str, float] = collections.defaultdict(float)
    for tokens, chance in generation_native.chances(writer, call).items():
        shares[generation_native.text_of(writer, call, tokens)] += chance
    texts = sorted(shares, key=shares.__getitem__, reverse=True)
    return {"texts": _strings(*texts), "chances": np.array([shares[text] for text in texts])}


def agreement(writer: TextGenerator, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    """Teacher forcing: the share of a candidate's tokens that the native model, given those before, also picks."""
    counts, known = [], dict[tuple[str, tuple[int, ...]], tuple[int, int]]()
    for case in gate.reference.samples:
        want = gate.store.answer(case)
        for answer in (answer for key, answer in answers.items() if key.partition("#")[0] == case.id):
            tokens = tuple(answer["token_ids"].tolist())
            if not tokens and (text := answer["text_output"][0].decode()):  # its engine gives only text
                tokens = tuple(writer.tokenizer(text, add_special_tokens=False)["input_ids"])
            if tokens == tuple(want["token_ids"].tolist()):
                known[case.id, tokens] = len(want["ties"]), len(want["ties"])
            elif (case.id, tokens) not in known:
                known[case.id, tokens] = _forced(writer, gate.store.inputs(case), tokens)
            counts.append(known[case.id, tokens])
    return Opinion(None, {"top1": sum(same for same, _ in counts) / max(1, sum(steps for _, steps in counts))})


def _forced(writer: TextGenerator, inputs: Mapping[str, Array], tokens: Sequence[int]) -> tuple[int, int]:
    call = Call(inputs[writer.facts.takes][0], _TOKENS, chat="chat" in inputs)
    same, ends = list[bool](), writer.facts.end_tokens
    if writer.looks_ahead:  # no one step chooses a token, so these count only up to the first difference
        own = generation_native.written(writer, call).tokens
        pairs = enumerate(zip(tokens, own, strict=False))
        agreed = next((step for step, (ours, theirs) in pairs if ours != theirs), min(len(tokens), len(own)))
        return agreed, agreed + 1

    def force(scores: Any) -> None:
        own, theirs = scores[0].argmax().item(), tokens[len(same) : len(same) + 1] or ends
        same.append(own in theirs)
        generation_native.force(scores, theirs[0] if theirs else own)

    generation_native.written(writer, call, force)
    return sum(same), len(same)
