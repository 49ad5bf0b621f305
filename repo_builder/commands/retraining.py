"""New weights in the same network need no new search: the last winner is made again, under its config."""

import logging
from dataclasses import replace

from repo_builder.commands import winner
from repo_builder.commands.candidates import CandidateMaker
from repo_builder.commands.rebuild import deciding_options
from repo_builder.domain import Candidate, Reference, ServerInfo
from repo_builder.errors import BuildError, UnavailableError
from repo_builder.options import BuildOptions
from repo_builder.release.manifest import Manifest
from repo_builder.release.promote import tools
from repo_builder.system import machine
from repo_builder.system.cache import key_of
from repo_builder.triton.overlay import Overlay

log = logging.getLogger(__name__)
#: Of the rate that the last search measured. Two runs on one kind of machine differ by less.
_CLEARLY_SLOWER = 0.75


def search_key(structure: str, references: list[Reference], options: BuildOptions, server: ServerInfo) -> str:
    """All that decides which candidate and config win, but for the values of the weights and the samples."""
    signatures = [reference.signature for reference in references]
    tensors = [[(spec.name, spec.dtype, spec.shape) for spec in (*one.inputs, *one.outputs)] for one in signatures]
    merging = [
        (one.signature.batch_limit, one.signature.kind.in_sequences, bool(one.padding), one.made_up)
        for one in references
    ]
    wishes = deciding_options(options), options.time_budget, Overlay.of(options).key
    software = server.kind, server.version, server.image, tools()
    hardware = machine.cpu_name(), server.cpus, server.device, server.gpu, server.gpus
    return key_of(structure, tensors, merging, wishes, software, hardware)[:32]


def is_retrained(last: Manifest, key: str, fingerprint: str | None, options: BuildOptions) -> bool:
    """Whether only the weights or the samples are new, and the user has asked for no search."""
    if options.retune or options.thorough or options.no_cache or options.candidate:
        return False
    if fingerprint and fingerprint == last.fingerprint:  # then it is built again for the sake of its report
        return False
    return last.search is not None and last.search.key == key


def repeat(maker: CandidateMaker, last: Manifest) -> Candidate | None:
    """The last winner, once it has passed the whole gate. None leaves the build as it was, with a note on why."""
    log.info("This is the network of release %s, so only its %s is made", last.version, last.candidate)
    progress = maker.progress
    before = progress.result
    alone = replace(maker, options=replace(maker.options, only=(last.candidate,)), plain=last.serving)
    repeated = _repeated(alone, last)
    if isinstance(repeated, Candidate):
        progress.result = replace(progress.result, search=last.search)
        progress.note(
            f"This is the same network as release {last.version}, so its winner was made again under its config, and "
            "had the whole gate. --retune searches afresh."
        )
        return repeated
    for candidate in progress.result.candidates:
        maker.checks.lab.unload(candidate)
    progress.result = before
    progress.note(f"{last.candidate}, the last winner, {repeated.rstrip('.')}, so the build searched again.")
    return None


def _repeated(alone: CandidateMaker, last: Manifest) -> Candidate | str:
    """A string says why it will not do."""
    assert last.search
    alone.make_all()
    if alone.holds_back and not alone.progress.passing:  # it may be made from a route that is held back
        alone.make_the_rest()
    search = winner.time_once(alone)
    if not search.trials.configs:
        return _why_it_failed(alone, last.candidate)
    (timed,) = search.trials.configs
    least = _CLEARLY_SLOWER * last.search.throughput
    if max(window.throughput for window in timed.windows) < least:
        search.trials.time_on_top(timed)  # other work on the machine may have disturbed it
    best = max(window.throughput for window in timed.windows)
    if best < least:
        return f"serves only {best / last.search.throughput:.0%} of the rate that it won with"
    try:
        return winner.confirm(alone, search)[0]
    except (BuildError, UnavailableError):
        return _why_it_failed(alone, last.candidate)


def _why_it_failed(maker: CandidateMaker, name: str) -> str:
    candidate = maker.progress.candidate(name)
    if not candidate:
        return "could not be made"
    if candidate.passing:
        return "misses --max-latency-ms"
    return f"{'failed' if candidate.status == 'failed' else 'was skipped'} ({candidate.reason})"
