"""Build whatever --model or --package names: one model, or hand-written ones with all that they call."""

from pathlib import Path

from repo_builder.commands import single
from repo_builder.commands.adoption import flow, layout, packages
from repo_builder.commands.stages import Package as Package
from repo_builder.domain import BuildResult
from repo_builder.inspection.loading.model_file import Given, check_source
from repo_builder.options import BuildOptions


def build(source: Given | Package, options: BuildOptions) -> BuildResult:
    """An error that ends it carries the result so far."""
    if isinstance(source, Package):
        if packages.holds_an_adoption(source.path):
            return flow.adopt_package(source.path, options)
        return single.build(source, options)
    check_source(source, options)
    if isinstance(source, Path) and (layout.is_model_folder(source) or layout.is_repository(source)):
        return flow.adopt(source, options)
    return single.build(source, options)
