"""Convert a model to ONNX, TorchScript and TensorRT, check each on a real Triton
against the native model, and promote the fastest that answers correctly."""

from importlib import metadata
from pathlib import Path

from repo_builder.cli import parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import COMMANDS, Parser
from repo_builder.errors import RepoBuilderError
from repo_builder.options import GROUPS


def add_flags(parser: Parser) -> None:
    parser.usage = "build-repo --model FILE [flags]\n       build-repo COMMAND [flags]\n       build-repo --version"
    parser.epilog = "other commands:\n" + "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
    parser.epilog += "\n\nWith --model, --help also lists the model file's own flags."
    package = {"--package": "in place of --model: check, measure and promote what `build-repo pack` saved"}
    parsing.add_build_flags(parser, *GROUPS[1:], more=package)


def run(parser: Parser, words: list[str], output: Output) -> None:
    if set(words) - {"--json", "-v", "--verbose"} == {"--version"}:  # beside --model, it is the model file's flag
        output["version"] = metadata.version("triton-repo-builder")
        output.say(f"build-repo {output['version']}")
        return
    output.update(model=None, version=None, promoted=None, max_batch_size=None, server=None, seconds=0.0, candidates=[])
    arguments, path, settings = parsing.model_options(parser, words)
    output["model"] = settings.name

    from repo_builder.cli import as_json, summary, terminal
    from repo_builder.commands import build

    source = build.Package(Path(path)) if arguments.package else path
    result = None
    try:
        result = build.build(source, settings)
    except RepoBuilderError as error:
        result = error.result
        raise
    finally:
        if result:
            output.update(as_json.of_build(result))
            summary.show(result, terminal.console(stderr=output.as_json))
