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

    def reduce(self, item: Any, usual: Any) -> Any:
        """`usual` is what cloudpickle made of the item."""
        if isinstance(item, CodeType):
            return self._code(item)
        if isinstance(item, type) and isinstance(usual, tuple) and len(usual) > 2:
            return _class(item, usual)
        return _public_name(item) if isinstance(item, type) and usual is NotImplemented else usual

    def _code(self, code: CodeType) -> Any:
        text = self._texts.setdefault(code.co_filename, "".join(linecache.getlines(code.co_filename)))
        place = text, sys.intern(Path(code.co_filename).name), source_code.outline(code)
        try:
            return _Named("triton_glue.source_code:find"), (*place, source_code.alike(*place).index(code))
        except (ValueError, SyntaxError):
            self.has_bytecode = True
            return NotImplemented


def _public_name(kind: type) -> Any:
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
        own = {n: v for n, v in attributes.items() if not n.startswith("__dataclass_") and not _is_generated(v)}
        declared = [field for field in dataclasses.fields(kind) if field.name in own.get("__annotations__", ())]
        fields = {
            f.name: {key: v for key in _FIELD if (v := getattr(f, key)) is not dataclasses.MISSING} for f in declared
        }
        parameters = {name: getattr(kind.__dataclass_params__, name) for name in _PARAMETERS}
        if own.get("__hash__", True) is None:
            del own["__hash__"]
        return make, arguments, (own, fields, parameters), None, None, _Named("triton_glue.source_code:as_dataclass")
    if kind.__bases__ == (tuple,) and "_fields" in vars(kind):
        plain = vars(collections.namedtuple("Plain", kind._fields, rename=True))
        own = {name: value for name, value in attributes.items() if name not in plain}
        return _namedtuple(kind), (kind.__name__, kind._fields), (own, slots), *rest
    if issubclass(kind, enum.Enum):
        attributes = {n: v for n, v in attributes.items() if not (n[0] == n[-1] == "_" and _is_enums_own(v))}
    return make, arguments, (attributes, slots), *rest


def _namedtuple(kind: Any) -> Any:
    defaults = tuple(kind._field_defaults.values())
    return functools.partial(collections.namedtuple, rename=True, defaults=defaults, module=kind.__module__)


def _is_generated(value: Any) -> bool:
    code = getattr(getattr(value, "__wrapped__", value), "__code__", None)
    return code is not None and (code.co_filename.startswith("<") or code.co_filename == dataclasses.__file__)


def _is_enums_own(value: Any) -> bool:
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return code is None or code.co_filename == enum.__file__
