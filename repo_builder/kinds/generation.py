"""A model that generates text, and may send it piece by piece."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case, count
from repo_builder.errors import brief
from repo_builder.interfaces import Kind, Served
from repo_builder.runtime.structure import Arrays

_TOGETHER = 16


@dataclass
class _Conversation:
    judge: Judge
    model: Served
    excused: set[str] = field(default_factory=set)
    #: For a lower precision, on the samples: the steps up to each first difference, and how many of those there were.
    steps: int = 0
    differences: int = 0
    asked: int = 0

    def send(self, cases: Sequence[Case], streamed: Sequence[bool]) -> None:
        requests = [
            self.judge.gate.store.inputs(case) | {"stream": np.array([stream]), "return_token_ids": np.array([True])}
            for case, stream in zip(cases, streamed, strict=True)
        ]
        for case, stream, reply in zip(cases, streamed, self.model.generate(requests), strict=True):
            how = ", streamed" * stream + ", among other requests" * (len(cases) > 1)
            if fault := self._fault(case, reply, stream):
                self.judge.fail(case, fault, how)

    def _fault(self, case: Case, reply: list[Arrays] | Exception, stream: bool) -> str | None:
        gate, want = self.judge.gate, self.judge.gate.store.answer(case)
        self.judge.count(case)
        if "refusal" in want:
            limit = re.findall(r"limit is (\d+)", want["refusal"][0].decode())
            is_refused = isinstance(reply, Exception) and all(number in str(reply) for number in limit)
            return None if is_refused else f"it should fail, since {want['refusal'][0].decode().rstrip('.')}"
        if isinstance(reply, Exception):
            return f"it raised {brief(str(reply), 200)}"
        if not stream and len(reply) != 1:
            return f"it sent {count(len(reply), 'response')}, and /generate takes exactly one"
        text = b"".join(piece["text_output"][0] for piece in reply)
        tokens = np.concatenate([np.zeros(0, np.int32), *(piece.get("token_ids", ()) for piece in reply)]).astype(
            np.int32
        )
        if case.kind == "sample":
            self.asked += 1
            answer = {"text_output": np.array([text], object), "token_ids": tokens}
            self.judge.keep({case.id: answer, f"{case.id}#{self.asked}": answer})
        ours, theirs = tokens.tolist(), want["token_ids"].tolist()
        has_tokens = bool(ours) or not text
        step = next(
            (n for n, pair in enumerate(zip([*ours, None], [*theirs, None], strict=False)) if pair[0] != pair[1]), None
        )
        is_same = text == want["text_output"][0]
        if gate.lossy and (gate.options.min_top1 is not None or gate.uses_metric):
            if case.kind == "sample" and has_tokens:
                self.steps += len(want["ties"]) if step is None else step + 1
                self.differences += step is not None
            return None
        if is_same and (step is None or not has_tokens):
            return None
        if (
            has_tokens
            and step is not None
            and step < len(want["ties"])
            and want["ties"][step] in (ours[step : step + 1] or want["end_tokens"].tolist())
        ):
            self.excused.add(case.id)
            return None
        shown = [brief(repr(side.decode(errors="replace")), 90) for side in (text, want["text_output"][0])]
        where = f"token {step} differs: " if has_tokens and step is not None else ""
        return (
            f"{where}it wrote {shown[0]}, and the native model {shown[1]}" + ". --min-top1 may accept it" * gate.lossy
        )


def _converse(judge: Judge, model: Served) -> None:
    talk, cases, gate = _Conversation(judge, model), judge.gate.reference.cases, judge.gate
    for case, stream in [
        *((case, False) for case in cases),
        *((c, True) for n, c in enumerate(cases) if n < 2 or c.kind == "text"),
    ]:
        if not judge.fault:
            talk.send([case], [stream])
    groups = -(-len(cases) // _TOGETHER)
    for turn in (0, 1):
        for group in (cases[start::groups] for start in range(groups)):  # each has probes of very different lengths
            if not judge.fault:
                talk.send(group[:: 1 - 2 * turn], [number % 2 == turn for number in range(len(group))][:: 1 - 2 * turn])
    judge.ask_user()
    if gate.lossy and (least := gate.options.min_top1) is not None and not judge.fault:
        if "top1" not in judge.scores:  # with no native model at hand, only the steps up to a difference can be seen
            judge.scores["top1"], least = 1 - talk.differences / max(1, talk.steps), 2 * least - 1 - 0.05
        if judge.scores["top1"] < least:
            found = f"its teacher-forced agreement is {judge.scores['top1']:.4g}"
            judge.fail(None, f"{found}, under --min-top1 {gate.options.min_top1:g}")
    if talk.excused:
        cause = "where the native model's two best tokens are within rounding"
        judge.note = f"goes another way on {count(len(talk.excused), 'prompt')}, {cause}."


KIND = Kind(
    name="generation",
    scheduling=lambda _: {"model_transaction_policy": {"decoupled": "true"}},
    requests=lambda inputs: [inputs | {"stream": np.array([True]), "return_num_output_tokens": np.array([True])}],
    converse=_converse,
)
