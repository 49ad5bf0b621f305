"""Load a model without the garbage collector in the way."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Importing torch makes a million objects that stay. Walking them slows the load, and later stalls requests.

    In a fork it also copies every page that they lie on.
    """
    usual = gc.get_threshold()
    gc.set_threshold(200_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.collect()
    gc.freeze()
