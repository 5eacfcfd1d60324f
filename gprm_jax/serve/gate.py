"""The checks that a request passes before its body is parsed: its key, size and speed."""

import asyncio
import base64
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gprm_jax.serve.workers import SIZES

OPEN_PATHS = ("/health", "/docs", "/openapi.json")
BODY_SECONDS = 30
RETRY_AFTER = {"Retry-After": "1"}
# Large bodies get 429 while the others in hand have this many bytes, so that memory is bounded.
BYTES_IN_HAND = 2**29


class Gate:
    """ASGI middleware that answers 401 without the key, and 413 for a body that is too large."""

    def __init__(self, app: ASGIApp, key: str | None, most_bytes: int) -> None:
        self._app, self._key, self._most_bytes = app, key, most_bytes
        self._in_hand = 0  # bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, received = Headers(scope=scope), 0
        too_large = f"The body has more than the {self._most_bytes:,} bytes that this server takes."
        if scope["path"] not in OPEN_PATHS and not self._is_allowed(headers):
            detail = "The key is missing or wrong. Our own client reads it from GPRM_API_KEY."
            refusal = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        if int(headers.get("content-length", 0)) > self._most_bytes:
            return await JSONResponse({"detail": too_large}, 413)(scope, receive, send)

        deadline: float | None = asyncio.get_running_loop().time() + BODY_SECONDS

        async def counted() -> Message:  # a body that comes in chunks has no stated length
            nonlocal received, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body took more than {BODY_SECONDS} s.") from None
            deadline = deadline if message.get("more_body") else None
            received += (size := len(message.get("body", b"")))
            self._in_hand += size
            if received > self._most_bytes:
                raise HTTPException(413, too_large)
            if size and received > SIZES[0] and self._in_hand - received > BYTES_IN_HAND:
                raise HTTPException(429, "The server holds too many large bodies.", RETRY_AFTER)
            return message

        try:
            await self._app(scope, counted, send)
        except asyncio.CancelledError:  # the time for shutting down is over
            with suppress(RuntimeError, TimeoutError):  # a reply has begun, or nobody reads it
                async with asyncio.timeout(0):
                    stopped = JSONResponse({"detail": "The server has stopped."}, 503)
                    await stopped(scope, receive, send)
        finally:
            self._in_hand -= received

    def _is_allowed(self, headers: Headers) -> bool:
        """Return whether the key is the bearer token, or the password of basic authentication.

        Trainers that can set no header can still put a password into the URL.
        """
        if self._key is None:
            return True
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        given = credentials.strip().encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return hmac.compare_digest(given, self._key.encode())
