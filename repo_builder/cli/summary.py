"""A build's result, for the terminal and for --json."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from repo_builder import stored
from repo_builder.cli import terminal
from repo_builder.domain import BuildResult, Candidate, count
from repo_builder.errors import brief

_STYLES = {"promoted": "bold green", "passed": "green", "failed": "red", "skipped": "dim"}
_WIDE = 120  # below this many columns, reasons go under the table


def as_json(result: BuildResult) -> dict[str, Any]:
    return {
        "model": result.model,
        "version": result.version,
        "promoted": result.promoted,
        "max_batch_size": result.max_batch_size,
        "server": result.server,
        "server_version": result.server_info.version if result.server_info else None,
        "seconds": round(result.seconds, 1),
        "error": result.error,
        "repository": str(result.repository),
        "batching": result.reference.signature.batching if result.reference else None,
        "notes": list(result.notes),
        "candidates": [_candidate_json(candidate, result) for candidate in result.candidates],
    }


def _candidate_json(candidate: Candidate, result: BuildResult) -> dict[str, Any]:
    plain = ("name", "backend", "precision", "status", "reason", "max_abs_error", "throughput", "p99_ms", "stage")
    return {
        **{name: getattr(candidate, name) for name in plain},
        "speedup": result.speedup(candidate),
        "config": stored.plain(candidate.trial.config) if candidate.trial else None,
        "worst_sample": candidate.checks[-1].worst_sample if candidate.checks else None,
        "notes": list(candidate.notes),
        "log": str(candidate.log) if candidate.log else None,
        "reproduce": candidate.reproduce,
    }


def show(result: BuildResult, console: Console) -> None:
    if result.candidates:
        console.print()
        _show_candidates(result, console)
    if result.notes:
        console.print()
    for note in result.notes:
        console.print(brief(note, 600), soft_wrap=True)
    if result.folder and any(candidate.status == "failed" for candidate in result.candidates):
        console.print(f"Logs: {terminal.short(result.folder / 'candidates')}/*/log.txt", style="dim", soft_wrap=True)
    if (winner := result.winner) and winner.trial:
        console.print()
        where = terminal.short(result.repository / result.model)
        console.print(f"Promoted {winner.name} to {where} as version {result.version}.", style="bold", soft_wrap=True)
        console.print(f"  {winner.trial.config}; measured at {count(winner.trial.clients, 'client')}", soft_wrap=True)
        console.print(f"Next: {terminal.command('build-repo', 'serve', result.repository)}", soft_wrap=True)


def _show_candidates(result: BuildResult, console: Console) -> None:
    wide = console.width >= _WIDE
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("candidate", overflow="fold")
    table.add_column("status", no_wrap=True)
    for heading in ("error", "samples/s", "p99 ms", "speed-up"):
        table.add_column(heading, justify="right", no_wrap=True)
    if wide:
        table.add_column("reason", overflow="fold")
    order = list(_STYLES)
    candidates = sorted(result.candidates, key=lambda c: (order.index(c.status), -(c.throughput or 0)))
    for candidate in candidates:
        figures = [
            _figure(candidate.max_abs_error, "{:.2g}"),
            _figure(candidate.throughput, "{:,.1f}"),
            _figure(candidate.p99_ms, "{:,.1f}"),
            _figure(result.speedup(candidate), "{:.2f}x"),
        ]
        status = Text(candidate.status, _STYLES[candidate.status])
        table.add_row(Text(candidate.name), status, *figures, *([Text(_reason(candidate))] if wide else []))
    console.print(table)
    explained = [] if wide else [candidate for candidate in candidates if candidate.reason]
    if explained:
        console.print()
    for candidate in explained:
        console.print(Text.assemble((f"{candidate.name}: ", "bold"), _reason(candidate)))


def _reason(candidate: Candidate) -> str:
    return brief(f"[{candidate.stage}] {candidate.reason}" if candidate.stage else candidate.reason or "", 600)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
