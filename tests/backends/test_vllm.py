"""The vLLM candidate's files, on a real Triton whose `vllm` backend is a stand-in that keeps that backend's rules."""

import json
import string
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from engine_jobs import job_on
from helpers import cli, serve, write
from rendering import write_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from writers import LLAMA, native_text, tiny

import repo_builder
from repo_builder.backends import BACKENDS
from repo_builder.domain import Artifact, Candidate, ServingConfig
from repo_builder.folders import steps_of
from repo_builder.inspection.services.generation import _signature
from repo_builder.interfaces import NotApplicable
from repo_builder.sources.hub.generation import writer_of
from repo_builder.triton import config

COMMIT = "a" * 40
ORIGIN = f"hf:team/net@{COMMIT}"
write_files = BACKENDS["vllm"].making.write_files

# After vllm_backend's src/model.py and src/utils/request.py at 26.01, and vLLM's v1/engine/detokenizer.py.
STAND_IN = """
import json, os
import numpy as np
import torch, transformers
import triton_python_backend_utils as pb
from triton_glue import numpy2_fix

numpy2_fix.apply(pb)
DEFAULTS = dict(
    max_tokens=16, min_tokens=0, temperature=1.0, top_p=1.0, top_k=-1, repetition_penalty=1.0, seed=None,
    stop_token_ids=[], ignore_eos=False, logprobs=None, detokenize=True,
)

class TritonPythonModel:
    def initialize(self, args):
        assert pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        engine = json.load(open(os.path.join(pb.get_model_dir(), "model.json")))
        name, self.context = engine["model"], engine["max_model_len"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=engine["tokenizer_revision"])
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=engine["revision"], dtype=engine["dtype"]
        )
        self.model.generation_config = transformers.GenerationConfig()
        assert self.context <= self.model.config.max_position_embeddings
        torch.set_num_threads(1)

    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            assert given["stream"] and given["exclude_input_in_output"]
            stated = json.loads(given["sampling_parameters"])
            assert stated.keys() <= DEFAULTS.keys()
            self.answer(request.get_response_sender(), given, **DEFAULTS | stated)

    def answer(self, sender, given, *, max_tokens, min_tokens, seed, stop_token_ids, ignore_eos, **asked):
        prompt = self.tokenizer(given["text_input"].decode())["input_ids"]
        ends = [*stop_token_ids, *([] if ignore_eos else [self.tokenizer.eos_token_id])]
        settings = {"repetition_penalty": float(asked["repetition_penalty"]), "do_sample": asked["temperature"] > 0}
        if settings["do_sample"]:
            assert asked["top_k"] == -1 or asked["top_k"] >= 1
            settings |= {"temperature": asked["temperature"], "top_p": asked["top_p"], "top_k": max(asked["top_k"], 0)}
        torch.seed() if seed in (None, -1) else torch.manual_seed(seed)
        lengths = {"max_new_tokens": min(max_tokens, self.context - len(prompt)), "min_new_tokens": min_tokens}
        (tokens,) = self.model.generate(torch.tensor([prompt]), eos_token_id=ends, **lengths, **settings).tolist()
        sent = len(self.tokenizer.decode(prompt, skip_special_tokens=True))
        for length in range(len(prompt) + 1, len(tokens) + 1):
            token = tokens[length - 1]
            # After the prompt, and without a token that ends it, which is counted all the same.
            text = self.tokenizer.decode(tokens[: length - (token in ends)], skip_special_tokens=True)
            outputs = {"text_output": np.array([text[sent:].encode() if asked["detokenize"] else b""], object)}
            sent = len(text)
            if given.get("return_num_output_tokens"):
                outputs["num_output_tokens"] = np.array([1], np.uint32)
            if given.get("return_logprobs"):
                chosen = [{token: {"logprob": -1.0, "rank": 1, "decoded_token": None}}]
                outputs["logprobs"] = np.array([json.dumps(None if asked["logprobs"] is None else chosen).encode()], object)
            response = pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])
            sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL if length == len(tokens) else 0)
"""  # noqa: E501


def sentencepiece():
    """Like Llama 2's, it adds a start token, and drops the space before a text's first word."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *string.ascii_letters, *(f"▁{letter}" for letter in string.ascii_letters)]
    merges = [("▁", letter) for letter in string.ascii_letters]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}you"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture
def generator(monkeypatch):
    """A model in the Hub's cache, whose end tokens are a letter and not its tokenizer's."""
    tokenizer = sentencepiece()
    tokens = {"bos_token_id": 1, "eos_token_id": [4, 5, 6], "pad_token_id": 0}
    model, _ = tiny("llama", **LLAMA, vocab_size=len(tokenizer), **tokens)
    for part in (model, tokenizer):
        part.save_pretrained(f"hub/models--team--net/snapshots/{COMMIT}")
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return writer_of(model, tokenizer, ORIGIN)


@pytest.mark.slow
def test_the_front_model_gives_the_native_text_and_passes_the_gate(home, generator):
    write_files(job := job_on("gpu"), generator)
    signature = _signature(generator)
    candidate = Candidate("vllm-fp32", "vllm", "fp32")
    candidate = replace(candidate, artifact=Artifact(job.folder, signature.inputs, signature.outputs))
    folder = Path("models/m").absolute()
    write_model(folder, candidate, signature, ServingConfig(0))
    (part,) = map(config.read, steps_of(folder))
    assert (part.backend, part.max_batch_size) == ("vllm", 0)
    assert part.instance_group[0].kind == part.instance_group[0].KIND_MODEL

    (home / "backends/onnxruntime").rename(home / "backends/vllm")
    (home / "backends/vllm/model.py").unlink()
    write(home / "backends/vllm/model.py", STAND_IN)
    prompts = ["Once upon a time", "Hi", "The train left", "so we walked", "home", "Water boils at"]
    native = [native_text(generator.model, generator.tokenizer, prompt, 32) for prompt in prompts]
    inputs = [generator.tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    first_tokens = [generator.model(**one).logits[0, -1].argmax() for one in inputs]
    assert any(piece.startswith("▁") for piece in generator.tokenizer.convert_ids_to_tokens(first_tokens))
    assert any(text.endswith(("a", "b", "c")) for text in native)
    with serve("models", triton_dir=home) as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(prompts, max_tokens=32) == native
        assert len({served("Hi", temperature=9, seed=-1, max_tokens=8) for _ in range(3)}) == 1
        samples = write("prompts.txt", "\n".join(prompts))
        run = cli("check", "--model", ORIGIN, "--name=m", "--dataloader", samples, "--url", server.grpc_url)
        assert run.code == 0, run.stdout + run.stderr


def test_nothing_is_installed_over_the_image_and_no_token_is_written_down(generator, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy0123456789")
    write_files(job := job_on("gpu"), generator)
    assert all(line.startswith("#") for line in (job.folder / "requirements.txt").read_text().splitlines())
    assert not any(b"hf_dummy" in file.read_bytes() for file in job.folder.rglob("*") if file.is_file())
    assert BACKENDS["vllm"].on_server.fills_the_gpu


def engine_arguments(gpu_memory_mb, **options):
    """For a model with the sizes of Llama 3.1 8B, in bfloat16. It has no weights here."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, **sizes)).bfloat16()
    model.cpu = lambda: model
    job = job_on("gpu", gpu_memory_mb=gpu_memory_mb, **options)
    notes = write_files(job, writer_of(model, sentencepiece(), ORIGIN))
    return json.loads((job.folder / "engine/model.json").read_text()), notes


@pytest.mark.parametrize(
    ("gpu_memory_mb", "options", "is_whole"),
    [(23034, {}, False), (81559, {}, True), (81559, {"max_gpu_memory_mb": 30000}, False)],
)
def test_the_weights_and_one_context_fit_in_vllms_share_of_the_gpu(gpu_memory_mb, options, is_whole):
    """vLLM refuses to start otherwise (v1/core/kv_cache_utils.py). This model takes 128 KiB for each token."""
    arguments, notes = engine_arguments(gpu_memory_mb, **options)
    share_mb, context = arguments["gpu_memory_utilization"] * gpu_memory_mb, arguments["max_model_len"]
    assert 15317 + context / 8 + 2048 < share_mb < options.get("max_gpu_memory_mb", gpu_memory_mb)
    assert context > 8192
    assert (arguments["dtype"], context == 131072, len(notes) == 1) == ("bfloat16", is_whole, is_whole)


def test_a_model_that_does_not_fit_is_skipped():
    with pytest.raises(NotApplicable, match="15,316 MiB of weights leave no room"):
        engine_arguments(15360)
