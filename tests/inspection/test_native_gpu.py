"""The native model's answers on a GPU, for which CUDA has a stand-in."""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_cuda import FakeCuda
from helpers import write
from writers import LLAMA, tiny

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.inspection.loading import loading, native_gpu
from repo_builder.inspection.loading.native_gpu import NativeGpu
from repo_builder.inspection.services import chain, generation, generation_native, gpu_answers
from repo_builder.options import make_options
from repo_builder.sources.hub.generation import writer_of
from repo_builder.worker.forks import Lost


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch.setattr)


@pytest.fixture
def gpu():
    return NativeGpu(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)), Path("gpu.log"), 60)


def for_a_gpu(**options):
    return replace(make_options({"name": "m", **options}), for_gpu=True)


def asserts_on_two(cuda):
    def answer(number):
        cuda.use()
        if number == 2:
            cuda.assert_on_the_device()
        if number == 3:
            raise ValueError("three")
        return os.getpid()

    return answer


def test_it_answers_in_a_fork_with_tf32_off(cuda, gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    def answer(_):
        tensors = gpu.module.state_dict().values()
        return all(map(cuda.holds, tensors)), torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    assert gpu.ask(answer, [0]) == [(True, False, False)]
    assert cuda.started_in is None


def test_a_device_side_assert_costs_one_answer_and_one_fork(cuda, gpu):
    first, asserted, raised, last = gpu.ask(asserts_on_two(cuda), [1, 2, 3, 4])
    assert "device-side assert" in asserted.reason
    assert "ValueError: three" in raised.reason
    assert len({first, last, os.getpid()}) == 3


def test_where_the_user_has_started_cuda_it_answers_in_the_worker_and_survives_an_assert(cuda, gpu, monkeypatch):
    monkeypatch.setattr(native_gpu, "turn_off_tf32", lambda: None)  # it would last for other tests
    cuda.use()
    before = [tensor.data_ptr() for tensor in gpu.module.state_dict().values()]
    first, asserted, last = gpu.ask(asserts_on_two(cuda), [1, 2, 4])
    assert first == os.getpid()
    assert isinstance(asserted, Lost)
    assert last.reason.startswith("moving the model to the GPU")
    assert [tensor.data_ptr() for tensor in gpu.module.state_dict().values()] == before


def test_with_no_cuda_or_no_room_the_note_says_why(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (note,) = native_gpu.notes_on(gpu.ask(str, [1]), "float32")
    assert note.endswith(f"on the CPU, since this Python's torch, {torch.__version__}, cannot use CUDA.")
    FakeCuda().install(monkeypatch.setattr).has_room = False
    assert all("out of memory" in lost.reason for lost in gpu.ask(str, [1, 2]))
    assert gpu.forks


def test_all_that_a_run_leaves_on_the_device_is_put_back(gpu):
    gpu.module.positions = None
    with native_gpu.moved(gpu.module, "meta"):
        assert {tensor.device.type for tensor in gpu.module.state_dict().values()} == {"meta"}
        gpu.module.positions = torch.arange(4, device="meta")
    assert {tensor.device.type for tensor in gpu.module.state_dict().values()} == {"cpu"}
    assert gpu.module.positions is None


DEEP = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range({depth}))

    def forward(self, x):
        x = x.to(self.layers[0].weight.dtype)
        for layer in self.layers:
            x = torch.nn.functional.layer_norm(x + layer(x).tanh(), [64])
        return x.float()

def get_model():
    torch.manual_seed(0)
    return Model().bfloat16()

def get_dataloader():
    return list(torch.randn(8, 1, 64))
"""


def inspected_for_a_gpu(model, **options):
    options = for_a_gpu(**options)
    inspected = chain.inspect_all(loading.load(model, options), options, Path("build").absolute())
    return inspected.network, Gate.of(inspected.reference, CaseStore.of(Path("build").absolute()), options), options


def test_the_gate_of_a_deep_bf16_model_passes_other_rounding_and_fails_a_missing_layer():
    network, gate, _ = inspected_for_a_gpu(write("deep.py", DEEP.format(depth=24)))
    assert gate.reference.signature.batched
    assert [gate.at(precision).lossy for precision in ("fp32", "bf16", "fp16")] == [False, False, True]
    network.native.model.float()
    assert gate.check("served", network.native, gate.reference.cases).fault is None
    fixed = replace(gate, reference=replace(gate.reference, rounding={}))
    assert fixed.check("served", network.native, gate.reference.cases).fault
    del network.native.model.layers[12]
    assert gate.check("served", network.native, gate.reference.samples).fault


def test_a_network_is_judged_by_its_answers_on_the_gpu(cuda):
    network, gate, options = inspected_for_a_gpu(write("deep.py", DEEP.format(depth=1)))

    def otherwise_on_the_gpu(model, inputs, output):
        assert cuda.holds(inputs[0]) and cuda.holds(model.layers[0].weight)  # noqa: PT018
        return output + (1e-3 if inputs[0].any() else 1)

    network.native.model.register_forward_hook(otherwise_on_the_gpu)
    sample = gate.reference.samples[0]
    (on_the_host,) = gate.store.answer(sample).values()
    reference, notes = gpu_answers.remake(network, gate, options)
    assert notes[0] == "The reference answers were made on the GPU, in bf16, with TF32 off."
    np.testing.assert_allclose(*gate.store.answer(sample).values(), on_the_host + 1e-3, atol=1e-6)
    dropped = [case for case in gate.reference.cases if case not in reference.cases]
    assert "zero" in {case.kind for case in dropped}
    assert all("on the GPU and on the CPU" in reference.dropped_probes[case.title] for case in dropped)


def test_a_generator_keeps_its_type_and_names_every_token_within_rounding(cuda):
    model, tokenizer = tiny("llama", **LLAMA)
    model.bfloat16().save_pretrained("llama")
    tokenizer.save_pretrained("llama")
    prompts = write("prompts.txt", "Once upon a time\nHi\n")
    stated = {"dataloader": prompts, "skip_probes": "length,text,scalar", "min_top1": 0.9}
    folder = Path("llama").absolute()
    assert loading.load(folder, make_options({"name": "m", **stated})).loaded_model.model.dtype == "float32"

    network, gate, _ = inspected_for_a_gpu(folder, **stated)
    assert gate.reference.coarsest_float == "bfloat16"
    assert "The reference answers were made on the GPU, in bf16, with TF32 off." in gate.reference.notes
    assert cuda.started_in is None
    case = gate.reference.samples[0]
    answer = gate.store.answer(case)
    prompt = tokenizer("Once upon a time", return_tensors="pt")
    made = network.loaded_model.model.model.generate(
        **prompt, max_new_tokens=32, do_sample=False, output_scores=True, return_dict_in_generate=True
    )
    for scores, ties in zip(made.scores, answer["ties"], strict=True):
        near = (scores[0] >= scores.max() - 0.03 * scores.abs().max()).nonzero().flatten().tolist()
        assert set(ties) - {-1} == set(near) - {scores.argmax().item()}
    assert answer["ties"].shape[1] == 8
    assert (answer["ties"] >= 0).any()

    wrong = {case.id: {"token_ids": (answer["token_ids"] + 1) % 256}}
    assert generation.agreement(network, gate, {case.id: answer}).scores == {"top1": 1.0}
    assert generation.agreement(network, gate, wrong).scores["top1"] < 0.5


def test_a_prompt_goes_to_the_device_of_the_model():
    generator = writer_of(*tiny("llama", **LLAMA))
    devices = set()

    def generate(input_ids, attention_mask, **_):
        devices.update([input_ids.device.type, attention_mask.device.type])
        return SimpleNamespace(sequences=torch.zeros(1, 3, dtype=torch.long))

    generator.model.to("meta").generate = generate
    generation_native.written(generator, generation_native.Call(b"Hi", 1))
    assert devices == {"meta"}
