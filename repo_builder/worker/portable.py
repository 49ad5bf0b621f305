"""Pickle functions as their source, so that a server with another Python can load them.

cloudpickle stores bytecode, which runs only on the version that wrote it. It stores a function's state apart from
that, and so all that was loaded into it, such as a tokenizer, still comes along.
"""

import collections
import dataclasses
import enum
import functools
import linecache
import pkgutil
import sys
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import Any

from repo_builder.runtime import source_code
from repo_builder.worker import sample_code
from repo_builder.worker.user_code import user_modules

Reduced = tuple[Any, ...]
_FIELD = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
_PARAMETERS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")


@dataclasses.dataclass(frozen=True)
class _Named:
    """Is loaded as whatever has this name on the server."""

    name: str

    def __call__(self) -> None:
        """Pickle takes only a callable in the place of one."""

    def __reduce__(self) -> Reduced:
        return pkgutil.resolve_name, (self.name,)


class Sources:
    """The reductions for one pickle."""

    def __init__(self) -> None:
        paths = [str(module.__file__) for module in user_modules()]
        users = sample_code.without_samples({path: Path(path).read_bytes() for path in paths})
        # One object for each file, which pickle then stores once.
        self._texts = {path: decode_source(content) for path, content in users.items()}
        self.has_bytecode = False  # of a function that has no source

    def reduce(self, item: object, usual: Any) -> object:
        """`usual` is what cloudpickle made of the item."""
        if isinstance(item, CodeType):
            return self._code(item)
        if not isinstance(item, type):
            return usual
        if usual is NotImplemented:  # it is stored by name
            return _public_name(item)
        if isinstance(usual, tuple) and len(usual) > 2:  # by value
            return _class(item, usual)
        return usual

    def _code(self, code: CodeType) -> object:
        text = self._texts.setdefault(code.co_filename, "".join(linecache.getlines(code.co_filename)))
        place = text, sys.intern(Path(code.co_filename).name), source_code.outline(code)
        try:
            position = source_code.alike(*place).index(code)
        except (ValueError, SyntaxError):
            self.has_bytecode = True
            return NotImplemented
        return _Named("triton_glue.source_code:find"), (*place, position)


def _public_name(kind: type) -> object:
    """The standard library moves classes among its private modules, as `pathlib._local` shows."""
    package, _, inner = str(kind.__module__).partition(".")
    is_public = getattr(sys.modules.get(package), kind.__name__, None) is kind
    if package in sys.stdlib_module_names and inner.startswith("_") and is_public:
        return _Named(f"{package}:{kind.__name__}").__reduce__()
    return NotImplemented


def _class(kind: Any, usual: Reduced) -> Reduced:
    """What the standard library adds to a class differs by version, so the server's own adds it again."""
    make, arguments, (attributes, slots), *rest = usual
    if "__dataclass_params__" in vars(kind):
        state = _dataclass_state(kind, attributes)
        return make, arguments, state, None, None, _Named("triton_glue.source_code:as_dataclass")
    if kind.__bases__ == (tuple,) and "_fields" in vars(kind):
        generated = vars(collections.namedtuple("Plain", kind._fields, rename=True))
        written = {name: value for name, value in attributes.items() if name not in generated}
        defaults = tuple(kind._field_defaults.values())
        make = functools.partial(collections.namedtuple, rename=True, defaults=defaults, module=kind.__module__)
        return make, (kind.__name__, kind._fields), (written, slots), *rest
    if issubclass(kind, enum.Enum):
        attributes = {name: value for name, value in attributes.items() if not _is_added_by_enum(name, value)}
    return make, arguments, (attributes, slots), *rest


def _dataclass_state(kind: Any, attributes: dict[str, Any]) -> tuple[object, ...]:
    """What the user wrote in the class, its fields' settings, and the decorator's."""
    written = {
        name: value
        for name, value in attributes.items()
        if not name.startswith("__dataclass_") and not _is_generated(value)
    }
    if "__hash__" in written and written["__hash__"] is None:
        del written["__hash__"]
    fields = {}
    for field in dataclasses.fields(kind):
        if field.name in written.get("__annotations__", ()):  # and not inherited
            settings = {key: getattr(field, key) for key in _FIELD}
            fields[field.name] = {key: value for key, value in settings.items() if value is not dataclasses.MISSING}
    parameters = {name: getattr(kind.__dataclass_params__, name) for name in _PARAMETERS}
    return written, fields, parameters


def _is_generated(value: object) -> bool:
    code = getattr(getattr(value, "__wrapped__", value), "__code__", None)
    return code is not None and (code.co_filename.startswith("<") or code.co_filename == dataclasses.__file__)


def _is_added_by_enum(name: str, value: object) -> bool:
    if not (name.startswith("_") and name.endswith("_")):
        return False
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return code is None or code.co_filename == enum.__file__
