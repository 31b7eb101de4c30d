"""LangGraph with AsyncPostgresSaver on a pool and durability="sync".

Variants: `delta` is a two-node graph that keeps its messages in a DeltaChannel, the quickest form;
`prebuilt` is langchain's create_agent. A saver holds one lock around all its queries, so `delta-own-saver`
gives each session a saver on the shared pool.
"""

from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer
from langgraph.prebuilt import ToolNode
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from tests.benchmarks.contenders.script import (
    MODEL_URL,
    POOL_SIZE,
    SERVER,
    Contender,
    call_id,
    script,
    step_of,
)


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


@tool
async def lookup(step: int) -> str:
    """Return about 1 kB of text."""
    return await script.tool(step)


def reply(messages) -> AIMessage:
    last = messages[-1]
    done = step_of(last.tool_call_id) if isinstance(last, ToolMessage) else 0
    step = script.model(messages[0].content, done)
    if step is None:
        return AIMessage("done")
    return AIMessage("", tool_calls=[{"name": "lookup", "args": {"step": step}, "id": call_id(step)}])


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=reply(messages))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return self._generate(messages)


def two_node_graph(saver):
    chat = MODEL_URL and ChatOpenAI(model="scripted", **SERVER).bind_tools([lookup])

    async def model(state):
        return {"messages": [await chat.ainvoke(state["messages"]) if chat else reply(state["messages"])]}

    async def route(state):
        return "tools" if state["messages"][-1].tool_calls else END

    graph = StateGraph(DeltaState)
    graph.add_node("model", model)
    graph.add_node("tools", ToolNode([lookup]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", route, ["tools", END])
    graph.add_edge("tools", "model")
    return graph.compile(checkpointer=saver)


class LangGraph(Contender):
    async def open(self, url, variant):
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        self.pool = AsyncConnectionPool(url, min_size=4, max_size=POOL_SIZE, kwargs=options, open=False)
        await self.pool.open(wait=True)
        saver = AsyncPostgresSaver(self.pool)
        await saver.setup()
        self.own_saver = variant.endswith("-own-saver")
        if variant == "prebuilt":
            self.graph = create_agent(ScriptedModel(), [lookup], checkpointer=saver)
        else:
            self.graph = two_node_graph(saver)

    async def invoke(self, session, update):
        graph = self.graph
        if self.own_saver:
            graph = graph.copy({"checkpointer": AsyncPostgresSaver(self.pool)})
        config = {"configurable": {"thread_id": session}, "recursion_limit": 5000}
        await graph.ainvoke(update, config, durability="sync")

    async def run(self, session, steps):
        await self.invoke(session, {"messages": [HumanMessage(f"{session} {steps}")]})

    async def resume(self, session):
        await self.invoke(session, None)

    async def results_stored(self, session):
        state = await self.graph.aget_state({"configurable": {"thread_id": session}})
        return sum(isinstance(m, ToolMessage) for m in state.values["messages"])


contender = LangGraph()
