"""Real failures of each client. A scene takes pytest's `request`, and gives what fails."""

import asyncio
import contextlib
import functools
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import redis
from mcp import Client
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from redis.backoff import NoBackoff

from tests.failures.clients import HTTP_CLIENTS
from tests.support.databases import HOST
from tests.support.http import HANG, HANG_UP, refusing_socket
from tests.support.optional import module

REFUSED = "refused"
SHORT = 0.15


def kept(request, manager):
    """Enter the context manager for the rest of the test."""
    stack = contextlib.ExitStack()
    request.addfinalizer(stack.close)
    return stack.enter_context(manager)


def refusing_port(request):
    return kept(request, refusing_socket()).getsockname()[1]


def http(client, method, reply, request):
    if reply == REFUSED:
        url = f"http://{HOST}:{refusing_port(request)}"
    else:
        service = request.getfixturevalue("service")
        if isinstance(reply, int):
            reply = (
                reply,
                {},
                {"error": "no"} if client == "slack" else {"error": {"message": "no"}},
            )
        service.replies, url = [reply], service.url
    return lambda: HTTP_CLIENTS[client](method, url, SHORT if reply == HANG else 20)


def redirect(client, then, request):
    """The POST is served, and points to a page that fails."""
    service = request.getfixturevalue("service")
    place = f"http://{HOST}:{refusing_port(request)}/r" if then == REFUSED else "/receipt"

    def send():
        service.requests = 0
        service.replies = [(303, {"Location": place}), (then, {}, {"error": {"message": "no"}})]
        HTTP_CLIENTS[client]("POST", service.url, 20)

    return send


def rpc(client, code, request, status=None):
    grpc, ending = module("grpc"), threading.Event()

    def answer(_, context):
        if code == HANG:
            ending.wait(30)
        elif status is not None:
            context.abort_with_status(module("grpc_status.rpc_status").to_status(status))
        else:
            context.abort(grpc.StatusCode[code], "no")

    handler = {"pay": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("s", handler)]
    )
    port = refusing_port(request) if code == REFUSED else server.add_insecure_port(f"{HOST}:0")
    server.start()
    request.addfinalizer(lambda: (ending.set(), server.stop(0)))
    if code == HANG_UP:
        port = kept(request, _cutting(port))

    def send():
        with grpc.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            pay = channel.unary_unary("/s/pay")
            if client == "google-api-core":
                pay = module("google.api_core.grpc_helpers").wrap_errors(pay)
            pay(b"the payment", timeout=SHORT if code == HANG else 20)

    async def send_async():
        async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
            pay = channel.unary_unary("/s/pay")
            await pay(b"the payment", timeout=SHORT if code == HANG else 20)

    return send_async if client == "grpc.aio" else send


@contextlib.contextmanager
def _cutting(port, at=b"the payment"):
    """Give a port that leads to this one, and hangs up when these bytes come."""

    async def relay(source, sink):
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while (data := await source.read(65536)) and at not in data:
                sink.write(data)

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, port)
        await asyncio.gather(relay(from_client, to_server), relay(from_server, to_client))

    with asyncio.Runner() as runner:
        server, loop = runner.run(asyncio.start_server(serve, HOST, 0)), runner.get_loop()
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        yield server.sockets[0].getsockname()[1]
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


def redis_command(what, request):
    server = request.getfixturevalue("own_redis")
    port = server.port
    if what == REFUSED:
        port = refusing_port(request)
    elif what == HANG_UP:
        port = kept(request, _cutting(port))
    elif what == "full":
        server.client.config_set("maxmemory", 1)
    seconds = SHORT if what == HANG else 20
    options = {"retry": redis.retry.Retry(NoBackoff(), 0), "socket_timeout": seconds}
    client = kept(request, redis.Redis(HOST, port, **options))
    commands = {HANG: ("BLPOP", "queue", 0), "wrong": ("INCRBY", "total", "many")}
    return lambda: client.execute_command(*commands.get(what, ("SET", "a", "the payment")))


def sql(driver, what, request):
    """`driver` is a DB-API module, or SQLAlchemy over one."""
    through, _, name = driver.rpartition("+")
    if name == "sqlite3":
        path = request.getfixturevalue("tmp_path") / "shop.db"
        connect = functools.partial(sqlite3.connect, path, timeout=0)
    else:
        server = "mariadb" if name == "pymysql" else "postgres"
        port = refusing_port(request) if what == REFUSED else request.getfixturevalue(server)
        if what == HANG_UP:
            port = kept(request, _cutting(port))
        more = {"database": "test", "ssl_disabled": True} if name == "pymysql" else {}
        connect = functools.partial(
            module(name).connect, host=HOST, port=port, user="postgres", **more
        )
    statement = {
        "constraint": "INSERT INTO orders VALUES (1)",
        "syntax": "SELEC 1",
        "no table": "SELECT * FROM nowhere",
        "locked": "UPDATE orders SET id = 1",
    }.get(what, "SELECT 'the payment'")
    if what != REFUSED:
        other = kept(request, contextlib.closing(connect()))
        for step in ("DROP TABLE IF EXISTS orders", "CREATE TABLE orders (id INT PRIMARY KEY)"):
            other.cursor().execute(step)
        other.cursor().execute("INSERT INTO orders VALUES (1)")
        other.commit()
    if what == "locked":
        other.cursor().execute(statement)
        if name != "sqlite3":
            statement = "SELECT id FROM orders FOR UPDATE NOWAIT"

    def directly():
        with contextlib.closing(connect()) as connection:
            connection.cursor().execute(statement)

    def through_sqlalchemy():
        sqlalchemy = module("sqlalchemy")
        url = "sqlite://" if name == "sqlite3" else f"postgresql+{name}://"
        engine = sqlalchemy.create_engine(url, creator=connect, poolclass=sqlalchemy.NullPool)
        with engine.connect() as connection:
            connection.execute(sqlalchemy.text(statement))

    return through_sqlalchemy if through else directly


def command(program, request):
    seconds = SHORT if "sleep" in program else 60
    words = ["no-such-program"] if program == "absent" else [sys.executable, "-SIc", program]
    return lambda: subprocess.run(words, check=True, timeout=seconds)


def json_rpc(code, request):
    async def answer(context, params):
        if code == HANG:
            await asyncio.sleep(30)
        raise MCPError(code, "no")

    async def send():
        async with Client(Server("s", on_call_tool=answer)) as client:
            try:
                await client.call_tool("pay", read_timeout_seconds=SHORT if code == HANG else 20)
            except MCPError as caught:
                error = caught
        raise error

    return send
