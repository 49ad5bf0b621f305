"""The engines with a running batch, in this process. Each request must get the tokens that it gets alone, natively."""

import contextlib
import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import transformers
from engine_jobs import job_on, reply, started
from writers import EXACT, LLAMA, tiny

from repo_builder.backends import BACKENDS
from repo_builder.interfaces import NotApplicable
from repo_builder.runtime import generation_paged, generation_stepwise
from repo_builder.runtime.generation import Sampling
from repo_builder.runtime.generation_openvino import batch_setup
from repo_builder.runtime.generation_paged_orders import Order
from repo_builder.sources.hub.generation import writer_of

pytestmark = [pytest.mark.unit, pytest.mark.xdist_group("tiny writers")]
LONG = LLAMA | {"max_position_embeddings": 2048}
WITH_THEIR_OWN_ATTENTION = {"bloom", "falcon"}
DECODERS = [(family, config) for family, config in EXACT if not config.get("seq2seq")]


def built(backend, family="llama", config=LONG, precision="fp32", settings=None, **options):
    """The job that has written its files, the generator, and an untouched copy of the model."""
    (model, tokenizer), (native, _) = tiny(family, **config), tiny(family, **config)
    for one in (model, native):
        one.generation_config.update(**settings or {})
    tokenizer.model_max_length = 2048
    generator = writer_of(model, tokenizer)
    job = job_on("cpu", precision, **options)
    job.gate = SimpleNamespace(reference=SimpleNamespace(cases=()))
    BACKENDS[backend].making.write_files(job, generator)
    return job, generator, native.eval()


def native_tokens(model, prompt, tokens):
    ids = torch.tensor([prompt])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
    return made[0, len(prompt) :].tolist()


def native_reply(model, generator, text, tokens):
    made = native_tokens(model, generator.prompt_of(text.encode()), tokens)
    return [token for token in made if token not in generator.facts.end_tokens]


def is_greedy(model, prompt, tokens):
    """Whether each token is the native model's likeliest after those before it, or all but ties with that."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return bool((logits.max(1).values - logits[range(len(tokens)), tokens] < 1e-4).all())


def paged_batch(job, **changes):
    stored = json.loads((job.folder / "generation.json").read_text())
    return generation_paged.PagedBatch(replace(batch_setup(job.folder, stored, 1, 8), **changes))


def drained(batch):
    written = {}
    while not batch.is_idle:
        written |= batch.step()
    return written


@pytest.fixture(scope="module")
def openvino_llama(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("openvino")):
        return built("openvino")


@pytest.mark.parametrize(
    ("family", "config"),
    [pytest.param(*pair, marks=() if pair[0] in ("gpt2", "bloom") else pytest.mark.slow) for pair in DECODERS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_openvino_gives_the_native_scores_over_the_whole_context(family, config):
    if family in WITH_THEIR_OWN_ATTENTION:
        with pytest.raises(NotApplicable, match="paged attention cannot stand in"):
            built("openvino", family, config)
        return
    from repo_builder.runtime.generation_openvino_import import openvino

    job, _, model = built("openvino", family, config)
    ids = torch.randint(256, (1, 95))
    graph = openvino.Core().compile_model(
        job.folder / "model/openvino_model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    )
    logits = graph({"input_ids": ids.numpy(), "position_ids": np.arange(95)[None], "beam_idx": np.int32([0])})["logits"]
    np.testing.assert_allclose(logits, model(ids).logits.detach(), atol=2e-3)
    batch = paged_batch(job, end_tokens=())
    prompts = [ids[0, :length].tolist() for length in (1, 40, 70)]
    for number, prompt in enumerate(prompts):
        batch.add(number, Order(prompt, 25))
    assert all(is_greedy(model, prompts[number], tokens) for number, tokens in drained(batch).items())


@pytest.mark.parametrize(
    ("seed", "blocks"), [(0, 60), *(pytest.param(n, 24 + 20 * n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_joining_sharing_cancelling_and_a_full_cache_change_no_token(openvino_llama, monkeypatch, seed, blocks):
    """Prompts start as earlier prompts and answers do, and are often longer than one step reads."""
    monkeypatch.setattr(generation_paged, "_STRETCH", 20)
    monkeypatch.setattr(generation_paged, "_STEP_TOKENS", 50)
    job, _, model = openvino_llama
    batch = paged_batch(job, blocks=blocks, end_tokens=())
    chance = random.Random(seed)
    orders, written, dropped = [], {}, set()
    while len(orders) < 150:
        earlier = chance.randrange(max(0, len(orders) - 6), len(orders)) if orders else None
        text = [] if earlier is None else [*orders[earlier].prompt, *written.get(earlier, [])[:-1]]
        start = text[: chance.choice([len(text), len(text), chance.randint(0, len(text))])] if len(text) < 400 else []
        for _ in range(chance.choice([1, 2])):
            end = chance.choices(range(256), k=chance.choice([0, 3, 20, 120]) or int(not start))
            orders.append(Order(start + end, chance.choice([1, 5, 45])))
            batch.add(len(orders) - 1, orders[-1])
        for _ in range(chance.choice([0, 1, 2, 30])):
            written |= {number: list(tokens) for number, tokens in batch.step().items()}
        if chance.random() < 0.3:
            dropped.add(len(orders) - 1)
            batch.drop(len(orders) - 1)
    written |= drained(batch)
    assert all(len(written[n]) == order.max_tokens for n, order in enumerate(orders) if n not in dropped)
    assert [n for n, tokens in written.items() if not is_greedy(model, orders[n].prompt, tokens)] == []


def test_a_request_joins_at_the_next_step_and_a_cached_start_is_not_read_again(openvino_llama):
    batch = paged_batch(openvino_llama[0], end_tokens=())
    long_prompt = random.Random(0).choices(range(256), k=1000)

    def steps_to_first_token(number, prompt):
        batch.add(number, Order(prompt, 2))
        steps = [batch.step()]
        while number not in steps[-1]:
            steps.append(batch.step())
        assert all(0 in news for news in steps)  # the running request goes on meanwhile
        return len(steps)

    batch.add(0, Order([1, 2, 3], 100))
    batch.step()
    assert steps_to_first_token(1, [4, 5]) == 1
    assert steps_to_first_token(2, long_prompt) == 4
    assert steps_to_first_token(3, [*long_prompt, 7]) == 1
    assert steps_to_first_token(4, [(long_prompt[0] + 1) % 256, *long_prompt[1:]]) == 4
    drained(batch)


def test_each_request_in_the_batch_draws_under_its_own_settings(openvino_llama):
    job, _, model = openvino_llama
    batch = paged_batch(job, end_tokens=())
    for number, sampling in enumerate([None, Sampling(9.0, 1, 1), Sampling(2.0, 0.95, 0), Sampling(2.0, 0.95, 0)]):
        batch.add(number, Order([1, 2, 3], 30, sampling))
    written = drained(batch)
    assert [is_greedy(model, [1, 2, 3], written[number]) for number in range(4)] == [True, True, False, False]
    assert written[2] != written[3]


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7, 1, 0), Sampling(2, 0.6, 0), Sampling(1.5, 0.9, 5), Sampling(1e-20, 1, 3)]
)
def test_the_slower_path_has_the_chances_of_transformers(sampling):
    scores = torch.randn(1, 200, generator=torch.Generator().manual_seed(0)) * 3
    warped = transformers.TemperatureLogitsWarper(float(sampling.temperature))(None, scores)
    warped = transformers.TopKLogitsWarper(sampling.top_k or 200)(None, warped)
    warped = transformers.TopPLogitsWarper(sampling.top_p)(None, warped)
    np.testing.assert_allclose(
        generation_stepwise.chances(scores[0].numpy(), sampling), warped.softmax(1)[0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("openvino", {"repetition_penalty": 1.7, "min_new_tokens": 9, "eos_token_id": list(range(0, 257, 4))}),
        ("continuous", {}),
    ],
)
def test_an_engine_serves_requests_from_many_threads_and_on_its_slower_path(backend, settings):
    job, generator, model = built(backend, settings=settings, cache_mb=1)  # 4,096 tokens
    stored = json.loads((path := job.folder / "generation.json").read_text())
    path.write_text(json.dumps(stored | {"cache_blocks": 8}))
    before = psutil.Process().children()
    texts = ["Hi", "a" * 70, "a" * 70 + " and", "b" + "a" * 69, "c" * 150, "too long for the cache " * 20] * 2
    with contextlib.closing(started(job, generator)) as engine, ThreadPoolExecutor(len(texts)) as pool:
        answers = list(pool.map(lambda text: reply(engine, generator, text, max_tokens=20), texts))
        assert answers == [native_reply(model, generator, text, 20) for text in texts]
        assert reply(engine, generator, "Hi", max_tokens=20, sampling_parameters='{"logprobs": 1}') == answers[0]
        drawn = list(pool.map(lambda seed: reply(engine, generator, temperature=3.0, seed=seed), [1, 1, 2]))
        assert drawn[0] == drawn[1] != drawn[2]
        assert reply(engine, generator, "Hi", max_tokens=20, temperature=9.0, top_k=1) == answers[0]
        with pytest.raises(IndexError, match="has only 266 tokens"):
            engine.run([SimpleNamespace(prompt=[266])])
    assert psutil.Process().children() == before


def test_when_the_batchs_process_dies_its_requests_fail_and_the_next_is_served(openvino_llama):
    job, generator, model = openvino_llama
    before = set(psutil.Process().children())
    with contextlib.closing(started(job, generator)) as engine:
        (process,) = set(psutil.Process().children()) - before
        process.suspend()
        killer = threading.Timer(0.2, process.kill)
        killer.start()
        with pytest.raises(RuntimeError, match="its process ended"):
            reply(engine, generator)
        assert reply(engine, generator, "Hi") == native_reply(model, generator, "Hi", 6)
    assert set(psutil.Process().children()) == before


def test_ctranslate2_takes_the_slower_path_for_scores():
    job, generator, model = built("ctranslate2", settings={"suppress_tokens": list(range(100))})
    tokens = reply(started(job, generator), generator, "Hi", sampling_parameters='{"logprobs": 1}')
    assert tokens == native_reply(model, generator, "Hi", 6)


def test_int8_is_smaller_and_mostly_agrees():
    wide = LONG | {"hidden_size": 128, "intermediate_size": 128}
    job, _, model = built("openvino", config=wide, precision="int8")
    assert (job.folder / "model/openvino_model.bin").stat().st_size < 2 * model.num_parameters()
    batch = paged_batch(job)
    for token in range(20):
        batch.add(token, Order([token, 5, 6], 1))
    assert sum(is_greedy(model, [token, 5, 6], tokens) for token, tokens in drained(batch).items()) >= 16


def test_the_cache_has_the_stated_size():
    job, _, _ = built("openvino", cache_mb=2)
    stored = json.loads((job.folder / "generation.json").read_text())
    batch = paged_batch(job)
    batch.add(0, Order([1], 1))
    drained(batch)
    assert batch._pipeline.get_metrics().cache_size_in_bytes == 2 << 20 < stored["working_bytes"]


WATCHED = """
import sys
events = []
sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.", "os.fork")) and events.append(event))
from repo_builder.runtime import generation_paged
from openvino.frontend.pytorch import ts_decoder
assert not [name for name in sys.modules if "telemetry" in name], "imported"
assert not events, events
"""


def test_openvino_sends_no_usage_data(pytestconfig, monkeypatch):
    """Its package for that is installed, and is never imported: by the batch, or by the export."""
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")  # so that a failure here sends nothing either
    subprocess.run([sys.executable, "-c", WATCHED], check=True)
    sources = (pytestconfig.rootpath / "repo_builder").rglob("*.py")
    importers = [file.name for file in sources if re.search(r"^(import|from) openvino", file.read_text(), re.MULTILINE)]
    assert importers == ["generation_openvino_import.py"]
