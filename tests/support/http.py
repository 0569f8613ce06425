"""A scripted HTTP service on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = "hang"
HANG_UP = "hang up"


class Service:
    """Gives each request the next reply: a mishap, a status, or `(status, headers, body)`."""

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
                status, headers, *body = reply if isinstance(reply, tuple) else (reply, {})
                body = body[0] if body else {"data": []}
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                usual = {"Content-Type": "application/json", "Content-Length": len(body)}
                for name, value in (usual | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_PUT = do_GET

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
