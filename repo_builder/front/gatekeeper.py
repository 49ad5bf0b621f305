"""What every request goes through: the key, the limit on its body, and its end when the client hangs up."""

import asyncio
import hashlib
import hmac
import logging
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from repo_builder.errors import describe
from repo_builder.front.refusals import Refusal
from repo_builder.front.settings import FrontSettings

log = logging.getLogger(__name__)
LIVE, READY = "/health/live", "/health/ready"  # for a cluster's probes, which have no key


@dataclass(frozen=True)
class Gatekeeper:
    """ASGI middleware."""

    app: ASGIApp
    settings: FrontSettings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            is_a_probe = scope["path"] in (LIVE, READY)
            if not is_a_probe:
                self._check_key(request.headers)
            body = await _body_of(request, 0 if is_a_probe else self.settings.max_body_bytes)
            await self._answer_while_connected(scope, body, receive, send)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        except Exception as error:
            log.warning("A request failed: %s", describe(error), exc_info=log.isEnabledFor(logging.DEBUG))
            failure = Refusal(500, "the API failed on this request. Its log has the cause.")
            await failure.response(scope["path"])(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        if not self.settings.key:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time that this takes says nothing of the key's.
        is_right = hmac.compare_digest(_digest(given.strip()), _digest(self.settings.key))
        if scheme.lower() != "bearer" or not is_right:
            message = "the API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
            raise Refusal(401, message, code="invalid_api_key")

    async def _answer_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """After the body, all that can be received is that the client has gone. That cancels its calls to Triton."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self.app(scope, messages.get, send))
        hanging_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            hanging_up.cancel()


async def _body_of(request: Request, most: int) -> bytes:
    too_large = Refusal(413, f"the body has over {most} bytes. Send less, or raise the API's --max-body-bytes.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():  # a chunked body states no length
        body += chunk
        if len(body) > most:
            raise too_large
    return bytes(body)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
