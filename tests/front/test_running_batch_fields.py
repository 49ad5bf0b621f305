"""The API's fields work at once, in the batch and beside it, when an engine with a running batch is promoted."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import fronts
import openai
import pydantic
import pytest
import torch
from chat_templates import HERMES
from helpers import UNPROBED, UNTIMED, build_cli, cli, write
from writers import LLAMA, tiny

pytestmark = pytest.mark.slow
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße!"}]
REQUEST = {"model": "chat", "messages": MESSAGES}
PORTS = ("--api-port=0", "--http-port=0", "--grpc-port=0")


class Sky(pydantic.BaseModel):
    colour: Literal["blue", "grey"]


def promoted(engine, *flags, context=512):
    model, tokenizer = tiny("llama", **LLAMA | {"max_position_embeddings": context})
    tokenizer.chat_template, tokenizer.model_max_length = HERMES, context
    model.save_pretrained("chat")
    tokenizer.save_pretrained("chat")
    samples = write("prompts.txt", "Once upon a time\nThe train")
    run = build_cli("chat", "--dataloader", samples, f"--only={engine}-fp32", UNPROBED, *UNTIMED, *flags)
    assert run.json["promoted"] == f"{engine}-fp32", run.stderr
    return model.eval(), tokenizer


@pytest.mark.parametrize("engine", ["openvino", "continuous"])
def test_logprobs_schemas_tools_and_seeds(engine):
    model, tokenizer = promoted(engine)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    made = model.generate(prompt, max_new_tokens=12, do_sample=False, output_scores=True, return_dict_in_generate=True)
    text = tokenizer.decode(made.sequences[0, prompt.shape[1] :], skip_special_tokens=True)
    with fronts.command("serve", *PORTS) as front, ThreadPoolExecutor(6) as pool:
        chats = front.client.chat.completions
        plain = pool.submit(chats.create, **REQUEST, max_tokens=12)
        scored = pool.submit(chats.create, **REQUEST, max_tokens=12, logprobs=True, top_logprobs=2)
        drawn = [pool.submit(chats.create, **REQUEST, max_tokens=12, n=3, seed=5) for _ in range(2)]
        shaped = pool.submit(chats.parse, **REQUEST, temperature=2, response_format=Sky)
        called = pool.submit(chats.parse, **REQUEST, tools=[openai.pydantic_function_tool(Sky)], tool_choice="required")
        plain, scored, shaped, called = (answer.result().choices[0] for answer in (plain, scored, shaped, called))
        first, second = ([choice.message.content for choice in answer.result().choices] for answer in drawn)
    assert plain.message.content == scored.message.content == text
    logprobs = torch.cat(made.scores).log_softmax(-1).amax(-1).tolist()
    assert [step.logprob for step in scored.logprobs.content] == pytest.approx(logprobs, abs=1e-3)
    assert (first, len(set(first))) == (second, 3)
    assert isinstance(shaped.message.parsed, Sky)
    assert isinstance(called.message.tool_calls[0].function.parsed_arguments, Sky)


def test_a_pod_has_memory_for_the_cache():
    def memory_mib(cache_mib):
        promoted("openvino", f"--cache-mb={cache_mib}", "--concurrency=1", context=1 << 16)
        text = cli("manifests", "--kind=kubernetes", "--storage-uri=s3://b/m", "--json").json["yaml"]
        return int(re.search(r"memory: (\d+)Mi", text)[1])

    assert memory_mib(257) - memory_mib(1) == 256
