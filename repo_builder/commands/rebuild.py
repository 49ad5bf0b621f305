"""Recognise a build that has nothing new to find out."""

import contextlib
from dataclasses import replace
from pathlib import Path

from repo_builder.conversion.making import candidate_hashes
from repo_builder.domain import BuildResult, ServerInfo
from repo_builder.errors import RepoBuilderError
from repo_builder.options import OPTIONS, BuildOptions, ModelArguments, ReportOptions, options_of
from repo_builder.release import history
from repo_builder.system import files, machine
from repo_builder.system.cache import key_of
from repo_builder.triton.overlay import Overlay
from repo_builder.workspace import Workspace

_OF_THE_PLACE = {"output", "dataloader", "candidate", "config", "triton_dir", "keep", "step_timeout", "time_budget"}
_OF_THE_PLACE |= {"server", "gpus", "no_promote", "thorough", *options_of(ReportOptions)}


def build_key(model: str | None, options: BuildOptions, server: ServerInfo) -> str | None:
    """`model` is the fingerprint of the model, its samples and the tools."""
    deciding = {name: getattr(options, name) for name, option in OPTIONS.items() if option.keyed}
    given = [digest for file in options.candidate for digest in candidate_hashes(file)]
    arguments = repr(options.part(ModelArguments)), Overlay.of(options).key
    return model and key_of(model, deciding, arguments, given, server, machine.cpu_name())


def deciding_options(options: BuildOptions) -> dict[str, object]:
    """They hold no path, and nothing that only timing depends on."""
    return {name: getattr(options, name) for name, o in OPTIONS.items() if o.keyed and name not in _OF_THE_PLACE}


def release_key(model: str | None, options: BuildOptions, server: ServerInfo) -> str | None:
    """The same in any checkout and on any such machine."""
    deciding = deciding_options(options)
    given = [digest for file in options.candidate for digest in candidate_hashes(file)]
    target = server.kind, server.version, server.image, server.device, server.compute_capability
    return model and key_of(model, deciding, Overlay.of(options).key, given, target)[:32]


def same_build(key: str | None, options: BuildOptions, workspace: Workspace) -> BuildResult | None:
    """The last build, if it had this key and what it promoted is still in place, untouched."""
    if not key or options.no_cache or options.no_promote or options.retune or options.against:
        return None
    with contextlib.suppress(RepoBuilderError, OSError):
        last = workspace.last_build(good=True)
        promoted = history.promoted(workspace)
        if (last.fingerprint, last.version) == (key, promoted.manifest.version) and _stages_read_the_same(last):
            return replace(last, unchanged=True, options=options)
    return None


def _stages_read_the_same(last: BuildResult) -> bool:
    """Whether the files that its pre- and post-processing opened are as they were."""
    if not last.chain:
        return True
    stages = [stage for stage in (last.chain.pre, last.chain.post) if stage]
    read = {Path(name): digest for stage in stages for name, digest in stage.artifact.facts["read"].items()}
    return all(files.sha256(file) == digest for file, digest in read.items())
