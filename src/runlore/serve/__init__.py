"""The page, live, on loopback. It has two addresses, and neither takes a path."""

import socket
from collections.abc import Callable, Sequence

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from runlore.compare import Terms
from runlore.errors import RunloreError
from runlore.readers.trees import cause_of
from runlore.serve.board import Board

_LOOPBACK = "127.0.0.1"
_HEADERS = {"Cache-Control": "no-store", "X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff"}


def serve_page(paths: Sequence[str], terms: Terms, port: int, announce: Callable[[str], None]) -> None:
    board = Board(paths, terms)

    def whole(_: Request) -> Response:
        return HTMLResponse(board.latest().whole(), headers=_HEADERS)

    def news(request: Request) -> Response:
        if (latest := board.latest()).version == request.query_params.get("since"):
            return Response(status_code=204, headers=_HEADERS)
        return HTMLResponse(latest.news, headers=_HEADERS | {"X-Version": latest.version})

    # A site elsewhere can point its own name at loopback, and would then be let read the answers.
    own_names = Middleware(TrustedHostMiddleware, allowed_hosts=[_LOOPBACK, "localhost"], www_redirect=False)
    app = Starlette(routes=[Route("/", whole), Route("/news", news)], middleware=[own_names])
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = cause_of(error).partition(" (")[0]
        raise RunloreError(f"port {port}: {cause}; name another, or --port 0") from None
    with listener:
        announce(f"http://{_LOOPBACK}:{listener.getsockname()[1]}/")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off")).run([listener])
