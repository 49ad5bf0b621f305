"""How a model is talked to: by the gate's last stage, and by the load that times it."""

from collections.abc import Sequence

from repo_builder.accuracy.gate import Gate, Judge, Opinion, UserCheck
from repo_builder.domain import Case, Signature, StageCheck
from repo_builder.interfaces import Kind, Served
from repo_builder.kinds import batched, generation, sequences, snippets
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.config import raw_bytes

_UNBATCHED = Kind("unbatched", scheduling=lambda _: {}, requests=lambda inputs: [inputs])
_MOST_REQUESTS = 512
_MOST_BYTES = 64 << 20


def of(signature: Signature) -> Kind:
    if signature.generates:
        return generation.KIND
    if signature.states:
        return sequences.kind(signature)
    if signature.batched:
        return batched.KIND
    return _UNBATCHED


def check_served(gate: Gate, model: Served, cases: Sequence[Case], max_batch: int, user_check: UserCheck) -> StageCheck:
    """`merged` in the result is False if the server never merged the requests, so that merging is still unchecked."""
    judge = Judge(gate, "served", user_check)
    kind = of(gate.reference.signature)
    if kind.check_session:
        merged = kind.check_session(judge, model)
        if max_batch == 1:  # so it cannot merge any
            merged = None
        return judge.verdict(merged)
    judge.replay(model, cases)
    judge.ask_user()
    judge.check_refusals(model)
    merged = None
    if not judge.fault:
        answered = [case for case in cases if case.id not in judge.refused]
        merged = kind.check_merged(judge, model, answered, max_batch)
    return judge.verdict(merged)


def replay(gate: Gate, model: Served) -> StageCheck:
    """Judge a release on the samples that were saved with it, wherever it is loaded later."""
    if of(gate.reference.signature).check_session:
        return check_served(gate, model, (), 0, lambda *_: Opinion())
    return gate.check("served", model, gate.reference.cases)


def client_snippet(model: str, signature: Signature, sample: Arrays, *, is_batched: bool) -> str:
    """A program that sends this sample to the model of this name."""
    write = of(signature).client_snippet or snippets.for_tensors
    return write(model, signature, sample, is_batched)


def workload(gate: Gate) -> list[Arrays]:
    """The user's samples as requests, to time the model with."""
    kind = of(gate.reference.signature)
    requests: list[Arrays] = []
    size = 0
    for case in gate.reference.samples:
        inputs = gate.store.inputs(case)
        requests += kind.requests(inputs)
        size += sum(len(raw_bytes(array)) for array in inputs.values())
        if len(requests) >= _MOST_REQUESTS or size > _MOST_BYTES:
            break
    return requests
