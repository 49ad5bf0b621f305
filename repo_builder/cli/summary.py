"""A build's result, for the terminal and for --json."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from repo_builder.cli import terminal
from repo_builder.cli.output import command, short
from repo_builder.domain import BuildResult, Candidate, Trial, count
from repo_builder.errors import brief
from repo_builder.report import words
from repo_builder.system import stored

_STYLES = {"promoted": "bold green", "passed": "green", "failed": "red", "skipped": "dim"}


def as_json(result: BuildResult) -> dict[str, Any]:
    plain = ("model", "version", "promoted", "chosen", "unchanged", "max_batch_size", "server", "error")
    return {
        **{name: getattr(result, name) for name in plain},
        "served_versions": list(result.kept_versions or [result.version]) if result.version else [],
        "server_version": result.server_info.version if result.server_info else None,
        "server_caveat": words.server_caveat(result),
        "seconds": round(result.seconds, 1),
        "repository": str(result.repository),
        "report": str(result.report) if result.report else None,
        "perf_analyzer": shlex.join(result.perf_analyzer) or None,
        "batching": result.reference.signature.batching if result.reference else None,
        "baseline": words.baseline(result),
        "config_difference": result.config_difference,
        "notes": list(result.notes),
        "candidates": [_candidate_json(candidate, result) for candidate in result.candidates],
    }


def _candidate_json(candidate: Candidate, result: BuildResult) -> dict[str, Any]:
    plain = ("name", "backend", "precision", "status", "reason", "max_abs_error", "throughput", "p99_ms", "stage")
    return {
        **{name: getattr(candidate, name) for name in plain},
        "speedup": result.speedup(candidate),
        "untuned_speedup": result.untuned_speedup(candidate),
        **(_token_figures(candidate.trial) if candidate.trial and words.generates(result) else {}),
        "config": stored.plain(candidate.trial.config) if candidate.trial else None,
        "worst_sample": candidate.checks[-1].worst_sample if candidate.checks else None,
        "scores": stored.plain(words.scores_of(candidate)),
        "fallback_ratio": candidate.fallback_ratio,
        "notes": list(candidate.notes),
        "log": str(candidate.log) if candidate.log else None,
        "reproduce": candidate.reproduce,
    }


def _token_figures(trial: Trial) -> dict[str, float | None]:
    first = {"first_token_p50_ms": trial.p50_ms, "first_token_p99_ms": trial.p99_ms}
    return {"tokens_per_second": trial.throughput, **first, "between_tokens_ms": trial.between_tokens_ms}


def show(result: BuildResult, console: Console) -> None:
    """The verdict comes last, where the eye lands."""
    if candidates := words.ranked(result):
        console.print()
        console.print(_table(candidates, result))
    if baseline := words.baseline(result):
        terminal.paragraph(console, baseline)
    remarks = [(f"{c.name}: ", remark) for c in candidates if (remark := _remark(c, result))]
    for group in (remarks, [("", note) for note in result.notes]):
        if group:
            console.print()
        for label, text in group:
            terminal.paragraph(console, brief(text, 600), label=label)
    if result.config_difference:
        console.print()
        console.print(Text(result.config_difference), soft_wrap=True)
    if candidates or result.report:
        console.print()
    _show_verdict(result, console)
    if result.folder and any(candidate.status == "failed" for candidate in candidates):
        console.print(f"Logs: {short(result.folder / 'candidates')}/*/log.txt", soft_wrap=True)
    if result.report:
        console.print(f"Report: {short(result.report)}", soft_wrap=True)
    if result.promoted:
        if result.perf_analyzer:
            console.print("To measure it while it is served:")
            terminal.long_command(console, [Path(w) if Path(w).is_absolute() else w for w in result.perf_analyzer])
        console.print(f"Next: {command('build-repo', 'serve', result.repository)}", soft_wrap=True)


def show_project(results: list[BuildResult], console: Console) -> None:
    columns = Column("model", overflow="fold"), Column("status", no_wrap=True), Column("candidate", overflow="fold")
    table = terminal.table(*columns, figures=("version", "a second", "speed-up"), collapse_padding=True)
    console.print()
    for result in results:
        best = None if result.error else next((c for c in result.candidates if c.name == result.chosen), None)
        done = "unchanged" if result.unchanged else "promoted" if result.promoted else "passed"
        status = Text("failed", "red") if result.error else Text(done, _STYLES.get(done, "dim"))
        figures = (words.rate(best.throughput), words.times(result.speedup(best))) if best else ("-", "-")
        table.add_row(result.model, status, best.name if best else "-", str(result.version or "-"), *figures)
        if result.error:
            where = f" Its report: {short(result.report)}" if result.report else ""
            terminal.paragraph(console, brief(result.error, 600) + where, label=f"{result.model}: ")
    console.print(table)


def _table(candidates: list[Candidate], result: BuildResult) -> Table:
    columns = Column("candidate", overflow="fold"), Column("status", no_wrap=True)
    generates = words.generates(result)
    heads = ("tokens/s", "first p99 ms", "between ms") if generates else ("error", "samples/s", "p99 ms")
    table = terminal.table(*columns, figures=(*heads, "speed-up"), collapse_padding=True)
    for c in candidates:
        figures = [words.error(c.max_abs_error), words.rate(c.throughput), words.ms(c.p99_ms)]
        figures = [*figures[1:], words.ms(c.trial.between_tokens_ms if c.trial else None)] if generates else figures
        table.add_row(c.name, Text(c.status, _STYLES[c.status]), *figures, words.times(result.speedup(c)))
    return table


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
