# PYTHON_ARGCOMPLETE_OK
"""The entry point: pick the command, and turn every ending into an exit code and a short message."""

import contextlib
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from repo_builder.cli.output import Output, progress
from repo_builder.cli.parsing import COMMANDS, parser_of
from repo_builder.errors import as_known

SCHEMA_VERSION = 1
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = None
    if words and words[0] in COMMANDS:
        name = words.pop(0)
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module("repo_builder.cli.completion").complete()
    command, parser = parser_of(name)
    output = Output(schema_version=SCHEMA_VERSION, error=None)
    # Read before parsing, since they also govern how a parsing error is reported.
    ours = words[: words.index("--")] if "--" in words else words  # the rest is the model file's
    output.as_json = "--json" in ours
    verbose = "-v" in ours or "--verbose" in ours
    _treat_signals_as_ctrl_c()

    code = 0
    try:
        with progress(verbose):
            command.run(parser, words, output)
    except KeyboardInterrupt:
        code = INTERRUPTED
        output["error"] = "interrupted"
    except BrokenPipeError:  # as in `build-repo --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except Exception as raised:
        error = as_known(raised)
        if verbose:
            print(error.details or traceback.format_exc(), file=sys.stderr)
        code = error.exit_code
        output["error"] = str(error)
    with contextlib.suppress(OSError):  # the terminal may be gone
        if output["error"]:
            print(f"build-repo: {output['error']}", file=sys.stderr)
        if output.as_json and not output.printed:
            print(json.dumps(output, allow_nan=False))
    return code


def _treat_signals_as_ctrl_c() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt
