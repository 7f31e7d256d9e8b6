"""A proxy on loopback that makes the test's own MLflow server misbehave."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HANG, LOSE_REPLY = "hang", "lose the reply"


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives None to pass a request on, a status to answer, HANG or LOSE_REPLY.

    It may change the request's `body` first.
    """

    def __init__(self, upstream, fault=lambda request: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.fault = fault
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        """From now on, connections are refused."""
        if not self.stopped.is_set():
            self.stopped.set()
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        with contextlib.suppress(OSError):  # The client was killed, or gave up.
            if fault == HANG:
                self.server.stopped.wait()
            elif isinstance(fault, int):
                # As careless gateways do, it quotes what it was sent.
                self._answer(fault, f"refused: {self.headers.get('Authorization')}".encode())
            else:
                reply = self._pass_on(self.body)
                if fault != LOSE_REPLY:
                    self._answer(*reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _pass_on(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            headers["Content-Length"] = str(len(body))
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            return reply.status, reply.read(), reply.getheader("Content-Type", "text/plain")

    def _answer(self, status, body, kind="text/plain"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
