"""With no gate stated on a GPU: what fp16 would gain, and which flags would accept it.

Its candidates are made after the promotion, under a loose gate, in a copy of the result and a folder of their own.
Only a note outlives that, so none of them can be promoted, packed or listed as passing.
"""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from repo_builder import kinds
from repo_builder.accuracy.gate import Gate
from repo_builder.backends import BACKENDS
from repo_builder.commands.candidates import CandidateMaker
from repo_builder.commands.progress import Progress
from repo_builder.conversion import request
from repo_builder.domain import Candidate, Reference, ServerInfo, ServingConfig
from repo_builder.errors import RepoBuilderError, brief
from repo_builder.options import BuildOptions, GateOptions
from repo_builder.tuning.trials import Trials

log = logging.getLogger(__name__)

DEVICES = ("gpu",)  # on which fp16 is faster
#: By score: the limits that may be advised, from the strictest to the one under which the candidates are made.
_LIMITS = {"cosine": (0.999, 0.99), "top1": (0.99, 0.95, 0.9)}
_SCORE_NAMES = {"cosine": "cosine", "top1": "top-1 agreement"}
#: The share of a limit's error that a score may use. Another run has other batches, and so a slightly other score.
_MARGIN = 0.5
_EXTREME_PROBES = ("scale", "outlier", "offset")  # whose values are far larger than the samples'
_LARGEST_FP16 = float(np.finfo(np.float16).max)


def is_due(options: BuildOptions, server: ServerInfo, reference: Reference) -> bool:
    if server.device not in DEVICES or not request.leaves_precision_open(options):
        return False
    return not reference.made_up and reference.coarsest_float in ("float32", "float64")


def note(maker: CandidateMaker, winner: Candidate) -> str | None:
    """None if the model has no form in fp16. Whatever goes wrong here, the build stands."""
    log.info("Trying fp16, to say what it would gain")
    scores = _scores_that_judge(maker)
    loose = _with_a_loose_gate(maker, scores, _probes_beyond_fp16(maker.checks.inner))
    try:
        loose.make_new()
        return _outcome(maker, loose, winner, scores)
    except (RepoBuilderError, OSError) as error:
        return f"fp16 was tried too, and could not be timed: {brief(str(error), 200).rstrip('.')}."
    finally:
        maker.checks.lab.restart()
        shutil.rmtree(loose.folder, ignore_errors=True)


def _scores_that_judge(maker: CandidateMaker) -> list[str]:
    """Cosine frees only floats from the strict tolerance, and top-1 all else."""
    signatures = [gate.reference.signature for gate in (maker.checks.inner, maker.checks.whole)]
    are_floats = [spec.dtype.startswith("float") for signature in signatures for spec in signature.outputs]
    scores = []
    if any(are_floats):
        scores.append("cosine")
    if not all(are_floats):
        scores.append("top1")
    return scores


def _probes_beyond_fp16(gate: Gate) -> list[str]:
    """The kinds of probe that fp16 must be excused from, if some hold values that it cannot even represent."""
    extreme = [case for case in gate.reference.cases if case.kind in _EXTREME_PROBES]
    inputs = (array for case in extreme for array in gate.store.inputs(case).values() if array.dtype.kind == "f")
    if not any(np.abs(array).max(initial=0) > _LARGEST_FP16 for array in inputs):
        return []
    return [kind for kind in _EXTREME_PROBES if any(case.kind == kind for case in extreme)]


def _with_a_loose_gate(maker: CandidateMaker, scores: Sequence[str], skipped: Sequence[str]) -> CandidateMaker:
    limits = {score: _LIMITS[score][-1] for score in scores}
    options = replace(
        maker.options,
        precisions=("fp16",),
        min_cosine=limits.get("cosine"),
        min_top1=limits.get("top1"),
        skip_probes=(*maker.options.skip_probes, *skipped),
    )

    def loosened(gate: Gate) -> Gate:
        cases = gate.reference.cases
        if skipped:  # the mixed batches hold those probes too
            cases = tuple(case for case in cases if case.kind not in (*skipped, "mixed"))
        return replace(gate, reference=replace(gate.reference, cases=cases), options=options.part(GateOptions))

    checks = replace(maker.checks, inner=loosened(maker.checks.inner), whole=loosened(maker.checks.whole))
    return replace(
        maker,
        progress=Progress(maker.progress.result),
        options=options,
        checks=checks,
        cache=replace(maker.cache, scope=None),
        folder=maker.folder / "fp16",
    )


def _outcome(maker: CandidateMaker, loose: CandidateMaker, winner: Candidate, scores: Sequence[str]) -> str | None:
    earlier = maker.progress.result.candidates
    new = [candidate for candidate in loose.progress.result.candidates if candidate not in earlier]
    tried = [candidate for candidate in new if candidate.precision == "fp16"]
    passing = [candidate for candidate in tried if candidate.passing]
    if not passing:
        failed = next((candidate for candidate in tried if candidate.status == "failed"), None)
        if failed is None:
            return None
        loosest = _flags({score: _LIMITS[score][-1] for score in scores})
        reason = brief(str(failed.reason), 200).rstrip(".")
        return f"fp16 was tried too, and fails even with {loosest}. {failed.name}: {reason}."
    timed = _fastest(loose, winner, passing)
    if timed is None:
        return "fp16 was tried too, and could not be served under the load that the winner carries."
    best, gain = timed
    if round(gain, 1) <= 1:
        return f"fp16 would serve no faster than {winner.name}."
    reached = {score: _least(best, score) for score in scores}
    figures = " and ".join(f"{_SCORE_NAMES[score]} {_rounded_down(value)}" for score, value in reached.items())
    advised = _flags({score: _advised_limit(score, value) for score, value in reached.items()})
    gist = f"fp16 would serve {gain:.1f}x, at {figures}: pass {advised}"
    if loose.options.skip_probes == maker.options.skip_probes:
        return f"{gist}."
    return (
        f"{gist} --skip-probes {','.join(loose.options.skip_probes)}. That leaves inputs far larger than your samples "
        f"unchecked, and fp16 overflows beyond {_LARGEST_FP16:,.0f}."
    )


def _fastest(loose: CandidateMaker, winner: Candidate, passing: Sequence[Candidate]) -> tuple[Candidate, float] | None:
    """The best under the winner's config, and its rate over the winner's when the two are timed in turns."""
    assert winner.trial
    config = winner.trial.config
    trials = Trials(loose.checks.lab, kinds.workload(loose.checks.whole), loose.options, loose.plain)
    with trials.generators:
        for candidate in passing:
            trials.add(candidate, _fitted(config, candidate), trials.budget.longest_window / len(passing))
        best = trials.leader()
        if best is None or not trials.meets_bound(best):
            return None
        trials.add(winner, config, trials.budget.longest_window)
        promoted = trials.find(winner, config)
        if promoted is None:
            return None
        trials.time_on_top(best)
        trials.time_on_top(promoted)
    return best.candidate, best.trial(trials.spread).gain_over(promoted.trial(trials.spread))


def _fitted(config: ServingConfig, candidate: Candidate) -> ServingConfig:
    config = candidate.within_limit(config)
    if config.batch > config.max_batch_size > 0:
        config = replace(config, preferred_batch=None)
    if not BACKENDS[candidate.backend].on_server.has_cuda_graphs:
        config = replace(config, cuda_graphs=False)
    return config


def _least(candidate: Candidate, score: str) -> float:
    return min((check.scores[score] for check in candidate.checks if score in check.scores), default=1.0)


def _advised_limit(score: str, reached: float) -> float:
    """The strictest that leaves a margin, or else the very one under which the candidate passed."""
    *stricter, loosest = _LIMITS[score]
    return next((limit for limit in stricter if 1 - reached <= _MARGIN * (1 - limit)), loosest)


def _rounded_down(score: float) -> str:
    return f"{math.floor(score * 10_000) / 10_000:g}"


def _flags(limits: Mapping[str, float]) -> str:
    return " ".join(f"--min-{score} {limit:g}" for score, limit in limits.items())
