"""Guard a graph with no build before it, and serve it as Triton would, with no server."""

from pathlib import Path

import numpy as np

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.backends import BACKENDS, guards
from repo_builder.conversion import guarding
from repo_builder.domain import Candidate, Case, Reference, ServerInfo, Signature, TensorSpec
from repo_builder.interfaces import Job
from repo_builder.options import JobOptions, make_options
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.runtime.rows import join, rows_of, take_rows


def _specs(examples):
    """An axis is open if the examples differ on it, and so is the first."""
    specs = []
    for name, array in examples[0].items():
        sizes = zip(*(example[name].shape[1:] for example in examples), strict=True)
        shape = [seen[0] if len(set(seen)) == 1 else -1 for seen in sizes]
        specs.append(TensorSpec(name, array.dtype.name, (-1, *shape)))
    return tuple(specs)


def job_for(native, samples, *, batched=True, device="cpu", states=None, **options):
    """`native` is a function of named arrays, and each sample has a few rows."""
    answers = list(map(native, samples))
    signature = Signature(_specs(samples), _specs(answers), {}, 8 if batched else 0, "by construction", states or {})
    store = CaseStore(Path("cases").absolute())
    folder, scratch = Path("files").absolute(), Path("scratch").absolute()
    for made in (store.folder, folder, scratch):
        made.mkdir()
    cases = []
    for number, (inputs, answer) in enumerate(zip(samples, answers, strict=True)):
        shapes = tuple(array.shape for array in inputs.values())
        cases.append(Case(f"sample-{number}", "sample", f"sample {number}", rows_of(inputs), shapes))
        store.save(cases[-1], inputs, answer)
    settings = make_options({"name": "m", **options})
    gate = Gate.of(Reference("onnx", signature, tuple(cases), {}, "float32", 0), store, settings)
    server = ServerInfo("embedded", "2.51.0", 1, device)
    return Job(None, lambda *_: Opinion(), gate, settings.part(JobOptions), server, folder, scratch)


def guarded(job, backend="onnx"):
    """The artifact whose file is in the job's folder."""
    candidate = Candidate(backend, backend, "fp32", artifact=BACKENDS[backend].making.describe(job))
    return guarding.with_guard(candidate, job).artifact


def where_it_checks(artifact):
    guard = artifact.guard
    places = {"before": guard.reads, "after": guard.evidence, "alone": guard.why_alone}
    return " and ".join(place for place, is_used in places.items() if is_used) or "nowhere"


def served_together(artifact, requests, network=None):
    """Each request's answer, or its error's text. The network runs once, on all that the guard lets through."""
    guard = artifact.guard
    network = network or _runner(guards.network_of(artifact).folder)
    outcomes = dict(enumerate(requests))
    if guard.reads:
        check = _runner(artifact.folder / guards.GUARD)
        for number, request in enumerate(requests):
            refusal = _outcome(check, {name: request[name] for name in guard.reads})
            if isinstance(refusal, str):
                outcomes[number] = refusal
    admitted = {number: request for number, request in outcomes.items() if not isinstance(request, str)}
    if guard.why_alone:
        outcomes |= {number: _outcome(network, request) for number, request in admitted.items()}
        return list(outcomes.values())
    answers = network(join(list(admitted.values())))
    ends = np.cumsum([rows_of(request) for request in admitted.values()])
    for (number, request), end in zip(admitted.items(), ends, strict=True):
        outcomes[number] = _with_verdict(artifact, request, take_rows(answers, end - rows_of(request), end))
    return list(outcomes.values())


def _with_verdict(artifact, request, given):
    guard = artifact.guard
    if not guard.evidence:
        return given
    inputs = {name: request[name] for name in guard.reads_after}
    inputs |= {spec.name: given[spec.name] for spec in guard.evidence}
    inputs |= {
        new.name: given[old.name] for new, old in zip(guards.unchecked(guard.outputs), guard.outputs, strict=True)
    }
    return _outcome(_runner(artifact.folder / guards.VERDICT), inputs)


def _runner(folder):
    return runner_of(open_session(folder / guards.FILE, threads=1, log_severity_level=4))


def _outcome(run, inputs):
    try:
        return run(inputs)
    except Exception as error:
        return str(error)


def assert_fails_alone(artifact, native, good, bad, words, network=None):
    first, refused, last = served_together(artifact, [good, bad, take_rows(good, 0, 1)], network)
    assert isinstance(refused, str), "the bad request got an answer"
    assert words in refused
    for answer, request in ((first, good), (last, take_rows(good, 0, 1))):
        assert not isinstance(answer, str), answer
        for name, want in native(request).items():
            np.testing.assert_allclose(answer[name], want, atol=1e-5)


def spoiled(request, name, value):
    """Its first row, with this as the input's last element."""
    row = take_rows(request, 0, 1)
    array = row[name].copy()
    array.flat[-1] = value
    return row | {name: array}
