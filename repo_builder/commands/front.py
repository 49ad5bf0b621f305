"""Put the API front before a Triton."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from repo_builder.errors import UsageError
from repo_builder.front.settings import FrontSettings
from repo_builder.system import extras
from repo_builder.triton.access import Access
from repo_builder.triton.client import Client

if TYPE_CHECKING:
    from repo_builder.front.running import Front

#: Given Triton's gRPC address and how to get through to it, it runs the front until a block ends.
Starter = Callable[[str, Access], contextlib.AbstractContextManager["Front"]]


@contextlib.contextmanager
def prepared(settings: FrontSettings, port_flag: str) -> Iterator[Starter]:
    """It takes the port at once, so that no fault of the front's shows only after Triton has loaded its models."""
    with extras.required("api", "the API"):
        from repo_builder.front import running

    with running.listening(settings, port_flag) as listener:
        yield partial(running.running, listener, settings)


def grpc_address(url: str, access: Access) -> str:
    with contextlib.closing(Client(url, access=access)) as client:
        if client.http:
            raise UsageError("the API needs Triton's gRPC port, which is usually 8001. Write --url as HOST:PORT.")
        return client.address
