"""What follows from an option's one declaration."""

from dataclasses import fields

import pytest

from repo_builder.cli import build, parsing
from repo_builder.options import OPTIONS, BuildOptions, GateOptions, LimitOptions, flags, make_options
from repo_builder.release import manifest

pytestmark = pytest.mark.unit


def parsed(*words):
    return parsing.model_options(parsing.Parser.of("build", build), ["--model", "m.py", *words])[2]


def test_later_layers_win_and_what_was_stated_is_remembered_even_at_its_default():
    options = make_options({"name": "m", "atol": 1, "keep": 2}, {"atol": "0.5", "keep": None, "batch_sizes": "1,2,4,8"})
    assert options.given == {"name": "m", "atol": 0.5, "keep": 2, "batch_sizes": BuildOptions.batch_sizes}


def test_the_reproducing_command_gives_the_same_options():
    words = "--backends onnx,python --shape x:1:2:3 --shape y:1:2:3 --force --min-cosine .9 --device cpu --own 3"
    options = parsed(*words.split(), "--output", "a b", "--candidate", "a,b.onnx")
    assert parsed(*flags.as_words(options)) == options
    assert (options.shape, options.model_argv) == (("x:1:2:3", "y:1:2:3"), ("--own", "3"))


def test_a_package_carries_no_path_and_nothing_that_chooses_what_runs():
    packed = {name for name, option in OPTIONS.items() if option.packed}
    gate = {field.name for field in fields(GateOptions)}
    limits = {field.name for field in fields(LimitOptions)}
    others = {"batch_sizes", "shape", "precisions", "max_fallback_ratio", "static_shapes", "cache_mb"}
    assert packed == gate | limits | others


def test_a_new_limit_of_the_gate_takes_a_new_manifest_format():
    """An older build-repo drops the keys that it does not know, and would check a release without that limit."""
    limits = dict.fromkeys((1, 2, 3, 4, 5), "atol rtol max_l2 min_cosine min_top1 max_metric_drop skip_probes")
    assert [field.name for field in fields(GateOptions)] == limits[manifest.FORMAT].split()


def test_a_margin_tightens_each_limit_towards_its_exact_end():
    limits = GateOptions(atol=0.1, min_cosine=0.9, max_metric_drop=0.02).limits(0.5)
    assert limits == pytest.approx({"atol": 0.05, "min_cosine": 0.95, "max_metric_drop": 0.01})
