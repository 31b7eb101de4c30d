"""Long scripted conversations, for tests of compaction."""

from perdure.kernel import create_agent, define_tool, estimate_tokens, fake_provider, tool_call

GOAL = "Migrate the billing tables, and tell me when it's done."


def result_text(step, chars):
    return f"result {step} ".ljust(chars, "x")


@define_tool(retry_safe=True)
async def work(step: int, chars: int) -> str:
    return result_text(step, chars)


def working(turns, chars=400, batch=1):
    """A model that calls `work` for `turns` turns. It goes by the request alone, so it can be resumed."""

    def reply(request):
        calls = (call for message in reversed(request.messages) for call in message.tool_calls)
        step = next((call.input["step"] for call in calls if call.name == "work"), 0) + 1
        return [tool_call("work", step=step, chars=chars)] * batch if step <= turns else "done"

    return reply


def worker(turns, *, chars=400, batch=1, window=8_000, **options):
    model = fake_provider(working(turns, chars, batch), context_window=window)
    return create_agent(model, tools=[work], max_turns=turns + 50, **options)


def request_tokens(request):
    specs = "".join(spec.name + spec.description + spec.parameters for spec in request.tools)
    return estimate_tokens(request.messages) + estimate_tokens(request.system + specs)


def assert_paired(messages):
    """Each call is followed at once by its result, in order, and no result stands alone."""
    due = []
    for message in messages:
        assert [result.call_id for result in message.tool_results] == due[:1]
        due = due[1:] + [call.id for call in message.tool_calls]
    assert not due


async def events_of(agent, kind, session=None):
    return [event for event in await agent.history(session) if event.type == kind]


async def codes(agent):
    return [event.code for event in await events_of(agent, "diagnostic")]
