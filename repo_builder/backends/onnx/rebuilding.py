"""Make a ragged candidate's two graphs from a checked one. `ragged` says how they work together."""

import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.accuracy.gate import Judge
from repo_builder.backends.onnx import graphs, masked, observed, packing, ragged
from repo_builder.backends.onnx.graphs import Nodes
from repo_builder.backends.onnx.ragged import FILE, GUARD, LANE, NETWORK
from repo_builder.domain import Artifact, Case, Mark, Padding, Signature
from repo_builder.interfaces import Exported, Job, NotApplicable
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, graph_file, open_session, runner_of

_FIRST_LANE = 128  # up to here padding costs little. Each further lane is twice as long as the last.
_KEEPS_VALUES = ("Cast", "Identity", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Transpose", "Expand")
_INT32, _INT64 = int(ir.DataType.INT32), int(ir.DataType.INT64)


def to_ragged(job: Job) -> Exported:
    base, (padding, made) = job.base, _begun(job)
    assert base
    facts = made.facts
    source = observed.typed(base, job.scratch)
    _write_guard(ir.load(source), job.signature, padding, made, [])
    runs = [] if base.facts.get("needs_gpu") else observed.runs(job)
    first = next(iter(padding.fills))
    sizes = [inputs[first].shape[:2] for inputs in runs]
    seen = packing.Seen(observed.shapes(source, runs), sizes) if runs else None
    found = masked.harmless_skip(job, source, seen.shapes) if seen else None
    mark = found[0] if found else None
    if seen and _write_network(ir.load(source), job, made, seen, mark):
        if not (fault := _fault(job, made)):
            notes = ["It runs the per-token layers on the packed tokens, with no padding."]
            notes += [masked.note(mark)] if mark else []
            return Exported(None, tuple(notes), optimise=base.optimise, facts=facts | {"packed": True})
        print(f"The answers depend on the values at padded places, so the tokens are not packed: {fault}")
    _write_network(ir.load(source), job, made, None)
    return Exported(None, ("It pads the rows of a batch to one length.",), optimise=base.optimise, facts=facts)


def in_steps(job: Job, longest: int) -> Artifact:
    """For TensorRT, whose shapes should not follow from values: rows are padded to their lane's width."""
    assert job.base
    (padding, made), reference = _begun(job), job.gate.reference
    padding = replace(padding, high=min(padding.high, longest))
    first = 8 * math.ceil(max(map(reference.length, reference.samples)) / 8)
    source = graph_file(job.base.folder / FILE)
    _write_guard(ir.load(source), job.signature, padding, made, [*_doubling(first, padding.high), padding.high])
    _write_network(ir.load(source), job, made, None, stepped=True)
    return made


def _begun(job: Job) -> tuple[Padding, Artifact]:
    assert job.base
    if not (padding := job.gate.reference.padding):
        raise NotApplicable(job.gate.reference.no_padding or "the samples do not vary in length, or rows cannot merge")
    (job.folder / GUARD).mkdir()
    facts = {"ragged": list(padding.fills), "per_token": list(padding.per_token)}
    return padding, Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts, job.base.optimise)


def _doubling(first: int, end: int) -> list[int]:
    return list(itertools.takewhile(end.__gt__, (first << step for step in itertools.count())))


def _write_guard(network: ir.Model, signature: Signature, padding: Padding, made: Artifact, steps: list[int]) -> None:
    add = Nodes("guard")
    inputs = {spec.name: ir.Value(name=spec.name) for spec in signature.inputs}
    first, *others = padding.fills
    rows, length = (add("Gather", add("Shape", inputs[first]), [axis]) for axis in (0, 1))
    ones = []
    for name in others:
        differs = add("Not", add("Equal", add("Gather", add("Shape", inputs[name]), [1]), length))
        ones.append(add.one_unless(differs, f"refused: {name} must be as long as {first}"))
    for name, size in _tables(network):
        ids = add("Concat", add("Reshape", add("Cast", inputs[name], to=_INT64), [-1]), [0], axis=0)
        outside = add("Or", add("Less", ids, [-size]), add("Greater", ids, [size - 1]))
        found = add("Cast", add("ReduceMax", add("Cast", outside, to=_INT32)), to=int(ir.DataType.BOOL))
        ones.append(add.one_unless(found, f"refused: the ids in {name} must be below {size}"))
    ends = steps[:-1] if steps else _doubling(_FIRST_LANE, padding.high)
    shared = add("ReduceSum", add("Cast", add("Greater", length, [-1, *ends]), to=_INT64))
    unproved = add("Or", add("Less", length, [padding.low]), add("Greater", length, [padding.high]))
    own, shared = (
        (length, add("Gather", [0, *steps], shared)) if steps else (add("Add", length, [len(ends) + 2]), shared)
    )
    width = add("Where", unproved, own, shared)
    for one in ones:
        width = add("Mul", width, one)
    lane = add("Expand", add("Cast", length, to=_INT32), add("Concat", rows, width, axis=0))
    graph = ir.Graph(list(inputs.values()), [lane], nodes=add.nodes, opset_imports={"": 17}, name=GUARD)
    graphs.save_as(ir.Model(graph, ir_version=8), replace(signature, outputs=(LANE,)), made.folder / GUARD / FILE)


def _tables(model: ir.Model) -> Iterator[tuple[str, int]]:
    """The inputs that are looked up, as they are, in a table; with its size."""
    sizes: dict[str, int] = {}
    for node in (node for node in model.graph if node.op_type == "Gather"):
        table, ids = node.inputs
        while ids is not None and (producer := ids.producer()) and producer.op_type in _KEEPS_VALUES:
            ids = producer.inputs[0]
        if table is not None and table.const_value is not None and ids is not None and ids.is_graph_input():
            size = table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)]
            sizes[str(ids.name)] = min(size, sizes.get(str(ids.name), size))
    yield from sizes.items()


def _write_network(
    model: ir.Model,
    job: Job,
    made: Artifact,
    seen: packing.Seen | None,
    mark: Mark | None = None,
    *,
    stepped: bool = False,
) -> bool:
    """With `seen`, the tokens are packed. False, and nothing written, if no layer could take them so."""
    graph, add, padding = model.graph, Nodes("ragged"), job.gate.reference.padding
    assert padding
    lane = ir.Value(name=LANE.name)
    lengths = add("Cast", add("Gather", lane, [0], axis=1), to=_INT64)
    longest = add("Gather", add("Shape", lane), np.array(1)) if stepped else add("ReduceMax", lengths, keepdims=0)
    places = add("Range", np.array(0), longest, np.array(1))
    valid, starts = add("Less", places, lengths), add("CumSum", lengths, np.array(0), exclusive=1)
    tokens = add("Add", starts, places)
    inputs, outputs = list(job.signature.inputs), list(job.signature.outputs)
    flats = {
        n: ir.Value(name=f"flat_{n}", type=graph.inputs[n].type)
        for n, s in enumerate(inputs)
        if s.name in padding.fills
    }
    listed = {n: add("Reshape", flat, [-1, *inputs[n].shape[2:]]) for n, flat in flats.items()}
    total = add("Gather", add("Shape", next(iter(listed.values()))), [0])
    or_the_fill = add("Where", valid, tokens, total)
    # Each token's place among all the rows' places. NonZero would find them, with a shape that follows from values.
    every = add("Range", np.array(0), add("Size", valid), np.array(1))
    room = add("Expand", [0], add("Add", total, [1]))
    kept = add("Slice", add("ScatterElements", room, add("Reshape", or_the_fill, [-1]), every), [0], total)
    rebuilt = {}
    for position in flats:
        spec = inputs[position]
        fill = np.full((1, *spec.shape[2:]), padding.fills[spec.name], spec.dtype)
        rebuilt[spec.name] = add("Gather", add("Concat", listed[position], fill, axis=0), or_the_fill)
    # A padded place gets its own row's first token, so that one client's NaN never reaches another's row.
    real = (kept, add("Where", valid, tokens, starts))
    real = masked.unmarked(add, rebuilt[mark.name], mark, valid) if mark and mark.name in rebuilt else real
    if seen and not packing.pack(graph, seen, add, *real):
        return False

    for position, flat in flats.items():
        spec = inputs[position]
        graph.inputs[position].replace_all_uses_with(rebuilt[spec.name], replace_graph_outputs=True)
        graph.inputs[position], inputs[position] = flat, replace(spec, shape=(-1,))
    for position, spec in enumerate(outputs):
        if spec.name in padding.per_token:
            old = graph.outputs[position]
            graph.outputs[position] = add("Gather", add("Reshape", old, [-1, *spec.shape[2:]]), kept)
            outputs[position] = replace(spec, shape=spec.shape[1:])
    graph.inputs.append(lane)
    graph.extend(add.nodes)
    graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    shutil.rmtree(made.folder / NETWORK, ignore_errors=True)
    (made.folder / NETWORK).mkdir()
    flat_form = replace(job.signature, inputs=(*inputs, LANE), outputs=tuple(outputs), batch_limit=0)
    graphs.save_as(model, flat_form, made.folder / NETWORK / FILE)
    return True


def _fault(job: Job, made: Artifact) -> str | None:
    """Judge batches that mix the lengths. The server's gate does so again, on whichever graph is kept."""
    gate, level = job.gate, 0 if made.optimise else NO_OPTIMISATION
    judge = Judge(gate, "converted")
    try:
        run = ragged.in_process(made, runner_of(open_session(made.folder / NETWORK / FILE, level=level, threads=1)))
        for cases in _mixed(job):
            for case, answer in zip(cases, run(list(map(gate.store.inputs, cases))), strict=True):
                judge.see(case, answer)
    except Exception as error:
        return str(error)
    return judge.fault


def _mixed(job: Job) -> Iterator[Sequence[Case]]:
    reference = job.gate.reference
    padding = reference.padding
    assert padding
    cases = [c for c in reference.cases if 0 < c.rows <= 8 and c.kind not in ("batch", "mixed") and not c.far]
    cases = [case for case in cases if padding.low <= reference.length(case) <= min(padding.high, _FIRST_LANE)] or [
        case for case in cases if padding.low <= reference.length(case) <= padding.high
    ]
    cases = sorted(cases, key=reference.length)[:: 1 if reference.weight_bytes < 4 << 20 else 1 + len(cases) // 12]
    batches = 1 + len(cases) // 4
    for start in range(batches):
        group = cases[start::batches]
        lanes = itertools.groupby(group, lambda case: ((reference.length(case) - 1) // _FIRST_LANE).bit_length())
        yield from (list(lane) for _, lane in lanes)
