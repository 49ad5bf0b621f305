"""What the machine offers."""

from pathlib import Path

import pytest
from helpers import write

from repo_builder.system import machine

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "quota", [{"cpu.max": "100000 100000"}, {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}]
)
def test_a_containers_quota_counts(quota):
    for name, text in quota.items():
        write(name, text)
    assert machine.cpu_count(Path.cwd()) == 1
