"""What this machine offers."""

import contextlib
import math
import os
import platform
import statistics
from pathlib import Path

import platformdirs
import psutil

#: torch's OpenMP threads spin for milliseconds after each operator. With anything else running on their cores, that
#: makes a model a hundred times slower.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "5000"}


def cache_folder() -> Path:
    """Where downloaded programs are kept, for all of the user's projects."""
    return Path(os.environ.get("BUILD_REPO_CACHE") or platformdirs.user_cache_dir("build-repo")).absolute()


def processor() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty where there is none."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def busy_share() -> float:
    """How much of the cores that we may use is in use, over a moment."""
    shares = psutil.cpu_percent(0.2, percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(shares))
    return statistics.fmean([share for core, share in enumerate(shares) if core in ours] or shares) / 100


def has_bf16() -> bool:
    entry = processor()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(entry.get("flags", entry.get("Features", "")).split())


def cpu_count(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that we may use: a container's CPU quota counts, which `os.cpu_count` ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups v2, then v1
        with contextlib.suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = (int(word) for file in files for word in (cgroups / file).read_text().split())
            if quota > 0:
                return max(1, min(cores, math.floor(quota / period)))
    return cores


def cpu_name() -> str:
    return processor().get("model name") or platform.processor() or platform.machine()
