"""One build, from the checks before it to the report after it. `stages` has the work between."""

import contextlib
import shutil
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace

from repo_builder import report
from repo_builder.commands import failures, leftovers
from repo_builder.commands.progress import Progress
from repo_builder.commands.stages import Source, Stages
from repo_builder.conversion import request
from repo_builder.domain import BuildResult
from repo_builder.errors import RepoBuilderError, as_known
from repo_builder.options import BuildOptions
from repo_builder.options.secrets import without_secrets
from repo_builder.release import promote
from repo_builder.release.manifest import Manifest
from repo_builder.servers import gpu
from repo_builder.servers.choice import choose_launcher
from repo_builder.servers.server import Launcher
from repo_builder.system.cache import Cache
from repo_builder.triton.overlay import Overlay
from repo_builder.worker.host import set_variable
from repo_builder.worker.parent import Worker
from repo_builder.workspace import Workspace


@dataclass
class Build:
    """Its stages have run. It is recorded once it is finished, and otherwise leaves nothing."""

    stages: Stages
    options: BuildOptions  # as they were given
    failure: RepoBuilderError | None
    seconds: float  # that its stages took. An adopted model then waits for the others, which does not count.
    is_finished: bool = False

    @property
    def result(self) -> BuildResult:
        return self.stages.progress.result

    def finish(self) -> BuildResult:
        began = time.monotonic()
        stages = self.stages
        self.is_finished = True
        if self.result.folder == stages.folder:
            _tidy_up(stages, without_secrets(self.options))
        else:  # nothing has changed, so the result is the last build's
            shutil.rmtree(stages.folder)
        result = replace(
            self.result,
            error=str(self.failure) if self.failure else None,
            seconds=self.seconds + time.monotonic() - began,
            options=without_secrets(stages.options),
        )
        result = report.added_to(result, stages.workspace)
        stages.workspace.record(result)
        return result


def build(source: Source, options: BuildOptions) -> BuildResult:
    """Run one build. An error that ends it carries the result so far."""
    with started(source, options) as one:
        result = one.finish()
    if one.failure:
        one.failure.result = result
        raise one.failure
    return result


@contextlib.contextmanager
def started(source: Source, options: BuildOptions) -> Iterator[Build]:
    began = time.monotonic()
    workspace = Workspace(options.output, options.name)
    workspace.check_writable()
    with Worker(options.step_timeout) as worker:
        promoted, launcher = _prepare(worker, options, workspace)
        with workspace.new_build() as folder:
            result = BuildResult(
                options.name, options.output, server_info=launcher.info, options=options, folder=folder
            )
            cache = Cache(workspace.root.parent / ".cache", None, readable=not options.no_cache)
            stages = Stages(source, options, workspace, launcher, promoted, folder, Progress(result), cache)
            failure = _run(stages, worker)
            one = Build(stages, options, failure, time.monotonic() - began)
            try:
                yield one
            finally:
                if not one.is_finished:
                    shutil.rmtree(folder, ignore_errors=True)


def launcher_for(options: BuildOptions) -> Launcher:
    """The server to build on. Options that cannot work there are refused."""
    overlay = Overlay.of(options)
    launcher = choose_launcher(overlay.apply_to_options(options))
    overlay.refuse_for_server(launcher.info)
    request.check(options, launcher.info)
    return launcher


def _prepare(worker: Worker, options: BuildOptions, workspace: Workspace) -> tuple[Manifest | None, Launcher]:
    """What is promoted now, and the server to build on. Whatever cannot work is refused here."""
    try:
        promoted = promote.current(workspace, options.force or options.no_promote)
        launcher = launcher_for(options)
        if options.gpus:  # for the native model, the builders of plans, and the report's benchmarks
            worker.call(set_variable, "CUDA_VISIBLE_DEVICES", gpu.visible(gpu.detect(options.gpus)))
    except RepoBuilderError as error:  # it gets a report, or the last build's would pass for this one's
        refused = BuildResult(options.name, options.output, error=str(error), options=without_secrets(options))
        error.result = report.added_to(refused, workspace)
        raise
    return promoted, launcher


def _run(stages: Stages, worker: Worker) -> RepoBuilderError | None:
    """Returns the error that ended the build, if one did."""
    try:
        with worker:  # it must have stopped before its folder can go
            stages.run(worker)
    except Exception as error:
        failure = as_known(error)
        failure.details = failure.details or traceback.format_exc()
        return failure
    except KeyboardInterrupt:
        shutil.rmtree(stages.folder, ignore_errors=True)
        raise
    finally:
        stages.cache.trim()
    return None


def _tidy_up(stages: Stages, given_options: BuildOptions) -> None:
    """Pack the losers' files, and give each failure the command that shows it again."""
    progress = stages.progress
    with contextlib.suppress(OSError):  # the build's outcome stands, whatever room there is to pack its files
        if dropped := leftovers.shrink(progress.result, stages.cache):
            progress.note(f"To save disk, the files of {', '.join(dropped)} were dropped. compare and pack go without.")
    candidates = progress.result.candidates
    progress.record(failures.explained(one, stages.given, given_options, stages.folder) for one in candidates)
