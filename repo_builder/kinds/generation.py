"""A model that generates text, and may send it piece by piece."""

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from repo_builder.accuracy import draws
from repo_builder.accuracy.gate import Judge
from repo_builder.accuracy.tokens import first_difference, is_a_tie
from repo_builder.domain import Case, count
from repo_builder.errors import brief
from repo_builder.interfaces import Kind, Served
from repo_builder.kinds import generation_details, snippets
from repo_builder.runtime.generation_stepwise import NO_SCORES
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import RequestError

_TOGETHER = 16  # requests that are sent at once
_ANSWER_TOKENS = (32, 8, 24, 16)  # of the load. No --max-output-tokens is below these
_DETAILS = {"return_token_ids": np.array([True]), "return_num_output_tokens": np.array([True])}
Reply = list[Arrays] | Exception  # a request's responses, or its error


@dataclass
class _Session:
    """Sends cases to one served model, and tells the judge of the first fault."""

    judge: Judge
    model: Served
    excused: set[str] = field(default_factory=set)  # the cases that went another way at a tie
    seeded_texts: dict[str, bytes] = field(default_factory=dict)  # the first text for each case that has a seed
    gives_no_scores: bool = False  # it refuses the fields that need them, as vLLM does
    sample_answers: int = 0
    #: For a lower precision, on the samples: the steps up to each first difference, and how many of those there were.
    steps: int = 0
    differences: int = 0

    @property
    def _is_excused_from_equality(self) -> bool:
        gate = self.judge.gate
        return gate.lossy and (gate.options.min_top1 is not None or gate.uses_metric)

    def _request(self, case: Case, stream: bool) -> Arrays:
        return self.judge.gate.store.inputs(case) | {"stream": np.array([stream]), **_DETAILS}

    def _judge(self, case: Case, reply: Reply, stream: bool, how: str) -> None:
        self.judge.count(case)
        if fault := self._fault(case, reply, stream):
            self.judge.fail(case, fault, f", streamed{how}" if stream else how)

    def send(self, cases: Sequence[Case], streamed: Sequence[bool], how: str = "") -> None:
        """Sends these at once, each streamed or not."""
        if self.judge.fault:
            return
        if len(cases) > 1 and not how:
            how = ", among other requests"
        requests = [self._request(case, stream) for case, stream in zip(cases, streamed, strict=True)]
        for case, stream, reply in zip(cases, streamed, self.model.generate(requests), strict=True):
            self._judge(case, reply, stream, how)

    def send_during(self, long_case: Case, cases: Sequence[Case]) -> None:
        """Starts the long case twice. Once both are being written, one is cancelled and these join the other."""
        if self.judge.fault:
            return
        reply: Reply
        with contextlib.closing(self.model.stream(self._request(long_case, True))) as kept:
            try:
                reply = list(itertools.islice(kept, 1))
                with contextlib.closing(self.model.stream(self._request(long_case, True))) as cancelled:
                    next(cancelled, None)
                self.send(cases, [False] * len(cases), ", joining a running request")
                reply += kept
            except RequestError as error:
                reply = error
        self._judge(long_case, reply, True, ", while others joined and one was cancelled")

    def draw(self, case: Case) -> None:
        """Sends a request that samples many times. A lower precision has other chances, so it need only answer."""
        if self.judge.fault:
            return
        gate = self.judge.gate
        native = gate.store.answer(case)
        self.judge.count(case)
        texts = []
        for reply in self.model.generate([gate.store.inputs(case)] * int(native["draws"][0])):
            if isinstance(reply, Exception):
                self.judge.fail(case, f"it raised {brief(str(reply), 200)}")
                return
            texts.append(_text(reply))
        if gate.lossy:
            return
        chances = dict(zip(native["texts"].tolist(), native["chances"].tolist(), strict=True))
        if gate.reference.coarsest_float in ("float16", "bfloat16") and not gate.draws_natively:
            texts = _without_rounded_in(texts, chances)
        if fault := draws.fault(texts, chances):
            self.judge.fail(case, fault)

    def _fault(self, case: Case, reply: Reply, stream: bool) -> str | None:
        gate = self.judge.gate
        native = gate.store.answer(case)
        if "refusal" in native:
            return _refusal_fault(reply, native)
        if isinstance(reply, Exception) and NO_SCORES in str(reply) and "num_input_tokens" in native:
            self.gives_no_scores = True
            return None
        if isinstance(reply, Exception):
            return f"it raised {brief(str(reply), 200)}"
        if not stream and len(reply) != 1:
            return f"it sent {count(len(reply), 'response')}, and /generate takes exactly one"
        text = _text(reply)
        tokens = [int(token) for piece in reply for token in piece.get("token_ids", ())]
        counted = sum(int(piece["num_output_tokens"][0]) for piece in reply)
        if tokens and counted != len(tokens):
            return f"it sent {count(len(tokens), 'token')}, and counted {counted}"
        if case.kind == "sample":
            self._keep(case, text, tokens, native)
        if fault := generation_details.fault(gate, reply, native):
            return fault
        if self._is_excused_from_equality:
            return None
        if "is_drawn" in native and (gate.lossy or not gate.draws_natively):
            if self.seeded_texts.setdefault(case.id, text) != text:
                return "one seed gave two different texts"
            return None
        return self._difference(case, text, tokens, native)

    def _keep(self, case: Case, text: bytes, tokens: list[int], native: Arrays) -> None:
        """For the user's functions, and for a lower precision's agreement."""
        self.sample_answers += 1
        answer = {"text_output": np.array([text], object), "token_ids": np.array(tokens, np.int32)}
        self.judge.keep({case.id: answer, f"{case.id}#{self.sample_answers}": answer})
        step = first_difference(tokens, native)
        if step is None:
            self.steps += len(native["ties"])
        else:
            self.steps += step + 1
            self.differences += 1

    def _difference(self, case: Case, text: bytes, tokens: list[int], native: Arrays) -> str | None:
        native_text = native["text_output"][0]
        step = first_difference(tokens, native)
        if step is None and text == native_text:
            return None
        where = ""
        if step is not None:
            if is_a_tie(tokens, step, native):
                self.excused.add(case.id)
                return None
            where = f"token {step} differs: "
        advice = ". --min-top1 may accept it" if self.judge.gate.lossy else ""
        return f"{where}it wrote {_quoted(text)}, and the native model {_quoted(native_text)}{advice}"


def _text(reply: list[Arrays]) -> bytes:
    return b"".join(piece["text_output"][0] for piece in reply)


def _quoted(text: bytes) -> str:
    return brief(repr(text.decode(errors="replace")), 90)


def _without_rounded_in(texts: list[bytes], chances: Mapping[bytes, float]) -> list[bytes]:
    """In 16 bits, rounding decides which tokens are the last within top_k or top_p.

    So answers that the native model never gives are left out, unless they are most of the draws.
    """
    expected = [text for text in texts if text in chances]
    if len(expected) < len(texts) / 4:
        return texts
    return expected


def _refusal_fault(reply: Reply, native: Arrays) -> str | None:
    """The error must name the field or the limit."""
    reason = native["refusal"][0].decode()
    words = [*re.findall(r"limit is (\d+)", reason), *(name.decode() for name in native.get("field", ()))]
    if isinstance(reply, Exception) and all(re.search(rf"\b{word}\b", str(reply)) for word in words):
        return None
    return f"it should fail, since {reason.rstrip('.')}"


def _check_session(judge: Judge, model: Served) -> None:
    gate = judge.gate
    session = _Session(judge, model)
    to_draw = [case for case in gate.reference.cases if "draws" in gate.store.answer(case)]
    cases = [case for case in gate.reference.cases if case not in to_draw]
    sharing = [case for case in cases if "shares_a_start" in gate.store.answer(case)]
    if gate.only_screens:
        _send_once(session, cases)
    else:
        _send_after_their_start(session, sharing)
        _send_alone(session, cases)
        _send_in_company(session, cases)
        _send_mid_run(session, cases, sharing)
    for case in to_draw:
        session.draw(case)
    judge.ask_user()
    if gate.lossy and gate.options.min_top1 is not None and not judge.fault:
        _judge_agreement(session, gate.options.min_top1)
    notes = []
    if session.excused:
        cause = "where the native model's two best tokens are within rounding"
        notes.append(f"goes another way on {count(len(session.excused), 'prompt')}, {cause}.")
    if session.gives_no_scores:
        notes.append("refuses logprobs, penalties and JSON schemas.")
    if notes:
        judge.note = " It ".join(notes)


def _send_once(session: _Session, cases: list[Case]) -> None:
    for start in range(0, len(cases), _TOGETHER):
        group = cases[start : start + _TOGETHER]
        session.send(group, [False] * len(group))


def _send_after_their_start(session: _Session, sharing: list[Case]) -> None:
    """The first of them is the start. Then the others at once, while an engine has cached that and none of theirs."""
    if sharing:
        start, *others = sharing
        session.send([start], [False])
        session.send(others, [False] * len(others), ", after a prompt that starts alike")


def _send_mid_run(session: _Session, cases: list[Case], sharing: list[Case]) -> None:
    store = session.judge.gate.store
    if sharing:
        plain = [case for case in cases if store.inputs(case).keys() <= {"text_input", "chat", "max_tokens"}]
        longest = max(plain, key=lambda case: len(store.answer(case).get("token_ids", ())))
        session.send_during(longest, sharing)


def _send_alone(session: _Session, cases: list[Case]) -> None:
    """Every case whole. Then, streamed, the first two and those whose text is hard to cut into pieces."""
    for case in cases:
        session.send([case], [False])
    for number, case in enumerate(cases):
        if number < 2 or case.kind == "text" or "stop" in session.judge.gate.store.inputs(case):
            session.send([case], [True])


def _send_in_company(session: _Session, cases: list[Case]) -> None:
    """Among unlike cases, and then among neighbours. A case is streamed in one of the two rounds."""
    short = [case for case in cases if "max_tokens" in session.judge.gate.store.inputs(case)]  # the rest take long
    group_count = math.ceil(len(short) / _TOGETHER)
    unlike = [short[start::group_count] for start in range(group_count)]
    neighbours = [cases[start : start + _TOGETHER][::-1] for start in range(0, len(cases), _TOGETHER)]
    for turn, groups in enumerate((unlike, neighbours)):
        for group in groups:
            session.send(group, [cases.index(case) % 2 == turn for case in group])


def _judge_agreement(session: _Session, min_top1: float) -> None:
    scores = session.judge.scores
    least = min_top1
    if "top1" not in scores:
        # With no native model at hand, only the steps up to a difference can be seen. That is a rougher measure, so
        # it may show twice the disagreement, and a little more.
        scores["top1"] = 1 - session.differences / max(1, session.steps)
        least = 2 * min_top1 - 1 - 0.05
    if scores["top1"] < least:
        fault = f"its teacher-forced agreement is {scores['top1']:.4g}, under --min-top1 {min_top1:g}"
        session.judge.fail(None, fault)


def _load_of(sample: Arrays) -> list[Arrays]:
    """Answers of several lengths, since a batch that must end together loses most on those."""
    streamed = sample | {"stream": np.array([True]), "return_num_output_tokens": np.array([True])}
    return [streamed | {"max_tokens": np.array([tokens], np.int32)} for tokens in _ANSWER_TOKENS]


KIND = Kind(
    name="generation",
    scheduling=lambda _: {"model_transaction_policy": {"decoupled": True}},
    requests=_load_of,
    check_session=_check_session,
    client_snippet=snippets.for_generation,
)
