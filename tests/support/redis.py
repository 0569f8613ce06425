"""A real redis-server on loopback, and a proxy that loses or delays what passes through it."""

import contextlib
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.databases import free_port
from tests.support.kinds import PATIENCE, attempt, until

HOST = "127.0.0.1"
DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction")


def is_installed():
    return shutil.which("redis-server") is not None


class RedisServer:
    def __init__(self, folder, *options):
        with socket.create_server((HOST, 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}/0"
        self.client = redis.Redis(HOST, self.port, retry=Retry(NoBackoff(), 1))
        place = ["--bind", HOST, "--port", str(self.port), "--dir", str(folder)]
        self._command = ["redis-server", *options, *place, "--save", ""]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self.client.close()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        until(self._is_ready)

    def kill(self):
        self._process.kill()
        self._process.wait(PATIENCE)

    @contextlib.contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def paused(self):
        """What is sent meanwhile waits in the socket, and runs afterwards."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def scripts_run(self):
        return self.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)

    def _is_ready(self):
        assert self._process.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


@contextlib.contextmanager
def cluster(folder):
    """Give the two nodes of a new cluster, which have half of the slots each."""
    with contextlib.ExitStack() as stack:
        nodes, buses = [], [free_port(), free_port()]
        for half, bus in enumerate(buses):
            options = "--cluster-enabled", "yes", "--cluster-config-file", f"{half}.conf"
            node = stack.enter_context(RedisServer(folder, *options, "--cluster-port", str(bus)))
            node.client.execute_command(
                "CLUSTER", "ADDSLOTS", *range(half * 8192, half * 8192 + 8192)
            )
            nodes.append(node)
        nodes[0].client.execute_command("CLUSTER", "MEET", HOST, nodes[1].port, buses[1])
        until(lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in nodes))
        yield nodes


class Replicated(contextlib.ExitStack):
    """A primary, its replica and a Sentinel that knows them as `main`."""

    def __init__(self, folder):
        super().__init__()
        options = *DURABLE, "--repl-diskless-sync-delay", "0"
        old, new, settings = (Path(folder, name) for name in ("old", "new", "sentinel.conf"))
        old.mkdir()
        new.mkdir()
        self.old = self.enter_context(RedisServer(old, *options))
        self.new = self.enter_context(RedisServer(new, *options))
        self.new.client.replicaof(HOST, self.old.port)
        until(lambda: self.new.client.info()["master_link_status"] == "up")
        settings.write_text(f"sentinel monitor main {HOST} {self.old.port} 1\n")
        self.sentinel = self.enter_context(RedisServer(folder, str(settings), "--sentinel"))

    def fail_over(self):
        command = self.sentinel.client.execute_command
        until(lambda: not isinstance(attempt(command, "SENTINEL", "FAILOVER", "main"), Exception))

    def has_failed_over(self):
        return self.sentinel.client.sentinel_masters()["main"]["port"] == self.new.port


def client_of_sentinel(port):
    return redis.Sentinel([(HOST, port)], socket_timeout=1).master_for("main")


class Proxy:
    """Passes each request on and its reply back, unless the request holds a chosen text.

    Attributes:
        round_trips: How many requests have come in.
    """

    def __init__(self, server):
        self._upstream = (HOST, server.port)
        self._listener = socket.create_server((HOST, 0))
        self.url = f"redis://{HOST}:{self._listener.getsockname()[1]}/0"
        self.round_trips = 0
        self._faults = {}
        self._held = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def lose_reply_to(self, text):
        """The next such request runs, and the connection is then cut."""
        self._faults[text.encode()] = "lose"

    def hold_back(self, text):
        """The connection is cut, and the next such request arrives at `let_through`."""
        self._faults[text.encode()] = "hold"

    @property
    def has_struck(self):
        return not self._faults

    def let_through(self):
        with socket.create_connection(self._upstream) as server:
            server.sendall(self._held.pop())
            server.recv(65536)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        is_cut = threading.Event()
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(self._upstream) as server,
        ):
            replies = threading.Thread(target=_pass_on, args=(server, client, is_cut), daemon=True)
            replies.start()
            while request := client.recv(65536):
                self.round_trips += 1
                text = next((text for text in tuple(self._faults) if text in request), None)
                fault = self._faults.pop(text, None)
                if fault == "hold":
                    self._held.append(request)
                    break
                if fault == "lose":
                    is_cut.set()
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)
            replies.join()


def _pass_on(server, client, is_cut):
    with contextlib.suppress(OSError):
        while (reply := server.recv(65536)) and not is_cut.is_set():
            client.sendall(reply)
        client.shutdown(socket.SHUT_RDWR)
