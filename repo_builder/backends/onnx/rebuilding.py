"""Make a ragged candidate's two graphs from a checked one. `ragged` says how they work together."""

import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.accuracy.gate import Judge
from repo_builder.backends.guards import of_onnx, refusals
from repo_builder.backends.guards.steps import Checks
from repo_builder.backends.onnx import graphs, masked, observed, packing, ragged
from repo_builder.backends.onnx.graphs import INT64, Nodes
from repo_builder.backends.onnx.ragged import FILE, GUARD, LANE, NETWORK
from repo_builder.domain import Artifact, Case, Mark, Padding, Reference, Signature
from repo_builder.interfaces import Exported, Job, NotApplicable
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, graph_file, open_session, runner_of

_FIRST_LANE = 128  # up to here padding costs little. Each further lane is twice as long as the last.
_INT32 = int(ir.DataType.INT32)


def to_ragged(job: Job) -> Exported:
    """With its tokens packed if that keeps the answers, and else with its rows padded."""
    base = job.base
    assert base
    padding = _padding_of(job)
    artifact = _begun(job, padding)
    source = observed.typed(base, job.scratch)
    _write_guard(job, padding, steps=[])
    if not base.facts.get("needs_gpu") and (packed := _packed(job, padding, artifact, source)):
        return packed
    _write_network(ir.load(source), job, artifact)
    return Exported(notes=("It pads the rows of a batch to one length.",), optimise=base.optimise, facts=artifact.facts)


def _packed(job: Job, padding: Padding, artifact: Artifact, source: Path) -> Exported | None:
    """Write the network on packed tokens. None if it has no layer for that, or then answers wrongly."""
    runs = observed.runs(job)
    first_input = next(iter(padding.fills))
    seen = packing.Seen(observed.shapes(source, runs), [inputs[first_input].shape[:2] for inputs in runs])
    skip = masked.harmless_skip(job, source, seen.shapes)
    mark = skip[0] if skip else None
    if not _write_network(ir.load(source), job, artifact, seen, mark):
        return None
    if fault := _fault(job, padding, artifact):
        print(f"The answers depend on the values at padded places, so the tokens are not packed: {fault}")
        return None
    notes = ["It runs the per-token layers on the packed tokens, with no padding."]
    if mark:
        notes.append(masked.note(mark))
    return Exported(notes=tuple(notes), optimise=artifact.optimise, facts=artifact.facts | {"packed": True})


def in_steps(job: Job, longest: int) -> Artifact:
    """For TensorRT, whose shapes should not follow from values: rows are padded to their lane's width."""
    assert job.base
    reference = job.gate.reference
    padding = _padding_of(job)
    artifact = _begun(job, padding)
    padding = replace(padding, high=min(padding.high, longest))
    longest_sample = max(map(reference.length, reference.samples))
    steps = [*_doubling(8 * math.ceil(longest_sample / 8), padding.high), padding.high]
    source = graph_file(job.base.folder / FILE)
    _write_guard(job, padding, steps)
    _write_network(ir.load(source), job, artifact, stepped=True)
    return artifact


def _padding_of(job: Job) -> Padding:
    reference = job.gate.reference
    if not reference.padding:
        raise NotApplicable(reference.no_padding or "the samples do not vary in length, or rows cannot merge")
    return reference.padding


def _begun(job: Job, padding: Padding) -> Artifact:
    """The artifact, whose graphs are yet to be written."""
    assert job.base
    of_onnx.require_checks_before(job.base)
    facts = {"ragged": list(padding.fills), "per_token": list(padding.per_token)}
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts, job.base.optimise)


def _doubling(first: int, end: int) -> list[int]:
    """`first`, twice that, and so on, below `end`."""
    doubled = (first << step for step in itertools.count())
    return list(itertools.takewhile(lambda length: length < end, doubled))


def _write_guard(job: Job, padding: Padding, steps: list[int]) -> None:
    """The graph that checks one request, and makes its lane. `steps` are the lanes' widths, if rows get padded so."""
    assert job.base
    checks = Checks.of_file(job.base.folder / GUARD / FILE, job.signature)
    add = checks.add
    first, *others = padding.fills
    rows = add.size(checks.inputs[first], 0)
    length = add.size(checks.inputs[first], 1)
    for name in others:
        differs = add("Not", add("Equal", add.size(checks.inputs[name], 1), length))
        add.one_unless(differs, f"refused: {name} must be as long as {first}")
    width = add("Mul", _lane_width(add, length, padding, steps), checks.passed())
    lane = add("Expand", add("Cast", length, to=_INT32), add("Concat", rows, width, axis=0))
    checks.save(replace(job.signature, outputs=(LANE,)), [lane], job.folder / GUARD)


def _lane_width(add: Nodes, length: ir.Value, padding: Padding, steps: list[int]) -> ir.Value:
    """Similar lengths share a width. One that padding was not proved for gets a width that no other length has."""
    ends = steps[:-1] if steps else _doubling(_FIRST_LANE, padding.high)
    lane_number = add("ReduceSum", add("Cast", add("Greater", length, [-1, *ends]), to=INT64))  # from 1
    unproved = add("Or", add("Less", length, [padding.low]), add("Greater", length, [padding.high]))
    if steps:
        return add("Where", unproved, length, add("Gather", [0, *steps], lane_number))
    return add("Where", unproved, add("Add", length, [len(ends) + 2]), lane_number)


@dataclass(frozen=True)
class _Padded:
    """A batch's ragged inputs, as they arrive and as the checked graph takes them."""

    flat: dict[str, ir.Value]  # by input, all rows' tokens end to end
    padded: dict[str, ir.Value]  # by input, as [rows, longest, ...]
    valid: ir.Value  # [rows, longest], true at the places that hold a token
    kept: ir.Value  # each token's place among all the rows' places
    tokens: ir.Value  # [rows, longest], the token for each place


def _pad(add: Nodes, graph: ir.Graph, job: Job, lane: ir.Value, stepped: bool) -> _Padded:
    """Pad to the longest row, or if `stepped` to the lane's width."""
    fills = _padding_of(job).fills
    lengths = add("Cast", add("Gather", lane, [0], axis=1), to=INT64)
    longest = add("Gather", add("Shape", lane), np.array(1)) if stepped else add("ReduceMax", lengths, keepdims=0)
    places = add("Range", np.array(0), longest, np.array(1))
    valid = add("Less", places, lengths)
    starts = add("CumSum", lengths, np.array(0), exclusive=1)
    tokens = add("Add", starts, places)
    specs = [spec for spec in job.signature.inputs if spec.name in fills]
    flat = {
        spec.name: ir.Value(name=f"flat_{position}", type=graph.inputs[position].type)
        for position, spec in enumerate(job.signature.inputs)
        if spec.name in fills
    }
    listed = {spec.name: add("Reshape", flat[spec.name], [-1, *spec.shape[2:]]) for spec in specs}
    total = add.size(listed[specs[0].name], 0)
    token_or_fill = add("Where", valid, tokens, total)  # the fill goes after the last token
    # NonZero would find the kept places too, but with a shape that follows from values.
    every_place = add("Range", np.array(0), add("Size", valid), np.array(1))
    room = add("Expand", [0], add("Add", total, [1]))
    kept = add("Slice", add("ScatterElements", room, add("Reshape", token_or_fill, [-1]), every_place), [0], total)
    padded = {}
    for spec in specs:
        fill = np.full((1, *spec.shape[2:]), fills[spec.name], spec.dtype)
        padded[spec.name] = add("Gather", add("Concat", listed[spec.name], fill, axis=0), token_or_fill)
    # A padded place gets its own row's first token, so that one client's NaN never reaches another's row.
    return _Padded(flat, padded, valid, kept, add("Where", valid, tokens, starts))


def _write_network(
    model: ir.Model,
    job: Job,
    artifact: Artifact,
    seen: packing.Seen | None = None,
    mark: Mark | None = None,
    *,
    stepped: bool = False,
) -> bool:
    """With `seen`, the tokens are packed, less those with the `mark`. False, and nothing written, if none could be."""
    refusals.take_out(model)
    graph = model.graph
    add = Nodes("ragged")
    lane = ir.Value(name=LANE.name)
    batch = _pad(add, graph, job, lane, stepped)
    if seen:
        kept, tokens = batch.kept, batch.tokens
        if mark and mark.name in batch.padded:
            kept, tokens = masked.unmarked(add, batch.padded[mark.name], mark, batch.valid)
        if not packing.pack(graph, seen, add, kept, tokens):
            return False
    signature = _flatten_ends(add, graph, job, batch)
    graph.inputs.append(lane)
    graph.extend(add.nodes)
    graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    shutil.rmtree(artifact.folder / NETWORK, ignore_errors=True)
    (artifact.folder / NETWORK).mkdir()
    graphs.save_as(model, replace(signature, inputs=(*signature.inputs, LANE)), artifact.folder / NETWORK / FILE)
    return True


def _flatten_ends(add: Nodes, graph: ir.Graph, job: Job, batch: _Padded) -> Signature:
    """Have the graph take its ragged inputs flat, and give its per-token outputs unpadded. Returns that signature."""
    inputs = list(job.signature.inputs)
    for position, spec in enumerate(inputs):
        if spec.name in batch.flat:
            graph.inputs[position].replace_all_uses_with(batch.padded[spec.name], replace_graph_outputs=True)
            graph.inputs[position] = batch.flat[spec.name]
            inputs[position] = replace(spec, shape=(-1,))
    outputs = list(job.signature.outputs)
    for position, spec in enumerate(outputs):
        if spec.name in _padding_of(job).per_token:
            listed = add("Reshape", graph.outputs[position], [-1, *spec.shape[2:]])
            graph.outputs[position] = add("Gather", listed, batch.kept)
            outputs[position] = replace(spec, shape=spec.shape[1:])
    return replace(job.signature, inputs=tuple(inputs), outputs=tuple(outputs), batch_limit=0)


def _fault(job: Job, padding: Padding, artifact: Artifact) -> str | None:
    """Judge batches that mix the lengths. The server's gate does so again, on whichever graph is kept."""
    judge = Judge(job.gate, "converted")
    level = 0 if artifact.optimise else NO_OPTIMISATION
    try:
        network = runner_of(open_session(artifact.folder / NETWORK / FILE, level=level, threads=1))
        run = ragged.in_process(artifact, network)
        for cases in _mixed(job.gate.reference, padding):
            for case, answer in zip(cases, run(list(map(job.gate.store.inputs, cases))), strict=True):
                judge.see(case, answer)
    except Exception as error:
        return str(error)
    return judge.fault


def _mixed(reference: Reference, padding: Padding) -> Iterator[Sequence[Case]]:
    """Batches of about four cases, of lengths far apart but within one lane."""
    small = [case for case in reference.cases if 0 < case.rows <= 8 and not (case.far or case.may_refuse)]
    requests = [case for case in small if case.kind not in ("batch", "mixed")]
    proved = [case for case in requests if padding.low <= reference.length(case) <= padding.high]
    short = [case for case in proved if reference.length(case) <= _FIRST_LANE]
    cases = sorted(short or proved, key=reference.length)
    if reference.weight_bytes >= 4 << 20:  # a dozen will do for a model that takes time
        cases = cases[:: 1 + len(cases) // 12]

    def lane_of(case: Case) -> int:
        return ((reference.length(case) - 1) // _FIRST_LANE).bit_length()

    batches = 1 + len(cases) // 4
    for start in range(batches):
        for _, in_one_lane in itertools.groupby(cases[start::batches], lane_of):
            yield list(in_one_lane)
