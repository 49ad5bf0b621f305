"""Run the user's verify function. These functions run in the worker."""

from __future__ import annotations

from repo_builder.runtime.structure import Arrays
from repo_builder.source.host import Host
from repo_builder.source.user_code import blame


def verify(host: Host, served: list[Arrays], expected: list[Arrays]) -> str | None:
    """Why the user's verify function refuses these answers, if it does."""
    try:
        verdict = host.subject.hooks["get_verify_function"](served, expected)
        if verdict is None:
            return "your verify function returned None; it must return True or False"
        return None if verdict else "your verify function returned False"
    except Exception as error:
        return f"your verify function raised {blame(error)}"
