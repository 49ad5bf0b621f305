"""Open a package, so that what another machine built is checked, measured and promoted on this one."""

import re
import zipfile
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from repo_builder.accuracy.cases import CaseStore
from repo_builder.backends import BACKENDS
from repo_builder.commands import archive
from repo_builder.commands.archive import Archive, refusal
from repo_builder.domain import BuildResult, Candidate, Reference
from repo_builder.errors import UsageError, brief, describe
from repo_builder.options import OPTIONS, BuildOptions, make_options
from repo_builder.options.values import check_name, flag
from repo_builder.sources import SOURCES
from repo_builder.system import stored

CARRIED_OPTIONS = [name for name, option in OPTIONS.items() if option.packed]


def home_of(candidate: Candidate) -> str:
    """Its folder within a package."""
    return f"candidates/{candidate.name}/files"


def model_name(path: Path) -> str:
    with archive.opened(path) as package:
        return str(package.index.get("model"))


def unpack(path: Path, folder: Path, options: BuildOptions) -> BuildResult:
    """The packed build with its files in `folder`, its candidates yet to be served, and its options under ours."""
    refuse_flags_that_need_the_model(options)
    with archive.opened(path) as package:
        packed = _read_result(package, folder)
        assert packed.reference and packed.options  # noqa: PT018
        if packed.chain and not options.trust_code:
            raise UsageError(f"{path} has Python stages around its model. To run their code, pass --trust-code.")
        references = _references(packed)
        options, notes = _options(packed.options, references, options)
        candidates = [_offered(c, package, options, folder) for c in packed.candidates if c.artifact]
        _extract(package, candidates, folder, with_stages=bool(packed.chain))
    left_out = {*options.skip_probes} - {*packed.options.skip_probes}

    def usable(reference: Reference, *, inner: bool = False) -> Reference:
        _check_cases(path, reference, CaseStore.of(folder, inner=inner))
        cases = tuple(case for case in reference.cases if not (left_out and case.kind in {*left_out, "mixed"}))
        return replace(reference, cases=cases, has_verify=False)

    return BuildResult(
        packed.model,
        options.output,
        candidates=(*candidates, *_absent(candidates, options)),
        notes=(*packed.reference.notes, *notes),
        options=options,
        labels=packed.labels,
        reference=usable(packed.reference),
        chain=packed.chain and replace(packed.chain, reference=usable(packed.chain.reference, inner=True)),
    )


def refuse_flags_that_need_the_model(options: BuildOptions) -> None:
    for name, option in OPTIONS.items():
        value = getattr(options, name)
        is_given = name in options.stated or value != getattr(BuildOptions, name, None)
        if option.needs_model and is_given and value not in (None, ()) and value is not False:
            raise UsageError(f"{flag(name)} needs the model file, so it does not go with --package. Leave it out.")


def _extract(package: Archive, candidates: list[Candidate], folder: Path, *, with_stages: bool) -> None:
    """Only what will be used comes out."""
    wanted = [f"{home_of(candidate)}/" for candidate in candidates if candidate.artifact]
    if not wanted:
        reasons = "; ".join(f"{candidate.name} {candidate.reason}" for candidate in candidates)
        raise UsageError(f"{package.path} has no candidate to try: {reasons or 'it is empty'}.")
    wanted.append("cases/")
    if with_stages:
        wanted.append("chain/")
    package.extract([name for name in package.names if name.startswith(tuple(wanted))], folder)


def _references(result: BuildResult) -> list[Reference]:
    """From end to end and, for an ensemble, of the model inside."""
    return [reference for reference in (result.reference, result.chain and result.chain.reference) if reference]


def _read_result(package: Archive, folder: Path) -> BuildResult:
    def relocate(path: Path) -> Path:
        if path != Path() and not archive.stays_inside(path.as_posix()):
            raise refusal(package.path, f"the path {brief(str(path), 100)!r} leaves its folder")
        return folder / path

    try:
        result = TypeAdapter(BuildResult).validate_python(package.index.get("result"))
    except ValueError as error:
        raise refusal(package.path, f"its results cannot be read ({brief(str(error), 120)})") from None
    if not (result.reference and result.options and all(reference.samples for reference in _references(result))):
        raise refusal(package.path, "it has no samples")
    cases = [case for reference in _references(result) for case in reference.all_cases]
    for name in (*(case.id for case in cases), *(candidate.name for candidate in result.candidates)):
        try:
            check_name(name)  # these become file names
        except UsageError:
            raise refusal(package.path, f"the path {brief(name, 100)!r} leaves its folder") from None
    if unknown := {candidate.backend for candidate in result.candidates if candidate.artifact} - BACKENDS.keys():
        raise refusal(package.path, f"it has the unknown backend {brief(min(unknown), 40)!r}")
    if unknown := {reference.source for reference in _references(result)} - SOURCES.keys():
        raise refusal(package.path, f"it has the unknown source {brief(min(unknown), 40)!r}")
    return stored.with_paths(result, relocate)


def _options(packed: BuildOptions, references: list[Reference], given: BuildOptions) -> tuple[BuildOptions, list[str]]:
    """What the command line does not state is as it was in the packed build."""
    values = {name: getattr(packed, name) for name in CARRIED_OPTIONS if name not in given.stated}
    checked = make_options({**values, "name": given.name})
    options = replace(given, **{name: getattr(checked, name) for name in values if name != "max_metric_drop"})
    limit = min(reference.signature.batch_limit for reference in references)
    if limit and options.max_batch > max(limit, packed.max_batch):
        raise UsageError(f"the package has answers for batches of up to {limit}. Lower --batch-sizes, or pack anew.")
    hooks = []
    if any(reference.has_verify for reference in references):
        hooks.append("verify function")
    if packed.max_metric_drop is not None:
        hooks.append("metric")
    notes = [
        f"The model's {hook} passed the packed candidates, and is not run again without its file." for hook in hooks
    ]
    return options, notes


def _offered(candidate: Candidate, package: Archive, options: BuildOptions, folder: Path) -> Candidate:
    """The candidate as one that has yet to meet this machine's server, or skipped."""
    assert candidate.artifact
    home = f"{home_of(candidate)}/"
    skipped = Candidate(candidate.name, candidate.backend, candidate.precision, "skipped")
    names = [name.removeprefix(home) for name in package.names if name.startswith(home)]
    artifact = replace(candidate.artifact, folder=folder / home)
    packaging = BACKENDS[candidate.backend].packaging
    is_only_data = not packaging.runs_code and all(re.fullmatch(packaging.data_files, name) for name in names)
    if not (is_only_data or options.trust_code):
        return replace(skipped, reason="runs code from the package, which needs --trust-code")
    if candidate.precision != "fp32" and not options.states_a_gate and "metric_drop" in _scores(candidate):
        return replace(skipped, reason="was judged by the model's metric; --min-cosine or --min-top1 can judge it here")
    if not _asked_for(candidate, options):
        return replace(skipped, reason="not asked for; others may start from it", artifact=artifact)
    checks = tuple(check for check in candidate.checks if check.stage not in ("served", "ensemble"))
    return replace(candidate, status="passed", reason=None, artifact=artifact, checks=checks, trial=None, trials=())


def _absent(candidates: list[Candidate], options: BuildOptions) -> list[Candidate]:
    """The backends that the package has nothing for, and that cannot be made from another's artifact."""
    if options.only:
        return []
    return [
        Candidate(f"{name}-fp32", name, "fp32", "skipped", reason="is not in the package")
        for name in options.backends or BACKENDS
        if all(candidate.backend != name for candidate in candidates)
        and (options.backends or BACKENDS[name].making.listed)
        and all(route.start.starts_from in (None, name) for route in BACKENDS[name].making.derived)
    ]


def _scores(candidate: Candidate) -> set[str]:
    return {score for check in candidate.checks for score in check.scores}


def _asked_for(candidate: Candidate, options: BuildOptions) -> bool:
    if options.backends and candidate.backend not in options.backends:
        return False
    if options.only:
        return candidate.name in options.only
    return not options.precisions or candidate.precision in options.precisions


def _check_cases(path: Path, reference: Reference, store: CaseStore) -> None:
    """Now, or a bad file would pass for a wrong answer."""
    try:
        refuse_bombs(store.folder)
        for case in reference.all_cases:
            store.inputs(case)
            store.answer(case)
    except Exception as error:
        raise refusal(path, f"its cases cannot be read ({describe(error, 120)})") from None


def refuse_bombs(folder: Path) -> None:
    """Each file of arrays is a ZIP file itself, and could be a bomb of its own."""
    for file in folder.glob("*.npz"):
        with zipfile.ZipFile(file) as arrays:
            if sum(entry.file_size for entry in arrays.infolist()) > file.stat().st_size:
                raise ValueError(f"{file.name} unpacks to over the limit of its own size")
