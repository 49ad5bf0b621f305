"""The reference of a model that generates text: its greedy tokens for each sample and probe, one at a time."""

import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.domain import Case, Reference, Signature, TensorSpec
from repo_builder.errors import UsageError
from repo_builder.inspection.batching import label_rows
from repo_builder.inspection.samples import Samples
from repo_builder.interfaces import Network, Subject, Writer
from repo_builder.options import BuildOptions
from repo_builder.runtime.generation import SETTINGS
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.host import report
from repo_builder.worker.user_code import running

_TOKENS, _PROBE_TOKENS = 32, 12  # that are compared for a sample, and for a probe
_MOST_SAMPLES, _LONGEST = 32, 1024
_ROUNDING = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest logit
_TEXTS = {
    "an empty prompt": "",
    "only spaces and line breaks": " \n\t \n",
    "one letter": "a",
    "other scripts": "Grüße aus Київ, 東京 و القاهرة: ",
    "emoji": "🙂🙂🙂 👩‍👩‍👧 🙂🙂",
}


@dataclass(frozen=True)
class _Prompt:
    kind: str
    title: str
    content: bytes
    tokens: int | None = _PROBE_TOKENS
    label: Any = None
    chat: bool = False


def inspect(subject: Subject, drawn: Samples, options: BuildOptions, store: CaseStore) -> tuple[Network, Reference]:
    writer, notes = subject.model, [*subject.notes, *drawn.notes]
    store.folder.mkdir(parents=True)
    samples = [
        _Prompt(
            "sample",
            item.title if len(rows) == 1 else f"row {n} of {item.title}",
            row,
            _TOKENS,
            label_rows(item.label, len(rows), n, n + 1),
        )
        for item in drawn.items
        for rows in [next(iter(item.inputs.values())).ravel()]
        for n, row in enumerate(rows)
    ]
    if len(samples) > _MOST_SAMPLES and "max_samples" not in options.stated:
        samples = samples[:_MOST_SAMPLES]
        notes.append(f"Only the first {_MOST_SAMPLES} prompts are used; --max-samples raises that.")
    probes = [probe for probe in _probes(writer, samples) if probe.kind not in options.skip_probes]
    signature, cases, labels = _signature(writer), list[Case](), {}
    for number, prompt in enumerate([*samples, *probes]):
        inputs = {writer.facts.takes: np.array([prompt.content], object)}
        inputs |= {"max_tokens": np.array([prompt.tokens], np.int32)} if prompt.tokens else {}
        inputs |= {"chat": np.array([True])} if prompt.chat else {}
        with running(f"the model rejects {prompt.title}", "Make the samples match what the model takes."):
            answer = _answer(writer, inputs, options)
        if "refusal" in answer and prompt.kind == "sample":
            raise UsageError(f"{prompt.title} cannot be used: {answer['refusal'][0].decode()}")
        shapes = tuple(inputs[spec.name].shape if spec.name in inputs else () for spec in signature.inputs)
        cases.append(Case(f"{prompt.kind}-{number}", prompt.kind, prompt.title, 1, shapes))
        store.save(cases[-1], inputs, answer)
        labels[cases[-1].id] = prompt.label
        report()
    reference = Reference(
        source=subject.source.name,
        signature=signature,
        cases=tuple(cases),
        scales={},
        coarsest_float=_dtype(writer),
        weight_bytes=subject.weights.size or 0,
        has_verify="get_verify_function" in subject.hooks,
        notes=tuple(notes),
        made_up=subject.made_up,
        origin=subject.origin,
    )
    native = NativeModel(writer, signature.layout, {})
    return Network(subject, native, (), True, labels, lambda inputs: [None] * len(inputs)), reference


def _dtype(writer: Writer) -> str:
    return str(writer.model.dtype).removeprefix("torch.")


def _signature(writer: Writer) -> Signature:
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
        TensorSpec(name, dtype, (-1 if name == "stop" else 1,), optional=True) for name, dtype in SETTINGS.items()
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


def _probes(writer: Writer, samples: Sequence[_Prompt]) -> Iterator[_Prompt]:
    first, limit = samples[0], writer.facts.limit
    yield replace(first, kind="length", title=f"{first.title}, with no max_tokens", tokens=None)
    yield replace(first, kind="length", title=f"{first.title}, for one token", tokens=1)
    if writer.extractor:
        import soundfile

        most = writer.extractor.chunk_length
        for title, seconds, volume in [
            ("silence", 1, 0),
            ("a click", 0.05, 1),
            ("long noise", most, 0.1),
            ("audio past the limit", most + 1, 0),
        ]:
            sound = volume * np.random.default_rng(0).uniform(-1, 1, int(8000 * seconds))
            soundfile.write(content := io.BytesIO(), sound, 8000, format="WAV")
            yield _Prompt("length", title, content.getvalue())
        return
    yield from (_Prompt("text", title, text.encode()) for title, text in _TEXTS.items())
    if writer.tokenizer.chat_template:
        yield replace(first, kind="text", title=f"{first.title}, as a chat", tokens=_PROBE_TOKENS, chat=True)
    text = " ".join(sample.content.decode() for sample in samples[:8]).strip() or "a"
    longest = min(limit - 4, _LONGEST) if limit else _LONGEST
    for title, tokens in [("a longer prompt", min(48, longest)), ("a long prompt", longest)]:
        yield _Prompt("length", title, _of_length(writer.tokenizer, text, tokens).encode())
    if limit and limit < 300_000:
        yield _Prompt(
            "length", "a prompt past the context limit", _of_length(writer.tokenizer, text, 2 * limit + 8).encode()
        )


def _of_length(tokenizer: Any, text: str, most: int) -> str:
    """Within a few tokens."""
    once = tokenizer(f" {text}", add_special_tokens=False, verbose=False)["input_ids"]
    ids = list(itertools.islice(itertools.cycle(once), most))
    while (over := len(tokenizer(text := tokenizer.decode(ids), verbose=False)["input_ids"]) - most) > 0 and ids:
        ids = ids[: -max(1, over // 4)]
    return text


def _generated(writer: Writer, inputs: Arrays, **settings: Any) -> Any:
    from repo_builder.runtime.generation_transformers import generate

    asked = int(inputs["max_tokens"][0]) if "max_tokens" in inputs else None
    try:
        prompt = writer.prompt_in(inputs)
        tokens = writer.facts.room(len(prompt), asked)
    except ValueError as error:
        return error
    return generate(writer.model, writer.facts.kind, [prompt], tokens, return_dict_in_generate=True, **settings)


def _answer(writer: Writer, inputs: Arrays, options: BuildOptions) -> Arrays:
    """`ties` has, for each step, the token that rounding could have put first, or else -1."""
    if isinstance(made := _generated(writer, inputs, output_scores=True), ValueError):
        return {"refusal": np.array([str(made).encode()], object)}
    steps, ties = made.sequences[0, -len(made.scores) :].tolist(), []
    for scores in made.scores:
        (best, second), (_, runner_up) = (side.tolist() for side in scores[0].float().topk(2))
        rounding = _ROUNDING.get(_dtype(writer), 0) * scores[scores.isfinite()].abs().max().item()
        ties.append(runner_up if best - second <= max(rounding, options.atol or 0) else -1)
    tokens = [token for token in steps if token not in writer.facts.end_tokens]
    return {
        "text_output": np.array([writer.tokenizer.decode(tokens, skip_special_tokens=True).encode()], object),
        "token_ids": np.array(tokens, np.int32),
        "ties": np.array(ties, np.int32),
        "end_tokens": np.array(writer.facts.end_tokens, np.int32),
    }


def agreement(writer: Writer, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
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


def _forced(writer: Writer, inputs: Arrays, tokens: Sequence[int]) -> tuple[int, int]:
    import transformers

    same, ends = list[bool](), writer.facts.end_tokens

    def force(_: Any, scores: Any) -> Any:
        own, theirs = scores[0].argmax().item(), tokens[len(same) : len(same) + 1] or ends
        same.append(own in theirs)
        scores[0], scores[0, theirs[0] if theirs else own] = -np.inf, 0
        return scores

    _generated(writer, inputs, logits_processor=transformers.LogitsProcessorList([force]))
    report()
    return sum(same), len(same)
