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
    model = ir.load(source)
    half.bound_biases(model)
    ir.save(model, source)
    nodes = list(half.narrowable(model, precision))
    if not nodes:
        raise NotApplicable(f"the graph has no fp32 node that can run in {precision}")
    overflowing: frozenset[str] = frozenset()
    if precision == "fp16":
        overflowing = _beyond_fp16(job, model, source, nodes)
    attempt = partial(sensitivity.simulated, source, precision=precision)
    lowered, export = _search(job, _Lowering(precision, source, nodes, attempt, overflowing))
    model = ir.load(source)
    half.narrow(model, set(lowered), precision)
    graphs.write(model, job.folder / FILE)
    return export


def _beyond_fp16(job: Job, model: ir.Model, source: Path, nodes: Sequence[str]) -> frozenset[str]:
    """Those of the nodes whose values are too large for it on a sample or probe, or too small."""
    reference = job.gate.reference
    probes = [case for case in reference.cases if case.is_probe and not reference.is_beyond(case.shapes)]
    probes = [case for case in probes if not case.may_refuse]
    cases = [*lossy.tuning_samples(reference), *probes]
    too_large = sensitivity.overflowing(source, nodes, map(job.gate.store.inputs, cases))
    too_small = half.underflowing(model).intersection(nodes)
    return frozenset(too_large | too_small)


def to_int8(job: Job, *, calibrated: bool) -> Exported:
    source = _prepared(job)
    model = ir.load(source)
    samples = lossy.tuning_samples(job.gate.reference)
    weighted = int8.weighted(model, (*int8.PRODUCTS, "Conv"))
    products = int8.weighted(model, int8.PRODUCTS)
    is_convolutional = sum(products.values()) < sum(weighted.values()) / 5
    if not weighted:
        raise NotApplicable("the graph has no matrix product or convolution with fp32 weights")
    if is_convolutional and not calibrated:
        raise NotApplicable("nearly all weights are in convolutions, which only calibrated int8 speeds up")
    if calibrated and not samples:
        raise NotApplicable(_TOO_FEW)
    nodes = list(weighted if calibrated else products)
    # Ranges always fit the samples that they came from, so what is done with them is judged on some others too.
    fitting = samples[: len(samples) - len(samples) // 4]
    if samples and not is_convolutional:
        source = _smoothed_if_better(job, source, nodes, fitting)
    quantised = job.scratch / "quantised" / FILE

    def attempt(names: list[str]) -> Runner:
        shutil.rmtree(quantised.parent, ignore_errors=True)
        quantised.parent.mkdir()
        if calibrated:
            inputs = map(job.gate.store.inputs, fitting)
            int8.static(source, quantised, names, inputs, for_gpu=job.server.device == "gpu")
        else:
            int8.dynamic(source, quantised, names, by_row=job.signature.batched)
        return runner_of(open_session(quantised, threads=1))

    _, export = _search(job, _Lowering("int8", source, nodes, attempt))
    graphs.write(passes.RemoveUnusedOpsetsPass()(ir.load(quantised)).model, job.folder / FILE)
    if calibrated:
        return replace(export, notes=(*export.notes, _calibrated_range(job, fitting)))
    return export


def to_fp8(job: Job) -> Exported:
    source = _prepared(job)
    model = ir.load(source)
    if model.opset_imports[""] < fp8.OPSET:
        model = passes.NameFixPass()(graphs.with_opset(model, fp8.OPSET)).model
        source = source.with_name("raised.onnx")
        ir.save(model, source, external_data="raised.data")
    nodes = list(int8.weighted(model, int8.PRODUCTS))
    if not nodes:
        raise NotApplicable("the graph has no matrix product with fp32 weights")
    samples = lossy.tuning_samples(job.gate.reference)
    if not samples:
        raise NotApplicable(_TOO_FEW)
    operands = (node.inputs[0] for node in model.graph if node.name in nodes)
    operand_names = list(dict.fromkeys(str(value.name) for value in operands if value is not None))
    channels = smoothing.channel_peaks(source, operand_names, map(job.gate.store.inputs, samples))
    peaks = {name: float(sizes.max(initial=0)) for name, sizes in channels.items()}

    def quantised(names: list[str]) -> ir.Model:
        model = ir.load(source)
        fp8.quantise(model, names, peaks)
        return model

    def attempt(names: list[str]) -> Runner:
        return sensitivity.runner(quantised(names), source)

    # Its error is relative to each value, as bf16's is, so the nodes that suffer most are the same.
    lowered, export = _search(job, _Lowering("bf16", source, nodes, attempt))
    graphs.write(quantised(lowered), job.folder / FILE)
    return replace(export, optimise=False, notes=(*export.notes, _calibrated_range(job, samples)))


def _calibrated_range(job: Job, fitting: Sequence[Case]) -> str:
    """The note that says which values the calibration saw."""
    ends_by_input: dict[str, list[float]] = {}
    for inputs in map(job.gate.store.inputs, fitting):
        for name, array in inputs.items():
            if array.dtype.kind == "f" and np.isfinite(array).any():
                finite = array[np.isfinite(array)]
                ends_by_input.setdefault(name, []).extend((float(finite.min()), float(finite.max())))
    basis = count(len(fitting), "sample")
    if ends_by_input:
        spans = ", ".join(f"{name} from {min(ends):.3g} to {max(ends):.3g}" for name, ends in ends_by_input.items())
        basis += f", with {brief(spans, 200)}"
    return f"It was calibrated on {basis}. Values beyond that range are clipped, and the gate does not hold for them."


def _smoothed_if_better(job: Job, source: Path, nodes: Sequence[str], fitting: Sequence[Case]) -> Path:
    """The graph with its channels evened out, if int8 comes near the gate without that, and errs less with it."""
    store = job.gate.store
    samples = lossy.tuning_samples(job.gate.reference)
    inputs = list(map(store.inputs, samples))
    exact = list(map(store.answer, samples))
    plain = sensitivity.simulated(source, nodes, "int8")
    if not _fault(job, plain, _WIDE_MARGIN):
        return source
    before = sensitivity.error_of(plain, inputs, exact)
    del plain  # it holds a copy of the weights
    smoothed = source.with_name("smoothed.onnx")
    changed = smoothing.smooth(source, smoothed, nodes, map(store.inputs, fitting))
    if not changed:
        return source
    after = sensitivity.error_of(sensitivity.simulated(smoothed, nodes, "int8"), inputs, exact)
    print(f"Smoothing {count(changed, 'product')} takes the squared error from {before:.3g} to {after:.3g}.")
    return smoothed if after < 0.8 * before else source


def _prepared(job: Job) -> Path:
    """The base graph with constants and batch norms folded, every value typed, and every node named."""
    assert job.base
    folded = job.scratch / "folded.onnx"
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel  # the basic level writes only standard operators
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if job.base.optimise else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(folded)
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "folded.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(str(graph_file(job.base.folder / FILE)), options, providers=["CPUExecutionProvider"])
    model = ir.load(folded)
    for step in (passes.RemoveUnusedOpsetsPass(), passes.ShapeInferencePass(strict_mode=False), passes.NameFixPass()):
        model = step(model).model
    source = job.scratch / "source.onnx"
    ir.save(model, source)
    return source


def _search(job: Job, lowering: _Lowering) -> tuple[list[str], Exported]:
    """The nodes to lower, which are those of the last attempt made."""
    assert job.base
    nodes = lowering.nodes
    ratio = job.options.max_fallback_ratio
    most = min(math.floor(ratio * len(nodes) + 1e-9), len(nodes) - 1)  # that may stay in fp32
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
    export = Exported(optimise=job.base.optimise, fallback_ratio=len(kept) / len(nodes))
    if kept:
        export = replace(export, notes=(f"{len(kept)} of {count(len(nodes), 'node')} stay in fp32.",))
    if fault and most < len(nodes) - 1:
        export = replace(export, advice="A higher --max-fallback-ratio would keep more nodes in fp32")
    return lowered, export


def _fallbacks(job: Job, lowering: _Lowering, most: int) -> Iterator[set[str]]:
    """Ever larger sets of nodes to keep in fp32. Each removes a known part of the error that the first leaves."""
    forced = set(lowering.overflowing)
    yield forced
    if len(forced) == most:
        return
    samples = lossy.tuning_samples(job.gate.reference)
    is_small = job.gate.reference.weight_bytes < 4 << 20
    inputs = list(map(job.gate.store.inputs, samples[: 16 if is_small else 2]))
    rest = [name for name in lowering.nodes if name not in forced]
    ranking = sensitivity.ranked(lowering.source, rest, lowering.precision, inputs)
    removed = list(itertools.accumulate(energy for _, energy in ranking))  # by keeping the worst one, two and so on
    sizes = [1 + sum(part < share * removed[-1] for part in removed) for share in (0.3, 0.6, 0.85, 0.97)]
    for size in sorted({min(size, most - len(forced)) for size in (*sizes, most)}):
        yield forced | {name for name, _ in ranking[:size]}


def _fault(job: Job, run: Runner, margin: float = _MARGIN) -> str | None:
    """What the gate finds on the tuning samples, if it allows only this share of its usual error."""
    gate = replace(job.gate, options=replace(job.gate.options, **job.gate.options.limits(margin)))
    judge = Judge(gate, "converted", job.user_check)
    judge.replay(run, lossy.tuning_samples(gate.reference))
    judge.ask_user()
    return judge.verdict().fault
