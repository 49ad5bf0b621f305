"""With this folder on PYTHONPATH, every process of a build has one more source and one more backend."""

from repo_builder import tables

tables.SOURCES["polynomial"] = "toy_source"
tables.BACKENDS["horner"] = "toy_backend"
