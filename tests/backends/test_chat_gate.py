"""The gate's cases for a running batch fail an engine with each of the faults that they are for."""

from types import SimpleNamespace

import pytest
import torch
from engine_jobs import job_on
from writers import LLAMA, tiny

from repo_builder.backends import BACKENDS
from repo_builder.domain import Case
from repo_builder.inspection.services.generation_cases import CaseMaker
from repo_builder.inspection.services.generation_native import Call
from repo_builder.inspection.services.generation_probes import probes
from repo_builder.interfaces import ConversionError
from repo_builder.kinds import generation
from repo_builder.sources.hub.generation import writer_of

pytestmark = [pytest.mark.unit, pytest.mark.xdist_group("tiny writers")]
CONFIG = LLAMA | {"max_position_embeddings": 256}


def writer():
    model, tokenizer = tiny("llama", **CONFIG)
    return writer_of(model, tokenizer)


@pytest.fixture(scope="module")
def gate():
    generator = writer()
    sharing = [probe for probe in probes(generator, [Call(b"Once upon a time", 8)]) if probe.shares_a_start]
    cases = [Case(probe.title, "text", probe.title, 1, ()) for probe in sharing]
    made = {probe.title: CaseMaker(generator, None, False)(probe) for probe in sharing}
    store = SimpleNamespace(inputs=lambda case: made[case.id][0], answer=lambda case: made[case.id][1])
    return SimpleNamespace(store=store, reference=SimpleNamespace(cases=cases), lossy=False, only_screens=False)


class Engine:
    """Answers natively, but for the prompt that `misreads` makes of the real one."""

    def __init__(self, misreads):
        self.generator, self.misreads = writer(), misreads
        self.seen, self.running, self.has_cancelled = [], 0, False

    def stream(self, inputs):
        prompt = self.generator.prompt_of(inputs["text_input"][0])
        ids = torch.tensor([self.misreads(self, prompt)])
        self.seen.append(prompt)
        made = self.generator.model.generate(ids, max_new_tokens=int(inputs["max_tokens"][0]), do_sample=False)
        tokens = [token for token in made[0, len(prompt) :].tolist() if token != 256]
        text = self.generator.facts.decoded(self.generator.tokenizer, tokens).encode()
        self.running += 1
        try:
            yield {"text_output": [text], "token_ids": tokens, "num_output_tokens": [len(tokens)]}
        except GeneratorExit:
            self.has_cancelled = True
        finally:
            self.running -= 1

    def generate(self, requests):
        return [list(self.stream(inputs)) for inputs in requests]


def blind_to_earlier_blocks(engine, prompt):
    """Its cache knows a block by that block's own tokens."""
    alike = [earlier for earlier in engine.seen if earlier[16:32] == prompt[16:32]]
    return alike[0][:32] + prompt[32:] if alike else prompt


def upset_by_a_neighbour(engine, prompt):
    return prompt[::-1] if engine.running else prompt


def upset_by_a_cancel(engine, prompt):
    return prompt[::-1] if engine.has_cancelled else prompt


@pytest.mark.parametrize(
    ("words", "misreads"),
    [
        pytest.param("another first word", blind_to_earlier_blocks, id="early token"),
        pytest.param("joining a running request", upset_by_a_cancel, id="cancel"),
        pytest.param("joining a running request", upset_by_a_neighbour, id="join", marks=pytest.mark.slow),
        pytest.param("", lambda _, prompt: prompt, id="right", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_batch_or_cache_fails(gate, words, misreads):
    judge = SimpleNamespace(gate=gate, fault=None, count=lambda _: None, ask_user=lambda: None)
    judge.fail = lambda case, _, how="": setattr(judge, "fault", judge.fault or case.title + how)
    generation.KIND.check_session(judge, Engine(misreads))
    assert words in judge.fault if words else judge.fault is None


def test_openvino_is_held_to_the_native_tokens_with_a_full_cache(gate):
    generator = writer()
    generator.model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    job = job_on("cpu")
    job.gate = gate
    with pytest.raises(ConversionError, match="with a full cache, token"):
        BACKENDS["openvino"].making.write_files(job, generator)
