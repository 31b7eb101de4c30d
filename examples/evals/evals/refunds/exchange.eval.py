from perdure.evals import Eval, define_eval


@define_eval(tags=["quick"])
async def exchange(t: Eval) -> None:
    """Is skipped until the agent has a tool for exchanges."""
    agents = await t.client.agents()
    if not any(tool.name == "exchange" for agent in agents for tool in agent.tools):
        t.skip("there is no exchange tool yet")

    await t.send("Exchange order 1001 for a larger size.")
    t.called_tool("exchange")
