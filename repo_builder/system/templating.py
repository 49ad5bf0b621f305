"""The Jinja2 environment for everything under templates/."""

from functools import cache
from pathlib import Path

import jinja2

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the templates inside the package; a checkout has them beside it.
FOLDER = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


def pbtxt(value: object) -> str:
    """Quote text for protobuf's text format, so that no name can end the string or add a field."""
    return '"' + "".join(map(_escaped, str(value).encode())) + '"'


def _escaped(byte: int) -> str:
    if byte in b'"\\':
        return f"\\{chr(byte)}"
    if 32 <= byte < 127:
        return chr(byte)
    return f"\\{byte:03o}"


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


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(**values)
