"""What middleware changes in a request is in the log before the model sees it."""

import json
from dataclasses import replace

from perdure.kernel import Message, Middleware, TextDelta, tool_call
from tests.support.kernel import scripted


def look() -> str:
    """Look."""
    return "seen"


class Changing(Middleware):
    def __init__(self, change):
        self.change = change

    async def wrap_model_call(self, ctx, next):
        return await next(ctx.replace(request=replace(ctx.request, **self.change(ctx))))


async def test_a_changed_prompt_is_logged_once_for_each_change():
    def change(ctx):
        return {"system": "Speak French.", "tools": ()} if ctx.turn in (1, 2) else {}

    logged_by_then = []

    async def first_reply(request):
        logged_by_then.extend(await agent.logged("configured"))
        return tool_call("look")

    agent = scripted(
        first_reply, tool_call("look"), "Done.", system="Hi.", tools=[look], middleware=[Changing(change)]
    )
    await agent.send("Go.")

    prompts = [(event.system, len(event.tools)) for event in await agent.logged("configured")]
    assert prompts == [("Hi.", 1), ("Speak French.", 0), ("Hi.", 1)]
    assert logged_by_then[-1].system == "Speak French."


async def test_changed_messages_are_logged_by_place_and_each_text_once():
    def change(ctx):
        return {"messages": (Message.user("Today is Monday."), *ctx.request.messages)}

    agent = scripted(tool_call("look"), "Done.", tools=[look], middleware=[Changing(change)])
    await agent.send("Go.")

    first, second = (json.loads(event.data) for event in await agent.logged("custom"))
    [key] = first["new"]
    assert first == {"order": [key, [0, 1]], "new": {key: {"role": "user", "text": "Today is Monday."}}}
    assert second == {"order": [key, [0, 3]], "new": {}}


async def test_a_request_that_is_only_copied_logs_nothing_more():
    agent = scripted("Done.", middleware=[Changing(lambda ctx: {"messages": list(ctx.request.messages)})])
    await agent.send("Go.")
    assert len(await agent.logged("configured")) == 1 and not await agent.logged("custom")


async def test_text_that_a_layer_holds_back_until_the_reply_is_whole_still_streams():
    class Holding(Middleware):
        async def wrap_model_call(self, ctx, next):
            held = []
            response = await next(ctx.replace(sink=held.append))
            for delta in held:
                ctx.sink(delta)
            return response

    events = await scripted("All is well.", middleware=[Holding()]).events("Go.")

    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "All is well."
    types = [event.type for event in events]
    assert "text_delta" not in types[len(types) - types[::-1].index("message") :]
