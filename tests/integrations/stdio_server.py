"""A guarded MCP server, which the tests start as a process of its own."""

from mcp.server.mcpserver import MCPServer

from agentguard import Policy, RateLimiter, Retry
from agentguard.integrations.mcp import guard_server

server = guard_server(
    MCPServer("shop"),
    Policy(retry=Retry(1, initial_delay=0.001)),
    overrides={
        "refund": Policy(approval=True),
        "search": Policy(rate_limit=RateLimiter(calls_per_hour=2)),
    },
)
refunds, outages = [], [ConnectionError()]


@server.tool()
def search(query: str) -> str:
    if outages:
        raise outages.pop()
    return f"found {query}"


@server.tool()
def refund(order: str) -> int:
    refunds.append(order)
    return len(refunds)


@server.tool()
def echo(text: str) -> str:
    return text


if __name__ == "__main__":
    server.run()
