"""The reference of a model that generates text: what its own call gives for each sample and probe, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.domain import Case, Reference, Signature, TensorSpec
from repo_builder.errors import UsageError, describe
from repo_builder.inspection.loading import native_gpu
from repo_builder.inspection.loading.native_gpu import NativeGpu
from repo_builder.inspection.loading.native_runner import NativeRunner
from repo_builder.inspection.loading.samples import Samples, label_rows
from repo_builder.inspection.services import (
    generation_details,
    generation_native,
    generation_offer,
    generation_recordings,
)
from repo_builder.inspection.services.generation_cases import CaseMaker
from repo_builder.inspection.services.generation_native import Call
from repo_builder.inspection.services.generation_probes import Probe, probes
from repo_builder.interfaces import LoadedModel, Network, TextGenerator
from repo_builder.options import BuildOptions
from repo_builder.runtime import generation_limits
from repo_builder.runtime.generation_facts import messages_in
from repo_builder.runtime.generation_fields import TENSORS
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.request_limits import PastLimit, RequestLimits
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.system import machine
from repo_builder.worker.forks import Lost
from repo_builder.worker.user_code import running

if TYPE_CHECKING:
    import torch

_TOKENS = 32  # that are compared for a sample
_MOST_SAMPLES = 32
_BUSY_ALONE = 2 << 30  # bytes of weights

_Made = tuple[Arrays, Arrays]  # a request, and what its reply is held to
_CaseMaker = Callable[[Probe], _Made]
Continuation = tuple[Call, tuple[int, ...]]  # a sample, and the tokens that a candidate wrote for it


@dataclass(frozen=True)
class _GeneratingNetwork(Network):
    gpu: NativeGpu | None = None  # in a build for one


def inspect(
    loaded_model: LoadedModel, drawn: Samples, options: BuildOptions, store: CaseStore
) -> tuple[Network, Reference]:
    generator = loaded_model.model
    notes = [*loaded_model.notes, *drawn.notes]
    if options.clients > options.max_waiting_requests:
        raise UsageError(
            f"the build would measure with {options.clients} clients, and only {options.max_waiting_requests} "
            "requests may wait. Raise --max-waiting-requests, or lower --concurrency."
        )
    store.folder.mkdir(parents=True)
    samples = _samples(generator, drawn)
    if len(samples) > _MOST_SAMPLES and "max_samples" not in options.stated:
        used = f"{_MOST_SAMPLES} of {len(samples)} prompts"
        notes.append(f"Only {used} are used, evenly spaced; --max-samples raises that.")
        samples = [samples[step * len(samples) // _MOST_SAMPLES] for step in range(_MOST_SAMPLES)]
    calls = [sample.call for sample in samples]
    further = [*probes(generator, calls), *generation_details.probes(generator, calls[0])]
    further = [probe for probe in further if probe.kind not in options.skip_probes]
    further, dropped = _within_limits(generator, further, RequestLimits(**options.request_limits))
    asked = [*samples, *further]

    make_case = generation_details.DetailedCaseMaker(CaseMaker(generator, options.atol, options.for_gpu))
    gpu = None
    if options.for_gpu:
        gpu = NativeGpu.of(generator.model, store.folder, options)
        results = gpu.ask(make_case, asked)
        notes += native_gpu.notes_on(results, generator.dtype)
    else:
        width = min(4, machine.cpu_count())
        runner = NativeRunner(loaded_model, options.step_timeout / 2, store.folder / "probes.log", width=width)
        results = _side_by_side(runner, make_case, asked)

    signature = _signature(generator)
    cases: list[Case] = []
    labels: dict[str, object] = {}
    for probe, result in zip(asked, results, strict=True):
        made = _on_the_host(make_case, probe) if isinstance(result, Lost) else result
        if isinstance(made, Lost):
            dropped[probe.title] = made.reason
            continue
        request, answer = made
        if probe.kind == "sample" and "refusal" in answer:
            raise UsageError(f"{probe.title} cannot be used: {answer['refusal'][0].decode()}")
        case = Case(f"{probe.kind}-{len(cases)}", probe.kind, probe.title, 1, _shapes(signature, request))
        store.save(case, request, answer)
        cases.append(case)
        labels[case.id] = probe.label

    reference = Reference(
        source=loaded_model.source.name,
        signature=signature,
        cases=tuple(cases),
        scales={},
        coarsest_float=generator.dtype,
        weight_bytes=loaded_model.weights.size or 0,
        has_verify="get_verify_function" in loaded_model.code.hooks,
        dropped_probes=dropped,
        notes=tuple(notes),
        made_up=loaded_model.samples.made_up,
        origin=loaded_model.origin,
    )
    native = NativeModel(generator, signature.layout, {})
    network = _GeneratingNetwork(
        loaded_model,
        native,
        axes=(),
        forkable=True,
        labels=labels,
        examine=lambda inputs: [None] * len(inputs),
        gpu=gpu,
    )
    return network, reference


def _within_limits(
    generator: TextGenerator, asked: Sequence[Probe], limits: RequestLimits
) -> tuple[list[Probe], dict[str, str]]:
    """The probes that are not refused for their size, and by its title why each other one is."""
    kept = []
    dropped = {}
    for probe in asked:
        try:
            generation_limits.check_sizes(limits, {generator.facts.takes: probe.call.content}, generator.extractor)
        except PastLimit as error:
            dropped[probe.title] = f"the server refuses it: {error}"
        else:
            kept.append(probe)
    return kept, dropped


def _side_by_side(runner: NativeRunner, make_case: _CaseMaker, asked: Sequence[Probe]) -> list[_Made | Lost]:
    """A step of a small model keeps few threads busy, so forks share out the requests and the cores."""
    if (runner.loaded_model.weights.size or 0) > _BUSY_ALONE:
        return [Lost("it is large enough to keep every core busy")] * len(asked)
    return list(runner.each(make_case, asked))


def _on_the_host(make_case: _CaseMaker, probe: Probe) -> _Made | Lost:
    """The model may reject a probe, but not a sample."""
    if probe.kind == "sample":
        with running(f"the model rejects {probe.title}", "Make the samples match what the model takes."):
            return make_case(probe)
    try:
        return make_case(probe)
    except Exception as error:
        return Lost(f"the model raised {describe(error, 120)}")


def _shapes(signature: Signature, request: Arrays) -> tuple[tuple[int, ...], ...]:
    shapes = {name: array.shape for name, array in request.items()}
    return tuple(shapes.get(spec.name, ()) for spec in signature.inputs)


def _samples(generator: TextGenerator, drawn: Samples) -> list[Probe]:
    """One for each row."""
    samples = []
    for item in drawn.items:
        rows = next(iter(item.inputs.values())).ravel()
        for number, row in enumerate(rows):
            title = item.title if len(rows) == 1 else f"row {number} of {item.title}"
            label = label_rows(item.label, len(rows), number, number + 1)
            call = Call(generation_recordings.opening(generator, row), _TOKENS, chat=_is_chat(generator, row))
            samples.append(Probe("sample", title, call, label=label))
    return samples


def _is_chat(generator: TextGenerator, content: bytes) -> bool:
    """A sample that is a JSON list of messages is sent with `chat`."""
    if generator.extractor or not generator.tokenizer.chat_template:
        return False
    text = content.decode()
    return messages_in(text) != [{"role": "user", "content": text}]


def _signature(generator: TextGenerator) -> Signature:
    prompt = generator.facts.takes
    inputs = [TensorSpec(prompt, "object", (1,))]
    for name, dtype in TENSORS.items():
        length = -1 if name == "stop" else 1
        inputs.append(TensorSpec(name, dtype, (length,), optional=True))
    outputs = (
        TensorSpec("text_output", "object", (1,)),
        TensorSpec("num_output_tokens", "uint32", (1,)),
        TensorSpec("token_ids", "int32", (-1,)),
        TensorSpec("num_input_tokens", "uint32", (1,)),
        TensorSpec("finish_reason", "object", (1,)),
        TensorSpec("logprobs", "object", (1,)),
    )
    layout = {
        "version": 4,
        "generation": {"takes": prompt, **generation_offer.of(generator)},
        "parameters": {"positional": [prompt], "rest": None, "defaults": {}},
        "call": _tree_of_one_list(prompt),
        "result": _tree_of_one_list("text_output"),
    }
    return Signature(tuple(inputs), outputs, layout, 0, "the engine forms its own batches")


def _tree_of_one_list(name: str) -> Node:
    form = "bytes" if name == "audio" else "str"
    tensor = {"type": "tensor", "name": name, "form": form, "rank": 1, "holder": "list"}
    return {"type": "dict", "keys": [name], "items": [tensor]}


def agreement(network: Network, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    """Teacher forcing: the share of a candidate's tokens that the native model, given those before, also picks."""
    assert isinstance(network, _GeneratingNetwork)
    generator = network.loaded_model.model
    counts: list[tuple[int, int]] = []  # for each answer: the steps that agree, and all its steps
    differing: list[Continuation] = []
    for case in gate.reference.samples:
        request = gate.store.inputs(case)
        expected = gate.store.answer(case)
        call = Call(request[generator.facts.takes][0], _TOKENS, chat="chat" in request)
        for answer in (answer for key, answer in answers.items() if key.partition("#")[0] == case.id):
            tokens = tuple(answer["token_ids"].tolist())
            if tokens == tuple(expected["token_ids"].tolist()):
                counts.append((len(expected["ties"]), len(expected["ties"])))
            else:
                differing.append((call, tokens))
    forced = _force_all(generator, network.gpu, list(dict.fromkeys(differing)))
    counts += [forced[continuation] for continuation in differing]
    agreeing = sum(agreeing for agreeing, _ in counts)
    steps = sum(steps for _, steps in counts)
    return Opinion(None, {"top1": agreeing / max(1, steps)})


def _force_all(
    generator: TextGenerator, gpu: NativeGpu | None, continuations: Sequence[Continuation]
) -> dict[Continuation, tuple[int, int]]:
    """On the GPU where that works: the server may have left too little of its memory."""
    counts = {}
    if gpu:
        results = gpu.ask(lambda continuation: _force(generator, *continuation), continuations)
        counts = {
            asked: result for asked, result in zip(continuations, results, strict=True) if not isinstance(result, Lost)
        }
    return {asked: counts.get(asked) or _force(generator, *asked) for asked in continuations}


def _force(generator: TextGenerator, call: Call, tokens: Sequence[int]) -> tuple[int, int]:
    """At how many steps the native model would have written the same token, and how many steps there were."""
    if generator.looks_ahead:  # no one step chooses a token, so these count only up to the first difference
        native_tokens = generation_native.written(generator, call).tokens
        shared = min(len(tokens), len(native_tokens))
        agreeing = next((step for step in range(shared) if tokens[step] != native_tokens[step]), shared)
        return agreeing, agreeing + 1
    agrees: list[bool] = []

    def compare_and_force(scores: torch.Tensor) -> None:
        step = len(agrees)
        native_token = int(scores[0].argmax())
        accepted = tokens[step : step + 1] or generator.facts.end_tokens
        agrees.append(native_token in accepted)
        generation_native.force(scores, accepted[0] if accepted else native_token)

    generation_native.written(generator, call, compare_and_force)
    return sum(agrees), len(agrees)
