"""Lower a checked ONNX graph's precision, keeping in fp32 as few nodes as the gate needs."""

import itertools
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes

from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Judge
from repo_builder.backends.onnx import FILE, fp8, graphs, half, int8, sensitivity, smoothing
from repo_builder.domain import Case, count
from repo_builder.errors import brief
from repo_builder.interfaces import ConversionError, Exported, Job, NotApplicable, Runner
from repo_builder.runtime.onnx_session import graph_file, open_session, runner_of

_MARGIN = 0.8  # of the allowed error: the samples that judge the result are not the ones that it was fitted to
_TOO_FEW = "it needs two samples or more: some to calibrate it, and others to judge it"
_WIDE_MARGIN = 0.4  # smoothing costs far less speed than a fallback, so it is called on sooner


@dataclass(frozen=True)
class _Lowering:
    precision: str  # by whose rounding the nodes are ranked
    source: Path
    nodes: Sequence[str]  # those that could be lowered
    attempt: Callable[[list[str]], Runner]  # lowers these, to be judged
    overflowing: frozenset[str] = frozenset()


def to_half(job: Job, precision: str) -> Exported:
    source = _prepared(job)
    half.bound_biases(model := ir.load(source))
    ir.save(model, source)
    nodes = list(half.narrowable(model, precision))
    if not nodes:
        raise NotApplicable(f"the graph has no fp32 node that can run in {precision}")
    gate, overflowing = job.gate, set()
    if precision == "fp16":
        probes = [case for case in gate.reference.cases if case.is_probe and not gate.reference.is_beyond(case.shapes)]
        cases = [*lossy.tuning_samples(gate.reference), *probes]
        overflowing = sensitivity.overflowing(source, nodes, map(gate.store.inputs, cases))
        overflowing |= half.underflowing(model).intersection(nodes)
    attempt = partial(sensitivity.simulated, source, precision=precision)
    lowered, export = _search(job, _Lowering(precision, source, nodes, attempt, frozenset(overflowing)))
    model = ir.load(source)
    half.narrow(model, set(lowered), precision)
    graphs.write(model, job.folder / FILE)
    return export


def to_int8(job: Job, *, calibrated: bool) -> Exported:
    source = _prepared(job)
    model, samples = ir.load(source), lossy.tuning_samples(job.gate.reference)
    everything = int8.weighted(model, (*int8.PRODUCTS, "Conv"))
    products = int8.weighted(model, int8.PRODUCTS)
    nodes, convolutional = everything if calibrated else products, sum(products.values()) < sum(everything.values()) / 5
    if not everything:
        raise NotApplicable("the graph has no matrix product or convolution with fp32 weights")
    if convolutional and not calibrated:
        raise NotApplicable("nearly all weights are in convolutions, which only calibrated int8 speeds up")
    if calibrated and not samples:
        raise NotApplicable(_TOO_FEW)
    # Ranges always fit the samples that they came from, so what is done with them is judged on some others too.
    fitting, made = samples[: len(samples) - len(samples) // 4], job.scratch / "quantised" / FILE
    if samples and not convolutional:
        source = _smoothed_if_better(job, source, list(nodes), fitting)

    def attempt(names: list[str]) -> Runner:
        shutil.rmtree(made.parent, ignore_errors=True)
        made.parent.mkdir()
        if calibrated:
            inputs = map(job.gate.store.inputs, fitting)
            int8.static(source, made, names, inputs, for_gpu=job.server.device == "gpu")
        else:
            int8.dynamic(source, made, names, by_row=job.signature.batched)
        return runner_of(open_session(made, threads=1))

    _, export = _search(job, _Lowering("int8", source, list(nodes), attempt))
    graphs.write(passes.RemoveUnusedOpsetsPass()(ir.load(made)).model, job.folder / FILE)
    return replace(export, notes=(*export.notes, _calibrated_range(job, fitting))) if calibrated else export


def to_fp8(job: Job) -> Exported:
    source, samples = _prepared(job), lossy.tuning_samples(job.gate.reference)
    if (model := ir.load(source)).opset_imports[""] < fp8.OPSET:
        model = passes.NameFixPass()(graphs.with_opset(model, fp8.OPSET)).model
        ir.save(model, source := source.with_name("raised.onnx"), external_data="raised.data")
    if not (nodes := list(int8.weighted(model, int8.PRODUCTS))):
        raise NotApplicable("the graph has no matrix product with fp32 weights")
    if not samples:
        raise NotApplicable(_TOO_FEW)
    fed = (node.inputs[0] for node in model.graph if node.name in nodes)
    names = list(dict.fromkeys(str(value.name) for value in fed if value is not None))
    channels = smoothing.channel_peaks(source, names, map(job.gate.store.inputs, samples))
    peaks = {name: float(sizes.max(initial=0)) for name, sizes in channels.items()}

    def quantised(names: list[str]) -> ir.Model:
        fp8.quantise(model := ir.load(source), names, peaks)
        return model

    # Its error is relative to each value, as bf16's is, so the nodes that suffer most are the same.
    lowered, export = _search(job, _Lowering("bf16", source, nodes, lambda n: sensitivity.runner(quantised(n), source)))
    graphs.write(quantised(lowered), job.folder / FILE)
    return replace(export, optimise=False, notes=(*export.notes, _calibrated_range(job, samples)))


def _calibrated_range(job: Job, fitting: Sequence[Case]) -> str:
    seen: dict[str, list[float]] = {}
    for inputs in map(job.gate.store.inputs, fitting):
        for name, array in inputs.items():
            if array.dtype.kind == "f" and (finite := array[np.isfinite(array)]).size:
                seen.setdefault(name, []).extend((float(finite.min()), float(finite.max())))
    spans = brief(", ".join(f"{name} from {min(ends):.3g} to {max(ends):.3g}" for name, ends in seen.items()), 200)
    on = count(len(fitting), "sample") + (f", with {spans}" if spans else "")
    return f"It was calibrated on {on}. Values beyond that range are clipped, and the gate does not hold for them."


def _smoothed_if_better(job: Job, source: Path, nodes: Sequence[str], fitting: Sequence[Case]) -> Path:
    """The graph with its channels evened out, if int8 comes near the gate without that, and errs less with it."""
    store, samples = job.gate.store, lossy.tuning_samples(job.gate.reference)
    inputs, exact = list(map(store.inputs, samples)), list(map(store.answer, samples))
    plain, smoothed = sensitivity.simulated(source, nodes, "int8"), source.with_name("smoothed.onnx")
    if not _fault(job, plain, _WIDE_MARGIN):
        return source
    before = sensitivity.error_of(plain, inputs, exact)
    del plain  # it holds a copy of the weights
    if not (changed := smoothing.smooth(source, smoothed, nodes, map(store.inputs, fitting))):
        return source
    after = sensitivity.error_of(sensitivity.simulated(smoothed, nodes, "int8"), inputs, exact)
    print(f"Smoothing {count(changed, 'product')} takes the squared error from {before:.3g} to {after:.3g}.")
    return smoothed if after < 0.8 * before else source


def _prepared(job: Job) -> Path:
    """The base graph with constants and batch norms folded, every value typed, and every node named."""
    assert job.base
    options, folded = onnxruntime.SessionOptions(), job.scratch / "folded.onnx"
    levels = onnxruntime.GraphOptimizationLevel  # the basic level writes only standard operators
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if job.base.optimise else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath, options.intra_op_num_threads = str(folded), 1
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "folded.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(str(graph_file(job.base.folder / FILE)), options, providers=["CPUExecutionProvider"])
    model = ir.load(folded)
    for step in (passes.RemoveUnusedOpsetsPass(), passes.ShapeInferencePass(strict_mode=False), passes.NameFixPass()):
        model = step(model).model
    ir.save(model, source := job.scratch / "source.onnx")
    return source


def _search(job: Job, lowering: _Lowering) -> tuple[list[str], Exported]:
    """The nodes to lower, which are those of the last attempt made."""
    assert job.base
    nodes, ratio = lowering.nodes, job.gate.options.max_fallback_ratio
    most = min(math.floor(ratio * len(nodes) + 1e-9), len(nodes) - 1)
    if len(lowering.overflowing) > most:
        raise ConversionError(
            f"{len(lowering.overflowing)} of its {count(len(nodes), 'node')} would overflow on the samples or probes, "
            f"and --max-fallback-ratio {ratio:g} lets {most} stay in fp32. Raise that, try bf16, or, if inputs are "
            "never far larger than the samples, pass --skip-probes scale,outlier"
        )
    for kept in _fallbacks(job, lowering, most):
        lowered = [name for name in nodes if name not in kept]
        fault = _fault(job, lowering.attempt(lowered))
        print(f"With {len(kept)} of {len(nodes)} nodes in fp32: {fault or 'within the gate'}. Kept: {sorted(kept)}")
        if not fault:
            break
    notes = [f"{len(kept)} of {count(len(nodes), 'node')} stay in fp32."] if kept else []
    advice = "A higher --max-fallback-ratio would keep more nodes in fp32" if fault and most < len(nodes) - 1 else None
    share = len(kept) / len(nodes)
    return lowered, Exported(None, tuple(notes), optimise=job.base.optimise, fallback_ratio=share, advice=advice)


def _fallbacks(job: Job, lowering: _Lowering, most: int) -> Iterator[set[str]]:
    """Ever larger sets of nodes to keep in fp32. Each removes a known part of the error that the first leaves."""
    forced = set(lowering.overflowing)
    yield forced
    if len(forced) == most:
        return
    samples = lossy.tuning_samples(job.gate.reference)
    few = samples[: 16 if job.gate.reference.weight_bytes < 4 << 20 else 2]
    rest = [name for name in lowering.nodes if name not in forced]
    ranking = sensitivity.ranked(lowering.source, rest, lowering.precision, list(map(job.gate.store.inputs, few)))
    removed = list(itertools.accumulate(energy for _, energy in ranking))
    sizes = [1 + sum(part < share * removed[-1] for part in removed) for share in (0.3, 0.6, 0.85, 0.97)]
    for size in sorted({min(size, most - len(forced)) for size in (*sizes, most)}):
        yield forced | {name for name, _ in ranking[:size]}


def _fault(job: Job, run: Runner, margin: float = _MARGIN) -> str | None:
    gate = replace(job.gate, options=replace(job.gate.options, **job.gate.options.limits(margin)))
    judge = Judge(gate, "converted", job.user_check)
    judge.replay(run, lossy.tuning_samples(gate.reference))
    judge.ask_user()
    return judge.verdict().fault
