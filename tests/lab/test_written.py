"""A servable from configs that exist already."""

from pathlib import Path

import pytest

from repo_builder.triton import written

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("backends", "tuned"),
    [
        (["onnxruntime", "python"], [True, False]),
        (["python", "python", "tensorrt"], [False, False, True]),
        (["python", "python"], [True, True]),
    ],
)
def test_the_networks_of_a_written_ensemble_are_its_tuned_steps_wherever_they_stand(backends, tuned):
    configs = {f"step{number}": {"backend": backend} for number, backend in enumerate(backends)}
    configs["m"] = {"ensemble_scheduling": {"step": [{"model_name": name} for name in configs]}}
    assert [step.tuned for step in written.servable_of("m", configs, Path()).steps] == tuned


def test_the_steps_of_a_model_with_the_longest_name_keep_roles_of_their_own():
    configs = {f"{'m' * 128}.0123abcd.{role}": {"backend": "python"} for role in ("pre", "model")}
    configs["m"] = {"ensemble_scheduling": {"step": [{"model_name": name} for name in configs]}}
    assert len({step.role for step in written.servable_of("m", configs, Path()).steps}) == 2
