"""The Jinja2 environment for everything under templates/."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the templates inside the package; a checkout has them beside it.
FOLDER = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


def pbtxt(value: object) -> str:
    """Quote text for protobuf's text format, so that no name can end the string or add a field."""
    escaped = (
        f"\\{chr(byte)}" if byte in b'"\\' else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in str(value).encode()
    )
    return f'"{"".join(escaped)}"'


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(pbtxt=pbtxt, python=ascii)
    return environment


def render(template: str, /, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
