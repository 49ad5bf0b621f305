"""Convert a model to ONNX, TorchScript and TensorRT, check each on a real Triton
against the native model, and promote the fastest that answers correctly."""

from __future__ import annotations

from typing import Any

from repo_builder import options
from repo_builder.cli import parsing
from repo_builder.cli.parsing import COMMANDS, Parser
from repo_builder.errors import RepoBuilderError
from repo_builder.options import BuildOptions


def add_flags(parser: Parser) -> None:
    parser.usage = "build-repo --model FILE [flags]\n       build-repo COMMAND [flags]"
    parser.epilog = "other commands:\n" + "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
    parser.epilog += "\n\nWith --model, --help also lists the model file's own flags."
    parsing.add_model_flags(parser)

    add = parser.add_argument_group("the repository").add_argument
    add("--output", metavar="REPO", help=f"where to promote to (default: {BuildOptions.output})")
    add("--force", action="store_true", help="replace a model folder that build-repo did not write")
    add("--no-promote", action="store_true", help="do everything but change the repository")
    add("--keep", metavar="N", help="keep only the newest N releases (default: all)")

    add = parser.add_argument_group("building from a package, in place of --model").add_argument
    add("--package", metavar="FILE", help="check, measure and promote what `build-repo pack` saved")
    add("--trust-code", action="store_true", help="also try its Python-backend candidate, which runs its code")

    add = parser.add_argument_group("candidates").add_argument
    add("--backends", metavar="LIST", help=f"some of {','.join(options.BACKENDS)} (default: all that can run)")
    add(
        "--precisions",
        metavar="LIST",
        help=f"some of {','.join(options.PRECISIONS)} (default: all that the gate allows)",
    )
    add("--candidate", metavar="FILE", action="append", help="add an ONNX, TorchScript or plan file (repeatable)")
    add("--only", metavar="NAMES", help="build just these candidates")
    add(
        "--max-fallback-ratio",
        metavar="X",
        help=f"share of a lower precision's nodes that may stay in fp32 (default: {BuildOptions.max_fallback_ratio:g})",
    )
    add("--static-shapes", action="store_true", help="build TensorRT plans for the samples' shapes alone")
    add("--no-cache", action="store_true", help="convert and measure again, even what has not changed")

    parsing.add_gate_flags(parser)

    add = parser.add_argument_group("speed").add_argument
    add("--objective", metavar="|".join(options.OBJECTIVES), help="latency ranks at one client (default: throughput)")
    add("--max-latency-ms", metavar="MS", help="promote only what keeps its p99 within this")
    add("--concurrency", metavar="N", help="requests in flight while measuring (default: twice the largest batch)")
    add(
        "--time-budget",
        metavar="SECONDS",
        help="for measuring and searching (default: {:g}, or up to {:g} for a slow model)".format(
            *options.DEFAULT_BUDGET
        ),
    )

    parsing.add_server_flags(parser)

    add = parser.add_argument_group("the report").add_argument
    add("--report-dir", metavar="DIR", help="where report.html, .md and .json go (default: under .build-repo/)")
    add("--profile-ops", action="store_true", help="add the costliest operators, and a trace for Perfetto")
    add("--warmup-runs", metavar="N", help="untimed runs for each row of the benchmark table")
    add("--timed-runs", metavar="N", help="timed runs for each row of the benchmark table")


def run(parser: Parser, words: list[str], output: dict[str, Any]) -> None:
    output.update(model=None, version=None, promoted=None, max_batch_size=None, server=None, seconds=0.0, candidates=[])
    arguments, path, settings = parsing.model_options(parser, words, "package")
    output["model"] = settings.name

    from repo_builder.cli import summary, terminal
    from repo_builder.commands import build

    result = None
    try:
        with terminal.progress(arguments.verbose):
            result = build.build(build.Package(path) if arguments.package else path, settings)
    except RepoBuilderError as error:
        result = error.result
        raise
    finally:
        if result:
            output.update(summary.as_json(result))
            summary.show(result, terminal.console(stderr=arguments.json))
