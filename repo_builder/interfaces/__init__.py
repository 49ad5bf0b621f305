"""What a source, a backend and a kind state about themselves. A source offers forms, and a backend takes one."""

from repo_builder.interfaces.backend import (
    Backend,
    CandidateFiles,
    InProcess,
    Limits,
    Making,
    OnServer,
    Packaging,
    Runner,
    ToServe,
)
from repo_builder.interfaces.kind import Kind, Served
from repo_builder.interfaces.model import (
    AdoptedFolder,
    Flow,
    GivenSamples,
    Input,
    Interface,
    Judging,
    LoadedModel,
    ModelCode,
    Network,
    Parameters,
    TextGenerator,
    Title,
    Triple,
    Weights,
)
from repo_builder.interfaces.route import (
    INDEXES_SAFELY,
    MERGES_AS_WRITTEN,
    Compiled,
    ConversionError,
    Exported,
    Job,
    NotApplicable,
    Recipe,
    Resized,
    Route,
    Start,
    Trees,
    When,
    always,
    default_is_wrong,
    none_passed,
)
from repo_builder.interfaces.source import Source, TitledInput
