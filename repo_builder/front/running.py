"""Run the front in a thread of this process, so that it ends with the process and needs no watching."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import python_multipart  # noqa: F401  # Starlette would miss it only at the first upload
import uvicorn

from repo_builder.errors import UnavailableError
from repo_builder.front.app import make_app
from repo_builder.front.settings import FrontSettings
from repo_builder.front.upstream import Triton
from repo_builder.triton.access import Access

_DRAINING_SECONDS = 10  # for the requests under way, once it is told to stop
_EVERY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Front:
    url: str  # the base URL of an OpenAI client
    thread: threading.Thread


def listening(settings: FrontSettings, flag: str) -> socket.socket:
    """`flag` is the one that chooses the port."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnavailableError(
            f"cannot listen on {settings.host}:{settings.port}: {cause}. Choose another {flag}."
        ) from None
    # Its connections inherit this. Otherwise a response's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def running(listener: socket.socket, settings: FrontSettings, address: str, access: Access) -> Iterator[Front]:
    """Answer on `listener` until the block ends. `address` is Triton's, for gRPC."""
    stopping = threading.Event()
    for name in ("uvicorn.error", "python_multipart"):  # what they log is clients' faults, with tracebacks
        logging.getLogger(name).setLevel(logging.CRITICAL)
    thread = threading.Thread(
        target=lambda: asyncio.run(_serve(listener, settings, address, access, stopping)),
        daemon=True,  # so that a second Ctrl-C need not wait
    )
    thread.start()
    try:
        host = _EVERY_ADDRESS.get(settings.host, settings.host)
        if ":" in host:
            host = f"[{host}]"
        yield Front(f"http://{host}:{listener.getsockname()[1]}/v1", thread)
    finally:
        stopping.set()
        thread.join(_DRAINING_SECONDS + 2)


async def _serve(
    listener: socket.socket, settings: FrontSettings, address: str, access: Access, stopping: threading.Event
) -> None:
    triton = Triton(address, access)
    config = uvicorn.Config(
        make_app(triton, settings),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_DRAINING_SECONDS,
    )
    server = uvicorn.Server(config)
    serving = asyncio.ensure_future(server.serve([listener]))
    while not serving.done():
        server.should_exit = stopping.is_set()
        await asyncio.wait([serving], timeout=0.1)
    await triton.close()
    serving.result()
