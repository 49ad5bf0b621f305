"""What a model can be given as. Each source's module has a `SOURCE`, and a line in `tables.SOURCES`."""

from repo_builder import tables
from repo_builder.interfaces import Source

SOURCES = tables.Table[Source](tables.SOURCES, "SOURCE")
