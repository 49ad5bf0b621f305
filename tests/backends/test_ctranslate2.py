import json
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from engine_jobs import job_on, reply, started
from helpers import ROOT, import_file, write
from stand_ins import require
from writers import GPT, LLAMA, TINY, tiny

from repo_builder.backends import BACKENDS, ctranslate2_int8
from repo_builder.inspection.services import generation_probes
from repo_builder.inspection.services.generation_native import Call
from repo_builder.interfaces import NotApplicable
from repo_builder.runtime import generation_ctranslate2
from repo_builder.sources.hub.generation import writer_of

SIZES = {
    "tie_word_embeddings": False,
    "vocab_size": 266,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
IDS = np.arange(40, dtype=np.int32)[None]


def logits(model, precision, evened):
    states = model.base_model(torch.tensor(IDS))[0][0].detach()  # first, since converting takes the model apart

    class Converter(TransformersConverter):
        def load_model(self, *_, **__):
            return model

        def load_tokenizer(self, *_, **__):
            return import_file(write("m.py", TINY)).tokenizer()

        def _load(self):
            spec = super()._load()
            if evened:
                ctranslate2_int8.even_out(spec.decoder, states)
            if precision == "int8":
                ctranslate2_int8.quantise(spec)
            return spec

    model.config.save_pretrained("config")
    engine = ctranslate2.Generator(Converter("config").convert("converted", force=True))
    return np.array(engine.forward_batch(IDS.tolist()))


def with_a_huge_channel(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, num_key_value_heads=2, head_dim=16, bos_token_id=1, eos_token_id=2, **SIZES
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    (*_, norm) = (module for module in model.modules() if "Norm" in type(module).__name__)
    norm.weight.data[3] = 300
    model.lm_head.weight.data[:, 3] /= 300
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma"])
def test_evening_out_keeps_the_logits_and_brings_int8_nearer(family):
    want = logits(with_a_huge_channel(family), "float32", False)
    np.testing.assert_allclose(logits(with_a_huge_channel(family), "float32", True), want, atol=1e-4)
    plain, evened = (abs(logits(with_a_huge_channel(family), "int8", flag) - want).mean() for flag in (False, True))
    assert evened < plain / 5


def test_int8_does_not_saturate_where_every_weight_and_activation_is_at_its_largest():
    model = with_a_huge_channel("gpt2")
    model.transformer.ln_f.weight.data[:], model.transformer.ln_f.bias.data[:], model.lm_head.weight.data[:] = 0, 1, 1
    np.testing.assert_allclose(logits(model, "int8", False), SIZES["hidden_size"], rtol=1e-3)


WIDE = GPT | {"vocab_size": 12_000}
write_files = BACKENDS["ctranslate2"].making.write_files


@pytest.fixture
def gpu(monkeypatch):
    """The real engine on the CPU, held to the limits of its CUDA code, on a GPU that has room for one model."""
    real, loaded, libraries = ctranslate2.Generator, weakref.WeakSet(), []

    class Generator:
        def __init__(self, path, device, *, device_index, compute_type, intra_threads):
            assert (device, device_index) == ("cuda", 1)
            if loaded:
                raise RuntimeError("CUDA failed with error out of memory")
            loaded.add(self)
            self.real = real(path, compute_type="float32", intra_threads=1)
            self.largest = float(np.finfo(np.float16 if compute_type == "float16" else np.float32).max)

        def generate_batch(self, prompts, **options):
            if not libraries:  # src/cuda/cublas_stub.cc
                raise RuntimeError("Library libcublas.so.12 is not found or cannot be loaded")
            top_k = options.get("sampling_topk", 1)
            if 8 * top_k > 48 << 10:  # src/ops/topk_gpu.cu, in a block's shared memory
                raise RuntimeError("CUDA failed with error invalid argument")
            if options.get("sampling_topp", 1) < 1 and (top_k or WIDE["vocab_size"]) > 8192:  # topp_mask_gpu.cu
                raise RuntimeError("The TopP operator does not support more than 8192 classes")
            assert 100 / options.get("sampling_temperature", 1) < self.largest  # src/sampling.cc, for a logit of 100
            return self.real.generate_batch(prompts, **options)

    monkeypatch.setattr(ctranslate2, "Generator", Generator)
    monkeypatch.setattr(generation_ctranslate2, "load_cublas", lambda: libraries.append("cublas"))


def wide_generator(**settings):
    model, tokenizer = tiny("gpt2", **WIDE)
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), WIDE["vocab_size"])])
    model.generation_config.update(**settings)
    return writer_of(model, tokenizer)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_way_to_sample_stays_within_the_gpus_kernels(gpu, precision):
    job, generator = job_on("gpu", precision), wide_generator()
    (note,) = write_files(job, generator)
    assert "at most the 4,096 likeliest" in note
    assert "nvidia-cublas-cu12" in (job.folder / "requirements.txt").read_text().split()
    engine = started(job, generator, gpu=1)
    greedy = reply(engine, generator)
    for fields in ({"top_p": 0.9, "top_k": 0}, {"top_p": 0.9, "top_k": 9000}, {"top_k": 7000}, {"top_k": 10**6}):
        drawn = [reply(engine, generator, temperature=50, seed=seed, **fields) for seed in (1, 2, 1)]
        assert greedy != drawn[0] == drawn[2] != drawn[1]
    assert reply(engine, generator, temperature=1e-9) == greedy


def test_the_gate_samples_beyond_those_limits():
    probes = generation_probes.probes(wide_generator(), [Call(b"Hello")])
    ways = [probe.call.sampling for probe in probes if probe.call.sampling]
    assert any(way.get("top_k") == 0 and way.get("top_p", 1) < 1 for way in ways)
    assert any(way.get("top_k", 0) > 8192 for way in ways)


def test_a_model_whose_own_sampling_is_beyond_them_is_skipped_only_on_a_gpu():
    generator = wide_generator(do_sample=True, top_k=0, top_p=0.9)
    with pytest.raises(NotApplicable, match="top_k of 0 on a GPU"):
        write_files(job_on("gpu"), generator)
    assert write_files(job := job_on("cpu"), generator) == []
    assert "cublas" not in (job.folder / "requirements.txt").read_text()


def test_a_16_bit_checkpoint_is_converted_in_its_own_type_for_a_gpu(gpu, monkeypatch):
    model, tokenizer = tiny("llama", **LLAMA)
    generator = writer_of(model.bfloat16(), tokenizer)
    prompt = tokenizer("Hello", return_tensors="pt")
    with torch.no_grad():
        native = model(**prompt).logits[0, -1].topk(2).indices.tolist()
    monkeypatch.setattr(model, "float", lambda: pytest.fail("it went through float32"))
    write_files(job := job_on("gpu"), generator)
    assert json.loads((job.folder / "generation.json").read_text())["dtype"] == "bfloat16"
    assert reply(started(job, generator, gpu=1), generator, "Hello")[0] in native


def test_pips_cublas_is_found_by_the_name_that_the_engine_opens():
    """With the system's own loader. The two libraries have the real ones' names, and one needs the other."""
    require(shutil.which("gcc"), "needs gcc")
    script = "import ctypes; from repo_builder.runtime.generation_cuda import load_cublas; load_cublas()\n"
    script += "print(ctypes.CDLL('libcublas.so.12').seven())"

    def run():  # without this machine's packages, which may have the real one
        command = [sys.executable, "-S", "-c", script]
        return subprocess.run(command, env={"PYTHONPATH": f"{ROOT}:site"}, capture_output=True, text=True)

    if "libcublas.so.12" not in subprocess.getoutput("ldconfig -p"):
        assert "needs cuBLAS 12 on a GPU. Run `pip install nvidia-cublas-cu12`" in run().stderr
    folder = Path("site/nvidia/cublas/lib")
    folder.mkdir(parents=True)
    libraries = {
        "libcublasLt.so.12": "int six() { return 6; }",
        "libcublas.so.12": "int six(); int seven() { return six() + 1; }",
    }
    for name, code in libraries.items():
        inputs = [write("library.c", code), *folder.iterdir()]
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, *inputs], check=True)
    record = Path("site/nvidia_cublas_cu12-12.8.4.1.dist-info")
    write(record / "METADATA", "Name: nvidia-cublas-cu12\nVersion: 12.8.4.1\n")
    write(record / "RECORD", "".join(f"nvidia/cublas/lib/{name},,\n" for name in libraries))
    assert run().stdout == "7\n"
