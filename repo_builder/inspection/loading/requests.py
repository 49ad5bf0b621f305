"""The user's samples as requests to an adopted model, whether or not a build will follow."""

from repo_builder.inspection.loading import loading
from repo_builder.interfaces import AdoptedFolder
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays


def read(folder: AdoptedFolder, options: BuildOptions) -> tuple[Arrays, ...]:
    return tuple(sample.inputs for sample in loading.load(folder, options).raw.items)
