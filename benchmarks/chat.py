"""A chat model under 8 clients that stream: what is promoted, beside llama.cpp's server."""

import contextlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import psutil

from benchmarks import chat_loads, servers
from benchmarks.chat_loads import CLIENTS, SYSTEM
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import show
from repo_builder.system import machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADS = {"single questions": chat_loads.single_questions, "five turns": chat_loads.conversations}
OUR_FLAGS = {"fp32": [], "int8": ["--min-top1", "0.9", "--precisions", "int8"]}
#: In f32 its cache is in f32 too, as ours is. In 8 bits it has its own defaults.
LLAMA_FLAGS = {"fp32": ["-ctk", "f32", "-ctv", "f32", "-fa", "off"], "int8": []}
LLAMA_FILES = {"fp32": "f32.gguf", "int8": "q8_0.gguf"}
_CHECKED = 8  # answers of each load


@dataclass(frozen=True)
class Answer:
    messages: list
    text: str
    tokens: int
    first_seconds: float
    token_ids: list  # ours only


@dataclass(frozen=True)
class Round:
    answers: list
    seconds: float
    cpu_seconds: float  # of the server

    @property
    def tokens(self):
        return sum(answer.tokens for answer in self.answers)

    @property
    def rate(self):
        return self.tokens / self.seconds

    @property
    def first_seconds(self):
        return statistics.median(answer.first_seconds for answer in self.answers)


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    ask: Callable  # from messages and max_tokens to an Answer


def _events(url, body):
    """Each server-sent event, with the seconds since the request."""
    started = time.perf_counter()
    with servers.post(url, body) as response:
        lines = (line for line in response if line.startswith(b"data: {"))
        events = [(time.perf_counter() - started, json.loads(line[6:])) for line in lines]
    if errors := [event["error"] for _, event in events if "error" in event]:
        sys.exit(f"{url} failed: {errors[0]}")
    return events


def _ask_ours(url, messages, max_tokens):
    body = {"text_input": json.dumps(messages), "chat": True, "max_tokens": max_tokens}
    events = _events(f"{url}/v2/models/m/generate_stream", body | {"stream": True, "return_token_ids": True})
    pieces = [event.get("token_ids", []) for _, event in events]
    ids = [token for piece in pieces for token in (piece if isinstance(piece, list) else [piece])]
    return Answer(messages, "".join(event["text_output"] for _, event in events), len(ids), events[0][0], ids)


def _ask_llama(url, messages, max_tokens):
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    events = _events(f"{url}/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    choices = [(seconds, choice) for seconds, event in events for choice in event["choices"]]
    text = "".join(choice["delta"].get("content") or "" for _, choice in choices)
    first = next(seconds for seconds, choice in choices if choice["delta"].get("content") or choice["finish_reason"])
    return Answer(messages, text, events[-1][1]["usage"]["completion_tokens"], first, [])


def _talk(server, turns):
    messages = [{"role": "system", "content": SYSTEM}]
    answers = []
    for turn in turns:
        answers.append(server.ask([*messages, {"role": "user", "content": turn.question}], turn.max_tokens))
        messages = [*answers[-1].messages, {"role": "assistant", "content": answers[-1].text}]
    return answers


def timed(server, talks):
    """Each client takes the next talk when its last has ended."""
    cpu_before, started = servers.cpu_seconds(server.process), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = [answer for talk in pool.map(partial(_talk, server), talks) for answer in talk]
    return Round(answers, time.perf_counter() - started, servers.cpu_seconds(server.process) - cpu_before)


def _in_turn(server, load):
    """A timer whose every call has new questions. Each server gets the same ones."""
    seeds = itertools.count()
    return lambda: timed(server, load(next(seeds)))


@contextlib.contextmanager
def our_server(repository):
    with servers.ours(repository) as (process, started):
        yield Server(process, partial(_ask_ours, started["http_url"]))


@contextlib.contextmanager
def llama_server(arguments, precision, folder):
    command = [arguments.llama_server, "-m", f"{arguments.gguf_dir}/{LLAMA_FILES[precision]}", "--offline"]
    command += ["-np", str(CLIENTS), "-c", "8192", "-t", str(machine.cpu_count()), *LLAMA_FLAGS[precision]]
    with servers.theirs(command, folder / f"llama-{precision}.txt") as (process, url):
        yield Server(process, partial(_ask_llama, url))


def _native_share(answers):
    """Of their tokens, those that the native model chooses too, given the tokens before."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    agreed = 0
    for answer in answers:
        prompt = tokenizer.apply_chat_template(answer.messages, add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer.token_ids]), logits_to_keep=answer.tokens + 1).logits[0, :-1]
        agreed += int((logits.argmax(1) == torch.tensor(answer.token_ids)).sum())
    return f"{agreed} of {sum(answer.tokens for answer in answers)}"


def _cells(rounds):
    cells = {}
    for name, own in rounds.items():
        cpu_ms = 1000 * sum(one.cpu_seconds for one in own) / sum(one.tokens for one in own)
        cells[f"{name}: tokens a second"] = f"{statistics.geometric_mean(one.rate for one in own):.0f}"
        cells[f"{name}: first token, median, s"] = f"{statistics.median(one.first_seconds for one in own):.2f}"
        cells[f"{name}: CPU ms a token"] = f"{cpu_ms:.1f}"
    ours, theirs = rounds["ours"], rounds.get("llama-server")
    if theirs:
        cells["our rate over its"] = Ratio.of(*([one.rate for one in side] for side in (ours, theirs)))
        cells["our wait over its"] = Ratio.of(*([one.first_seconds for one in side] for side in (ours, theirs)))
    cells["our tokens that are the native model's"] = _native_share(ours[-1].answers[:_CHECKED])
    return cells


def _columns(precision, home, folder, arguments):
    flags = ["--dataloader", home / "chats.jsonl", *OUR_FLAGS[precision]]
    result = servers.built(home / precision, f"hf:{MODEL}", *flags)
    with contextlib.ExitStack() as stack:
        compared = {"ours": stack.enter_context(our_server(home / precision / "models"))}
        if arguments.llama_server:
            compared["llama-server"] = stack.enter_context(llama_server(arguments, precision, folder))
        for server in compared.values():  # so that each of llama-server's slots has read the system prompt
            timed(server, [[chat_loads.Turn(f"Is shelf {number} full?", 4)] for number in range(CLIENTS)])
        measured = {
            title: interleaved({name: _in_turn(server, load) for name, server in compared.items()}, arguments.rounds)
            for title, load in LOADS.items()
        }
    promoted = {"promoted": f"{result.promoted}; {result.winner.trial.config_in_words}"}
    return {f"{precision}, {title}": promoted | _cells(rounds) for title, rounds in measured.items()}


def loads(folder, arguments):
    if bool(arguments.llama_server) != bool(arguments.gguf_dir):
        sys.exit(f"Give both --llama-server and --gguf-dir, which holds {' and '.join(LLAMA_FILES.values())}.")
    home = arguments.builds or folder
    for needed in (home, folder):
        needed.mkdir(parents=True, exist_ok=True)
    (home / "chats.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in chat_loads.samples()))
    for precision in OUR_FLAGS:
        show(_columns(precision, home, folder, arguments))
