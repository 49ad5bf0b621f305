"""Generated text: what is promoted, at 8 clients, beside transformers' `generate` on one request at a time."""

import contextlib
import sys
import time
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, build, once, show
from repo_builder import kinds
from repo_builder.accuracy.gate import gates_of
from repo_builder.lab.lab import Lab
from repo_builder.servers.choice import choose_launcher
from repo_builder.tuning import load

MODELS = {"distilbert/distilgpt2": "", "google-t5/t5-small": "translate English to German: "}
GATES = {"full precision": [], "`--min-top1 0.9`": ["--min-top1", "0.9"]}
CLIENTS = 8
TOKENS = 64


def _one_at_a_time(name, prompts):
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def rate():
        tokens = 0
        started = time.perf_counter()
        for inputs in (tokenizer(prompt, return_tensors="pt") for prompt in prompts[:CLIENTS]):
            output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0]
            given = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            new = output[given:]
            tokens += int((new != tokenizer.eos_token_id).sum())
        return tokens / (time.perf_counter() - started)

    return rate


def _served(lab, result):
    requests = [one | {"max_tokens": np.array([TOKENS], np.int32)} for one in kinds.workload(gates_of(result)[1])]
    with lab.serving(result.winner, result.winner.trial.config) as model:
        return load.measure(model, requests, CLIENTS, 3, 60).throughput


def _model(home, name, rounds):
    sys.path.append(str(EXAMPLES))
    from sentences import SENTENCES

    prompts = [MODELS[name] + sentence for sentence in SENTENCES[:CLIENTS]]
    results = {}
    (home / "prompts.txt").write_text("\n".join(prompts))
    with contextlib.ExitStack() as stack:
        timers = {"native": _one_at_a_time(name, prompts)}
        for number, (gate, flags) in enumerate(GATES.items()):
            flags = ["--dataloader", home / "prompts.txt", "--concurrency", str(CLIENTS), *flags]
            result = results[gate] = build(home / str(number), f"hf:{name}", *flags)[0]
            lab = stack.enter_context(Lab(choose_launcher(result.options), home / str(number), result))
            timers[gate] = partial(_served, lab, result)
        rates = interleaved(timers, rounds)
    cells = {"one at a time, tokens/s": f"{geometric_mean(rates['native']):.0f}"}
    for gate, result in results.items():
        cells |= {f"{gate}: promoted": f"{result.promoted}; {result.winner.trial.config_in_words}"}
        cells |= {gate: Ratio.of(rates[gate], rates["native"])}
    return cells


def models(folder, arguments):
    homes = {name: folder / name.partition("/")[2] for name in MODELS}
    columns = {n: once(h / "cells.pickle", partial(_model, h, n, arguments.rounds)) for n, h in homes.items()}
    show(
        {**columns, "geometric mean": {gate: Ratio.mean([cells[gate] for cells in columns.values()]) for gate in GATES}}
    )
