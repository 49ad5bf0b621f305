"""The reference samples that are saved with a release, to check it wherever it is loaded later."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from repo_builder import kinds
from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Reference, StageCheck
from repo_builder.errors import BuildError, describe
from repo_builder.options import BuildOptions
from repo_builder.release.manifest import Manifest
from repo_builder.system import stored
from repo_builder.triton.client import Model

FORMAT = 3
_FILE = "reference.json"
_MOST = 32


@dataclass(frozen=True)
class Replay:
    gate: Gate

    def __call__(self, model: Model) -> StageCheck:
        return kinds.replay(self.gate, model)


def save(folder: Path, gate: Gate, record: Manifest) -> None:
    """A lower precision keeps every sample, since it may be judged by a share of them that a few would not show."""
    accepted = gate.cases(record.serving.max_batch_size)
    cases = [case for case in accepted if case.kind == "sample"]
    if record.precision == "fp32":
        cases = cases[:_MOST] + [case for case in accepted if case.kind == "batch" and case.rows <= _MOST][-2:]
    folder.mkdir()
    for case in (*cases, *gate.reference.sequences):
        CaseStore(folder).save(case, gate.store.inputs(case), gate.store.answer(case))
    kept = replace(gate.reference.with_only(cases), has_verify=False)
    stored.save(folder / _FILE, kept, kept.signature.format_version)


def load(folder: Path, record: Manifest) -> Replay:
    """The release's own gate, less the hooks, which need the model file."""
    reference = stored.load(folder / _FILE, Reference, FORMAT)
    store = CaseStore(folder)
    try:
        for case in (*reference.cases, *reference.sequences):  # now, or a damaged file would pass for a wrong answer
            store.inputs(case)
            store.answer(case)
    except Exception as error:
        raise BuildError(f"the samples in {folder} are damaged ({describe(error, 100)}). Build again.") from error
    options = replace(BuildOptions(record.model, **asdict(record.gate)), max_metric_drop=None)
    if record.precision != "fp32" and record.gate.max_metric_drop is not None:
        options = _in_place_of_the_metric(options, record)
    return Replay(replace(Gate.of(reference, store, options), advises=False).at(record.precision))


def _in_place_of_the_metric(options: BuildOptions, record: Manifest) -> BuildOptions:
    """Where only the metric judged, allow a little over twice the distance from the native answers that it passed."""
    scores = record.checks[-1].scores if record.checks else {}
    has_labels = any(not spec.dtype.startswith("float") for spec in record.signature.outputs)
    if not options.states_a_gate and "cosine" in scores:
        options = replace(options, min_cosine=max(0.0, 2 * scores["cosine"] - 1 - 1e-4))
    if options.min_top1 is None and has_labels and "top1" in scores:
        options = replace(options, min_top1=max(0.0, 2 * scores["top1"] - 1 - 0.02))
    return options
