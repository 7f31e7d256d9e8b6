"""The port through which collection is switched on and off."""

from __future__ import annotations

import hmac
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error

_log = get_logger("scalability_profiling.straggler")


class ControlPort(socketserver.ThreadingTCPServer):
    """An HTTP server, on a thread of its own, that calls `toggle` for each valid request."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: tuple[str, int], token: str | None, toggle: Callable[[], bool]):
        super().__init__(address, _Handler)
        self.token, self.toggle = token, toggle
        threading.Thread(
            target=self.serve_forever,
            kwargs={"poll_interval": 0.2},
            name="scalability-control",
            daemon=True,
        ).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        _log.debug("A connection to the control port broke off.")


def open_port(
    host: str | None, port: int, token: str | None, toggle: Callable[[], bool]
) -> ControlPort | None:
    """Open the control port, or warn and return None if that fails.

    `toggle` is called for each valid request, and returns whether collection will be on.
    """
    if host is not None and not token:
        fault = f"a port on {host!r} needs token=..., or SCALABILITY_STRAGGLER_TOKEN"
    elif not isinstance(port, int) or not 0 <= port <= 65535:
        fault = f"{port!r} is not a port from 0 to 65535"
    else:
        try:
            return ControlPort(("127.0.0.1" if host is None else host, port), token, toggle)
        except (OSError, TypeError, UnicodeError) as error:
            fault = f"port {port} cannot be used ({describe_error(error)}); choose another"
    _log.warning("scalability: the straggler detector runs without a control port: %s.", fault)
    return None


class _Handler(BaseHTTPRequestHandler):
    server: ControlPort
    timeout = 5

    def do_GET(self) -> None:
        token, given = self.server.token, self.headers.get("Authorization", "")
        # A web page that the user has open can reach loopback too.
        from_page = "Origin" in self.headers or self.headers.get("Sec-Fetch-Site", "none") != "none"
        if self.request_version == "HTTP/0.9" or from_page:
            self._answer(HTTPStatus.BAD_REQUEST, "Send a plain HTTP request, as with curl.")
        elif token and not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
            self._answer(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Bearer TOKEN`.")
        elif urlsplit(self.path).path not in ("/", "/toggle"):
            self._answer(HTTPStatus.NOT_FOUND, "Request / to toggle the detector.")
        else:
            state = "ON" if self.server.toggle() else "OFF"
            self._answer(HTTPStatus.OK, f"The straggler detector is {state} from its next report.")

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        _log.debug(format, *args)

    def _answer(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
