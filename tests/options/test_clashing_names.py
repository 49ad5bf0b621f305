"""Each of our flags is ours, and a model file's parameter of the same name is set after `--`."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, build_cli, serve, write

import repo_builder
from repo_builder.cli import parsing
from repo_builder.errors import UsageError
from repo_builder.inspection.loading import flags
from repo_builder.options import OPTIONS, make_options
from repo_builder.options.flags import as_words
from repo_builder.options.values import flag


def parsed(*words, command=None):
    return parsing.model_options(parsing.parser_of(command)[1], ["--model", "m.py", *words])[2]


def given_to(function, options, updates=()):
    """The function's arguments, and the notes."""
    (arguments,), notes = flags.parse(flags.make_parser([function], updates), [function], options)
    return arguments, notes


@pytest.mark.unit
def test_every_name_of_ours_reaches_the_model_file_after_two_dashes_and_only_there():
    for name in [*OPTIONS, "model", "package", "json", "verbose", "help"]:
        get_model = eval(f"lambda {name}=1: None")
        options = parsed("--", flag(name), "7")
        assert given_to(get_model, options) == ({name: 7}, [])
        assert replace(options, model_argv=()) == parsed()
        assert parsed(*as_words(options)) == options

        arguments, (note,) = given_to(get_model, parsed())
        assert arguments == {}
        assert note.startswith(f"{flag(name)} is build-repo's own flag")
        assert note.endswith(f"-- {flag(name)} VALUE")


@pytest.mark.unit
def test_a_plain_flag_or_keyword_is_ours_even_if_the_file_would_take_it():
    def get_model(batch_limit=1, **more): ...

    for options in (parsed("--batch-limit", "64"), make_options({"name": "m", "batch_limit": 64})):
        arguments, (note,) = given_to(get_model, options)
        assert (options.batch_limit, arguments) == (64, {})
    assert "`model_args`" in note


@pytest.mark.unit
def test_a_clashing_switch_can_be_turned_off():
    def get_model(force: bool = True, cache: bool = True): ...

    assert given_to(get_model, parsed("--", "--no-force", "--no-cache")) == ({"force": False, "cache": False}, [])
    assert given_to(get_model, parsed("--no-cache", "--", "--force")) == ({"force": True}, [])


@pytest.mark.unit
def test_a_clash_of_update_argparser_or_with_another_commands_flag_is_named():
    def get_model(weights): ...

    def update_argparser(parser):
        parser.add_argument("--model-version", dest="weights", required=True)

    with pytest.raises(UsageError, match="--model-version is this command's own flag, so it does not set `weights`"):
        given_to(get_model, parsed("--url", "127.0.0.1:1", command="check"), [update_argparser])


@pytest.mark.builds
def test_one_build_takes_both_our_flag_and_the_files():
    model = write("m.py", DOUBLE.replace("factor: float = 2.0", "config: float = 2.0").replace("(factor)", "(config)"))
    run = build_cli(model, "--config", write("m.pbtxt", "max_batch_size: 0"), UNPROBED, "--", "--config", "7")
    assert run.code == 0, run.stderr
    assert run.json["max_batch_size"] == 0
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(np.ones((1, 3), np.float32)).tolist() == [[7, 7, 7]]
