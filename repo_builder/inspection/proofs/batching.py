"""Prove, on the native model, that merging requests changes no answer."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from repo_builder.accuracy.axes import Axis
from repo_builder.accuracy.compare import Tolerance, compare
from repo_builder.domain import count
from repo_builder.inspection.loading.samples import label_rows
from repo_builder.inspection.probing import refused
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.options import BuildOptions
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, has_lists, tensors
from repo_builder.worker.forks import Lost

# What the largest batch may take, at most.
_SECONDS = 15
_BYTES = 256 << 20
_UNASKED_SECONDS = 2  # for one beyond --batch-sizes. So long a call gains nothing from more rows.
_NOUN = {"batch": "rows from the samples", "mixed": "rows from probes"}


@dataclass(frozen=True)
class Merge:
    """Requests that Triton could join into one batch."""

    kind: str
    parts: tuple[Answered, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def title(self) -> str:
        if len(self.parts) < 3:
            return f"a batch of {self.rows} ({'; '.join(part.title for part in self.parts)})"
        return f"a batch of {self.rows} {_NOUN[self.kind]}"

    def inputs(self) -> Arrays:
        return join([part.inputs for part in self.parts])


@dataclass(frozen=True)
class Wanted:
    """What the options ask of batching."""

    sizes: tuple[int, ...]  # of --batch-sizes. The largest must work, or nothing is batched.
    usual: int  # the search may raise the maximum batch, but no further than the clients could fill it
    most: int | None  # or towards this, with --batch-limit
    most_seconds: float  # that the native model may take for such a batch
    step_timeout: float
    skipped_probes: tuple[str, ...]
    refusal: str  # why the model may not be batched, whatever it allows

    @classmethod
    def of(cls, options: BuildOptions) -> "Wanted":
        most = None
        if options.batch_limit and options.objective != "latency":
            most = max(options.max_batch, min(options.batch_limit, options.concurrency or options.batch_limit))
        most_seconds: float = _SECONDS
        if "batch_limit" in options.stated:  # the user has asked for it, and so will wait
            most_seconds = options.step_timeout / 8
        return cls(
            sizes=options.batch_sizes,
            usual=max(options.max_batch, min(options.clients, 4 * options.max_batch)),
            most=most,
            most_seconds=most_seconds,
            step_timeout=options.step_timeout,
            skipped_probes=options.skip_probes,
            refusal=options.unbatched,
        )

    @property
    def max_batch(self) -> int:
        return max(self.sizes)


@dataclass(frozen=True)
class Proof:
    limit: int  # the most rows in a batch; 0 if the model cannot be batched
    words: str  # the evidence, or why there is none
    samples: Sequence[Answered]  # split by row, if batched
    merges: Sequence[Answered] = ()


class _Inseparable(Exception):
    """Why a sample's rows cannot be run apart."""


def largest_batch(answers: NativeAnswers, wanted: Wanted) -> int:
    """Beyond --batch-sizes, as far as the native model answers such batches in time, and the build can keep them."""
    if wanted.most is None:
        if answers.thorough and answers.is_slow:  # it is not tried at every larger size, so it is given none
            return wanted.max_batch
        affordable = int(_UNASKED_SECONDS / max(answers.row_seconds, 1e-9))
        return max(wanted.max_batch, min(wanted.usual, affordable))
    row_bytes = max((_bytes(sample) / sample.rows for sample in answers.samples if sample.rows), default=0)
    limit = wanted.most
    while limit > wanted.usual and (limit * answers.row_seconds > wanted.most_seconds or limit * row_bytes > _BYTES):
        next_power_below = 2 ** ((limit - 1).bit_length() - 1)
        limit = max(wanted.usual, next_power_below)
    return limit


def _bytes(item: Answered) -> int:
    return sum(array.nbytes for array in (*item.inputs.values(), *item.answer.values()))


def prove_batching(
    answers: NativeAnswers,
    tried: Sequence[Answered],
    rows: Axis | None,
    scalars: set[str],
    wanted: Wanted,
    ceiling: int,
) -> Proof:
    """Rows must get the same answers apart as within their samples, and together as apart, up to `ceiling` of them."""
    if obstacle := wanted.refusal or _obstacle(answers, tried, rows, scalars):
        return Proof(0, obstacle, answers.samples)
    try:
        samples, singles = _run_apart(answers, wanted.max_batch)
    except _Inseparable as error:
        return Proof(0, str(error), answers.samples)

    sizes = _batch_sizes(wanted, ceiling, tried, answers.sweeps)
    merges = list(plan_merges(singles, tried, sizes, wanted.max_batch, answers.sweeps))
    outcomes = _run_together(answers, merges, wanted, ceiling)
    limit, fault = _limit(outcomes, sizes, wanted, ceiling)
    merged = [
        outcome.answered
        for outcome in outcomes
        if outcome.answered and not any(part.kind in wanted.skipped_probes for part in outcome.merge.parts)
    ]
    fault = fault or _refusal_hidden(answers, singles, wanted.max_batch)
    if fault:  # one request may still hold several rows, so these stay as cases
        requests = [item for item in merged if item.rows <= wanted.max_batch]
        return Proof(0, fault, answers.samples, answers.stable(answers.with_noise(requests)))
    batches = count(len(merges), "batch")
    words = f"{batches} of up to {limit} rows, from samples and probes, matched their parts run apart"
    return Proof(limit, words, samples, [item for item in merged if item.rows <= limit])


def _obstacle(answers: NativeAnswers, tried: Sequence[Answered], rows: Axis | None, scalars: set[str]) -> str | None:
    """Why batching is out of the question, from what is known without another call."""
    layout = answers.native.layout
    if answers.random_outputs:
        return "the model disagrees with itself, so merging cannot be shown to be safe"
    if has_lists(layout["call"]):
        return "it takes a list of any length, whose tensors have no batch axis"
    if rows is None and scalars:
        return f"{min(scalars)} is a scalar, so it has no batch axis"
    if rows is None:
        return f"the model does not take other sizes on a shared axis 0 of {', '.join(answers.samples[0].inputs)}"
    for _, node in tensors(layout["result"]):
        if node["rank"] == 0:
            return f"{node['name']} is a scalar, so it has no batch axis"
    return row_count_fault([*answers.samples, *tried])


def _run_apart(answers: NativeAnswers, max_batch: int) -> tuple[list[Answered], list[Answered]]:
    """The samples in pieces that fit a request, and some single rows of them."""
    pieces: list[Answered] = []
    singles: list[Answered] = []
    for sample in answers.samples:
        if not sample.rows:
            continue
        pieces += _split(answers, sample, max_batch, limit=sample.rows)
        if len(singles) < 16 or sample.rows == 1:
            singles += _split(answers, sample, 1, limit=8)
    return pieces, singles


def _split(answers: NativeAnswers, sample: Answered, size: int, limit: int) -> list[Answered]:
    """The sample's first `limit` rows in pieces of `size`, each of which gets the answer that it got within it."""
    if sample.rows <= size:
        return [sample]
    spans = [(start, min(start + size, sample.rows)) for start in range(0, min(limit, sample.rows), size)]
    inputs = [take_rows(sample.inputs, *span) for span in spans]
    pieces = []
    for (start, stop), part, answer in zip(spans, inputs, answers.ask(inputs), strict=True):
        which = f"row {start}" if stop == start + 1 else f"rows {start} to {stop - 1}"
        title = f"{which} of {sample.title}"
        if isinstance(answer, Lost):
            raise _Inseparable(f"the model rejects {title} alone ({answer.reason})")
        label = label_rows(sample.label, sample.rows, start, stop)
        pieces.append(Answered("sample", title, part, answer, sample.noise, label))
    fault = row_count_fault(pieces) or merge_fault(sample.title, sample.answer, pieces, answers.tolerance, sample.noise)
    if fault:
        raise _Inseparable(fault)
    return pieces


def _batch_sizes(wanted: Wanted, ceiling: int, tried: Sequence[Answered], thorough: bool) -> list[int]:
    """Every small size, those around the stated ones, the powers of two beyond, and those that a probe has."""
    usual = min(ceiling, wanted.usual)
    every_size_to = min(usual, 64) if thorough else min(wanted.max_batch, 16)
    sizes = {*range(1, every_size_to + 1), *wanted.sizes}
    sizes |= {2, max(1, wanted.max_batch - 1), (wanted.max_batch + usual) // 2, usual, ceiling}
    sizes |= {2**power for power in range(usual.bit_length(), ceiling.bit_length())}
    sizes |= {item.rows for item in tried if item.rows <= ceiling}
    return sorted(sizes - {0})


@dataclass(frozen=True)
class _Outcome:
    merge: Merge
    answered: Answered | None  # None if the model gave no answer
    fault: str | None


def _run_together(answers: NativeAnswers, merges: Sequence[Merge], wanted: Wanted, ceiling: int) -> list[_Outcome]:
    timeout = max(answers.runner.timeout, min(wanted.step_timeout / 2, 10 * ceiling * answers.row_seconds))
    patient = replace(answers, runner=replace(answers.runner, timeout=timeout))
    inputs = [merge.inputs() for merge in merges]
    outcomes = []
    for merge, joined, answer in zip(merges, inputs, patient.ask(inputs), strict=True):
        fault = merge_fault(merge.title, answer, merge.parts, answers.tolerance, {})
        if isinstance(answer, Lost):
            outcomes.append(_Outcome(merge, None, fault))
            continue
        noise = {name: max(part.noise[name] for part in merge.parts) for name in answer}
        answered = Answered(merge.kind, merge.title, joined, answer, noise)
        outcomes.append(_Outcome(merge, answered, fault or row_count_fault([answered])))
    return outcomes


def _limit(outcomes: Sequence[_Outcome], sizes: Sequence[int], wanted: Wanted, ceiling: int) -> tuple[int, str | None]:
    """The most rows that may be merged, and the first fault that rules out batching altogether.

    A fault beyond the stated batch sizes only keeps the search from going there.
    """
    usual = min(ceiling, wanted.usual)
    limit = ceiling
    first_fault = None
    for outcome in outcomes:
        rows = outcome.merge.rows
        if not outcome.answered and rows > max(2, usual):
            limit = min(limit, max(size for size in sizes if size < rows))
        elif outcome.fault and rows > max(2, wanted.max_batch):
            limit = wanted.max_batch
        else:
            first_fault = first_fault or outcome.fault
    return limit, first_fault


def _refusal_hidden(answers: NativeAnswers, singles: Sequence[Answered], max_batch: int) -> str | None:
    """A test of the whole batch, such as `assert mask.any()`, lets a bad request through in good company."""
    partners = {_row_shapes(single.inputs): single for single in singles}
    merges = {}
    for item in refused.telling(answers.refused, thorough=answers.thorough):
        inputs = item.probe.inputs
        partner = partners.get(_row_shapes(inputs))
        if partner and 0 < (shared_rows(inputs) or 0) < max_batch:
            merges[item.probe.title] = join([partner.inputs, inputs])
    for title, answer in zip(merges, answers.ask(list(merges.values())), strict=True):
        if not isinstance(answer, Lost):
            return f"rows affect each other: the model refuses {title} alone, and answers it beside another row"
    return None


def _row_shapes(inputs: Arrays) -> tuple[object, ...]:
    return tuple((name, array.shape[1:]) for name, array in inputs.items())


def _by_shape(items: Sequence[Answered]) -> list[list[Answered]]:
    """Group what Triton could merge, largest group first."""
    groups: dict[tuple[object, ...], list[Answered]] = {}
    for item in items:
        groups.setdefault(_row_shapes(item.inputs), []).append(item)
    return sorted(groups.values(), key=len, reverse=True)


def plan_merges(
    rows: Sequence[Answered], probes: Sequence[Answered], sizes: Sequence[int], max_batch: int, thorough: bool
) -> Iterator[Merge]:
    """Batches of single sample `rows` in each of `sizes`, and batches that mix the probes with them."""
    groups = [itertools.cycle(group) for group in _by_shape(rows)]
    for size, group in zip(sizes, itertools.cycle(groups)):
        yield Merge("batch", tuple(itertools.islice(group, size)))
    most_rows = max(2, max_batch)
    mixed_sizes = itertools.cycle(range(most_rows, 1, -1))
    shuffler = random.Random(0)
    for members in _by_shape([*rows, *probes]):
        ordinary = [item for item in members if item.kind == "sample"]
        odd = [item for item in members if item.kind != "sample" and item.rows < most_rows]
        if thorough:
            yield from _in_pairs(odd, ordinary or odd, most_rows)
        yield from _in_crowds(odd, ordinary[:1], mixed_sizes, shuffler)


def _in_pairs(probes: Sequence[Answered], partners: Sequence[Answered], most_rows: int) -> Iterator[Merge]:
    """Each probe beside one other row, so that nothing else in the batch can mask its effect."""
    for number, probe in enumerate(probes):
        partner = partners[(number + 1) % len(partners)]
        if probe.rows + partner.rows <= most_rows:
            yield Merge("mixed", (probe, partner) if number % 2 else (partner, probe))


def _in_crowds(
    probes: Sequence[Answered], ordinary: Sequence[Answered], sizes: Iterator[int], shuffler: random.Random
) -> Iterator[Merge]:
    """All the probes, shuffled into batches of these sizes, each with the `ordinary` rows and one probe at least."""
    waiting = list(probes)
    shuffler.shuffle(waiting)
    while waiting:
        parts = [*ordinary, waiting.pop()]
        room = next(sizes) - len(ordinary) - parts[-1].rows
        while waiting and waiting[-1].rows <= room:
            room -= waiting[-1].rows
            parts.append(waiting.pop())
        if len(parts) > 1:
            yield Merge("mixed", tuple(shuffler.sample(parts, len(parts))))


def row_count_fault(items: Sequence[Answered]) -> str | None:
    """Triton splits each output by the requests' row counts, and drops surplus rows without a word."""
    for item in items:
        for name, array in item.answer.items():
            if len(array) != item.rows:
                return (
                    f"axis 0 of {name} is not the batch: it has size {len(array)} for the {item.rows}-row {item.title}"
                )
    return None


def merge_fault(
    title: str, whole: Arrays | Lost, parts: Sequence[Answered], tolerance: Tolerance, noise: dict[str, float]
) -> str | None:
    """How the answer to a batch differs from the answers to its leading `parts`, run apart."""
    if isinstance(whole, Lost):
        return f"the model rejects {title}, though it accepts the parts ({whole.reason})"
    start = 0
    for part in parts:
        for name, want in part.answer.items():
            got = whole[name][start : start + part.rows]
            moved = max(part.noise.get(name, 0.0), noise.get(name, 0.0))
            if fault := compare(name, got, want, tolerance.allowance(name, want, moved)).fault:
                return f"rows affect each other: {part.title} gets another answer within {title}: {fault}"
        start += part.rows
    return None
