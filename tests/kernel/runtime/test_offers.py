"""Middleware around calls that run elsewhere, which sees the call from its top on each pass."""

import asyncio
from dataclasses import replace

from perdure.kernel import (
    Message,
    Middleware,
    RemoteToolSpec,
    ToolContext,
    ToolOutput,
    create_agent,
    define_tool,
    fake_provider,
    memory_checkpointer,
)
from perdure.kernel.core.commands import Answer, ClaimCall, ExpelExecutor, ReturnCall, Send
from perdure.kernel.runtime.host import Host
from perdure.kernel.runtime.session import Session
from perdure.kernel.testing.fake import tool_call
from perdure.kernel.tools.remote import RemoteTool

PAY = RemoteTool(RemoteToolSpec("pay"), "pool")
PEEK = RemoteTool(RemoteToolSpec("peek", retry_safe=True), "pool")


class Daemon(Host):
    """Runs one call of `tool`, under the layer `wrap`."""

    durable = True

    def __init__(self, tool, wrap=lambda ctx, next: next(ctx)):
        class Layer(Middleware):
            async def wrap_tool_call(self, ctx, next):
                return await wrap(ctx, next)

        model = fake_provider([tool_call(tool.name), "Done."])
        self.agent = create_agent(model, tools=[tool], middleware=[Layer()])
        self.log, self.session = memory_checkpointer(), None

    def plan_for(self, state):
        return self.agent.plan(durable=True)

    def show_events(self, events): ...
    def show_delta(self, delta): ...
    async def send(self, session_id, command): ...

    async def start(self):
        """Or crash, and start again."""
        if self.session:
            self.session.abandon(RuntimeError("crash"))
        self.session = await Session.open("s", self.log, self)
        if not self.session.state.seq:
            await self.session.commands.submit(Send(Message.user("Go")))
        self.session.drive()
        return self

    async def until(self, condition):
        async with asyncio.timeout(30):
            await self.session.until(lambda: condition(self.session.state) and self.session.journal.settled)
        return self.session.state

    async def claim(self):
        (offer,) = (await self.until(lambda state: state.offers)).offers.values()
        await self.session.commands.submit(ClaimCall(offer.id, "pool", "claim", {offer.digest}))
        return offer.id

    async def end(self, offer, status="completed", text=""):
        await self.session.commands.submit(ReturnCall(offer, "pool", "claim", status, text))

    async def result(self):
        """The call's status and content, and how often it was offered."""
        assert not (await self.until(lambda state: state.last_done)).waits
        log = await self.log.read("s")
        (result,) = [event for event in log if event.type == "tool_result"]
        return result.status, result.content, sum(event.type == "call_offered" for event in log)


def in_turn(*tools):
    async def wrap(ctx, next):
        return ToolOutput(" ".join([(await next(ctx.replace(tool=tool))).content for tool in tools]))

    return wrap


def local(runs, name="local", **options):
    return define_tool(lambda: runs.append(1) or "here", name=name, **options)


async def tries_twice(ctx, next):
    return await next(ctx) if (first := await next(ctx)).status == "failed" else first


async def test_a_layer_that_no_longer_tries_again_cannot_report_the_first_failure():
    has_time = True

    async def wrap(ctx, next):
        return await (tries_twice(ctx, next) if has_time else next(ctx))

    daemon = await Daemon(PAY, wrap).start()
    await daemon.end(await daemon.claim(), "failed", "busy")
    second, has_time = await daemon.claim(), False
    await daemon.end(second, text="paid")
    status, content, _ = await daemon.result()
    assert status == "unknown" and "did not take that try's result" in content


async def test_a_layer_that_catches_the_park_does_not_end_a_call_which_is_still_on_offer():
    async def wrap(ctx, next):
        try:
            return await next(ctx)
        except BaseException:
            return ToolOutput("It failed.", "failed")

    daemon = await Daemon(PAY, wrap).start()
    await daemon.end(await daemon.claim(), text="paid")
    assert await daemon.result() == ("completed", "paid", 1)


async def test_two_tries_at_once_are_offered_one_after_the_other():
    async def wrap(ctx, next):
        outputs = await asyncio.gather(next(ctx), next(ctx))
        return ToolOutput(" ".join(output.content for output in outputs))

    daemon = await Daemon(PAY, wrap).start()
    for text in ("one", "two"):
        await daemon.end(await daemon.claim(), text=text)
    assert await daemon.result() == ("completed", "one two", 2)


async def test_a_layer_may_go_on_from_a_local_tool_to_a_remote_one():
    tool = local(runs := [])
    daemon = await Daemon(tool, in_turn(tool, PAY)).start()
    await daemon.end(await daemon.claim(), "released")
    await daemon.end(await daemon.claim(), text="there")
    assert await daemon.result() == ("completed", "here there", 2) and len(runs) == 1


async def test_a_retry_safe_claim_does_not_make_the_local_tool_before_it_safe_to_repeat():
    daemon = await Daemon(PEEK, in_turn(local(runs := []), PEEK)).start()
    offer = await daemon.claim()
    await daemon.start()
    await daemon.end(offer, "released")
    assert (await daemon.result())[0] == "unknown" and len(runs) == 1


async def test_a_retry_safe_local_tool_does_not_make_the_remote_one_after_it_safe_to_repeat():
    tool = local([], retry_safe=True)
    daemon = await Daemon(tool, in_turn(tool, PAY)).start()
    offer = await daemon.claim()
    await daemon.start()
    await daemon.session.commands.submit(ExpelExecutor(offer, "claim"))
    assert (await daemon.result())[::2] == ("unknown", 1)


async def test_on_a_later_pass_a_remote_result_goes_to_the_remote_try():
    @define_tool(retry_safe=True)
    async def ask(ctx: ToolContext) -> str:
        return await ctx.ask("Sure?")

    tool = local([], retry_safe=True)
    daemon = await Daemon(tool, in_turn(tool, PAY, ask)).start()
    await daemon.end(await daemon.claim(), text="there")
    (request,) = (await daemon.until(lambda state: state.requests)).requests
    await daemon.session.commands.submit(Answer(request, True, "yes"))
    assert await daemon.result() == ("completed", "here there yes", 1)


async def test_a_second_try_of_a_tool_that_has_changed_is_not_offered_to_nobody():
    daemon = await Daemon(PAY, tries_twice).start()
    offer = await daemon.claim()
    daemon.agent = replace(daemon.agent, tools=[RemoteTool(RemoteToolSpec("pay", version="2"), "pool")])
    await daemon.start()
    await daemon.end(offer, "failed", "busy")
    changed = "The tool pay has changed since this call began, so it was not run again."
    assert await daemon.result() == ("failed", changed, 1)


async def test_a_second_try_that_nobody_takes_does_not_deny_the_first():
    daemon = await Daemon(
        PAY, in_turn(PAY, RemoteTool(RemoteToolSpec("pay", timeout_s=0.01), "pool"))
    ).start()
    await daemon.end(await daemon.claim(), text="paid.")
    assert (await daemon.result())[1].endswith("so it was not run again.")


async def test_a_call_that_kills_every_worker_ends_as_unknown():
    daemon = await Daemon(PEEK).start()
    for _ in range(5):
        await daemon.session.commands.submit(ExpelExecutor(await daemon.claim(), "claim"))
    status, content, offers = await daemon.result()
    assert (status, offers) == ("unknown", 5) and "5 executors in a row vanished" in content


async def test_a_call_that_is_always_given_back_ends_as_not_run():
    daemon = await Daemon(PAY).start()
    for _ in range(50):
        await daemon.end(await daemon.claim(), "released")
    assert (await daemon.result())[::2] == ("failed", 50)
