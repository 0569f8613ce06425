"""All that the service talks to: a faulty shop, a model and a ticket desk. Each keeps a log."""

import collections
import contextlib
import itertools
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.benchmarks.soak import terms
from tests.support.llm_server import Failure, Reply

FAULTS = {None: 78, "429": 5, "503": 5, "html": 5, "late": 3, "hang": 4}
ERROR_PAGE = "<!DOCTYPE html><html><title>502 Bad Gateway</title><h1>Bad Gateway</h1></html>"
TENANTS_LAST = 10
"""Seconds until three new tenants come, so that budgets run out all through the soak."""

Request = collections.namedtuple("Request", "time path tenant order amount fault")
Completion = collections.namedtuple("Completion", "tenant cost results")


class World(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.completions, self.outcomes = [], [], []
        self.approvals = {}
        self.on_refund = lambda process_id: None
        self.random = random.Random(1)
        self.closing = threading.Event()
        self._paused = collections.deque()
        self._ids = itertools.count()
        self._began = time.monotonic()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def next_ticket(self, done):
        """Take a worker's last ticket back. A paused one is approved, and goes to any worker."""
        with contextlib.suppress(KeyError):
            self.outcomes.append(done["outcome"])
        try:
            ticket = self._paused.popleft()
        except IndexError:
            ticket = self._new_ticket()
        for order in done.pop("held", ()):
            self.approvals.setdefault((done["tenant"], order), time.monotonic())
            self._paused += [done, done]  # The person clicks twice.
        return ticket

    def _new_ticket(self):
        generation = int(time.monotonic() - self._began) // TENANTS_LAST
        tenant = f"tenant-{generation}-{self.random.choice('aaabbc')}"
        number, order = next(self._ids), self.random.randrange(12)  # Tenants share order numbers.
        wishes = [
            ["find_order", {"order": str(order)}],
            ["search", {"query": f"question {number}"}],
            ["track", {"order": order}],
            ["refund", {"order": order, "amount": 20 * order}],
        ]
        prompt = json.dumps({"tenant": tenant, "calls": self.random.sample(wishes, 2)})
        return {"id": number, "tenant": tenant, "messages": [{"role": "user", "content": prompt}]}

    def complete(self, request):
        """Be the model: make the calls that the ticket asks for, and then answer."""
        if self.random.random() < 0.04:
            return self.random.choice([Failure(429, retry_after=0), Failure(503)])
        said = collections.defaultdict(list)
        for message in request["messages"]:
            said[message["role"]].append(message["content"])
        ticket = json.loads(said["user"][0])
        read, written = len(json.dumps(request)) // 4, self.random.randint(20, 200)
        cost = read * terms.INPUT_PRICE + written * terms.OUTPUT_PRICE
        self.completions.append(Completion(ticket["tenant"], cost, said["tool"]))
        content = {"text": "Done"} if said["tool"] else {"calls": ticket["calls"]}
        return Reply(**content, input_tokens=read, output_tokens=written)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # A killed worker hangs up, or leaves half a request.
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self):
        if self.path != "/desk":
            return self.do_GET()
        done = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        return self.send(200, json.dumps(self.server.next_ticket(done)))

    def do_GET(self):
        """The shop acts on every request but a 429, whatever it then answers."""
        world, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        [fault] = world.random.choices(list(FAULTS), FAULTS.values())
        tenant, order = query["tenant"], int(query.get("order", -1))
        amount = float(query.get("amount", 0))
        world.requests.append(Request(time.monotonic(), url.path, tenant, order, amount, fault))
        if url.path == "/refunds" and fault != "429":
            world.on_refund(int(query["worker"]))
        world.closing.wait({"late": 0.8, "hang": 3600}.get(fault, 0.02))
        text = "word " * 100_000 if url.path == "/search" else "ok"
        answer = json.dumps({"owner": tenant, "order": order, "text": text})
        if fault in ("429", "503"):
            self.send(int(fault), "Try later")
        elif fault == "html":
            self.send(200, ERROR_PAGE)
        else:
            self.send(200, "\n".join([answer] * (3 if url.path == "/track" else 1)))

    def send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass
