"""Moved to `folders.placement`."""

from repo_builder.folders.placement import NextRelease as NextRelease
