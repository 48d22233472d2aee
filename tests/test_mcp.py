"""`runlore mcp`, through the SDK's own client."""

import json
import os
import sys

import anyio
from mcp import Client, StdioServerParameters

from logs import grpo_sweep


def test_each_tool_answers_and_bad_input_stops_nothing(tmp_path):
    grpo_sweep(tmp_path)
    os.mkfifo(pipe := tmp_path / "pipe")
    run = str(tmp_path / "run-7")

    async def ask():
        async with Client(
            StdioServerParameters(command=sys.executable, args=["-m", "runlore", "mcp"])
        ) as client:

            async def answer(tool, is_error=False, **arguments):
                result = await client.call_tool(tool, arguments)
                text = result.content[0].text
                assert result.is_error == is_error and len(text) < 5000
                return text

            assert [tool.name for tool in (await client.list_tools()).tools] == [
                "explain",
                "compare",
                "recipe",
                "rule",
            ]
            for path, cause in (
                ("-", "name a file"),
                (str(pipe), "name a file"),
                ("gone", "no such file"),
                (3, "string"),
            ):
                assert cause in await answer("explain", True, path=path)
            assert "overfitting" in await answer("rule", True, name="overfiting")
            assert "at least one" in await answer("compare", True, paths=[])
            assert json.loads(await answer("explain", path=run))["findings"][0]["rule"] == "reward-collapse"
            ranking = json.loads(await answer("compare", paths=[str(tmp_path)]))
            assert ranking["metric"] == "reward" and ranking["runs"][-1] == "and 8 more"
            assert json.loads(await answer("compare", paths=[run], baseline=str(tmp_path / "run-1")))[
                "regression"
            ]
            assert "learning_rate:" in await answer("recipe", path=run)
            assert "What to do" in await answer("rule", name="reward-collapse")

    anyio.run(ask)
