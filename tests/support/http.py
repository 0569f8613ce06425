"""A scripted HTTP service on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = "hang"
HANG_UP = "hang up"


class Service:
    """Answers each request with the next reply: a status, `(status, headers)`, or a mishap."""

    def __init__(self):
        self.replies = [200]
        self.requests = 0
        self._closing = threading.Event()
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                service.requests += 1
                reply = service.replies[min(service.requests, len(service.replies)) - 1]
                if reply == HANG:
                    service._closing.wait(30)
                if reply in (HANG, HANG_UP):
                    return
                status, headers = reply if isinstance(reply, tuple) else (reply, {})
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.send_header("Content-Length", "12")
                self.end_headers()
                self.wfile.write(b'{"data": []}')

            do_POST = do_GET

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


def refusing_socket():
    """Return a socket that owns a loopback port and does not listen, so connections are refused."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


class StatusError(Exception):
    """An HTTP client's error, in the shape that the model SDKs give theirs."""

    def __init__(self, status_code, headers=None):
        super().__init__(f"status {status_code}")
        self.status_code = status_code
        self.headers = headers or {}
