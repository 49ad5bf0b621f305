"""The build holds its own cases to the limits that the server will hold requests to."""

import pytest
from helpers import inspect

from repo_builder.errors import UsageError

LENGTHS = """
import numpy as np
def get_model(): return lambda text: np.array([len(row) for row in text])
def get_dataloader(): return [["short"], ["a little longer", {second}]]
"""


def test_a_sample_past_a_default_limit_ends_the_build_and_names_the_flag():
    with pytest.raises(UsageError, match=r"sample 1 would be refused .* 2000000 bytes.* Raise --max-text-bytes"):
        inspect(LENGTHS.format(second="'x' * 2_000_000"))


def test_a_probe_past_a_limit_is_dropped():
    reference, _ = inspect(LENGTHS.format(second="'the last'"), max_text_bytes=100)
    refused = [title for title, reason in reference.dropped_probes.items() if "--max-text-bytes" in reason]
    assert "sample 0 with text very long" in refused
    assert not any(case.title in refused for case in reference.cases)
