"""A model that generates text, and may send it piece by piece."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repo_builder.accuracy import draws
from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case, count
from repo_builder.errors import brief
from repo_builder.interfaces import Kind, Served
from repo_builder.runtime.structure import Arrays

_TOGETHER = 16
_DETAILS = {"return_token_ids": np.array([True]), "return_num_output_tokens": np.array([True])}
Reply = list[Arrays] | Exception


@dataclass
class _Conversation:
    judge: Judge
    model: Served
    excused: set[str] = field(default_factory=set)
    drawn: dict[str, bytes] = field(default_factory=dict)  # the first text for each case that has a seed
    #: For a lower precision, on the samples: the steps up to each first difference, and how many of those there were.
    steps: int = 0
    differences: int = 0
    asked: int = 0

    @property
    def is_excused_from_equality(self) -> bool:
        gate = self.judge.gate
        return gate.lossy and (gate.options.min_top1 is not None or gate.uses_metric)

    def send(self, cases: Sequence[Case], streamed: Sequence[bool]) -> None:
        if self.judge.fault:
            return
        requests = [
            self.judge.gate.store.inputs(case) | {"stream": np.array([stream]), **_DETAILS}
            for case, stream in zip(cases, streamed, strict=True)
        ]
        for case, stream, reply in zip(cases, streamed, self.model.generate(requests), strict=True):
            self.judge.count(case)
            if fault := self._fault(case, reply, stream):
                how = ", streamed" if stream else ""
                self.judge.fail(case, fault, f"{how}, among other requests" if len(cases) > 1 else how)

    def draw(self, case: Case) -> None:
        """Sends a request that samples many times. A lower precision has other chances, so it need only answer."""
        if self.judge.fault:
            return
        store, texts = self.judge.gate.store, []
        want = store.answer(case)
        self.judge.count(case)
        for reply in self.model.generate([store.inputs(case)] * int(want["draws"][0])):
            if isinstance(reply, Exception):
                self.judge.fail(case, f"it raised {brief(str(reply), 200)}")
                return
            texts.append(_text(reply))
        chances = dict(zip(want["texts"].tolist(), want["chances"].tolist(), strict=True))
        if not self.judge.gate.lossy and (fault := draws.fault(texts, chances)):
            self.judge.fail(case, fault)

    def _fault(self, case: Case, reply: Reply, stream: bool) -> str | None:
        want = self.judge.gate.store.answer(case)
        if "refusal" in want:
            return _refusal_fault(reply, want)
        if isinstance(reply, Exception):
            return f"it raised {brief(str(reply), 200)}"
        if not stream and len(reply) != 1:
            return f"it sent {count(len(reply), 'response')}, and /generate takes exactly one"
        text, tokens = _text(reply), [int(token) for piece in reply for token in piece.get("token_ids", ())]
        counted = sum(int(piece["num_output_tokens"][0]) for piece in reply)
        if tokens and counted != len(tokens):
            return f"it sent {count(len(tokens), 'token')}, and counted {counted}"
        if case.kind == "sample":
            self._keep(case, text, tokens, want)
        if self.is_excused_from_equality:
            return None
        if "is_drawn" in want and (self.judge.gate.lossy or not self.judge.gate.draws_natively):
            return None if self.drawn.setdefault(case.id, text) == text else "one seed gave two different texts"
        return self._difference(case, text, tokens, want)

    def _keep(self, case: Case, text: bytes, tokens: list[int], want: Arrays) -> None:
        """For the user's functions, and for a lower precision's agreement."""
        self.asked += 1
        answer = {"text_output": np.array([text], object), "token_ids": np.array(tokens, np.int32)}
        self.judge.keep({case.id: answer, f"{case.id}#{self.asked}": answer})
        if text and not tokens:  # its engine gives only text
            return
        step = _first_difference(tokens, want["token_ids"].tolist())
        if step is None:
            self.steps += len(want["ties"])
        else:
            self.steps += step + 1
            self.differences += 1

    def _difference(self, case: Case, text: bytes, tokens: list[int], want: Arrays) -> str | None:
        step = _first_difference(tokens, want["token_ids"].tolist()) if tokens or not text else None
        if step is None and text == want["text_output"][0]:
            return None
        where = ""
        if step is not None:
            chosen = tokens[step : step + 1] or want["end_tokens"].tolist()
            if step < len(want["ties"]) and want["ties"][step] in chosen:
                self.excused.add(case.id)
                return None
            where = f"token {step} differs: "
        ours, theirs = (brief(repr(side.decode(errors="replace")), 90) for side in (text, want["text_output"][0]))
        advice = ". --min-top1 may accept it" if self.judge.gate.lossy else ""
        return f"{where}it wrote {ours}, and the native model {theirs}{advice}"


def _text(reply: list[Arrays]) -> bytes:
    return b"".join(piece["text_output"][0] for piece in reply)


def _first_difference(ours: list[int], theirs: list[int]) -> int | None:
    pairs = zip([*ours, None], [*theirs, None], strict=False)
    return next((step for step, (one, other) in enumerate(pairs) if one != other), None)


def _refusal_fault(reply: Reply, want: Arrays) -> str | None:
    """The error must name the field or the limit."""
    reason = want["refusal"][0].decode()
    named = [*re.findall(r"limit is (\d+)", reason), *(name.decode() for name in want.get("field", ()))]
    if isinstance(reply, Exception) and all(re.search(rf"\b{word}\b", str(reply)) for word in named):
        return None
    return f"it should fail, since {reason.rstrip('.')}"


def _check_session(judge: Judge, model: Served) -> None:
    talk, gate = _Conversation(judge, model), judge.gate
    to_draw = [case for case in gate.reference.cases if "draws" in gate.store.answer(case)]
    cases = [case for case in gate.reference.cases if case not in to_draw]
    for case in cases:
        talk.send([case], [False])
    for case in (*cases[:2], *(case for case in cases[2:] if case.kind == "text" or "stop" in gate.store.inputs(case))):
        talk.send([case], [True])
    short = [case for case in cases if "max_tokens" in gate.store.inputs(case)]  # the others are in company once
    count_of_groups = -(-len(short) // _TOGETHER)
    unlike = [short[start::count_of_groups] for start in range(count_of_groups)]
    alike = [cases[start : start + _TOGETHER][::-1] for start in range(0, len(cases), _TOGETHER)]
    for turn, groups in enumerate((unlike, alike)):
        for group in groups:
            talk.send(group, [cases.index(case) % 2 == turn for case in group])
    for case in to_draw:
        talk.draw(case)
    judge.ask_user()
    if gate.lossy and gate.options.min_top1 is not None and not judge.fault:
        _judge_agreement(talk, gate.options.min_top1)
    if talk.excused:
        cause = "where the native model's two best tokens are within rounding"
        judge.note = f"goes another way on {count(len(talk.excused), 'prompt')}, {cause}."


def _judge_agreement(talk: _Conversation, stated: float) -> None:
    scores, least = talk.judge.scores, stated
    if "top1" not in scores:  # with no native model at hand, only the steps up to a difference can be seen
        scores["top1"], least = 1 - talk.differences / max(1, talk.steps), 2 * stated - 1 - 0.05
    if scores["top1"] < least:
        talk.judge.fail(None, f"its teacher-forced agreement is {scores['top1']:.4g}, under --min-top1 {stated:g}")


KIND = Kind(
    name="generation",
    scheduling=lambda _: {"model_transaction_policy": {"decoupled": "true"}},
    requests=lambda inputs: [inputs | {"stream": np.array([True]), "return_num_output_tokens": np.array([True])}],
    check_session=_check_session,
)
