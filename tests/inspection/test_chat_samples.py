"""A file of chats, for a model that generates text."""

import json

import pandas as pd
import pytest
from helpers import build_cli, import_file, inspect, write
from writers import TINY

from repo_builder.errors import UsageError
from repo_builder.inspection.loading.loading import load
from repo_builder.options import make_options

TURNS = [
    [("system", "Be brief."), ("user", 'What\'s a "prime"?')],
    [("user", "Pick one."), ("assistant", "Seven."), ("user", "Grüße")],
]
CHATS = [[{"role": role, "content": content} for role, content in turns] for turns in TURNS]
ANSWER = {"role": "assistant", "content": "Fine."}
NO_TEMPLATE = TINY.replace("chat_template=template, ", "")


def as_lines(rows):
    return write("chat.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def drawn(path):
    options = make_options({"name": "m", "dataloader": path})
    return load(write("chatbot.py", TINY), options).samples.items


def chats_in(path):
    return [json.loads(item.inputs["text_input"][0]) for item in drawn(path)]


@pytest.mark.builds
def test_the_reference_is_what_the_model_answers_to_each_chat():
    skipped = ["text", "length", "scalar"]
    reference, store = inspect(TINY, dataloader=as_lines({"messages": chat} for chat in CHATS), skip_probes=skipped)
    model, tokenizer = import_file("m.py").get_model()
    for case, chat in zip(reference.samples, CHATS, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.eval().generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert store.inputs(case)["chat"].tolist() == [True]
        assert store.answer(case)["text_output"][0].decode() == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    "row",
    [
        lambda chat: chat,
        lambda chat: {"id": "a", "messages": [*chat, ANSWER]},
        lambda chat: {"prompt": chat, "completion": [ANSWER]},
        lambda chat: {"custom_id": "a", "method": "POST", "body": {"model": "m", "messages": chat}},
        lambda chat: {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]},
        lambda chat: {
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}.get(turn["role"], "system"), "value": turn["content"]}
                for turn in chat
            ]
        },
    ],
)
def test_a_chat_is_read_alike_in_each_usual_form(row):
    rows = list(map(row, CHATS))
    assert chats_in(as_lines(rows)) == CHATS
    assert chats_in(write("chat.json", json.dumps(rows, indent=2))) == CHATS


def test_chats_are_read_from_what_pandas_saves():
    frame = pd.DataFrame({"n": [1, 2], "messages": CHATS})
    frame.to_parquet("chat.parquet")
    frame.to_csv("chat.csv")
    assert chats_in("chat.parquet") == chats_in("chat.csv") == CHATS


def test_the_answer_of_a_file_for_fine_tuning_is_the_label():
    items = drawn(as_lines({"messages": [*chat, ANSWER]} for chat in CHATS))
    assert [item.label.tolist() for item in items] == [["Fine."], ["Fine."]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ANSWER]}, "line 1 of chat.jsonl has only the assistant's turns"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content is not text"),
        ({"messages": [*CHATS[0], {"content": "Hi"}]}, "a message with no role"),
        ({"chosen": CHATS[0], "rejected": CHATS[1]}, "several chats: chosen, rejected"),
    ],
)
def test_a_chat_that_is_no_prompt_is_named(row, message):
    with pytest.raises(UsageError, match=message):
        drawn(as_lines([row]))


def test_a_model_with_no_chat_template_refuses_chats():
    with pytest.raises(UsageError, match=r"line 1 of chat.jsonl is a chat, and the model has no chat template"):
        inspect(NO_TEMPLATE, dataloader=as_lines([{"messages": CHATS[0]}]))


@pytest.mark.slow
def test_a_build_with_chats_passes_every_probe_that_is_made_of_them():
    chats = as_lines({"messages": chat} for chat in CHATS)
    run = build_cli(write("m.py", TINY), "--dataloader", chats, "--only=python-fp32", "--no-promote")
    assert run.code == 0, run.stderr
