"""How large a model is taken to be, which decides how many probes it gets, and how a module is made ready."""

import onnx
import torch
from helpers import scaling_graph
from transformers import GPT2Config, GPT2Model

from repo_builder.runtime.native import prepared
from repo_builder.sources import SOURCES


def size_of(source, given):
    return SOURCES[source].weights(SOURCES[source].open(given)).size


def test_buffers_bfloat16_and_frozen_constants_count():
    layer = torch.nn.Linear(100, 100, bias=False).eval()
    assert size_of("torchscript", torch.jit.freeze(torch.jit.script(layer))) == 40_000
    layer.register_buffer("table", torch.zeros(1000))
    assert size_of("module", layer.bfloat16()) == 22_000


def test_external_data_counts():
    model = onnx.load(path := scaling_graph("net.onnx", 2.0))
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.zeros(50_000).numpy(), "large"))
    onnx.save(model, path, save_as_external_data=True)
    assert size_of("onnx", path) > 200_000 > path.stat().st_size


def test_a_decoder_is_prepared_without_its_cache():
    decoder = prepared(GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)))
    assert list(decoder(torch.tensor([[1, 2]]))) == ["last_hidden_state"]
