"""An MCP server survives an outage, advises on a bad call, and asks the client for an approval."""

import asyncio

from mcp import Client
from mcp.server.mcpserver import MCPServer
from mcp_types import ElicitResult
from shop import CALLS, OVERRIDES, POLICY, find_order, refund

from agentguard import Policy
from agentguard.integrations.mcp import guard_server, remote_toolbox

server = guard_server(MCPServer("shop", log_level="ERROR"), POLICY, overrides=OVERRIDES)
server.add_tool(find_order)
server.add_tool(refund)


async def ask_the_user(context, params):
    print("Approving:", params.message)
    return ElicitResult(action="accept", content={"approve": True})


async def main():
    async with Client(server, elicitation_callback=ask_the_user) as client:
        box = await remote_toolbox(client, Policy(timeout=60))
        for name, arguments in CALLS:
            print("The model read:", (await box.acall(name, arguments)).text)


asyncio.run(main())
