"""A build's result, for the terminal."""

from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from repo_builder.cli import terminal
from repo_builder.cli.quoting import command, short
from repo_builder.domain import BuildResult, Candidate, count, is_native
from repo_builder.errors import brief
from repo_builder.report import words

_STYLES = {"promoted": "bold green", "passed": "green", "failed": "red", "skipped": "dim"}
_STYLES |= {"unchanged": "dim", "unchecked": "yellow"}


def show(result: BuildResult, console: Console) -> None:
    """The verdict comes last, where the eye lands."""
    if len(result.models) > 1 or (result.models and not result.reference):
        _show_adoption(result, console)
        return
    candidates = words.ranked(result)
    if candidates:
        console.print()
        console.print(_table(candidates, result))
    if baseline := words.baseline(result):
        terminal.paragraph(console, baseline)
    _show_paragraphs([(f"{candidate.name}: ", _remark(candidate, result)) for candidate in candidates], console)
    _show_paragraphs([("", note) for note in result.notes], console)
    if result.config_difference:
        console.print()
        console.print(Text(result.config_difference), soft_wrap=True)
    if candidates or result.report:
        console.print()
    _show_verdict(result, console)
    _show_next_steps(result, console)


def _show_adoption(result: BuildResult, console: Console) -> None:
    """Of several models, or of one that is kept as written. Each one's candidates are in its report."""
    for model in result.models:
        _show_paragraphs([(f"{model.model}: ", note) for note in model.notes], console)
    said = {note for model in result.models for note in model.notes}
    _show_paragraphs([("", note) for note in result.notes if note not in said], console)
    show_project(list(result.models), console)
    console.print()
    for model in result.models:
        if model.requires:
            terminal.paragraph(console, f"{model.model} calls {', '.join(model.requires)}.")
    if unchecked := [model.model for model in result.models if model.status == "unchecked"]:
        terminal.paragraph(console, f"Carried over, and NOT CHECKED: {', '.join(unchecked)}.", style="yellow")
    built = [model for model in result.models if model.report and not model.error]
    if caveat := next(filter(None, map(words.server_caveat, built)), None):
        terminal.paragraph(console, caveat, style="yellow", wrap=console.is_terminal)
    for model in built:
        assert model.report
        console.print(f"Report: {short(model.report)}", soft_wrap=True)
    if any(model.version for model in result.models):
        console.print(f"Next: {command('build-repo', 'serve', result.repository)}", soft_wrap=True)


def show_project(results: list[BuildResult], console: Console) -> None:
    columns = Column("model", overflow="fold"), Column("status", no_wrap=True), Column("candidate", overflow="fold")
    table = terminal.table(*columns, figures=("version", "a second", "speed-up"), collapse_padding=True)
    console.print()
    for result in results:
        version = str(result.version or "-")
        best = words.chosen(result)
        if best and not result.error:
            figures = words.rate(best.throughput), words.times(result.speedup(best))
            table.add_row(result.model, _status(result), best.name, version, *figures)
        else:
            table.add_row(result.model, _status(result), "-", version, "-", "-")
        if result.error:
            message = brief(result.error, 600)
            if result.report:
                message += f" Its report: {short(result.report)}"
            terminal.paragraph(console, message, label=f"{result.model}: ")
    console.print(table)


def show_sweep(result: BuildResult, console: Console) -> None:
    """What `compare` measured."""
    assert result.sweep
    points = result.sweep.points
    native_names = {candidate.name for candidate in result.candidates if is_native(candidate.backend)}
    native_rates = {point.concurrency: point.throughput for point in points if point.candidate in native_names}
    counts_tokens = result.kind.counts_tokens
    table = terminal.table(
        "candidate", figures=("clients", result.kind.rate_unit, *result.kind.latency_labels, "speed-up")
    )
    for point in points:
        name = point.candidate
        if name in native_names:
            name += " (native)"
        values = [point.throughput, point.p50_ms, point.p99_ms]
        figures = [words.tenths(value) for value in values]
        if counts_tokens:
            figures.append(words.tenths(point.between_tokens_ms))
        speedup = None
        if point.concurrency in native_rates:
            speedup = point.throughput / native_rates[point.concurrency]
        table.add_row(name, str(point.concurrency), *figures, words.times(speedup))
    console.print(table)
    for note in result.sweep.notes:
        console.print(note, soft_wrap=True)
    if result.sweep.folder and result.kind.has_perf_analyzer:
        console.print(f"CSV files: {short(result.sweep.folder)}", soft_wrap=True)
    if result.report:
        console.print(f"Report: {short(result.report)}", soft_wrap=True)


def _status(result: BuildResult) -> Text:
    return Text(result.status, _STYLES[result.status])


def _table(candidates: list[Candidate], result: BuildResult) -> Table:
    columns = Column("candidate", overflow="fold"), Column("status", no_wrap=True)
    counts_tokens = result.kind.counts_tokens
    headings = ("tokens/s", "first p99 ms", "between ms") if counts_tokens else ("error", "samples/s", "p99 ms")
    table = terminal.table(*columns, figures=(*headings, "speed-up"), collapse_padding=True)
    for candidate in candidates:
        figures = [words.rate(candidate.throughput), words.ms(candidate.p99_ms)]
        if counts_tokens:
            figures.append(words.ms(candidate.trial.between_tokens_ms if candidate.trial else None))
        else:
            figures.insert(0, words.error(candidate.max_abs_error))
        status = Text(candidate.outcome, _STYLES[candidate.status])
        table.add_row(candidate.name, status, *figures, words.times(result.speedup(candidate)))
    return table


def _show_paragraphs(labelled: list[tuple[str, str]], console: Console) -> None:
    labelled = [(label, text) for label, text in labelled if text]
    if labelled:
        console.print()
    for label, text in labelled:
        terminal.paragraph(console, brief(text, 600), label=label)


def _show_next_steps(result: BuildResult, console: Console) -> None:
    if result.folder and any(candidate.status == "failed" for candidate in result.candidates):
        console.print(f"Logs: {short(result.folder / 'candidates')}/*/log.txt", soft_wrap=True)
    if result.report:
        console.print(f"Report: {short(result.report)}", soft_wrap=True)
    if not result.promoted:
        return
    if result.perf_analyzer:
        console.print("To measure it while it is served:")
        with_paths = [Path(word) if Path(word).is_absolute() else word for word in result.perf_analyzer]
        terminal.long_command(console, with_paths)
    console.print(f"Next: {command('build-repo', 'serve', result.repository)}", soft_wrap=True)


def _remark(candidate: Candidate, result: BuildResult) -> str:
    reason = f"[{candidate.stage}] {candidate.reason}" if candidate.stage else candidate.reason
    return "; ".join(part.rstrip(".") for part in (reason, words.precision_facts(candidate, result.options)) if part)


def _show_verdict(result: BuildResult, console: Console) -> None:
    if (winner := result.winner) and winner.trial:
        where = short(result.repository / result.model)
        if result.unchanged:
            verdict = f"Unchanged: {winner.name} stays in {where} as {words.promoted_as(result)}."
        else:
            verdict = f"Promoted {winner.name} to {where} as {words.promoted_as(result)}."
        console.print(verdict, style="bold", soft_wrap=True)
        terminal.paragraph(console, f"  {winner.trial.config_in_words}; {count(winner.trial.clients, 'client')}")
    if result.server_info and any(candidate.checks for candidate in result.candidates):
        server = result.server_info
        terminal.paragraph(console, f"Checked by {words.checked_by(server)} on {words.hardware(server)}.")
    if caveat := words.server_caveat(result):
        terminal.paragraph(console, caveat, style="yellow", wrap=console.is_terminal)  # in a log it stays one line
