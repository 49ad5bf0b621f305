import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import tomli
from helpers import ROOT, write

from repo_builder.commands.project import build_all
from repo_builder.domain import ServingConfig
from repo_builder.errors import UsageError
from repo_builder.options import make_options, project
from repo_builder.triton.overlay import Overlay

pytestmark = pytest.mark.unit
FILE = """
[defaults]
time_budget = 30
args = { sizes = { low = 1, high = 2 } }
[models.ranker]
model = "ranker.py"
output = "own"
config = { parameters = { team = { string_value = "search" } } }
[env.prod.defaults]
output = "prod"
[env.prod.models.ranker]
args.sizes.high = 9
config.dynamic_batching.priority_levels = 2
"""


def options(text=FILE, environment=None):
    return make_options(project.load(write("team/build-repo.toml", text), environment).models["ranker"].options)


def test_an_environment_merges_deeply_and_paths_are_the_files():
    plain, prod = options(), options(environment="prod")
    assert (plain.output, prod.output) == (Path("team/own").absolute(), Path("team/prod").absolute())
    assert (prod.time_budget, prod.model_args) == (30, {"sizes": {"low": 1, "high": 9}})
    assert Overlay.of(prod).stated.keys() == {"parameters", "dynamic_batching"}


def test_a_file_as_users_save_it():
    typed = "\ufeff" + FILE.replace("time_budget", "Time-Budget").replace("[defaults]", "[Defaults]")
    assert options(typed.replace("\n", "\r\n")) == options()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("time_budget", "time_buget", "Did you mean time_budget?"),
        ("[defaults]", "[default]", "Did you mean defaults?"),
        ("[defaults]", "", r"Put it under \[defaults\]"),
        ("= 30", '= "30"', "defaults.time_budget must be a number"),
        ("= 30", "= true", "must be a number"),
        ("= 30", "= -1", "above 0"),
        ('output = "prod"', "force = 1", "env.prod.defaults.force must be true or false"),
        ('output = "prod"', 'output = ""', "env.prod.defaults.output is empty"),
        ('"prod"', r'"out\table"', "env.prod.defaults.output has a backslash"),
        ('"ranker.py"', r"'models\ranker.py'", "models.ranker.model has a backslash"),
        ("= 30", "=\N{NO-BREAK SPACE}30", r"line 3, .* Correct 'time_budget =\\xa030'"),
        ('"own"', "\N{LEFT DOUBLE QUOTATION MARK}own", r"Correct 'output = \\u201cown'"),
        ('model = "ranker.py"', "", "has no `model`"),
        ("priority_levels", "priority_level", "Did you mean priority_levels?"),
        ("priority_levels = 2", 'priority_levels = "two"', "is not a Triton config"),
        ("= 30", "= " + "[" * 5000, "cannot be read"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_before_anything_is_built(old, new, words):
    with pytest.raises(UsageError, match=words):
        next(build_all(project.load(write("build-repo.toml", FILE.replace(old, new))), (), {}))


def test_the_schema_is_current_and_tells_right_from_wrong():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/project_schema.py"], text=True)
    assert (ROOT / "templates/build-repo.schema.json").read_text() == made, "run make docs"
    validator = jsonschema.Draft7Validator(json.loads(made))
    for text in (FILE, (ROOT / "templates/init-build-repo.toml.txt").read_text()):
        validator.validate(tomli.loads(text))
    for old, new in (("= 30", '= "30"'), ("priority_levels", "priority")):
        assert not validator.is_valid(tomli.loads(FILE.replace(old, new)))


def overlay(text):
    return Overlay.of(make_options({"name": "m", "config": write("m.pbtxt", text)}))


def test_a_field_set_to_zero_is_fixed_and_one_left_out_is_tuned():
    tried = ServingConfig(8, instances=2, queue_delay_us=500)
    assert overlay("dynamic_batching { max_queue_delay_microseconds: 0 }").pin(tried) == ServingConfig(8, instances=2)
    assert overlay("dynamic_batching { } instance_group { kind: KIND_CPU }").pin(tried) == tried


@pytest.mark.parametrize(
    "text",
    [
        'backend: "onnxruntime"',
        "version_policy { specific { versions: 3 } }",
        'parameters { key: "build_repo.release" }',
        'output { name: "y" label_filename: "gone.txt" }',
        "max_batch_size: 4 dynamic_batching { preferred_batch_size: 8 }",
    ],
)
def test_fields_that_no_model_can_take(text):
    with pytest.raises(UsageError, match="the config"):
        overlay(text).apply_to_options(make_options({"name": "m"}))
