"""The requirements.txt of a model that runs on Triton's `python` backend."""

import functools
from collections.abc import Iterable
from importlib import metadata

#: For each top-level module, the installed packages that provide it.
providers = functools.cache(metadata.packages_distributions)


def requirements(modules: Iterable[str]) -> str:
    """Pin the installed packages that provide these modules."""
    packages: set[str] = set()
    for module in modules:
        top_level = module.partition(".")[0]
        packages.update(providers().get(top_level, ()))
    packages.discard("triton-repo-builder")
    return "".join(f"{package}=={_public_version(package)}\n" for package in sorted(packages, key=str.lower))


def _public_version(package: str) -> str:
    """Without a local tag such as +cpu, which is on no index."""
    return metadata.version(package).partition("+")[0]
