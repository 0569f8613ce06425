"""Real Postgres and MariaDB servers on loopback."""

import contextlib
import glob
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import tempfile

from tests.support import optional
from tests.support.kinds import PATIENCE, attempt, until

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextlib.contextmanager
def _running(set_up, serve, is_ready, stop_signal):
    """`set_up` and `serve` make commands from a folder. Neither server runs as root."""
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        quietly = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run(set_up(folder), check=True, stderr=subprocess.DEVNULL, **quietly)
        server = subprocess.Popen(serve(folder), stderr=subprocess.DEVNULL, **quietly)
        try:
            until(lambda: not isinstance(attempt(is_ready), Exception))
            yield
        finally:
            server.send_signal(stop_signal)
            server.wait(PATIENCE)


@contextlib.contextmanager
def postgres(*, durable=False):
    """Give the port of a new server, on which the user `postgres` needs no password."""
    psycopg, port = optional.module("psycopg"), free_port()
    initdb = shutil.which("initdb") or max(
        glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=""
    )
    if not initdb:
        optional.lacking("Postgres is not installed; on Debian, apt-get install postgresql")
    server = os.path.join(os.path.dirname(initdb), "postgres")
    with _running(
        lambda folder: [initdb, "-D", f"{folder}/data", "-U", "postgres", "-A", "trust", "-N"],
        lambda folder: [
            server,
            "-D",
            f"{folder}/data",
            "-h",
            HOST,
            "-p",
            str(port),
            "-k",
            "",
            *([] if durable else ["-F"]),
        ],
        lambda: psycopg.connect(host=HOST, port=port, user="postgres").close(),
        signal.SIGQUIT,
    ):
        yield port


@contextlib.contextmanager
def pooler(url):
    """Give the URL of a PgBouncer in transaction mode, with one connection to that database."""
    psycopg, port = optional.module("psycopg"), free_port()
    if not (server := shutil.which("pgbouncer", path=os.environ["PATH"] + ":/usr/sbin")):
        optional.lacking("PgBouncer is not installed; on Debian, apt-get install pgbouncer")
    target = psycopg.conninfo.make_conninfo("", **psycopg.conninfo.conninfo_to_dict(url))
    settings = (
        f"[databases]\npooled = {target}\n"
        f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
    )

    def set_up(folder):
        pathlib.Path(folder, "pooler.ini").write_text(settings)
        return [server, "--version"]

    pooled = f"postgresql://postgres@{HOST}:{port}/pooled"
    with _running(
        set_up,
        lambda folder: [server, f"{folder}/pooler.ini"],
        lambda: psycopg.connect(pooled).close(),
        signal.SIGKILL,
    ):
        yield pooled


@contextlib.contextmanager
def mariadb():
    """Give the port of a new server, which takes any user and has the database `test`."""
    pymysql, port = optional.module("pymysql"), free_port()
    if not (server := shutil.which("mariadbd", path=os.environ["PATH"] + ":/usr/sbin")):
        optional.lacking("MariaDB is not installed; on Debian, apt-get install mariadb-server")
    place = ["--skip-grant-tables", f"--bind-address={HOST}", f"--port={port}"]
    with _running(
        lambda folder: ["mariadb-install-db", "--no-defaults", f"--datadir={folder}/data"],
        lambda at: [server, "--no-defaults", f"--datadir={at}/data", f"--socket={at}/s", *place],
        lambda: pymysql.connect(host=HOST, port=port, user="any").close(),
        signal.SIGKILL,
    ):
        yield port
