"""Recognise a build that has nothing new to find out."""

import contextlib
from dataclasses import replace
from pathlib import Path

from repo_builder.conversion.making import candidate_hashes
from repo_builder.domain import BuildResult, ServerInfo
from repo_builder.errors import RepoBuilderError
from repo_builder.options import OPTIONS, BuildOptions, ModelArguments
from repo_builder.release import history
from repo_builder.system import files, machine
from repo_builder.system.cache import key_of
from repo_builder.workspace import Workspace


def build_key(model: str | None, options: BuildOptions, server: ServerInfo) -> str | None:
    """`model` is the fingerprint of the model, its samples and the tools."""
    deciding = {name: getattr(options, name) for name, option in OPTIONS.items() if option.keyed}
    given = [digest for file in options.candidate for digest in candidate_hashes(file)]
    return model and key_of(model, deciding, repr(options.part(ModelArguments)), given, server, machine.cpu_name())


def same_build(key: str | None, options: BuildOptions, workspace: Workspace) -> BuildResult | None:
    """The last build, if it had this key and what it promoted is still in place, untouched."""
    if not key or options.no_cache or options.no_promote:
        return None
    with contextlib.suppress(RepoBuilderError, OSError):
        last, promoted = workspace.last_build(good=True), history.promoted(workspace)
        stages = filter(None, (last.chain.pre, last.chain.post)) if last.chain else ()
        read = {Path(name): digest for stage in stages for name, digest in stage.artifact.facts["read"].items()}
        same = (last.fingerprint, last.version) == (key, promoted.manifest.version)
        if same and all(files.sha256(file) == digest for file, digest in read.items()):
            return replace(last, unchanged=True, options=options)
    return None
