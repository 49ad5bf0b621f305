"""The frozen types that pass between the stages. Their field names are the keys of stored JSON, so never rename one.

Those of `domain.graph` and `domain.kinds` are never stored.
"""

from repo_builder.domain.candidate import NATIVE_BACKEND, Artifact, Candidate, OutputError, ServingConfig, Settings
from repo_builder.domain.candidate import ORIGINAL_BACKEND, Guard, StageCheck, StageConfig, Status, Trial, count
from repo_builder.domain.candidate import is_native
from repo_builder.domain.chain import Chain, Stage
from repo_builder.domain.kinds import KindFacts
from repo_builder.domain.result import BuildResult, Searched, ServerInfo, Sweep, SweepPoint
from repo_builder.domain.signature import Case, Mark, Padding, Range, Reference, Signature, TensorSpec, Turn
