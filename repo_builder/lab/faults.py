"""Why a candidate cannot be served."""

from __future__ import annotations

from repo_builder.errors import RepoBuilderError, brief
from repo_builder.triton.client import RequestError, says_out_of_memory


class ServingFault(Exception):
    """It costs that candidate, not the build."""

    def __init__(self, stage: str, reason: str, *, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.stage = stage
        self.reason = reason
        self.out_of_memory = out_of_memory or says_out_of_memory(reason)

    @classmethod
    def of(cls, error: RepoBuilderError, death: str | None = None, limit: int = 300) -> ServingFault:
        """From a request that failed. `death` is how the server ended, if it did."""
        out_of_memory = isinstance(error, RequestError) and error.out_of_memory
        return cls("served", death or brief(str(error), limit), out_of_memory=out_of_memory)
