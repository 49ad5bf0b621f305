"""How a model is talked to: by the gate's last stage, and by the load that times it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from repo_builder.accuracy import nan
from repo_builder.accuracy.gate import Gate, Judge, UserCheck
from repo_builder.domain import Case, Signature, StageCheck
from repo_builder.interfaces import Kind, Served
from repo_builder.kinds import batched, generation, sequences
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.config import raw_bytes

_UNBATCHED = Kind("unbatched", scheduling=lambda _: {}, requests=lambda inputs: [inputs])


def of(signature: Signature) -> Kind:
    if signature.generates:
        return generation.KIND
    if signature.states:
        return sequences.kind(signature)
    return batched.KIND if signature.batched else _UNBATCHED


def check_served(gate: Gate, model: Served, cases: Sequence[Case], max_batch: int, user_check: UserCheck) -> StageCheck:
    """`merged` in the result is False if the server never merged the requests, so that merging is still unchecked."""
    judge, kind = Judge(gate, "served", user_check), of(gate.reference.signature)
    if kind.check_session:
        return judge.verdict(kind.check_session(judge, model))
    judge.replay(partial(kind.send, model), cases)
    judge.ask_user()
    answered = [case for case in cases if case.id not in judge.refused]
    check = judge.verdict(None if judge.fault else kind.check_merged(judge, model, answered, max_batch))
    return check if check.fault else replace(check, nan_note=nan.note_on(gate, partial(kind.send, model)))


def workload(gate: Gate) -> list[Arrays]:
    """The user's samples as requests, to time the model with."""
    requests, size = list[Arrays](), 0
    for inputs in map(gate.store.inputs, gate.reference.samples):
        requests += of(gate.reference.signature).requests(inputs)
        size += sum(len(raw_bytes(array)) for array in inputs.values())
        if len(requests) >= 512 or size > 64 << 20:
            break
    return requests
