"""Make a Python stub from before NumPy 2 (Triton 24.10's, and so the embedded server's) work under it.

Such a stub reads a dtype's item size from where NumPy 2 keeps its flags, and so finds 0. Inputs get strides of 0, which
repeats their first element, and outputs are empty. Both are mended where the stub meets NumPy, and for the stub alone.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .structure import Array

_API_MODULE = "numpy.core.multiarray"  # under NumPy 2, a newer stub looks elsewhere
_SLOTS = 300  # of NumPy's C API, those that the stub may read
_NEW_ARRAY = 94  # the slot of PyArray_NewFromDescr
_FLAGS = 32  # the offset in a dtype object
_POINTER = ctypes.c_void_p
_NewArray = ctypes.PYFUNCTYPE(_POINTER, _POINTER, _POINTER, ctypes.c_int, *[_POINTER] * 3, ctypes.c_int, _POINTER)
_open = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, _POINTER)(("PyCapsule_GetPointer", ctypes.pythonapi))
_wrap = ctypes.PYFUNCTYPE(ctypes.py_object, _POINTER, _POINTER, _POINTER)(("PyCapsule_New", ctypes.pythonapi))


class _Api(types.ModuleType):
    """NumPy's C API, except that NumPy works out the strides of each new array itself."""

    was_read = False

    @property
    def _ARRAY_API(self) -> object:
        real = _open(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
        self.table = (_POINTER * _SLOTS).from_buffer_copy(ctypes.string_at(real, _SLOTS * ctypes.sizeof(_POINTER)))
        new_array = _NewArray(self.table[_NEW_ARRAY] or 0)
        # Its fifth argument is the strides.
        self.new_array = _NewArray(lambda *arguments: new_array(*arguments[:4], None, *arguments[5:]))
        self.table[_NEW_ARRAY] = ctypes.cast(self.new_array, _POINTER)
        self.was_read = True
        return _wrap(ctypes.addressof(self.table), None, None)


def apply(utils: Any) -> None:
    """`utils` is triton_python_backend_utils. Call it before any tensor is made; a second call does nothing."""
    if np.__version__.startswith("1."):
        return
    tensor_class = importlib.import_module("c_python_backend_utils").Tensor  # `utils` may not have been given it yet
    api = _Api(_API_MODULE)
    real_module = sys.modules.get(_API_MODULE)
    sys.modules[_API_MODULE] = api
    try:
        tensor_class("first", np.zeros(1))  # the stub looks the API up once, here
    finally:
        if real_module:
            sys.modules[_API_MODULE] = real_module
        else:
            del sys.modules[_API_MODULE]
    if not api.was_read:
        return
    construct = tensor_class.__init__
    serialise = utils.serialize_byte_tensor

    def init(self: object, name: str, numpy_array: object) -> None:
        if not isinstance(numpy_array, np.ndarray) or numpy_array.dtype.kind not in "biuf":
            construct(self, name, numpy_array)
            return
        view = _showing_its_size(np.require(numpy_array, requirements="C"))
        try:
            construct(self, name, view)
        finally:
            _set_flags(view.dtype, 0)  # `as_numpy` gives this very array back

    utils.mended_api = api  # keeps it alive: the stub holds only raw pointers into it
    tensor_class.__init__ = init
    utils.serialize_byte_tensor = lambda array: _showing_its_size(np.frombuffer(serialise(array) or b"", np.uint8))


def _showing_its_size(array: Array) -> Array:
    """A view whose dtype has its item size where the stub looks for that."""
    view = array.view(array.dtype.newbyteorder("|"))  # that makes a dtype object which nothing else shares
    _set_flags(view.dtype, view.itemsize)
    return view


def _set_flags(dtype: np.dtype[np.generic], value: int) -> None:
    ctypes.c_uint64.from_address(id(dtype) + _FLAGS).value = value
