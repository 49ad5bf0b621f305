"""Requests that no build saw, and what a generated model's own call answers to them. None of our code is used."""

import base64
import io
import json
import random
from dataclasses import dataclass

import generated_writers
import soundfile
import torch
import transformers

_AUTO = {True: transformers.AutoModelForSeq2SeqLM, False: transformers.AutoModelForCausalLM}


@dataclass
class Original:
    made: generated_writers.Generated
    given: object  # a pipeline, or a model and its processor

    @classmethod
    def saved_in(cls, made, folder):
        auto = transformers.AutoModelForSpeechSeq2Seq if made.hears else _AUTO[made.model.config.is_encoder_decoder]
        reader = transformers.AutoProcessor if made.hears else transformers.AutoTokenizer
        return cls(made, (auto.from_pretrained(folder), reader.from_pretrained(folder)))

    def __call__(self, prompt, **settings):
        """The new text, and the scores if they are asked for. `prompt` is text, messages or an audio file."""
        if self.made.hears:
            return self._transcribe(soundfile.read(io.BytesIO(prompt), dtype="float32")[0], settings), None
        if self.made.model.generation_config.stop_strings or "stop_strings" in self.made.arguments:
            settings["tokenizer"] = self.made.processor
        if self.made.form == "pipeline":
            (record,) = self.given(prompt, return_full_text=False, **settings)
            return record["generated_text"], record.get("scores")
        model, tokenizer = self.given
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        result = model.generate(**inputs, **settings | {"return_dict_in_generate": True})
        new = result.sequences[0, 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True), [step[0].tolist() for step in result.scores or ()]

    def _transcribe(self, sound, settings):
        if self.made.form == "pipeline":
            return self.given(sound, **settings)["text"]
        model, processor = self.given
        tokens = model.generate(**processor(sound, sampling_rate=16000, return_tensors="pt"), **settings)
        return processor.decode(tokens[0], skip_special_tokens=True)

    def can_draw(self, prompt, tokens, **settings):
        """Whether its filters leave each of these tokens in, given those before."""
        for step, token in enumerate(tokens):
            waiting = tokens[:step]

            def lead(_, scores, waiting=waiting):
                if waiting:
                    scores = torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(waiting.pop(0)), 0)
                return scores

            asked = {"output_scores": True, "return_dict_in_generate": True, "logits_processor": [lead]}
            if self(prompt, **settings, **asked)[1][step][token] == -torch.inf:
                return False
        return True


@dataclass
class Asked:
    prompt: object
    fields: dict  # of the request
    settings: dict | None  # of the original's call, or None if it must be refused

    def body(self):
        if isinstance(self.prompt, bytes):
            return {"audio": base64.b64encode(self.prompt).decode(), **self.fields}
        if isinstance(self.prompt, str):
            return {"text_input": self.prompt, **self.fields}
        return {"text_input": json.dumps(self.prompt), "chat": True, **self.fields}


def _greedy(prompt, tokens, name="max_tokens", **fields):
    return Asked(prompt, {name: tokens, **fields}, {"max_new_tokens": tokens, "do_sample": False})


def _sampled(prompt, tokens, seed, **sampling):
    settings = {"max_new_tokens": tokens, "do_sample": True, **sampling}
    return Asked(prompt, {"max_tokens": tokens, "seed": seed, "return_token_ids": True, **sampling}, settings)


def _of_length(rng, made, tokens):
    """At most this many, with any prefix."""
    text = generated_writers.prompt(rng, tokens)
    while (over := len(made.processor(made.arguments.get("prefix", "") + text, verbose=False).input_ids) - tokens) > 0:
        text = text[: -max(1, over // 3)]
    return text


def _with_no_length(made, prompt):
    stated = made.model.generation_config.to_diff_dict() | made.arguments
    if made.hears or stated.keys() & {"max_new_tokens", "max_length"}:
        return Asked(prompt, {}, {"do_sample": False})
    before = len(made.processor(made.arguments.get("prefix", "") + prompt).input_ids)
    room = made.context - (1 if made.model.config.is_encoder_decoder else before)
    if "add_special_tokens" in made.arguments:
        room += len(made.processor("").input_ids)
    return Asked(prompt, {}, {"do_sample": False, "max_new_tokens": min(room, 256 if made.form == "pipeline" else 128)})


def requests(seed, made):
    rng = random.Random(f"requests {seed}")
    if made.hears:
        prompts = [generated_writers.sound(rng) for _ in range(4)]
    else:
        lengths = [6, 7, 12, 12, 30, *(rng.randint(8, made.context - 16) for _ in range(3))]
        lengths += [made.context // 2 - 3, made.context // 2 + 9, made.context - 16]
        prompts = [_of_length(rng, made, length) for length in lengths]
    asked = [_greedy(prompt, rng.randint(1, 16), stream=rng.random() < 0.5) for prompt in prompts]
    asked += [_greedy(prompts[2], 5, "max_new_tokens"), _with_no_length(made, prompts[0])]
    asked += [_sampled(prompts[1], 6, seed, temperature=1.7), _sampled(prompts[2], 6, -seed, temperature=0.8, top_k=4)]
    asked += [Asked(prompts[0], {rng.choice(["logprobs", "n", "frequency_penalty"]): 2}, None)]
    if made.hears:
        return asked
    asked += [_sampled(prompts[3], 6, seed + 1, top_p=0.6), _sampled(prompts[0], 6, seed + 2, do_sample=True)]
    asked += [_greedy("a", 9), _greedy("so </s> <pad> it", 9), Asked("so it " * made.context, {}, None)]
    if made.processor.chat_template:
        asked.append(_greedy([{"role": "system", "content": "so"}, {"role": "user", "content": prompts[1]}], 9))
    return asked


def expected(original, asked):
    settings = dict(asked.settings)
    if "seed" in asked.fields:
        torch.manual_seed(seed := asked.fields["seed"])
        if original.made.hears:  # its pipeline draws a number before it generates
            settings["monitor_progress"] = lambda _: torch.manual_seed(seed)
    text, _ = original(asked.prompt, **settings)
    if original.made.arguments.get("return_full_text") and isinstance(asked.prompt, str):
        return asked.prompt + text
    return text


def with_a_stop(original, asked):
    """The same request with a stop from its own answer, and the text up to that. None if it has no plain letter."""
    text, _ = original(asked.prompt, **asked.settings)
    stop = next((letter for letter in text[len(text) // 2 :] if letter.isalpha()), None)
    if not stop:
        return None
    echoed = expected(original, asked).removesuffix(text)
    return Asked(asked.prompt, asked.fields | {"stop": [stop, "never"]}, asked.settings), echoed + text.partition(stop)[
        0
    ]


def faults(original, answers, ask, *, draws_natively):
    """`answers` pairs each request with its expected text. `ask` sends bodies at once, and gives each one's reply."""
    found = []
    for (asked, want), reply in zip(answers, ask([asked.body() for asked, _ in answers]), strict=True):
        if asked.settings is None:
            is_right = all(name in reply.get("error", "") for name in asked.fields or ["limit"])
        elif "error" in reply:
            is_right = False
        elif "seed" in asked.fields and not draws_natively:
            is_right = original.made.hears or original.can_draw(asked.prompt, reply["token_ids"], **asked.settings)
        else:
            is_right = reply["text_output"] == want
        if not is_right:
            found.append(f"{asked.fields} on {asked.prompt!r:.60}: {reply}, and not {want!r}")
    return found


def answers(seed, original):
    asked = requests(seed, original.made)
    pairs = [(one, one.settings and expected(original, one)) for one in asked]
    return pairs + list(filter(None, (with_a_stop(original, one) for one in asked[:4])))
