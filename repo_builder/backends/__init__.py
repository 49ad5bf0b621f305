"""Triton's backends. Each one's module has a `BACKEND`, and a line in `tables.BACKENDS`."""

from repo_builder import tables
from repo_builder.interfaces import Backend

BACKENDS = tables.Table[Backend](tables.BACKENDS, "BACKEND")
