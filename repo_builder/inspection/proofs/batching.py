"""Prove, on the native model, that merging requests changes no answer."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from repo_builder.accuracy.axes import Axis
from repo_builder.accuracy.compare import Tolerance, compare
from repo_builder.domain import count
from repo_builder.inspection.loading.samples import label_rows
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.options import BuildOptions
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Arrays, has_lists, tensors
from repo_builder.worker.forks import Lost


@dataclass(frozen=True)
class Merge:
    kind: str
    parts: tuple[Answered, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def title(self) -> str:
        titles = [part.title for part in self.parts]
        return f"a batch of {self.rows}" + (f" ({'; '.join(titles)})" if len(titles) < 3 else f" {_NOUN[self.kind]}")

    def inputs(self) -> Arrays:
        return join([part.inputs for part in self.parts])


_SECONDS, _BYTES = 15, 256 << 20  # for the largest batch
_NOUN = {"batch": "rows from the samples", "mixed": "rows from probes"}


@dataclass(frozen=True)
class Proof:
    limit: int
    words: str
    samples: Sequence[Answered]  # split by row, if batched
    merges: Sequence[Answered] = ()


def _usual_batch(options: BuildOptions) -> int:
    """The search may raise the maximum batch, but no further than the clients could fill it."""
    return max(options.max_batch, min(options.clients, 4 * options.max_batch))


def largest_batch(study: NativeAnswers, options: BuildOptions) -> int:
    """Towards --batch-limit, as far as the native model can answer such batches here, and the build can keep them."""
    if not options.batch_limit or options.objective == "latency":
        return _usual_batch(options)
    limit = max(options.max_batch, min(options.batch_limit, options.concurrency or options.batch_limit))
    seconds = options.step_timeout / 8 if "batch_limit" in options.stated else _SECONDS
    items = [sample for sample in study.samples if sample.rows]
    row = max((sum(a.nbytes for a in (*s.inputs.values(), *s.answer.values())) / s.rows for s in items), default=0)
    while limit > _usual_batch(options) and (limit * study.row_seconds > seconds or limit * row > _BYTES):
        limit = max(_usual_batch(options), 1 << (limit - 1).bit_length() - 1)
    return limit


def prove_batching(
    study: NativeAnswers,
    tried: Sequence[Answered],
    rows: Axis | None,
    scalars: set[str],
    options: BuildOptions,
    ceiling: int,
) -> Proof:
    def refuse(reason: str, merges: Sequence[Answered] = ()) -> Proof:
        return Proof(0, reason, study.samples, merges)

    if options.unbatched:
        return refuse(options.unbatched)
    if study.random_outputs:
        return refuse("the model disagrees with itself, so merging cannot be shown to be safe")
    if has_lists(study.native.layout["call"]):
        return refuse("it takes a list of any length, whose tensors have no batch axis")
    if rows is None:
        names = list(study.samples[0].inputs)
        if scalars:
            return refuse(f"{min(scalars)} is a scalar, so it has no batch axis")
        return refuse(f"the model does not take other sizes on a shared axis 0 of {', '.join(names)}")
    flat = [node["name"] for _, node in tensors(study.native.layout["result"]) if node["rank"] == 0]
    if (
        fault := f"{flat[0]} is a scalar, so it has no batch axis"
        if flat
        else row_count_fault([*study.samples, *tried])
    ):
        return refuse(fault)

    # Apart: rows and pieces of the samples must get the answers that they got within them.
    samples: list[Answered] = []
    singles: list[Answered] = []
    for sample in (sample for sample in study.samples if sample.rows):
        pieces = _split(study, sample, options.max_batch, limit=sample.rows)
        ones = _split(study, sample, 1, limit=8) if len(singles) < 16 or sample.rows == 1 else []
        if isinstance(pieces, str) or isinstance(ones, str):
            return refuse(pieces if isinstance(pieces, str) else str(ones))
        samples += pieces
        singles += ones

    # Together: batches of them, and of the probes, must get the answers of their parts.
    top, usual = options.max_batch, min(ceiling, _usual_batch(options))
    every = range(1, min(usual, 64) + 1 if study.thorough else min(top, 16) + 1)
    sizes = sorted({*every, *options.batch_sizes, max(1, top - 1), 2, (top + usual) // 2, usual, ceiling})
    sizes += [1 << power for power in range(usual.bit_length(), ceiling.bit_length())]
    sizes = sorted({*sizes, *(item.rows for item in tried if item.rows <= ceiling)} - {0})
    merges = list(plan_merges(singles, tried, sizes, top, study.thorough))
    inputs = [merge.inputs() for merge in merges]
    merged, limit, reason = [], ceiling, None
    timeout = max(study.runner.timeout, min(options.step_timeout / 2, 10 * ceiling * study.row_seconds))
    answers = replace(study, runner=replace(study.runner, timeout=timeout)).ask(inputs)
    for merge, joined, whole in zip(merges, inputs, answers, strict=True):
        fault = merge_fault(merge.title, whole, merge.parts, study.tolerance, {})
        if not isinstance(whole, Lost):
            noise = {name: max(part.noise[name] for part in merge.parts) for name in whole}
            item = Answered(merge.kind, merge.title, joined, whole, noise)
            fault = fault or row_count_fault([item])
            if not any(part.kind in options.skip_probes for part in merge.parts):
                merged.append(item)
        if isinstance(whole, Lost) and merge.rows > max(2, usual):
            limit = min(limit, max(size for size in sizes if size < merge.rows))
        elif fault and merge.rows > max(2, top):
            limit = top
        else:
            reason = reason or fault
    if reason:
        return refuse(reason, study.stable(study.with_noise([item for item in merged if item.rows <= top])))
    words = (
        f"{count(len(merges), 'batch')} of up to {limit} rows, from samples and probes, matched their parts run apart"
    )
    return Proof(limit, words, samples, [item for item in merged if item.rows <= limit])


def _split(study: NativeAnswers, sample: Answered, size: int, limit: int) -> list[Answered] | str:
    """The sample's first `limit` rows in pieces of `size`, or why they cannot be run apart."""
    if sample.rows <= size:
        return [sample]
    spans = [(start, min(start + size, sample.rows)) for start in range(0, min(limit, sample.rows), size)]
    inputs = [take_rows(sample.inputs, *span) for span in spans]
    pieces = []
    for (start, stop), part, answer in zip(spans, inputs, study.ask(inputs), strict=True):
        title = (f"row {start}" if stop == start + 1 else f"rows {start} to {stop - 1}") + f" of {sample.title}"
        if isinstance(answer, Lost):
            return f"the model rejects {title} alone ({answer.reason})"
        pieces.append(
            Answered("sample", title, part, answer, sample.noise, label_rows(sample.label, sample.rows, start, stop))
        )
    fault = row_count_fault(pieces) or merge_fault(sample.title, sample.answer, pieces, study.tolerance, sample.noise)
    return fault or pieces


def _by_shape(items: Sequence[Answered]) -> list[list[Answered]]:
    """Group what Triton could merge, largest group first."""
    groups: dict[tuple[object, ...], list[Answered]] = {}
    for item in items:
        groups.setdefault(tuple((name, array.shape[1:]) for name, array in item.inputs.items()), []).append(item)
    return sorted(groups.values(), key=len, reverse=True)


def plan_merges(
    rows: Sequence[Answered], probes: Sequence[Answered], sizes: Sequence[int], max_batch: int, thorough: bool
) -> Iterator[Merge]:
    """Batches of single sample `rows` in each of `sizes`, and batches that mix the probes with them."""
    groups = [itertools.cycle(group) for group in _by_shape(rows)]
    for size, group in zip(sizes, itertools.cycle(groups)):
        yield Merge("batch", tuple(itertools.islice(group, size)))
    lengths = itertools.cycle(range(max(2, max_batch), 1, -1))
    shuffler = random.Random(0)
    for members in _by_shape([*rows, *probes]):
        plain = [item for item in members if item.kind == "sample"]
        odd = [item for item in members if item.kind != "sample" and item.rows < max(2, max_batch)]
        if thorough:  # each beside one ordinary row, which nothing else in the batch can mask
            for number, probe in enumerate(odd):
                partner = (plain or odd)[(number + 1) % len(plain or odd)]
                if probe.rows + partner.rows <= max(2, max_batch):
                    yield Merge("mixed", (probe, partner) if number % 2 else (partner, probe))
        shuffler.shuffle(odd)
        while odd:
            parts, room = plain[:1], next(lengths) - len(plain[:1])
            while odd and (odd[-1].rows <= room or not any(part.kind != "sample" for part in parts)):
                room -= odd[-1].rows
                parts = [*parts, odd.pop()]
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
