"""`runlore mcp`."""

from typing import Any

import click

from runlore.cli.shared import configured, role_option, rule_options
from runlore.extras import require


@click.command(short_help="Answer a coding assistant's questions, as an MCP server.")
@rule_options
@role_option
def mcp(**flags: Any) -> None:
    """Serve the tools explain, compare, recipe and rule on standard input and output.

    \b
    Example, in an assistant's settings:
      {"mcpServers": {"runlore": {"command": "runlore", "args": ["mcp"]}}}
    """
    require("the MCP server", "mcp", "mcp")
    from runlore.assistant import server_for

    server_for(configured(**flags)).run()
